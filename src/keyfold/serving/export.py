"""A classifier as a file that runs without keyfold. It is written only once it is checked to agree with the model."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from keyfold.defence import Custom
from keyfold.nets.heads import blaming
from keyfold.support.errors import ModelError, OutputError
from keyfold.support.files import PathLike, write_atomic
from keyfold.support.images import to_float, to_uint8
from keyfold.support.seeds import generator_for
from keyfold.training import Classifier

TOLERANCE = 1e-3
"""How far a logit may differ from PyTorch's, as a share of the image's largest logit, or of 1 if that is more."""

_LARGEST_FILE = 2**31 - 1  # The limit of a protobuf message.
_CHECKED_BATCHES = (1, 2, 5, 8)  # The batch sizes at which the file is compared with PyTorch.


def export_onnx(model: Classifier, path: PathLike, *, overwrite: bool = False) -> None:
    """Write `model` to a private ONNX file, which holds its weights and masks and so is as secret as its key.

    The graph takes `images`, float32 N×C×H×W in [0, 1] for any N. It returns `logits`, N×K, and `labels`, N integers
    with -1 for a rejection. A model that ONNX cannot express faithfully raises `ModelError`, and nothing is written.
    """
    from keyfold.serving import onnx_graph  # It needs the `onnx` extra.

    too_large = isinstance(model, Classifier) and sum(t.nbytes for t in model.state_dict().values()) > _LARGEST_FILE
    _check(model, {"it is over ONNX's limit of 2 GB": too_large})
    _export(model, Path(path), ".onnx", onnx_graph.convert, onnx_graph.run, overwrite=overwrite)


def export_program(model: Classifier, path: PathLike, *, overwrite: bool = False) -> None:
    """Write `model` to a private .pt2 file, which `torch.export.load(path).module()` runs. It is as secret as the key.

    The program takes float32 N×C×H×W in [0, 1] for any N, and returns N×K logits.
    """
    rejects = isinstance(model, Classifier) and model.layout.reject > 0
    _check(model, {"logits cannot show its rejections, as the labels of an .onnx file do": rejects})
    _export(model, Path(path), ".pt2", _program, _run_program, overwrite=overwrite)


def _program(model: Classifier, example: Tensor, metadata: dict[str, str]) -> bytes:
    program = torch.export.export(
        model.requires_grad_(False), (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    torch.export.save(program, file := io.BytesIO(), extra_files=metadata)
    return file.getvalue()


def _run_program(content: bytes, batches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    logits = torch.cat(list(map(torch.export.load(io.BytesIO(content)).module(), batches)))
    return logits, logits.argmax(1)


def _check(model: Classifier, own_obstacles: dict[str, bool]) -> None:
    if not isinstance(model, Classifier):
        raise ModelError(f"only a model from keyfold.train or keyfold.load is exported, not {type(model).__name__}")
    obstacles = {
        "it adds fresh noise to each query": model.layout.noise > 0,
        "it makes a fresh selection of networks for each query": model.randomised,
        "its custom filter is Python code": isinstance(model.layout.filter, Custom),
    }
    for obstacle, present in (obstacles | own_obstacles).items():
        if present:
            raise ModelError(f"this model cannot be exported faithfully, as {obstacle}: serve it instead")


def _export(
    model: Classifier,
    file: Path,
    suffix: str,
    convert: Callable[[Classifier, Tensor, dict[str, str]], bytes],
    run: Callable[[bytes, Sequence[Tensor]], tuple[Tensor, Tensor]],
    *,
    overwrite: bool,
) -> None:
    if file.exists() and not (overwrite and file.suffix.lower() == suffix):
        raise OutputError(f"{file} exists already: choose another name, or ask to overwrite it if it ends in {suffix}")
    reference = copy.deepcopy(model).cpu().eval()
    probes = _probes(reference)
    metadata = {
        "keyfold.classes": json.dumps(model.classes),
        "keyfold.preprocessing": model.preprocessing.model_dump_json(),
    }
    with blaming(f"{model.architecture.name} cannot be exported faithfully"), _quiet_exporter(), torch.no_grad():
        try:
            content = convert(reference, probes[:3], metadata)
        except RuntimeError as error:
            raise error.__cause__ or error from None  # The ONNX exporter's own message names only its stage.
        answers = run(content, probes.split(_CHECKED_BATCHES))
    _verify(*answers, reference, probes)
    write_atomic(file, content, private=True, replace=overwrite)


def _probes(model: Classifier) -> Tensor:
    """Return 8-bit images from smooth to pure noise, so that a filter takes each of its branches."""
    generator, (channels, *size) = generator_for(0), model.shape
    patterns = [
        F.interpolate(torch.rand(1, channels, side, side, generator=generator), size, mode="bilinear")
        for side in torch.linspace(1, max(size), sum(_CHECKED_BATCHES)).int().tolist()
    ]
    return to_float(to_uint8(torch.cat(patterns)))


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter's warnings concern only its internals, and its failures would print the graph."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


@torch.no_grad()
def _verify(logits: Tensor, labels: Tensor, model: Classifier, probes: Tensor) -> None:
    decided, expected = model.respond(probes)
    assert expected is not None
    tolerance = TOLERANCE * expected.abs().amax(1).clamp(min=1)
    first, second = expected.topk(2).values.unbind(1)
    # Rounding may settle a near tie either way.
    clear = (first - second > 2 * tolerance) & ((model.support(probes) - model.threshold).abs() > 2 * tolerance)
    close = logits.shape == expected.shape and ((logits - expected).abs() <= tolerance[:, None]).all()
    if not (close and torch.equal(labels[clear], decided[clear])):
        raise ModelError("this model cannot be exported faithfully, as the file's answers differ from its own")
