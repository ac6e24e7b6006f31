"""Each paper's settings: as published, and cut down for a laptop or for minutes on a GPU."""

from typing import Any, Self

from keyfold.defence.aggregation import AggregationName
from keyfold.nets import Shape
from keyfold.papers.published import CARLINI, RESNET, VGG
from keyfold.support.spec import Spec
from keyfold.training import Recipe

_GREY = (1, 28, 28)


def _describe(recipe: Recipe) -> str:
    rate = f" at {recipe.learning_rate:g}" if recipe.learning_rate else ""
    return f"{recipe.arch}, {recipe.epochs} epochs, {recipe.optimiser}{rate}, batches of {recipe.batch_size}"


class Family(Spec):
    """How to train the undefended networks and the channels that represent some of the KDA paper's `networks`."""

    networks: tuple[str, ...]
    vanilla: Recipe
    channel: Recipe
    threshold: float = 0.2
    """The filter's, as a share of the pixel range. The authors' is 1, in pixels that are standardised or span 1."""
    aggregation: AggregationName = "logits"

    def trained(self, **changes: Any) -> Self:
        """Return the same family, with `changes` to both recipes."""
        return self.but(vanilla=self.vanilla.but(**changes), channel=self.channel.but(**changes))


class Scale(Spec):
    """What both papers set: how many of the first test images are attacked, and the effort of C&W."""

    images: int = 1000
    cw_steps: int = 100
    cw_searches: int = 5

    def describe(self) -> dict[str, str]:
        """Return the settings in words, by name."""
        return {"Test images": f"{self.images:,}", "C&W": f"{self.cw_searches} searches of {self.cw_steps:,} steps"}

    def limited(self, images: int) -> Self:
        """Return the same settings for at most `images` test images."""
        return self.but(images=min(self.images, images))


class KdaScale(Scale):
    """KDA's settings. C&W attacks `carlini`, with `targets` classes an image; PGD and OnePixel attack `deep`.

    A figure for randomly chosen channels is the mean over `draws` choices, or `pixel_draws` under direct attack.
    With no `pixel_images`, OnePixel is left out.
    """

    carlini: Family
    deep: tuple[Family, ...]
    targets: int
    cw_step_size: float | None = None
    pixel_images: int = 1000
    population: int = 400
    generations: int = 10
    pixel_give_up: bool = False
    draws: int = 10
    pixel_draws: int = 10

    def describe(self) -> dict[str, str]:
        described = super().describe() | {"C&W targets an image": str(self.targets)}
        for family in (self.carlini, *self.deep):
            for network in family.networks:
                described[f"{network}, vanilla"] = _describe(family.vanilla)
                described[f"{network}, each channel"] = _describe(family.channel)
                described[f"{network}, the filter's threshold"] = f"{family.threshold:g}"
        described["Random choices of channels"] = str(self.draws)
        if self.deep and self.pixel_images:
            described["OnePixel images"] = f"{self.pixel_images:,}"
            early = ", stopping early on hopeless images" * self.pixel_give_up
            described["OnePixel"] = f"population {self.population}, {self.generations} generations{early}"
            described["Random choices of channels under OnePixel"] = str(self.pixel_draws)
        return described

    def limited(self, images: int) -> Self:
        return super().limited(images).but(pixel_images=min(self.pixel_images, images))

    def trained(self, **changes: Any) -> Self:
        """Return the same settings, with `changes` to every network's recipe, such as `epochs` or `arch`."""
        return self.but(carlini=self.carlini.trained(**changes), deep=[one.trained(**changes) for one in self.deep])


