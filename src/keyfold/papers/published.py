"""The figures that the papers give, and how to recognise the data sets that they use."""

from dataclasses import dataclass

from keyfold.data import Data
from keyfold.nets import Shape
from keyfold.papers.results import Figures, Published
from keyfold.support.images import to_float

MNIST, FASHION, CIFAR = "mnist", "fashion-mnist", "cifar10"
CARLINI, VGG, RESNET = "Carlini's network", "VGG16", "ResNet18"


@dataclass(frozen=True)
class Dataset:
    """A data set's title, and what identifies it: the mean test pixel in [0, 1], and the first test labels."""

    title: str
    shape: Shape
    brightness: float
    first_labels: tuple[int, ...]


DATASETS = {
    MNIST: Dataset("MNIST", (1, 28, 28), 0.1325, (7, 2, 1, 0, 4, 1, 4, 9)),
    FASHION: Dataset("Fashion-MNIST", (1, 28, 28), 0.2868, (9, 2, 1, 1, 6, 1, 4, 6)),
    CIFAR: Dataset("CIFAR-10", (3, 32, 32), 0.4765, (3, 8, 8, 0, 6, 6, 1, 6)),
}


def recognise(data: Data) -> str | None:
    """Return which of `DATASETS` this is, in any order or encoding. A part of one is none of them."""
    if (len(data.classes), len(data.test)) != (10, 10_000) or len(data.train) < 45_000:
        return None
    for name, known in DATASETS.items():
        if known.shape == data.preprocessing.shape and abs(to_float(data.test.images).mean() - known.brightness) < 5e-4:
            return name
    return None


_CW = ("Original", "C&W L2", "C&W L0", "C&W L∞")
_PIXELS = ("Original", "OnePixel, 1", "OnePixel, 3", "OnePixel, 5")
_VANILLA = ("Attacked vanilla", "Other vanilla")
_FIXED, _RANDOM = ("KDA 3", "KDA 6", "KDA 9"), ("KDA 3", "KDA 5", "KDA 7")
_STATISTICS = ("Median MSE", "Mean MSE")
_DISTORTED = ("PGD, to first success", *(f"{row}, on {model}" for model in ("vanilla", "KDA") for row in _PIXELS[1:]))

_HEADINGS = {
    "Table 1": (_CW, (*_VANILLA, *_FIXED)),
    "Table 2": (("Original", "PGD, to first success"), (*_VANILLA, *_RANDOM, "KDA 9")),
    "Table 3": (_PIXELS, _FIXED),
    "Table 4a": (_PIXELS, ("Vanilla",)),
    "Table 4b": (_PIXELS, _FIXED),
    "Table 5": (_CW, _RANDOM),
    "Table 6": (_PIXELS, _RANDOM),
    "Table 7a": (_CW[1:], _STATISTICS),
    "Table 7b": (_DISTORTED, _STATISTICS),
}

