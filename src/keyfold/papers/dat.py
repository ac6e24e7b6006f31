"""The experiments of Kwon and Lee (2021). It gives no attack strengths, so they are chosen on validation data."""

from collections.abc import Iterator
from statistics import fmean

from torch import Tensor

from keyfold.attacks import PGD
from keyfold.data import Split
from keyfold.defence import Ensemble
from keyfold.papers.lab import Attacked, AttackSetup, Lab, member_logits, percent
from keyfold.papers.pictures import bars_picture, examples_picture
from keyfold.papers.published import DAT, FASHION, MNIST
from keyfold.papers.results import Figures, Picture, Published, Table, cells
from keyfold.papers.scales import DatScale
from keyfold.threats import parse_threat
from keyfold.training import Classifier, Diverse, Examples

NOTES = (
    "“Without” is the undefended target. “Baseline” trains it further on FGSM alone, with as many examples as DAT.",
    "The training examples are untargeted, like those that Figures 4 and 5 are measured with.",
    "The paper's bar charts print no values, so its figures here are those of its text, some of them only bounds. "
    "It says that DAT lowers the mean rate “by” 27.2 and 24.3%; only “to” agrees with its other figures.",
    "At the paper's scale, Adam's rate is 0.001 in place of the printed 0.1.",
)

