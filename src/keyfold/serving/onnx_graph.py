"""Converts a classifier to an ONNX graph, and runs one."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from keyfold.defence.layout import KeyedTransform
from keyfold.defence.transforms import Basis
from keyfold.models.onnx_models import open_session
from keyfold.support.errors import ModelError, needs_extra
from keyfold.training import Classifier

with needs_extra("onnx"):
    import onnx
    import onnxruntime  # noqa: F401  (if it is missing, fail before the slow export)
    from onnxscript import opset18 as op


class _Decision(nn.Module):
    """A classifier with a fixed graph, which returns its logits and its labels."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor | None, Tensor]:
        labels, scores = self.model.respond(images)
        return scores, labels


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


def convert(model: Classifier, example: Tensor, metadata: dict[str, str]) -> bytes:
    """Return the ONNX file of `model`, traced on the batch `example`."""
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
    assert program is not None
    graph: onnx.ModelProto = program.model_proto
    if not graph.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise ModelError(
            f"{model.architecture.name} cannot be exported for any batch size: its code must say x.shape[0], not len(x)"
        )
    for node in graph.graph.node:
        del node.metadata_props[:]  # Stack traces, with this machine's paths.
    onnx.helper.set_model_props(graph, metadata)
    content: bytes = graph.SerializeToString()
    return content


def run(content: bytes, batches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the logits and the labels that onnxruntime gives for the `batches`, joined."""
    session = open_session(content)
    outputs = [session.run(None, {"images": batch.numpy()}) for batch in batches]
    logits, labels = (torch.cat([torch.from_numpy(part) for part in parts]) for parts in zip(*outputs, strict=True))
    return logits, labels
