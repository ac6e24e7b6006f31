"""`keyfold demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from keyfold.cli import options

_THREAT = "linf:0.1"
_EPOCHS = {"plain": 4, "kda": 4, "dat": 4, "robust": 12}
_EXAMPLES_AN_ATTACK = 100


def demo(
    out: Annotated[Path, Option(help="The folder for report.html and report.json.")] = Path("demo"),
    limit: options.Limit = 400,
    epochs: Annotated[
        int | None, Option(min=1, help="Train every model for so many epochs.", show_default=False)
    ] = None,
    device: options.Device = None,
) -> None:
    """Train four small models on the packaged Fashion-MNIST sample, audit them, and compare them. Works offline."""
    from keyfold.cli.audit import show
    from keyfold.data import load_data
    from keyfold.evaluation.auditor import audit
    from keyfold.evaluation.report import ReportFolder
    from keyfold.models.training import train
    from keyfold.support.devices import choose_device
    from keyfold.support.progress import note, show_progress
    from keyfold.training import RECIPES, Diverse

    choose_device(device)
    ReportFolder(out).check()
    data, models = load_data("sample"), {}
    with show_progress():
        for name, usual in _EPOCHS.items():
            recipe = RECIPES[name]
            if isinstance(recipe.examples, Diverse):
                fewer = tuple(attack.but(count=_EXAMPLES_AN_ATTACK) for attack in recipe.examples.attacks)
                recipe = recipe.but(examples=recipe.examples.but(attacks=fewer))
            note(f"Training '{name}' on {len(data.train):,} images.")
            models[name] = train(data, recipe, threat=_THREAT, arch="tiny", epochs=epochs or usual, device=device)
        report = audit(models, data, attackers=["white_box", "transfer"], effort="quick", limit=limit)
    report.save(out)
    show(report, out)
