"""`keyfold audit`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option

import keyfold as kf
from keyfold.cli import options
from keyfold.cli.predict import tolerate_any_text
from keyfold.support.errors import require

if TYPE_CHECKING:
    from keyfold.models.opening import Opened


def audit(
    context: Context,
    models: Annotated[list[str], Argument(metavar="MODEL...", help=options.MODEL_HELP)],
    data: options.DataArgument,
    out: Annotated[Path, Option(help="The folder for report.html and report.json.")] = Path("audit"),
    threats: options.Threats = None,
    attackers: Annotated[
        str | None,
        Option(help="Of white_box, transfer, score_queries and label_queries, with commas. By default all that fit."),
    ] = None,
    effort: Annotated[str, Option(help="quick, standard or thorough.")] = "standard",
    minutes: Annotated[
        float | None, Option(help="Fit the work into this time. By default 2.5 to 9, unless --attackers is given.")
    ] = None,
    limit: options.Limit = None,
    certify: Annotated[bool, Option("--certify", help="Also prove a lower bound, for a small network.")] = False,
    control: Annotated[bool, Option("--control", help="Also audit the same recipe, trained without a key.")] = False,
    surrogates: Annotated[
        list[str] | None, Option("--surrogate", help="A model for the transfer attacker. May repeat.")
    ] = None,
    fail_under: Annotated[
        float | None, Option(min=0, max=1, help="Exit with status 1 if any figure is below this fraction.")
    ] = None,
    unlabelled: Annotated[
        bool, Option("--unlabelled", help="DATA is images alone: take the model's predictions as labels.")
    ] = False,
    allow_chance: Annotated[bool, Option("--allow-chance", help="Go on if clean accuracy is near chance.")] = False,
    size: options.Size = None,
    key: options.KeyFile = None,
    seed: Annotated[int, Option(help="The attacks' seed.")] = 0,
    device: options.Device = None,
    ray: options.Ray = None,
    arch: options.ArchAgain = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Measure how much accuracy survives each attacker, for one model or several side by side."""
    from keyfold.data.inputs import check_outside, check_outside_images
    from keyfold.evaluation.efforts import attackers_named, effort_named
    from keyfold.evaluation.report import UNFINISHED, ReportFolder
    from keyfold.models.identity import digest_of
    from keyfold.support.checkpoints import discard_checkpoints
    from keyfold.support.devices import choose_device
    from keyfold.threats import budgeted

    settings: dict[str, Any] = {
        "attackers": None if attackers is None else attackers_named(attackers),
        "effort": effort_named(effort).name,
    }
    require(minutes is None or minutes > 0, f"--minutes must be above 0, not {minutes}")
    threat = threats and budgeted(threats)
    choose_device(device)
    (output := ReportFolder(out)).check()
    check_outside([out], [data, weights, *models, *(surrogates or ())])
    with kf.show_progress(), kf.cluster(ray, device):
        opened = [kf.open_model(spec, **options.given_for(kf.open_model, context)) for spec in models]
        distinct = len({one.name for one in opened}) == len(opened)
        named = {one.name if distinct else spec: one for spec, one in zip(models, opened, strict=True)}
        orders = {one.classes for one in opened if one.classes}
        require(len(orders) <= 1, "these models have different classes, so audit them one at a time")
        bundles = [one.model for one in opened if isinstance(one.model, kf.Classifier)]
        require(threat or bundles, "this model states no threat of its own: give one, such as --threat linf:8/255")
        keyed = any(bundle.layout.keyed for bundle in bundles)
        require(keyed or not control, "--control needs a keyed bundle, whose recipe it trains without a key")
        others = [kf.open_model(spec, size=size, device=device).model for spec in surrogates or ()]
        loaded = _load_for_each(named, data, size=size, unlabelled=unlabelled)
        for images in dict.fromkeys(loaded.values()):
            check_outside_images([out], data, images)

        def save(report: kf.Report) -> None:
            for one, model in zip(report.everyone, named.values(), strict=False):
                one.provenance.command = options.command_line(context)
                if not isinstance(model.model, kf.Classifier):
                    one.provenance.network = model.name
            report.save(out)

        with output.claim():
            (out / UNFINISHED).mkdir(mode=0o700, exist_ok=True)
            # Checkpoints are kept by command line, so that finishing this audit spares those of an interrupted one.
            kept = out / UNFINISHED / digest_of(models, data, threat, settings, limit, seed)
            given = options.given_for(kf.audit, context) | settings
            given.update(data=loaded, surrogates=others, on_report=save)
            by_name = {name: one.model for name, one in named.items()}
            report = kf.audit(by_name, threat=threat or None, checkpoints=kept, **given)
            save(report)
            discard_checkpoints(kept if any(other != kept for other in kept.parent.iterdir()) else kept.parent)
    show(report, out)
    if fail_under is not None:
        _enforce_fail_under(report.everyone[: len(named)], fail_under, settings["attackers"] or ())


