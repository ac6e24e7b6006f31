"""Pictures like the papers'. None is made with a model's key, or from an attack on a keyed model."""

from matplotlib.axes import Axes
from torch import Tensor

from keyfold.defence import Channel, Key, SignFlips
from keyfold.evaluation.report.html import data_uri, styled
from keyfold.papers.lab import Attacked
from keyfold.papers.results import Picture, Table

_SHOWN = 3  # Images in a picture of examples.
# An image beside its keyed transform gives the mask away, so the picture's key is one that everybody knows.
_PUBLIC_KEY = Key(bytes(32))


def _show(axes: Axes, image: Tensor, title: str, brightest: float = 1.0) -> None:
    pixels = (image / brightest).clamp(0, 1).permute(1, 2, 0).numpy()
    axes.imshow(pixels if len(image) == 3 else pixels.mean(2), cmap="gray", vmin=0, vmax=1, interpolation="none")
    axes.set_title(title, fontsize=8)
    axes.set_axis_off()


def sign_flips_picture(images: Tensor) -> Picture:
    """Show the first of N×C×H×W images with signs flipped in each sub-band of its DCT, and what that changed."""
    image = images[:1]
    _, channels, height, width = image.shape
    with styled(7.5, 3.5) as figure:
        top, bottom = figure.subplots(2, 5)
        _show(top[0], image[0], "Original")
        _show(bottom[0], image.new_full((1, height, width), 0.9), "Sub-bands of the DCT")
        for column, (band, across, down) in enumerate((("V", 1, 3), ("H", 3, 1), ("D", 3, 3), ("L", 1, 1)), 1):
            bottom[0].text(across * width / 4, down * height / 4, band, ha="center", va="center", size=14)
            channel = Channel(scrambler=SignFlips(bands=band))
            flipped = channel.keyed_transform((channels, height, width), _PUBLIC_KEY, 0)(image)
            change = (flipped - image)[0].abs()
            _show(top[column], flipped[0], f"Flips in {band}" + (" (not used)" if band == "L" else ""))
            _show(bottom[column], change, f"Change, up to {change.max():.2f}", float(change.max()) or 1)
        return Picture(name="Figure 8", title="Sign flips, with a public key for show", uri=data_uri(figure))


def examples_picture(name: str, title: str, examples: dict[str, Attacked], classes: tuple[str, ...]) -> Picture:
    """Show a few images, and for each attack its examples and their changes, brightened."""
    first = next(iter(examples.values()))
    fewest = min(len(made.labels) for made in examples.values())
    count = min(_SHOWN, fewest)
    with styled(1.1 * (1 + 2 * len(examples)), 1.4 * count) as figure:
        for row, axes in enumerate(figure.subplots(count, 1 + 2 * len(examples), squeeze=False)):
            # An attack that targets several classes holds that many examples of each image in a row.
            index = row * (len(first.labels) // fewest)
            _show(axes[0], first.clean[index], classes[int(first.labels[index])][:16])
            for column, (attack, made) in enumerate(examples.items()):
                index = row * (len(made.labels) // fewest)
                change = (made.images[index] - made.clean[index]).abs()
                _show(axes[1 + 2 * column], made.images[index], attack.partition(",")[0])
                _show(axes[2 + 2 * column], change, f"up to {change.max():.2f}", float(change.max()) or 1)
        return Picture(name=name, title=f"{title}, each beside its change", uri=data_uri(figure))


def bars_picture(table: Table) -> Picture:
    """Draw a table of percentages as groups of bars, with a dash for each of the paper's figures."""
    columns = table.columns
    width = 0.8 / len(columns)
    with styled(7.5, 3) as figure:
        axes, dashes = figure.subplots(), []
        for index, column in enumerate(columns):
            places = [row + (index + 0.5) * width - 0.4 for row in range(len(table.rows))]
            cells = [row[column] for row in table.rows.values()]
            axes.bar(places, [cell.ours or 0 for cell in cells], width, label=column)
            dashes += [(place, one.value) for place, cell in zip(places, cells, strict=True) for one in cell.paper]
        if dashes:
            axes.plot(*zip(*dashes, strict=True), "_", color="black", markersize=18, label="Paper, or its bound")
        axes.set_xticks(range(len(table.rows)), list(table.rows))
        axes.set(ylim=(0, 100), ylabel="%")
        axes.grid(axis="x", visible=False)
        figure.legend(loc="outside upper center", ncols=len(columns) + 1)
        return Picture(name=table.name, title=table.title, uri=data_uri(figure))
