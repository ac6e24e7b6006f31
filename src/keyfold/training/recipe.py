"""A recipe is data: a layout of blocks, a source of examples, and how to optimise."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator
from torch import Tensor

from keyfold.attacks import Attack
from keyfold.attacks.catalogue import method_named
from keyfold.core.logits import Outputs
from keyfold.defence import Layout
from keyfold.defence.tone import tone_curve_suits
from keyfold.nets import Shape
from keyfold.support.errors import SettingError, no_such
from keyfold.support.spec import Spec
from keyfold.threats import Threats, budgeted, parse_threat
from keyfold.training.attack_steps import STEP_FROM_RANDOM

DEFAULT_THREAT = "linf:8/255"
AUTO = "auto"
"""As `arch`, it lets keyfold choose the network from the data."""

_RATES = {"muon": 0.01, "adam": 0.003, "sgd": 0.1}
# SGD adds its decay to the gradient, where momentum multiplies it. The others apply theirs to the weights.
_DECAYS = {"muon": 0.05, "adam": 0.05, "sgd": 5e-4}
# Shares of those rates. A low one keeps what a user's network knows, but cannot make it robust.
_OWN_NETWORK_RATE = 0.1
_PRETRAINED_RATE = (0.4, 0.7)  # From keyfold's ImageNet weights: without an attack, and with one.
# A photograph's random crop keeps this share of its area. Smaller photographs are shifted, as resampling blurs them.
_LEAST_CROP, _CROPPED_SIDE = 0.35, 64
_TONED_STEPS, _TONED_STEP = 2, 0.8  # On small images behind a tone curve, a second step gains half a point.
_TAIL = 1 / 12
# The share of a batch that is distorted: usually, and with crops or a tone curve, which would else hide faint images.
_DISTORTED = (1 / 8, 1 / 4)
# Behind a tone curve both shares cost robust accuracy, and a run of so many images sees enough of each with less.
_MANY_IMAGES, _SHORT_TAIL, _FEW_DISTORTED = 800_000, 1 / 32, 3 / 16
_TONED_DECAY = 4  # A built-in network behind a tone curve does best with this many times the usual decay.
# A small data set gets more epochs, until it has this many steps for every four `passes`.
_FEWEST_STEPS, MOST_EPOCHS = 600, 60
# On other images shifts cost accuracy, and pay only beyond so many epochs: without distortions, and with them.
_EPOCHS_WITHOUT_OVERFITTING = (4, 24)


def is_photograph(shape: Shape) -> bool:
    """Tell whether C×H×W images are treated as photographs: colour from 32 pixels a side, and grey from 64."""
    return min(shape[1:]) >= {3: 32, 1: 64}.get(shape[0], math.inf)


def usual_shift(shape: Shape) -> int:
    """Return the largest random shift, in pixels, that suits C×H×W images."""
    return min(shape[1:]) // (16 if is_photograph(shape) else 24)


class Clean(Spec):
    """Train on the images as they are."""

    kind: Literal["clean"] = "clean"


class Adversarial(Spec):
    """Train on examples made against the network itself, with `steps` of PGD a batch.

    With `warm`, each image starts from its perturbation of the last epoch. `step_size` is a share of the budget,
    which grows from 0 over the first share `ramp` of the run. `trades` above 0 is the β of the TRADES objective,
    whose attack climbs the KL divergence from the clean prediction. The share `tail` of the attacked images gets a
    larger budget, so that robustness fades beyond the threat and does not end at once. The share `interval` of the
    loss is its interval bound, which makes a model that can be proved robust.
    """

    kind: Literal["adversarial"] = "adversarial"
    steps: int | None = Field(default=1, ge=1, le=1000)
    warm: bool = True
    step_size: float | None = Field(default=1.0, gt=0)
    ramp: float = Field(default=0.15, ge=0, le=1)
    trades: float = Field(default=0.0, ge=0)
    tail: float | None = Field(default=0.0, ge=0, le=1)
    interval: float = Field(default=0.0, ge=0, le=1)


class Examples(Spec):
    """`count` examples from one attack. With no `threat` it takes the recipe's first; `"l2"` sets no budget.

    With `targeted`, each example aims at a random wrong class.
    """

    method: str
    count: int = Field(default=1000, ge=1)
    threat: str | None = None
    targeted: bool = False
    settings: dict[str, bool | int | float | str | None] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.attack()
        parse_threat(self.threat or DEFAULT_THREAT)
        return self

    def attack(self) -> Attack:
        """Return the attack, with its settings."""
        return method_named(self.method, self.settings)


class Diverse(Spec):
    """Diversity Adversarial Training (Kwon and Lee, 2021): train further on examples made against local models.

    `local` names a built-in network for each local model, or `None` for the recipe's own; they share each count.
    For `further` times the recipe's epochs, stored examples join each batch, as many as the share `mix` of it.
    """

    kind: Literal["diverse"] = "diverse"
    attacks: tuple[Examples, ...] = Field(
        min_length=1,
        default=(
            Examples(method="fgsm"),
            Examples(method="ifgsm"),
            Examples(method="deepfool", threat="l2", settings={"overshoot": 4.0}),
            Examples(method="cw", threat="l2", settings={"steps": 20, "searches": 3, "confidence": 12}),
        ),
    )
    local: tuple[str | None, ...] = Field(default=(None,), min_length=1, max_length=64)
    further: float = Field(default=0.4, gt=0, le=100)
    mix: float = Field(default=0.25, gt=0, le=4)


class Recipe(Spec):
    """How to train. A field left at `None` is set from the data, and the bundle records the outcome.

    A `strength` below 1 buys clean accuracy with robust accuracy, and one above scales the budgets in training.
    `passes` is the number of epochs on a large data set; a small one gets more. With `pretrained`, training starts
    from published ImageNet weights. `smoothing` is label smoothing, and `averaging` the share of the run over which
    weights are averaged.
    Augmentation: `shift` is the largest random shift in pixels, `flip` mirrors half the images, and a random `crop`
    keeps at least that share of the area. The share `distort` of each batch is turned, blurred, relit or noised.
    `transform` is your own function of one C×H×W image in [0, 1], which is applied first.
    After the networks are trained one by one, `joint_epochs` tunes them together through the aggregation.
    `outputs` records what a network of your own returns.
    """

    name: str = Field(default="custom", max_length=200)
    layout: Layout = Layout()
    examples: Annotated[Clean | Adversarial | Diverse, Field(discriminator="kind")] = Clean()
    threats: tuple[str, ...] = (DEFAULT_THREAT,)
    strength: float = Field(default=1.0, gt=0, le=2)
    arch: str = Field(default="compact", max_length=1000)
    pretrained: bool | None = None
    outputs: Outputs = "logits"
    passes: int = Field(default=4, ge=1)
    epochs: int | None = Field(default=None, ge=1)
    joint_epochs: int = Field(default=0, ge=0)
    batch_size: int | None = Field(default=None, ge=2)
    optimiser: Literal["muon", "adam", "sgd"] = "muon"
    learning_rate: float | None = Field(default=None, gt=0)
    weight_decay: float | None = Field(default=None, ge=0)
    schedule: Literal["triangle", "constant"] = "triangle"
    shift: int | None = Field(default=0, ge=0)
    flip: bool | None = False
    crop: float | None = Field(default=1.0, gt=0, le=1)
    distort: float | None = Field(default=0.0, ge=0, le=0.5)
    transform: Callable[[Tensor], Tensor] | None = Field(default=None, exclude=True)
    smoothing: float = Field(default=0.0, ge=0, lt=1)
    averaging: float = Field(default=0.0, ge=0, le=1)

    @field_validator("threats", mode="before")
    @classmethod
    def _spell(cls, threats: Threats) -> tuple[str, ...]:
        return tuple(map(str, budgeted(threats)))

    def settled(self, count: int, shape: Shape, *, built_in: bool = True) -> "Recipe":
        """Return the recipe with every `None` filled in, for `count` training images of C×H×W."""
        attacked, photographs = isinstance(self.examples, Adversarial), is_photograph(shape)
        usual = max(16, count // 256 * 16)
        usual = min(usual, max(32, count // 1024 * 16)) if self.pretrained else usual
        batch = min(count, self.batch_size or min(128, usual))
        enough = min(MOST_EPOCHS, math.ceil(_FEWEST_STEPS * self.passes / 4 / (count // batch)))
        epochs = self.epochs or max(self.passes, enough)
        share = _PRETRAINED_RATE[attacked] if self.pretrained else 1 if built_in or attacked else _OWN_NETWORK_RATE
        crop = self.crop or (_LEAST_CROP if photographs and min(shape[1:]) >= _CROPPED_SIDE else 1.0)
        suited = not self.pretrained and all(tone_curve_suits(parse_threat(threat)) for threat in self.threats)
        tone = suited if self.layout.tone is None else self.layout.tone
        sparing = tone and not photographs and epochs * count >= _MANY_IMAGES
        examples = self.examples
        if isinstance(examples, Adversarial):
            # A remembered perturbation can follow a shift or a flip, but no other change of geometry.
            warm = examples.warm and crop == 1 and self.transform is None
            tail = (_SHORT_TAIL if sparing else _TAIL * tone) if examples.tail is None else examples.tail
            steps = examples.steps or (_TONED_STEPS if tone and built_in and not photographs else 1)
            step_size = examples.step_size or (_TONED_STEP if steps > 1 else 1.0 if warm else STEP_FROM_RANDOM)
            examples = examples.but(warm=warm, tail=tail, steps=steps, step_size=step_size)
        long = epochs > _EPOCHS_WITHOUT_OVERFITTING[self.distort != 0]
        chosen = {
            "weight_decay": _DECAYS[self.optimiser] * (_TONED_DECAY if tone and built_in else 1),
            "distort": _FEW_DISTORTED if sparing else _DISTORTED[crop < 1 or tone],
            "shift": usual_shift(shape) if crop == 1 and (long or photographs) else 0,
            "flip": False,
        }
        return self.but(
            layout=self.layout.but(tone=tone),
            examples=examples,
            batch_size=batch,
            epochs=epochs,
            learning_rate=self.learning_rate or share * _RATES[self.optimiser],
            crop=crop,
            **{name: value for name, value in chosen.items() if getattr(self, name) is None},
        )


_FROM_THE_DATA: dict[str, Any] = {"arch": AUTO, "shift": None, "flip": None, "crop": None, "distort": None}
_PLANNED = _FROM_THE_DATA | {"smoothing": 0.1, "averaging": 0.15}
_FEW_STEPS = Adversarial(steps=None, step_size=None, tail=None)
_BOUNDED = Adversarial(ramp=0.33, interval=0.42)
_FOR_PROOFS = _FROM_THE_DATA | {
    "arch": "shallow",
    "averaging": 0.05,
    "learning_rate": 0.02,
    "weight_decay": 0.02,
    "distort": 0.1875,
}

RECIPES: dict[str, Recipe] = {
    recipe.name: recipe
    for recipe in (
        Recipe(name="plain", **_PLANNED),
        Recipe(name="kda", layout=Layout.kda(3)),
        Recipe(name="dat", examples=Diverse()),
        Recipe(name="pgd", examples=Adversarial(steps=7, warm=False, step_size=0.25), passes=8),
        Recipe(name="robust", layout=Layout(tone=None), examples=_FEW_STEPS, passes=16, **_PLANNED),
        Recipe(name="certified", layout=Layout(tone=None), examples=_BOUNDED, passes=20, **_FOR_PROOFS),
    )
}


def recipe_for(
    recipe: Recipe | str, *, channels: int | None = None, tone: bool | None = None, **changes: Any
) -> Recipe:
    """Return a recipe, or the one named, with `channels` keyed channels, a `tone` curve or none, and `changes`.

    An argument that is `None` changes nothing.
    """
    if not isinstance(recipe, Recipe):
        if recipe not in RECIPES:
            raise SettingError(no_such("recipe", recipe, RECIPES))
        recipe = RECIPES[recipe]
    recipe = recipe.but(**{name: value for name, value in changes.items() if value is not None})
    recipe = recipe if tone is None else recipe.but(layout=recipe.layout.but(tone=tone))
    return recipe if channels is None else recipe.but(layout=recipe.layout.but(channels=Layout.kda(channels).channels))