def _load_for_each(named: dict[str, "Opened"], source: str, **options: Any) -> dict[str, "kf.Data"]:
    """Read `source` once for each preprocessing. A model that states none gets that of the first that does."""
    usual = next((one.preprocessing for one in named.values() if one.preprocessing), None)
    loaded: dict[str, kf.Data] = {}
    for preprocessing in dict.fromkeys(one.preprocessing or usual for one in named.values()):
        group = {name: one for name, one in named.items() if (one.preprocessing or usual) == preprocessing}
        loaded |= dict.fromkeys(group, load_for(list(group.values()), source, **options))
    return loaded


def load_for(opened: list["Opened"], source: str, *, size: int | None, unlabelled: bool) -> "kf.Data":
    """Read `source` as the models take it, leaving out of the test split what any of them was trained on."""
    import torch

    from keyfold.data import read_images
    from keyfold.evaluation.model_info import unlabelled_data

    preprocessing = next((one.preprocessing for one in opened if one.preprocessing), None)
    classes = next((one.classes for one in opened if one.classes), None)
    seen = [one.model.trained_on for one in opened if isinstance(one.model, kf.Classifier)]
    if unlabelled:
        paths, images = read_images([source], preprocessing, size=size)
        return replace(unlabelled_data(images, classes or (), preprocessing, tuple(map(str, paths))), name=source)
    read, trained_on = (kf.load_data, torch.cat(seen)) if seen else (kf.load_test, None)
    return read(source, size=size, preprocessing=preprocessing, classes=classes, trained_on=trained_on)


def show(report: "kf.Report", out: Path) -> None:
    """Print a report's table and findings."""
    from rich.console import Console

    tolerate_any_text()
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    console.print(report.table())
    notes = []
    for one in report.everyone:
        skipped = [
            f"{name} was not run: {why}." for name, why in one.not_run.items() if name in (*report.figures, "certified")
        ]
        notes += [(one.model, str(text)) for text in (*skipped, *one.findings)]
    for text in dict.fromkeys(text for _, text in notes):
        about = [model for model, same in notes if same == text]
        prefix = f"{', '.join(about)}: " if len(about) < len(report.everyone) else ""
        console.print(f"- {prefix}{text}", soft_wrap=True)
    console.print(f"Report: {out / 'report.html'}", soft_wrap=True)


def _enforce_fail_under(reports: list["kf.Report"], least: float, named: tuple[str, ...]) -> None:
    """Exit with status 1 if a figure is below `least` or missing.

    Every attacker that the user `named` must have run. If none was named, one of the two strongest must have.
    """
    for report in reports:
        strongest = ("white_box", "without_key")
        needed = named or (strongest if set(strongest) <= set(report.not_run) else ())
        if missing := [attacker for attacker in needed if attacker in report.not_run]:
            found = f"{' and '.join(missing)} did not run"
        elif report.lowest and report.lowest[1] < least:
            found = f"{report.lowest[0]} accuracy is {report.lowest[1]:.1%}"
        else:
            continue
        print(f"keyfold: {report.model} fails: {found}, and --fail-under asks for {least:.1%}", file=sys.stderr)
        raise Exit(1)
