"""Near copies: images of one class that differ only by compression, resizing, faint noise or a little light.

Similar thumbnails give candidate pairs, which are then compared in more detail.
The limits below are in grey levels of 255.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, normalize, pad

from keyfold.data.storage import Ints, batches

_THUMBNAIL_SIDE, _DETAIL_SIDE, _COLOUR_SIDE = 8, 32, 4  # Sizes for finding pairs, comparing them, and their colour.
_LUMA = (0.299, 0.587, 0.114)  # JPEG's weights for brightness, which it preserves far better than colour.
_BLOCK, _NEIGHBOURS = 512, 3  # Images compared at once, and candidates kept for each.
_THUMBNAIL_DISTANCE = 0.12  # The largest L2 distance between the unit-length thumbnails of a candidate pair.

_MIN_CONTRAST = 0.5  # Flatter images are never near copies.
_MAX_GAIN, _MAX_SHIFT, _MAX_TINT = 1.33, 32.0, 12.0  # How far a copy's contrast, brightness and colour may differ.
_PEAK_ERROR = 14.0  # JPEG at quality 50 stays below this, and distinct MNIST digits stay above it.
_MEAN_ERROR = 0.15  # The largest RMS error, as a share of the image's contrast.
_FAINT, _STRONG = 2.0, 6.0  # A difference between neighbouring pixels gains weight from the first to the second.
_MIN_AGREEMENT = 0.6  # The least weighted mean of +1 where two such differences have one sign, and -1 where not.
_RIDGE = 1e-6  # Keeps the least-squares fit solvable.


def _shrink(images: Tensor, side: int) -> Tensor:
    """Return N×C×H×W images as grey levels on the CPU, with at most `side` pixels a side."""
    levels = images.detach().cpu().float() * 255 if images.is_floating_point() else images.cpu().float()
    return adaptive_avg_pool2d(levels, (min(side, images.shape[2]), min(side, images.shape[3])))


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == len(_LUMA):
        return (images * torch.tensor(_LUMA).view(-1, 1, 1)).sum(1, keepdim=True)
    return images.mean(1, keepdim=True)


def _centred(images: Tensor) -> Tensor:
    return images - images.mean((1, 2, 3), keepdim=True)


def _rms(images: Tensor) -> Tensor:
    return images.square().mean((1, 2, 3)).sqrt()


def _thumbnails(images: Tensor) -> Tensor:
    """Return a vector of length 1 for each image, which brightness and contrast do not change."""
    small = (_centred(_grey(_shrink(batch, _THUMBNAIL_SIDE))).flatten(1) for batch in batches(images))
    return torch.cat([normalize(batch) for batch in small])


def _similar_pairs(thumbnails: Tensor) -> Iterator[Tensor]:
    """Yield 2×M indices that pair each thumbnail with the nearest few before it, which is enough to link a group."""
    # Similar thumbnails lie close together along any axis, so each is compared with a window of the others only.
    axis = torch.linalg.eigh(thumbnails.T.cov().view(thumbnails.shape[1], -1)).eigenvectors[:, -1]
    positions, order = (thumbnails @ axis).sort(stable=True)
    ordered, least = thumbnails[order], 1 - _THUMBNAIL_DISTANCE**2 / 2
    for start in range(0, len(order), _BLOCK):
        first = int(torch.searchsorted(positions, positions[start] - _THUMBNAIL_DISTANCE))
        cosines = (ordered[start : start + _BLOCK] @ ordered[first : start + _BLOCK].T).tril_(start - first - 1)
        rows = (cosines.amax(1) > least).nonzero()[:, 0]
        best, columns = cosines[rows].topk(min(_NEIGHBOURS, cosines.shape[1]))
        close = best > least
        yield order[torch.stack([rows[:, None].expand_as(close)[close] + start, columns[close] + first])]


def _blur(images: Tensor) -> Tensor:
    return avg_pool2d(pad(images, (1, 1, 1, 1), "replicate"), 3, stride=1)


def _texture_agrees(one: Tensor, other: Tensor) -> Tensor:
    """Tell where two grey images slope the same way. Two noisy drawings of one shape do so at its edges only."""
    a, b = (torch.cat([image.diff(dim=2).flatten(1), image.diff(dim=3).flatten(1)], 1) for image in (one, other))
    weights = torch.minimum(a.abs(), b.abs()).clamp(_FAINT, _STRONG) - _FAINT
    return (weights * (a * b).sign()).sum(1) >= _MIN_AGREEMENT * weights.sum(1)


def _explains(original: Tensor, copy: Tensor) -> Tensor:
    """Tell where some change of light and sharpness turns a grey `original` into `copy`, but for fine noise."""
    blurred = _blur(original)
    terms = torch.cat([original, blurred, _blur(blurred), torch.ones_like(original)], 1).flatten(2).double()
    gram = terms @ terms.mT + _RIDGE * torch.eye(terms.shape[1])
    weights = torch.linalg.solve(gram, terms @ copy.flatten(2).mT.double())
    fitted = (weights.mT @ terms).float().view_as(copy).clamp(0, 255)
    error = _blur(copy - fitted)
    small = (error.abs().amax((1, 2, 3)) <= _PEAK_ERROR) & (_rms(error) <= _MEAN_ERROR * _rms(_centred(_blur(copy))))
    return small & _texture_agrees(fitted, copy)


def _are_copies(one: Tensor, other: Tensor) -> Tensor:
    """Compare two N×C×H×W batches, row by row."""
    one, other = _shrink(one, _DETAIL_SIDE), _shrink(other, _DETAIL_SIDE)
    grey, other_grey = _grey(one), _grey(other)
    contrasts = torch.stack([_rms(_centred(_blur(image))) for image in (grey, other_grey)])
    tint = adaptive_avg_pool2d((one - grey) - (other - other_grey), _COLOUR_SIDE)
    return (
        (contrasts.amin(0) >= _MIN_CONTRAST)
        & (contrasts.amax(0) <= _MAX_GAIN * contrasts.amin(0))
        & ((grey - other_grey).mean((1, 2, 3)).abs() <= _MAX_SHIFT)
        & (_rms(tint) <= _MAX_TINT)
        & (_explains(grey, other_grey) | _explains(other_grey, grey))
    )


def group_copies(images: Tensor, hashes: Ints, labels: Ints) -> Ints:
    """Return a number for each of N×C×H×W images that it shares with its copies: the smallest of their hashes."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # Working on the distinct images in hash order makes the result independent of the order of the files.
    by_label = np.argsort(labels, kind="stable")
    distinct, first = np.unique(hashes[by_label], return_index=True)
    rows = torch.from_numpy(by_label[first])
    classes = torch.from_numpy(labels)[rows]
    thumbnails, links = _thumbnails(images), [torch.zeros(2, 0, dtype=torch.long)]
    step = min(_BLOCK, len(next(batches(images))))
    for members in classes.argsort(stable=True).split(classes.unique(return_counts=True)[1].tolist()):
        for pairs in _similar_pairs(thumbnails[rows[members]]) if len(members) > 1 else ():
            for some in members[pairs].split(step, 1) if pairs.numel() else ():
                links.append(some[:, _are_copies(images[rows[some[0]]], images[rows[some[1]]])])
    starts, ends = torch.cat(links, 1).numpy()
    graph = coo_array((np.ones(len(starts), bool), (starts, ends)), shape=(len(rows), len(rows)))
    components = connected_components(graph, directed=False)[1]
    least = distinct[np.unique(components, return_index=True)[1]]
    groups: Ints = least[components][np.searchsorted(distinct, hashes)]
    return groups
