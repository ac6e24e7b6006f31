"""`keyfold demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import keyfold as kf
from keyfold.cli import options
from keyfold.cli.audit import show
from keyfold.support.progress import note

_THREAT = "linf:0.1"
_EPOCHS = {"plain": 4, "kda": 4, "dat": 4, "robust": 12}
_EXAMPLES_PER_ATTACK = 100  # Fewer than DAT usually makes, to keep the demo short.


def demo(
    out: Annotated[Path, Option(help="The folder for report.html and report.json.")] = Path("demo"),
    limit: options.Limit = 400,
    epochs: Annotated[int | None, Option(min=1, help="Train every model for this many epochs.")] = None,
    device: options.Device = None,
) -> None:
    """Train four small models on the packaged Fashion-MNIST sample, audit them, and compare them. Works offline."""
    from keyfold.evaluation.report import ReportFolder
    from keyfold.support.devices import choose_device
    from keyfold.training import RECIPES, Diverse

    choose_device(device)
    ReportFolder(out).check()
    data, models = kf.load_data("sample"), {}
    with kf.show_progress():
        for name, usual in _EPOCHS.items():
            recipe = RECIPES[name]
            if isinstance(recipe.examples, Diverse):
                fewer = tuple(attack.but(count=_EXAMPLES_PER_ATTACK) for attack in recipe.examples.attacks)
                recipe = recipe.but(examples=recipe.examples.but(attacks=fewer))
            note(f"Training '{name}' on {len(data.train):,} images.")
            models[name] = kf.train(data, recipe, threat=_THREAT, arch="tiny", epochs=epochs or usual, device=device)
        report = kf.audit(models, data, attackers=["white_box", "transfer"], effort="quick", limit=limit)
    report.save(out)
    show(report, out)
