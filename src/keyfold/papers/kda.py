"""The experiments of Taran et al. (2020), each with the control that the paper lacks: as many networks, and no key."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from keyfold.attacks import IFGSM, PGD, CarliniWagner, OnePixel
from keyfold.data import Split
from keyfold.defence import Channel, Ensemble, Layout, Outliers
from keyfold.papers.lab import Attacked, AttackSetup, Lab, member_logits, percent
from keyfold.papers.pictures import examples_picture, sign_flips_picture
from keyfold.papers.published import kda_figures
from keyfold.papers.results import Picture, Rows, Table, cells
from keyfold.papers.scales import Family, KdaScale
from keyfold.threats import L0, L2, Linf
from keyfold.training import Classifier

NOTES = (
    "“No key” is the control: as many networks, with the same filter and training, and no sign flips.",
    "The 3- and 6-channel models are the first members of the 9-channel one, which trains each channel on its own.",
    "C&W keeps pixels in range by projection, where the original changes variables.",
)

# The paper's numbers of channels: in all, in a fixed choice, and in a random choice.
_CHANNELS = 9
_FIXED, _RANDOM = (3, 6, 9), (3, 5, 7)
_PIXELS = {f"OnePixel, {count}": count for count in (1, 3, 5)}
_TO_FIRST_SUCCESS = "PGD, to first success"

Subset = Sequence[int]


@dataclass(frozen=True)
class Column:
    """A model in a table: the mean over one or more choices, `subsets`, of the networks of `model`."""

    model: Classifier
    subsets: Sequence[Subset] = ((0,),)


def submodel(model: Ensemble, subset: Subset) -> Ensemble:
    """Return the model made of the networks in `subset` only. It shares their weights and their masks."""
    layout = model.layout.but(channels=(Channel(),) * len(subset))
    chosen = Ensemble(layout, model.shape, model.class_count, [model.members[index] for index in subset])
    return chosen.to(model.threshold.device).eval()


def errors(columns: dict[str, Column], images: Tensor, labels: Tensor) -> dict[str, float]:
    """Return each column's error on N images, in percent. Every network runs once."""
    logits = {model: member_logits(model, images) for model in {column.model for column in columns.values()}}

    def error(model: Classifier, subset: Subset) -> float:
        chosen = logits[model][list(subset)]
        return percent(model.aggregation(chosen, torch.full_like(chosen[..., :1], 1 / len(subset))).argmax(1) != labels)

    return {name: fmean(error(column.model, subset) for subset in column.subsets) for name, column in columns.items()}


