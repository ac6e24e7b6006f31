"""`keyfold attack`."""

import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

import keyfold as kf
from keyfold.cli import options
from keyfold.cli.audit import load_for
from keyfold.support.errors import require

if TYPE_CHECKING:
    from keyfold.evaluation.examples import ExampleRow

_METHODS = (
    "fgsm, ifgsm, pgd, apgd, annealed-pgd, deepfool, cw, fmn, fab, sigma-zero, patch-pgd, onepixel, square, sparse-rs, "
    "patch-rs, rays, hopskipjump or spatial-grid"
)


def _setting(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="The method's settings")


def attack(
    context: Context,
    model: options.ModelArgument,
    data: options.DataArgument,
    out: Annotated[Path, Option(help="The folder for the PNG files, attack.csv and attack.png.")] = Path("adv"),
    method: Annotated[str | None, Option(help=f"{_METHODS}. By default one that suits the threat.")] = None,
    threats: Annotated[
        list[str] | None, Option("--threat", help=f"{options.THREAT_HELP}; or a norm alone for the smallest change.")
    ] = None,
    target: Annotated[str | None, Option(help="The class to reach. By default any wrong one.")] = None,
    universal: Annotated[
        bool, Option("--universal", help="Make one patch for all images, as patch.png, and measure it on other images.")
    ] = False,
    limit: options.Limit = None,
    unlabelled: Annotated[bool, Option("--unlabelled", help="DATA is images alone, with no labels.")] = False,
    size: options.Size = None,
    key: options.KeyFile = None,
    seed: Annotated[int, Option(help="The attack's seed.")] = 0,
    device: options.Device = None,
    steps: Annotated[int | None, _setting("Steps, or OnePixel's generations.")] = None,
    step_size: Annotated[float | None, _setting("The length of a step.")] = None,
    restarts: Annotated[int | None, _setting("The total number of runs from random starts.")] = None,
    places: Annotated[int | None, _setting("At how many places PatchPGD tries its patch.")] = None,
    queries: Annotated[int | None, _setting("The most queries that an image may cost.")] = None,
    loss: Annotated[str | None, _setting("ce, margin or dlr.")] = None,
    momentum: Annotated[float | None, _setting("The share of PGD's past direction that is kept.")] = None,
    random_start: Annotated[bool | None, _setting("Start PGD at random.", "--random-start/--no-random-start")] = None,
    noise: Annotated[float | None, _setting("The deviation of the noise that AnnealedPGD starts with.")] = None,
    widening: Annotated[float | None, _setting("How many times the budget AnnealedPGD starts with.")] = None,
    candidates: Annotated[int | None, _setting("How many wrong classes APGD, FAB or DeepFool tries.")] = None,
    overshoot: Annotated[float | None, _setting("The share by which DeepFool stretches a step.")] = None,
    searches: Annotated[int | None, _setting("How many constants C&W tries.")] = None,
    confidence: Annotated[float | None, _setting("By how many logits a C&W example must win.")] = None,
    abort_early: Annotated[
        bool | None, _setting("End a C&W solve that stalls.", "--abort-early/--no-abort-early")
    ] = None,
    population: Annotated[int | None, _setting("OnePixel's population.")] = None,
    labels_only: Annotated[bool | None, _setting("Hide the scores from OnePixel.", "--labels-only")] = None,
    give_up: Annotated[bool | None, _setting("Stop early on hopeless images.", "--give-up/--no-give-up")] = None,
    arch: options.ArchAgain = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Make adversarial examples with one attack, and save them as PNG files."""
    from keyfold.attacks.catalogue import FIELDS, check_fit, default_method, method_named
    from keyfold.attacks.universal import Sticker
    from keyfold.core.oracle import Access
    from keyfold.data.inputs import check_outside, check_outside_images
    from keyfold.evaluation.examples import PATCH, PICTURE, TABLE, ExamplesFolder, apart_from_the_test, make_examples
    from keyfold.evaluation.model_info import audit_data, prepare_audit
    from keyfold.support.devices import choose_device
    from keyfold.threats import parse_threat

    choose_device(device)
    (output := ExamplesFolder(out)).check()
    check_outside([out], [data, model, weights])
    with kf.show_progress():
        opened = kf.open_model(model, key=key, weights=weights, arch=arch, mean=mean, std=std, size=size, device=device)
        own = opened.model.recipe.threats if isinstance(opened.model, kf.Classifier) else ()
        wanted = threats or own
        require(len(wanted) == 1, "an attack works in one threat: give --threat once, such as --threat linf:8/255")
        threat = parse_threat(wanted[0])
        settings = {name: value for name, value in context.params.items() if name in FIELDS and value is not None}
        chosen = method_named(method or default_method(threat), settings)
        if universal:
            require(
                not method and settings.keys() <= {"steps"}, "--universal takes no method, and no setting but --steps"
            )
            require(threat.name in Sticker.norms, f"--universal needs a threat such as patch:2%, not {threat}")
        check_fit(chosen, threat, Access.GRADIENTS, targeted=target is not None)
        loaded = load_for([opened], data, size=size, unlabelled=unlabelled)
        check_outside_images([out], data, loaded)
        fitted = audit_data(opened.model, loaded, unlabelled=unlabelled)
        if universal:
            made_on, fitted = apart_from_the_test(fitted)
        info = prepare_audit(opened.model, fitted, limit=limit, unlabelled=unlabelled, allow_chance=True, seed=seed)
        classes = info.data.classes
        threat.check_shape(info.data.test.images.shape[1:])
        goal = None if target is None else _class_index(target, classes)
        # Examples made with a key reveal something about the key.
        with output.claim(private=info.keyed):
            if universal:
                chosen = kf.universal_patch(opened.model, made_on, threat, target=goal, seed=seed, **settings)
                print(f"Made {out / PATCH} on {len(made_on):,} images. It is measured on others, once each.")
            examples = make_examples(opened.model, info.data.test, classes, threat, chosen, target=goal, seed=seed)
            output.replace(examples.files(loaded.preprocessing))
    names = dict.fromkeys([chosen.name, *(one.method for one in examples.outcomes)])
    print(f"{', then '.join(names)} in {threat}: {_summary(examples.outcomes)}")
    print(f"Results: {out / TABLE}, {out / PICTURE}")


def _class_index(name: str, classes: tuple[str, ...]) -> int:
    known = {str(index): index for index in range(len(classes))} | {name: index for index, name in enumerate(classes)}
    listed = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
    require(name in known, f"there is no class '{name}': give an index below {len(classes)}, or one of {listed}")
    return known[name]


def _summary(outcomes: list["ExampleRow"]) -> str:
    already = sum(one.success and not one.distance for one in outcomes)
    distances = [one.distance for one in outcomes if one.success and one.distance]
    before = sum(one.before == one.label for one in outcomes) / len(outcomes)
    after = sum(one.before == one.label == one.after for one in outcomes) / len(outcomes)
    return (
        f"succeeded on {len(distances)} of {len(outcomes) - already} images"
        + (f", at a median distance of {statistics.median(distances):.4g}" if distances else "")
        + f"; {already} more met the goal unchanged.\n"
        + f"Accuracy: {before:.1%} clean, {after:.1%} under this attack alone."
    )