class DatScale(Scale):
    """The DAT paper's settings. `target` trains all three networks, and each attack makes `count` training examples.

    The attacks' strengths are chosen on `tuning_images` validation images. The target then trains for
    `further_epochs`, in which it sees each example about `repeats` times, as in the paper's 20 epochs.
    """

    target: Recipe
    local: str
    holdout: str
    count: int = 1000
    further_epochs: int = 20
    repeats: int = 20
    tuning_images: int = 1000

    def describe(self) -> dict[str, str]:
        return super().describe() | {
            "Target model": _describe(self.target),
            "Local and holdout models": f"{self.local} and {self.holdout}, trained alike",
            "Training examples": f"{self.count:,} from each attack",
            "Further training": f"{self.further_epochs} epochs, with each example up to {self.repeats} times",
            "Validation images for choosing strengths": f"{self.tuning_images:,}",
        }

    def trained(self, **changes: Any) -> Self:
        """Return the same settings, with `changes` to every network's recipe, such as `epochs` or `arch`."""
        return self.but(
            target=self.target.but(**changes),
            local=changes.get("arch", self.local),
            holdout=changes.get("arch", self.holdout),
            further_epochs=changes.get("epochs", self.further_epochs),
        )


def _published(arch: str, optimiser: str, rate: float, decay: float, epochs: int, batch: int = 128) -> Recipe:
    recipe = Recipe(arch=arch, epochs=epochs, batch_size=batch, weight_decay=decay, schedule="constant")
    return recipe.but(optimiser=optimiser, learning_rate=rate)


def kda_scales(shape: Shape) -> dict[str, KdaScale]:
    """Return the settings by scale. C×H×W images like MNIST's get its experiments, and all others CIFAR-10's."""
    grey = shape == _GREY
    arch = "carlini-mnist" if grey else "carlini-cifar"
    carlini = Family(
        networks=(CARLINI,),
        vanilla=_published(arch, "sgd", 1e-2, 1e-6, 50),
        channel=_published(arch, "adam", 1e-3, 1e-6, 100, 64),
        threshold=1.0,
    )
    vgg, resnet = _published("vgg16", "sgd", 1e-3, 5e-4, 100), _published("resnet18", "adam", 1e-3, 5e-4, 100)
    deep = (
        Family(networks=(VGG,), vanilla=vgg, channel=vgg, aggregation="probabilities"),
        Family(networks=(RESNET,), vanilla=resnet, channel=resnet),
    )
    paper = KdaScale(
        carlini=carlini, deep=() if grey else deep, targets=9, cw_steps=1000, cw_searches=9, cw_step_size=0.01
    )

    def shortened(family: Family, epochs: int, batch: int) -> Family:
        recipe = Recipe(arch=family.vanilla.arch, epochs=epochs, batch_size=batch)
        return family.but(vanilla=recipe, channel=recipe)

    small = shortened(carlini.trained(arch="tiny"), 5, 256)
    return {
        "laptop": KdaScale(
            carlini=small,
            deep=() if grey else (small.but(networks=(VGG, RESNET), threshold=0.2),),
            targets=1,
            pixel_images=128,
            population=96,
            generations=5,
            pixel_give_up=True,
            pixel_draws=1,
        ),
        "gpu": KdaScale(
            carlini=shortened(carlini, 8, 256),
            deep=tuple(shortened(family, 4, 512) for family in paper.deep),
            targets=3,
            pixel_images=0,
        ),
        "paper": paper,
    }


def dat_scales(shape: Shape) -> dict[str, DatScale]:
    """Return the settings by scale. C×H×W images unlike MNIST's get the appendix's CIFAR-10 network as the target."""
    grey = shape == _GREY
    local, holdout = ("carlini-mnist", "dat-holdout") if grey else ("carlini-cifar", "vgg16")
    # The paper prints a rate of 0.1, which belongs to SGD; Adam's usual rate is used instead.
    target = _published("dat-target", "adam", 1e-3, 0, 20) if grey else _published("dat-cifar", "sgd", 0.1, 1e-4, 200)
    paper = DatScale(target=target, local=local, holdout=holdout)
    laptop = paper.but(
        target=Recipe(arch="compact", epochs=4 if grey else 6, batch_size=128),
        holdout="tiny",
        further_epochs=2,
        cw_steps=25,
        cw_searches=4,
        tuning_images=200,
    )
    brief = Recipe(arch="dat-cifar", epochs=10, batch_size=512)
    gpu = paper if grey else paper.but(target=brief, further_epochs=4, tuning_images=500)
    return {"laptop": laptop, "gpu": gpu, "paper": paper}
