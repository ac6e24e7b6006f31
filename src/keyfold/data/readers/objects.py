"""Data from Python: tensors, arrays, a `Split`, a `Dataset` or a `DataLoader`."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from keyfold.data.classes import number
from keyfold.data.dataset import Split
from keyfold.data.source import Encoded, Source
from keyfold.data.storage import Ints, batches, collect, join, wrap
from keyfold.imaging import pixels
from keyfold.support.errors import DataError
from keyfold.support.images import check_images, check_labels, shape_text
from keyfold.support.seeds import fork_rng

_KEYS = (("image", "img", "pixel_values"), ("label", "labels", "target"))


def _tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        array = np.asarray(value)
        if not array.dtype.isnative or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return wrap(array)
    except (TypeError, ValueError):
        raise DataError(f"images must be a tensor or an array of numbers, not {type(value).__name__}") from None


def as_images(value: Any) -> Tensor:
    """Return N×H×W, N×H×W×C or N×C×H×W images as checked N×C×H×W, uint8 or float32, copied only for a new dtype."""
    images = _tensor(value)
    if images.ndim == 3:
        images = images.unsqueeze(1)
    elif images.ndim == 4 and images.shape[3] in (1, 3, 4) and images.shape[1] > 4:
        images = images.permute(0, 3, 1, 2)
    if images.ndim == 4 and images.numel() and images.is_floating_point() and images.dtype != torch.float32:
        converted = join((batch.float() for batch in batches(images)), images.shape[1:], torch.float32, len(images))
        images = converted.to(images.device)
    return check_images(images)


def as_labels(value: Any, count: int) -> tuple[Ints, tuple[str, ...] | None]:
    """Return `count` labels, given as indices, names or one-hot rows, and the class names if there are any."""
    try:
        labels = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError):
        raise DataError("labels must be class indices or names, one an image") from None
    if labels.shape == (count, 1):
        labels = labels[:, 0]
    if labels.dtype.kind in "USO" and labels.shape == (count,):
        texts = [text.decode(errors="replace") if isinstance(text, bytes) else text for text in labels.tolist()]
        if all(isinstance(text, str) for text in texts):
            return number(texts)
    if labels.dtype.kind in "biuf":
        if labels.ndim == 2 and labels.size and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            labels = labels.argmax(1)
        if (np.abs(labels.astype(float)) < 2**31).all() and (labels % 1 == 0).all():
            labels = labels.astype(np.int64)
    return check_labels(labels, count).numpy(), None


def _source(images: Tensor | Encoded, labels: Any, names: tuple[str, ...] | None = None) -> Source:
    count = images.count if isinstance(images, Encoded) else len(images)
    indices, own = as_labels(labels, count)
    return Source(images, indices, np.zeros(count, np.int64), own or names, numbered=own is None)


def _pair(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        item = [next((item[key] for key in keys if key in item), None) for keys in _KEYS]
    if not isinstance(item, tuple | list) or len(item) < 2 or item[0] is None or item[1] is None:
        raise DataError("each item of a data set must be (image, label), or a dict with 'image' and 'label'")
    return item[0], item[1].tolist() if isinstance(item[1], Tensor | np.ndarray) else item[1]


def _class_names(dataset: Any) -> tuple[str, ...] | None:
    """Return the names that torchvision's data sets carry, unless a transform may have changed the labels."""
    while isinstance(dataset, Subset | DataLoader):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    if getattr(dataset, "target_transform", None) or not isinstance(names, list | tuple):
        return None
    return tuple(names) if names and all(isinstance(name, str) for name in names) else None


def _encode(pictures: Iterable[Any]) -> Encoded:
    """Keep Pillow images as uncompressed files, so that they are sized and decoded as files are."""
    ends = [0]

    def files() -> Iterator[bytes]:
        for picture in pictures:
            try:
                file = pixels.as_file(picture)
            except (pixels.Unreadable, OSError, ValueError, AttributeError) as error:
                raise DataError(f"cannot read item {len(ends) - 1} of the data set as an image: {error}") from None
            ends.append(ends[-1] + len(file))
            yield file

    content = collect(files())
    return Encoded(len(ends) - 1, lambda: (content[a:b].tobytes() for a, b in pairwise(ends)), "item {}".format)


def _gather(start: Any, rest: Iterable[Any], batched: bool) -> Tensor | Encoded:
    """Join Pillow images, or tensors and arrays, of which `start` is the first."""
    values = chain([start], rest)
    if isinstance(start, Image.Image):
        return _encode(values)
    parts = (as_images(value if batched else _tensor(value)[None]) for value in values)
    first = next(parts)

    def checked() -> Iterator[Tensor]:
        for part in chain([first], parts):
            if part.shape[1:] != first.shape[1:] or part.dtype != first.dtype:
                one, other = (f"{shape_text(x.shape[1:])} {x.dtype}" for x in (first, part))
                raise DataError(f"the data set's images differ ({one} and {other}); resize them in its transform")
            yield part

    return join(checked(), first.shape[1:], first.dtype)


def _read_dataset(dataset: Any) -> Source:
    """Go through a data set or loader once."""
    batched = isinstance(dataset, DataLoader) and dataset.batch_sampler is not None
    sized = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    indexed = sized and not isinstance(dataset, IterableDataset)
    labels: list[Any] = []

    def values() -> Iterator[Any]:
        for item in (dataset[row] for row in range(len(dataset))) if indexed else dataset:
            value, label = _pair(item)
            labels.extend(label if batched else [label])
            yield value

    # Loaders and augmentations draw from the global generators. A fixed seed gives the same images on every run.
    with fork_rng(0, torch.device("cpu")):
        rest = values()
        first = next(rest, None)
        if first is None:
            raise DataError("the data holds no images")
        batched_by_hand = not batched and getattr(first, "ndim", 0) == 4
        if batched_by_hand:
            batched, labels[:] = True, labels[0]
        images = _gather(first, rest, batched)
    return _source(images, labels, _class_names(dataset))


def read_object(value: Any) -> Source:
    """Read labelled images that the caller holds in memory or can iterate over."""
    if isinstance(value, Split):
        value = tuple(value)
    if isinstance(value, tuple | list) and len(value) == 2 and not _is_item(value[0]):
        images, labels = value
        if isinstance(images, tuple | list) and images and isinstance(images[0], Image.Image | Tensor | np.ndarray):
            return _source(_gather(images[0], images[1:], batched=False), labels)
        return _source(as_images(images), labels)
    if isinstance(value, Tensor | np.ndarray):
        raise DataError("images need labels: pass (images, labels)")
    if isinstance(value, Mapping | bytes) or not (isinstance(value, Iterable) or hasattr(value, "__getitem__")):
        raise DataError(f"data must be a path, (images, labels), a Dataset or a DataLoader, not {type(value).__name__}")
    return _read_dataset(value)


def _is_item(value: Any) -> bool:
    """Tell one (image, label) from a list of images."""
    if isinstance(value, tuple | list) and len(value) == 2:
        return not isinstance(value[1], Image.Image | list) and getattr(value[1], "ndim", 0) < 2
    return isinstance(value, Mapping)