_TRANSFERRED = "Undefended target, %"
_MAX_MIX = 1.0  # A batch holds at most as many adversarial examples as clean images.
# The strengths that are tried, in order.
_BUDGETS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5)
_OVERSHOOTS = (0.02, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_CONFIDENCES = (0, 5, 10, 12.5, 15, 17.5, 20, 25, 30, 40, 60)


def ladders(scale: DatScale) -> dict[str, dict[float, Examples]]:
    """Return each attack at rising strengths: its L∞ budget, its overshoot or its confidence."""
    deepfool = Examples(method="deepfool", threat="l2")
    cw, effort = Examples(method="cw", threat="l2"), {"steps": scale.cw_steps, "searches": scale.cw_searches}
    return {
        "FGSM": {size: Examples(method="fgsm", threat=f"linf:{size}") for size in _BUDGETS},
        "I-FGSM": {size: Examples(method="ifgsm", threat=f"linf:{size}") for size in _BUDGETS},
        "DeepFool": {size: deepfool.but(settings={"overshoot": size}) for size in _OVERSHOOTS},
        "C&W": {size: cw.but(settings=effort | {"confidence": size}) for size in _CONFIDENCES},
    }


def _setup(examples: Examples) -> AttackSetup:
    return AttackSetup(parse_threat(examples.threat or ""), examples.attack())


def _predict(model: Ensemble, images: Tensor) -> Tensor:
    return member_logits(model, images)[0].argmax(1)


def _error(model: Ensemble, made: Attacked) -> float:
    return percent(_predict(model, made.images) != made.labels)


def choose_strengths(
    lab: Lab, scale: DatScale, local: Ensemble, holdout: Ensemble, undefended: Ensemble
) -> tuple[dict[str, Examples], Table]:
    """Return each attack at the least strength that misleads the undefended target as often as the paper says."""
    goal = DAT[MNIST if lab.dataset == MNIST else FASHION].least_undefended
    val, chosen, rows = lab.data.val[: scale.tuning_images], {}, {}
    for name, ladder in ladders(scale).items():
        tried = {}
        with lab.stage(f"Choosing the strength of {name}"):
            for strength, examples in ladder.items():
                made = lab.attack(holdout, val, _setup(examples))
                tried[strength] = {
                    "Mean L2": float(made.sizes.mean()),
                    _TRANSFERRED: _error(undefended, made),
                    "Holdout, attacked, %": _error(holdout, made),
                }
                if tried[strength][_TRANSFERRED] >= goal:
                    break
            best = max(tried, key=lambda strength: tried[strength][_TRANSFERRED])  # The weakest, in a tie.
            chosen[name] = ladder[best].but(count=scale.count)
            local_error = _error(local, lab.attack(local, val, _setup(chosen[name])))
        rows[name] = {"Strength": best, **tried[best], "Local, attacked, %": local_error}
    return chosen, Table(
        name="Attack strengths",
        title="Chosen on the undefended target, then held fixed for training and for every test",
        sample=f"{len(val):,} validation images",
        rows=cells(rows, {}),
        note="Strength is the L∞ budget of FGSM and I-FGSM, the overshoot of DeepFool and the confidence of C&W. "
        f"It rises until the target misclassifies {goal}%; if none gets there, the most successful is taken.",
        percent=False,
    )


def _published_rates(dataset: str | None, attacks: list[str], *, failures: bool) -> Figures:
    if dataset not in DAT:
        return {}
    paper = DAT[dataset]
    rates = {(row, "Without"): Published(value=paper.least_undefended, bound="≥") for row in (*attacks, "Mean")}
    rates |= {(row, "DAT"): Published(value=paper.most_defended, bound="≤") for row in attacks}
    rates["Mean", "DAT"] = Published(value=paper.mean_defended)
    rates["Mean", "Baseline"] = Published(value=round(paper.mean_defended + paper.lead, 1), bound="≥")
    if failures:
        opposite = {"≥": "≤", "≤": "≥", "": ""}
        rates = {at: one.but(value=round(100 - one.value, 1), bound=opposite[one.bound]) for at, one in rates.items()}
    return {at: (one,) for at, one in rates.items()}


def _with_mean(rows: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    return rows | {"Mean": {column: fmean(row[column] for row in rows.values()) for column in rows["FGSM"]}}


def _success(lab: Lab, targets: dict[str, Classifier], made: dict[str, Attacked]) -> Iterator[Table | Picture]:
    rates = _with_mean({row: {name: _error(model, made[row]) for name, model in targets.items()} for row in made})
    failed = {row: {name: 100 - rate for name, rate in values.items()} for row, values in rates.items()}
    names = ("Figure 5", "Figure A2") if lab.dataset == FASHION else ("Figure 4", "Figure A1")
    for name, rows, what in zip(names, (rates, failed), ("success", "failure"), strict=True):
        table = Table(
            name=name,
            title=f"Attack {what} rate of examples transferred from the holdout model",
            sample=f"{len(made['FGSM'].labels):,} images an attack",
            rows=cells(rows, _published_rates(lab.dataset, list(made), failures=rows is failed)),
            note="The attacks are untargeted, and any wrong label is a success.",
        )
        yield table
        yield bars_picture(table)


def _accuracy(lab: Lab, models: dict[str, Classifier]) -> Table:
    images, labels = lab.data.test
    with lab.stage("Judging clean images"):
        row = {name: percent(_predict(model, images) == labels.cpu()) for name, model in models.items()}
    paper = DAT[lab.dataset].accuracies if lab.dataset in DAT else {}
    figures: Figures = {("Accuracy", name): (Published(value=value),) for name, value in paper.items()}
    rows = cells({"Accuracy": row}, figures)
    return Table(name="Figure 6", title="Accuracy on clean images", sample=f"{len(labels):,} images", rows=rows)


def _targeted(
    lab: Lab, holdout: Ensemble, targets: dict[str, Classifier], test: Split, chosen: dict[str, Examples]
) -> Table:
    rows = {}
    with lab.stage("Targeted attacks on the holdout model"):
        for row, examples in chosen.items():
            setup = _setup(examples)
            goal = lab.wrong_classes(test.labels)[:, 0] if setup.method.targeted else None
            images = lab.attack(holdout, test, setup, goal).images
            wanted = _predict(holdout, images) if goal is None else goal
            wrong = wanted != test.labels
            rows[row] = {name: percent((_predict(model, images) == wanted) & wrong) for name, model in targets.items()}
    return Table(
        name="Targeted attacks",
        title="Share of transferred examples that reach the attacker's class",
        sample=f"{len(test):,} images an attack",
        rows=cells(_with_mean(rows), {}),
        note="This is the paper's definition of success. Untargeted DeepFool's class is the holdout model's answer.",
    )


def _white_box(lab: Lab, targets: dict[str, Classifier], test: Split, like: Examples) -> Table:
    setup = AttackSetup(_setup(like).threat, PGD(steps=20), stop_early=True)
    with lab.stage("PGD on the targets"):
        row = {name: percent(lab.attack(model, test, setup).success) for name, model in targets.items()}
    return Table(
        name="White box",
        title="Attack success rate of an attacker who has the target's weights",
        sample=f"{len(test):,} images",
        rows=cells({f"PGD, {like.threat}": row}, {}),
        note="The paper makes no claim about this attacker. The budget is that of I-FGSM.",
    )


def experiments(lab: Lab, scale: DatScale) -> Iterator[Table | Picture]:
    """Yield the paper's figures, as tables and pictures, each as soon as it is finished."""
    local = lab.train("local model", scale.target.but(arch=scale.local))
    holdout = lab.train("holdout model", scale.target.but(arch=scale.holdout))
    targets = {"Without": lab.train("target", scale.target)}
    chosen, strengths = choose_strengths(lab, scale, local, holdout, targets["Without"])
    yield strengths
    mix = scale.repeats * scale.count * len(chosen) / (scale.further_epochs * len(lab.data.train))
    single = chosen["FGSM"].but(count=scale.count * len(chosen))
    for name, attacks in {"Baseline": (single,), "DAT": tuple(chosen.values())}.items():
        diverse = Diverse(attacks=attacks, mix=min(mix, _MAX_MIX))
        targets[name] = lab.train_further(f"{name} target", targets["Without"], local, diverse, scale.further_epochs)
    test = lab.test_images(scale.images)
    with lab.stage("Untargeted attacks on the holdout model"):
        made = {name: lab.attack(holdout, test, _setup(examples)) for name, examples in chosen.items()}
    yield from _success(lab, targets, made)
    yield _accuracy(lab, {"Local": local, "Holdout": holdout} | targets)
    with lab.stage("Attacks on the local model"):
        shown = {name: lab.attack(local, test[:3], _setup(examples)) for name, examples in chosen.items()}
    name = "Figure 3" if lab.dataset == FASHION else "Figure 2"
    yield examples_picture(name, "Examples made on a local model", shown, lab.data.classes)
    yield _targeted(lab, holdout, {"Holdout, attacked": holdout} | targets, test, chosen)
    yield _white_box(lab, targets, test, chosen["I-FGSM"])
