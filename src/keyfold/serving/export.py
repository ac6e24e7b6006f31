"""A classifier as an ONNX file, which is written only once onnxruntime is checked to agree with PyTorch."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keyfold.defence import Custom
from keyfold.defence.layout import KeyedTransform
from keyfold.defence.transforms import Basis
from keyfold.models.onnx_models import open_session
from keyfold.support.errors import ModelError, OutputError, needs_extra
from keyfold.support.files import PathLike, write_atomic
from keyfold.support.images import to_float, to_uint8
from keyfold.support.seeds import generator_for
from keyfold.training import Classifier

with needs_extra("onnx"):
    import onnx
    import onnxruntime  # noqa: F401  (if it is missing, fail before the slow export)
    from onnxscript import opset18 as op

TOLERANCE = 1e-3
"""How far a logit may differ from PyTorch's, as a share of the image's largest logit, or of 1 if that is more."""

_LARGEST_FILE = 2**31 - 1  # The limit of a protobuf message.
_CHECKED_BATCHES = (1, 2, 5, 8)  # The batch sizes at which the file is compared with PyTorch.


class _Decision(nn.Module):
    """A classifier with a fixed graph, which returns its logits and its labels."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor | None, Tensor]:
        labels, scores = self.model.respond(images)
        return scores, labels


def export_onnx(model: Classifier, path: PathLike, *, overwrite: bool = False) -> None:
    """Write `model` to a private ONNX file, which holds its weights and masks and so is as secret as its key.

    The graph takes `images`, float32 N×C×H×W in [0, 1] for any N. It returns `logits`, N×K, and `labels`, N integers
    with -1 for a rejection. A model that ONNX cannot express faithfully raises `ModelError`, and nothing is written.
    """
    if not isinstance(model, Classifier):
        raise ModelError(f"only a model from keyfold.train or keyfold.load is exported, not {type(model).__name__}")
    obstacles = {
        "it adds fresh noise to each query": model.layout.noise > 0,
        "it makes a fresh selection of networks for each query": model.randomised,
        "its custom filter is Python code": isinstance(model.layout.filter, Custom),
        "it is over ONNX's limit of 2 GB": sum(t.nbytes for t in model.state_dict().values()) > _LARGEST_FILE,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ModelError(f"this model cannot be exported faithfully, as {obstacle}: serve it instead")
    file = Path(path)
    if file.exists() and not (overwrite and file.suffix.lower() == ".onnx"):
        raise OutputError(f"{file} exists already: choose another name, or ask to overwrite it if it is an .onnx file")
    reference = copy.deepcopy(model).cpu().eval()
    probes = _probes(reference)
    content = _convert(reference, probes[:3]).SerializeToString()
    _verify(content, reference, probes)
    write_atomic(file, content, private=True, replace=overwrite)


def _probes(model: Classifier) -> Tensor:
    """Return 8-bit images from smooth to pure noise, so that a filter takes each of its branches."""
    generator, (channels, *size) = generator_for(0), model.shape
    patterns = [
        F.interpolate(torch.rand(1, channels, side, side, generator=generator), size, mode="bilinear")
        for side in torch.linspace(1, max(size), sum(_CHECKED_BATCHES)).int().tolist()
    ]
    return to_float(to_uint8(torch.cat(patterns)))


def _with_plain_transforms(model: Classifier) -> Classifier:
    """Return a copy whose learnt transforms are plain matrices, as ONNX has no solver to compute them with."""
    plain = copy.deepcopy(model)
    for transform in [module for module in plain.modules() if isinstance(module, KeyedTransform)]:
        if list(transform.basis.parameters()):
            transform.basis = Basis(*(matrix.detach() for matrix in transform.basis.matrices()))
    return plain


def _logaddexp(first: Any, second: Any) -> Any:
    """The exporter's own version underflows to minus infinity for a class that a vote firmly rules out."""
    larger = op.Max(first, second)
    return op.Add(larger, op.Log(op.Add(op.Exp(op.Sub(first, larger)), op.Exp(op.Sub(second, larger)))))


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


def _convert(model: Classifier, example: Tensor) -> onnx.ModelProto:
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                _Decision(_with_plain_transforms(model)).eval(),
                (example,),
                input_names=["images"],
                output_names=["logits", "labels"],
                dynamic_shapes=({0: torch.export.Dim("N")},),
                opset_version=op.version,
                custom_translation_table={torch.ops.aten.logaddexp.default: _logaddexp},
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise ModelError(f"{model.architecture.name} cannot be exported faithfully: {cause}") from None
    assert program is not None
    graph: onnx.ModelProto = program.model_proto
    if not graph.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise ModelError(
            f"{model.architecture.name} cannot be exported for any batch size: its code must say x.shape[0], not len(x)"
        )
    for node in graph.graph.node:
        del node.metadata_props[:]  # Stack traces, with this machine's paths.
    described = {"classes": json.dumps(model.classes), "preprocessing": model.preprocessing.model_dump_json()}
    onnx.helper.set_model_props(graph, {f"keyfold.{name}": value for name, value in described.items()})
    return graph


@torch.no_grad()
def _verify(content: bytes, model: Classifier, probes: Tensor) -> None:
    try:
        session = open_session(content)
        outputs = [session.run(None, {"images": batch.numpy()}) for batch in probes.split(_CHECKED_BATCHES)]
    except Exception as error:  # onnxruntime's errors share no narrower base.
        cause = " ".join(str(error).split())[:300]
        raise ModelError(f"this model cannot be exported faithfully, as onnxruntime cannot run it: {cause}") from None
    logits, labels = (torch.cat([torch.from_numpy(part) for part in parts]) for parts in zip(*outputs, strict=True))
    decided, expected = model.respond(probes)
    assert expected is not None
    tolerance = TOLERANCE * expected.abs().amax(1).clamp(min=1)
    first, second = expected.topk(2).values.unbind(1)
    # Rounding may settle a near tie either way.
    clear = (first - second > 2 * tolerance) & ((model.support(probes) - model.threshold).abs() > 2 * tolerance)
    close = logits.shape == expected.shape and ((logits - expected).abs() <= tolerance[:, None]).all()
    if not (close and torch.equal(labels[clear], decided[clear])):
        raise ModelError("this model cannot be exported faithfully, as onnxruntime's answers differ from PyTorch's")