# Each table row by row, with a slash between rows.
_KDA = {
    (MNIST, CARLINI): {
        "Table 1": "1 .9 .5 .5 .5 / 100 6.69 4.69 4.81 4.02 / 100 14.2 7.27 7.51 6.78 / 99.99 4.77 2.73 2.28 2.08",
        "Table 5": ".6 .5 .6 / 5.06 4.77 4.44 / 7.77 7.3 7.12 / 3.41 3.12 2.77",
        "Table 7a": "5.28e-3 5.52e-3 / 1.56e-2 1.61e-2 / 1.24e-2 1.29e-2",
    },
    (FASHION, CARLINI): {
        "Table 1": "7.5 7.5 8.1 7.4 7.6 / 100 11.2 9.26 8.68 8.9 / 100 11.82 10.41 9.97 10 / 99.9 11.59 9.19 8.52 8.79",
        "Table 5": "8.2 8.2 8.1 / 9.4 9.1 8.84 / 10.58 10.52 10.27 / 9.33 9.09 8.83",
        "Table 7a": "2.30e-4 5.31e-4 / 4.35e-3 4.86e-3 / 4.43e-4 5.43e-4",
    },
    (CIFAR, CARLINI): {
        "Table 1": "21 20.6 21.2 19.6 19.5 / 100 25.09 22.42 21.3 21.04 / 100 30.71 24.58 23.52 23.03 /"
        "100 25.42 22.8 21.39 21.21",
        "Table 5": "21.2 20.5 19.9 / 22.92 21.22 21.1 / 27.82 25.46 24.33 / 24.57 22.33 21.86",
        "Table 7a": "7.80e-5 1.19e-4 / 2.48e-3 4.55e-3 / 1.73e-4 2.13e-4",
    },
    (CIFAR, VGG): {
        "Table 2": "10.7 11.7 11.6 9.9 9.5 9 / 16.1 15.2 14.25 12.16 11.75 11",
        "Table 3": "12.6 11.2 10.5 / 13.07 10.98 10.4 / 12.72 11.37 10.3 / 12.6 11.35 10.8",
        "Table 4a": "10.7 / 58.04 / 72.13 / 79.02",
        "Table 4b": "11 9.2 8.9 / 11 9.5 8.7 / 10.9 8.9 8.3 / 12.1 9.3 9.1",
        "Table 6": "11.7 9.5 9.3 / 11.3 9.6 9 / 11.5 9.8 8.9 / 12 10.6 9.4",
        "Table 7b": "9.99e-5 1.50e-4 / 5.86e-4 2.78e-3 / 1.37e-3 3.69e-3 / 2.02e-3 4.26e-3 /"
        "3.43e-4 2.25e-3 / 1.27e-3 3.64e-3 / 1.91e-3 4.28e-3",
    },
    (CIFAR, RESNET): {
        "Table 2": "9.5 10.6 11.7 9.3 8.8 8.1 / 17.9 14.9 14.7 11.29 10.67 9.7",
        "Table 3": "9.95 8.4 7.7 / 9.75 8.17 7.8 / 10 8.35 7.8 / 10.38 8.39 8.1",
        "Table 4a": "9.5 / 36.96 / 49.85 / 59.74",
        "Table 4b": "11.1 9.1 7.8 / 11.5 9 7.7 / 11.5 9.1 7.8 / 11.7 9.2 7.8",
        "Table 6": "11.1 9.7 8.8 / 11.1 9.2 8.9 / 11.4 9.6 8.8 / 10.9 9.8 9.1",
        "Table 7b": "1.00e-4 1.37e-4 / 5.25e-4 2.76e-3 / 1.24e-3 3.51e-3 / 1.86e-3 4.18e-3 /"
        "3.22e-4 2.42e-3 / 1.33e-3 3.61e-3 / 2.05e-3 4.33e-3",
    },
}


def kda_figures(table: str, dataset: str | None, networks: tuple[str, ...]) -> Figures:
    """Return what the KDA paper prints in `table` for each of its `networks`."""
    rows, columns = _HEADINGS[table]
    figures: Figures = {}
    for network in networks:
        if text := _KDA.get((dataset or "", network), {}).get(table):
            for row, line in zip(rows, text.split("/"), strict=True):
                for column, value in zip(columns, line.split(), strict=True):
                    earlier = figures.get((row, column), ())
                    figures[row, column] = (*earlier, Published(value=float(value), network=network))
    return figures


@dataclass(frozen=True)
class DatFigures:
    """What the DAT paper's prose gives, in percent: attack success rates, then accuracies on clean test images.

    `lead` is how far DAT's mean rate lies below the baseline's, at least.
    """

    least_undefended: float
    most_defended: float
    mean_defended: float
    lead: float
    accuracies: dict[str, float]


DAT = {
    MNIST: DatFigures(89.9, 32.9, 27.2, 44.8, {"Local": 99.43, "Holdout": 99.32, "Without": 99.26, "DAT": 98.7}),
    FASHION: DatFigures(85.9, 35.2, 24.3, 40.1, {"Local": 92.13, "Holdout": 92.21, "Without": 92.04, "DAT": 91.5}),
}