@dataclass
class _Experiments:
    """The tables of one family of networks. Its models are trained when a table first needs them."""

    lab: Lab
    scale: KdaScale
    family: Family
    made: dict[str, Attacked] = field(default_factory=dict)

    def _ensemble(self, role: str, *, keyed: bool) -> Classifier:
        layout = Layout.kda(
            _CHANNELS, filter=Outliers(threshold=self.family.threshold), aggregation=self.family.aggregation
        )
        return self.lab.train(role, self.family.channel.but(layout=layout if keyed else layout.unkeyed()))

    @cached_property
    def vanillas(self) -> dict[str, Column]:
        roles = ("Attacked vanilla", "Other vanilla")
        return {role: Column(self.lab.train(role.lower(), self.family.vanilla)) for role in roles}

    @cached_property
    def ensembles(self) -> dict[str, Classifier]:
        return {"KDA": self._ensemble("KDA model", keyed=True), "No key": self._ensemble("control", keyed=False)}

    def columns(self, sizes: Sequence[int], draws: int | None = None) -> dict[str, Column]:
        """Return KDA and its control at each size: the first channels, or `draws` choices that the key makes."""
        choices = [self.lab.key.derive("choice", draw).permutation(_CHANNELS).tolist() for draw in range(draws or 0)]
        orders = choices or [list(range(_CHANNELS))]
        return {
            f"{name} {size}": Column(model, [order[:size] for order in orders])
            for size in sizes
            for name, model in self.ensembles.items()
        }

    def table(self, name: str, title: str, sample: str, rows: Rows, note: str = "") -> Table:
        networks = self.family.networks
        figures = kda_figures(name, self.lab.dataset, networks)
        return Table(
            name=f"{name}, {networks[0]}" if len(self.scale.deep) > 1 and self.family in self.scale.deep else name,
            title=title,
            sample=f"{sample}; the network is {self.family.vanilla.arch}, and the paper has {' / '.join(networks)}",
            rows=cells(rows, figures),
            note=note,
            percent=not name.startswith("Table 7"),
        )

    def on_vanilla(self, row: str, split: Split, setup: AttackSetup, target: Tensor | None = None) -> Attacked:
        model = self.vanillas["Attacked vanilla"].model
        with self.lab.stage(f"{row} on the vanilla model"):
            return self.lab.attack(model, split, setup, target)

    def transferred(self, columns: dict[str, Column], test: Split, examples: dict[str, Attacked]) -> Rows:
        with self.lab.stage("Judging transferred examples"):
            attacked = {row: errors(columns, made.images, made.labels) for row, made in examples.items()}
            return {"Original": errors(columns, *test)} | attacked

    def full_budget(self, test: Split) -> dict[str, Attacked]:
        budget, text = (0.1, "0.1") if test.images.shape[1] == 1 else (8 / 255, "8/255")
        row = f"PGD, full budget of {text}"
        return {row: self.on_vanilla(row, test, AttackSetup(Linf(budget), PGD(steps=20, momentum=0.9)))}

    def carlini_wagner(self) -> Iterator[Table | Picture]:
        lab, scale, test = self.lab, self.scale, self.lab.test_images(self.scale.images)
        count = min(scale.targets, len(lab.data.classes) - 1)
        repeated = Split(*(part.repeat_interleave(count, 0) for part in test))
        targets = lab.wrong_classes(test.labels, count).flatten()
        method = CarliniWagner(scale.cw_steps, scale.cw_searches, step_size=scale.cw_step_size)
        for row, threat in {"C&W L2": L2(), "C&W L0": L0(), "C&W L∞": Linf()}.items():
            self.made[row] = self.on_vanilla(row, repeated, AttackSetup(threat, method), targets)
        examples = self.made | self.full_budget(test)
        sample = f"{len(test):,} images, {len(repeated):,} targeted examples a norm"
        title = "Error under examples transferred from a vanilla model"
        rows = self.transferred(self.vanillas | self.columns(_FIXED), test, examples)
        note = "C&W stops as soon as it crosses the boundary. The last row, not in the paper, spends a whole budget."
        yield self.table("Table 1", title, sample, rows, note)
        rows = self.transferred(self.columns(_RANDOM, scale.draws), test, self.made)
        yield self.table("Table 5", f"{title}, with channels chosen at random", sample, rows)
        yield self.distortions("Table 7a")
        yield examples_picture("Figure 11", "Examples made on the vanilla model", examples, lab.data.classes)

    def projected_gradient(self) -> Table:
        test = self.lab.test_images(self.scale.images)
        setup = AttackSetup(Linf(0.5), IFGSM(steps=100, step_size=0.01), stop_early=True)
        first = {_TO_FIRST_SUCCESS: self.on_vanilla(_TO_FIRST_SUCCESS, test, setup)}
        self.made |= first
        columns = self.vanillas | self.columns((*_RANDOM, _CHANNELS), self.scale.draws)
        title = "Error under PGD transferred from a vanilla model, with channels chosen at random"
        rows = self.transferred(columns, test, first | self.full_budget(test))
        note = "The paper's PGD takes steps of 0.01 until the first success. The last row is not in the paper."
        return self.table("Table 2", title, f"{len(test):,} images", rows, note)

    def _pixel_setup(self, count: int, *, labels_only: bool = False, stop_early: bool = True) -> AttackSetup:
        scale = self.scale
        method = OnePixel(scale.population, scale.generations, labels_only=labels_only, give_up=scale.pixel_give_up)
        return AttackSetup(L0(count), method, stop_early)

    def attack_each(self, column: Column, test: Split, setup: AttackSetup) -> list[Attacked]:
        return [self.lab.attack(submodel(column.model, subset), test, setup) for subset in column.subsets]

    def direct_attack(self, name: str, title: str, columns: dict[str, Column], *, labels_only: bool) -> Table:
        test = self.lab.test_images(self.scale.pixel_images)
        rows = {"Original": errors(columns, *test)}
        with self.lab.stage(f"OnePixel for {name}"):
            for row, count in _PIXELS.items():
                setup = self._pixel_setup(count, labels_only=labels_only)
                results = {heading: self.attack_each(column, test, setup) for heading, column in columns.items()}
                rows[row] = {heading: fmean(percent(one.success) for one in runs) for heading, runs in results.items()}
                if not labels_only:
                    self.made[f"{row}, on vanilla"] = results["Vanilla"][0]
        note = "The paper shows the vanilla model's scores to the attacker, but only KDA's labels."
        return self.table(name, title, f"{len(test):,} images", rows, note)

    def other_key(self) -> Table:
        test, attacker = self.lab.test_images(self.scale.pixel_images), self._ensemble("attacker's KDA", keyed=True)
        rows = {"Original": errors(self.columns(_FIXED), *test)}
        with self.lab.stage("OnePixel for Table 3"):
            for row, count in _PIXELS.items():
                rows[row] = {}
                for size in _FIXED:
                    setup = self._pixel_setup(count, stop_early=False)
                    made = self.made[f"{row}, on KDA"] = self.lab.attack(submodel(attacker, range(size)), test, setup)
                    rows[row] |= errors(self.columns([size]), made.images, made.labels)
        title = "Error under OnePixel transferred from a KDA model of the same size with another key"
        return self.table("Table 3", title, f"{len(test):,} images", rows)

    def one_pixel(self) -> Iterator[Table]:
        alone = {"Vanilla": self.vanillas["Attacked vanilla"], "Filter alone": Column(self.ensembles["No key"])}
        columns, title = alone | self.columns(_FIXED), "Error under direct OnePixel attack"
        yield self.direct_attack("Table 4a", f"{title} that reads scores", columns, labels_only=False)
        yield self.direct_attack("Table 4b", f"{title} that reads labels", columns, labels_only=True)
        columns = self.columns(_RANDOM, self.scale.pixel_draws)
        title += " that reads labels, with channels chosen at random"
        yield self.direct_attack("Table 6", title, columns, labels_only=True)
        yield self.other_key()

    def distortions(self, name: str) -> Table:
        rows = {}
        for row, made in self.made.items():
            sizes = made.sizes[made.sizes > 0]
            measures = {"MSE": sizes.square() / made.images[0].numel(), "L2": sizes}
            rows[row] = {
                f"{statistic} {measure}": float(summary(values)) if len(values) else None
                for measure, values in measures.items()
                for statistic, summary in (("Median", torch.median), ("Mean", torch.mean))
            }
        note = "The paper heads its figures “L2 norm”, but their size fits only a mean squared error (MSE)."
        return self.table(name, "Distortion", "the images that each attack changed", rows, note)


def experiments(lab: Lab, scale: KdaScale) -> Iterator[Table | Picture]:
    """Yield the paper's tables and pictures, each as soon as it is finished."""
    yield from _Experiments(lab, scale, scale.carlini).carlini_wagner()
    yield sign_flips_picture(lab.test_images(1).images)
    for family in scale.deep:
        deep = _Experiments(lab, scale, family)
        yield deep.projected_gradient()
        yield from deep.one_pixel() if scale.pixel_images else ()
        yield deep.distortions("Table 7b")
