"""An ONNX file as a victim that answers queries and has no gradients."""

import hashlib
import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyfold.core.logits import as_logits
from keyfold.core.victim import QueryOnly, Response
from keyfold.data import Preprocessing
from keyfold.data.source import reading
from keyfold.models.network import Standardise, Statistics
from keyfold.nets.heads import blaming
from keyfold.support.errors import ModelError, needs_extra
from keyfold.support.images import shape_text, to_uint8

_INPUTS = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_BYTES = "tensor(uint8)"
_LAYERS = re.compile("Gemm|MatMul|Einsum|Conv|Pool|Reduce")
_SQUASHING = re.compile("Sigmoid|Softmax|Exp$")


def open_session(graph: Path | bytes) -> Any:
    """Return a quiet onnxruntime session on the CPU."""
    with needs_extra("onnx"):
        import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Its errors reach the user as exceptions.
    # Idle threads would spin on the cores that the attack needs between two queries.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _choose_outputs(arrays: dict[str, Any], count: int) -> dict[str, str]:
    """Name the outputs that hold the `labels` and the `scores`, going by a graph's results for `count` images."""
    arrays = {name: one for name, one in arrays.items() if isinstance(one, np.ndarray) and one.shape[:1] == (count,)}
    labels = next((name for name, one in arrays.items() if one.dtype.kind in "iub" and one.size == count), None)
    # A feature map has several long axes. Beside a decision, a single number may be a confidence, and is no score.
    sides = {name: [side for side in one.shape[1:] if side > 1] for name, one in arrays.items()}
    allowed = (1,) if labels else (0, 1)
    scores = [name for name, one in arrays.items() if one.dtype.kind == "f" and len(sides[name]) in allowed]
    # N×K comes first, then N×1, then shapes such as N×K×1×1, then N.
    best = min(scores, key=lambda name: (arrays[name].ndim != 2, not sides[name]), default=None)
    return {role: name for role, name in (("labels", labels), ("scores", best)) if name}


def _is_probability(graph: Any, output: str) -> bool:
    """Tell whether a sigmoid, softmax or exp lies between the last layer of `graph` and `output`."""
    wanted = {output}
    # ONNX lists a graph's nodes in the order in which they can run.
    for node in reversed(graph.node):
        if wanted.intersection(node.output) and node.op_type != "Shape" and not _LAYERS.search(node.op_type):
            if _SQUASHING.search(node.op_type):
                return True
            wanted.update(node.input)
    return False


class OnnxModel(QueryOnly):
    """Runs a graph under onnxruntime on the CPU, from N×C×H×W images in [0, 1] to labels and any scores.

    The graph takes N×C×H×W or N×H×W×C, as floats or uint8. Its first N×K output of floats is the scores. Its first
    output of N or N×1 integers, if it has one, is the decision, in which -1 is a rejection.
    """

    def __init__(self, path: Path, statistics: Statistics | None = None) -> None:
        super().__init__()
        self.path = path.resolve()
        self._graph: bytes | None = None
        self.standardise = Standardise(*statistics or ((0.0,), (1.0,)))
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in (*_INPUTS, _BYTES):
            found = ", ".join(f"{shape_text(given.shape)} {given.type}" for given in inputs)
            raise ModelError(f"{path} must take one batch of images, as floats or uint8, but takes {found}")
        self.input, self.input_type = inputs[0].name, inputs[0].type
        self.eight_bit = self.input_type == _BYTES
        if self.eight_bit and statistics:
            raise ModelError(f"{path} takes uint8 pixels, so mean and std do not apply")
        self.batch, *sides = (side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape)
        self.channels_last = sides[2] in (1, 3) and sides[0] not in (1, 3)
        self.sides = [sides[2], *sides[:2]] if self.channels_last else sides
        self._outputs: dict[str, str] = {}

    @cached_property
    def _session(self) -> Any:
        with reading(self.path, "an ONNX model", ModelError):
            return open_session(self._graph or self.path)

    def _with_weights(self) -> Any:
        """Return the graph as a protobuf message that holds the weights of its external-data files too."""
        with needs_extra("onnx"):
            import onnx

        with blaming(f"cannot read {self.path}"):
            return onnx.load_from_string(self._graph) if self._graph else onnx.load(self.path)

    @cached_property
    def _gives_probability(self) -> bool:
        """Whether a single score is a probability. Its values cannot tell, since a logit may lie in [0, 1] too."""
        return _is_probability(self._with_weights().graph, self._outputs["scores"])

    @cached_property
    def sha256(self) -> str:
        """A digest of the file, followed by its weights, which may lie in other files."""
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        for weight in self._with_weights().graph.initializer:
            digest.update(weight.raw_data)
        return digest.hexdigest()

    def extra_repr(self) -> str:
        """Name the graph by its content, since an audit tells models apart by their `repr` and tensors."""
        return f"sha256={self.sha256}"

    def __getstate__(self) -> dict[str, Any]:
        """A copy carries the whole graph, since a cluster's worker does not have the files."""
        with blaming(f"{self.path} cannot be sent to a cluster, which takes graphs of up to 2 GB"):
            carried = {"_graph": self._graph or self._with_weights().SerializeToString(), "sha256": self.sha256}
        return {name: value for name, value in vars(self).items() if name != "_session"} | carried

    def describe(self) -> tuple[Preprocessing | None, tuple[str, ...] | None]:
        """Return the preprocessing and class names in the file's metadata, or what the shape of its input tells."""
        metadata = self._session.get_modelmeta().custom_metadata_map
        with blaming(f"cannot read the input or metadata of {self.path}"):
            classes = json.loads(metadata["keyfold.classes"]) if "keyfold.classes" in metadata else None
            names = None if classes is None else tuple(map(str, classes))
            if "keyfold.preprocessing" in metadata:
                return Preprocessing.model_validate_json(metadata["keyfold.preprocessing"]), names
            channels, height, width = self.sides
            if channels and height and width:
                return Preprocessing(channels=channels, height=height, width=width, strict=True), names
        return None, names

    def _run(self, images: Tensor) -> dict[str, Tensor]:
        """Return the `labels` and `scores`, or the one of them that the graph has."""
        pixels = to_uint8(images.detach()) if self.eight_bit else self.standardise(images.detach())
        pixels = pixels.permute(0, 2, 3, 1) if self.channels_last else pixels
        array = np.ascontiguousarray(pixels.cpu().numpy(), _INPUTS.get(self.input_type))
        size = self.batch or len(array)
        # A graph that was traced at one batch size takes no other, so the last batch is padded.
        array = np.resize(array, (len(array) + -len(array) % size, *array.shape[1:])) if len(array) % size else array
        with blaming(f"{self.path} fails on images of {shape_text(images.shape[1:])} (C×H×W)"):
            feeds = [{self.input: part} for part in np.split(array, len(array) // size)]
            self._outputs = self._outputs or self._find_outputs(feeds[0])
            parts = [self._session.run(list(self._outputs.values()), feed) for feed in feeds]
            joined = [np.concatenate(output)[: len(images)] for output in zip(*parts, strict=True)]
        return {role: torch.from_numpy(one).to(images.device) for role, one in zip(self._outputs, joined, strict=True)}

    def _find_outputs(self, feed: dict[str, Any]) -> dict[str, str]:
        names = [output.name for output in self._session.get_outputs()]
        arrays = dict(zip(names, self._session.run(names, feed), strict=True))
        outputs = _choose_outputs(arrays, len(feed[self.input]))
        if not outputs:
            found = ", ".join(f"{name} of {shape_text(np.shape(one))}" for name, one in arrays.items())
            raise ModelError(f"{self.path} returns neither N×K scores nor N labels, but {found}")
        return outputs

    def respond(self, images: Tensor) -> Response:
        """Answer a query of N×C×H×W images in [0, 1]."""
        outputs = self._run(images)
        labels = outputs["labels"].flatten().long() if "labels" in outputs else None
        if labels is not None and "scores" not in outputs:
            return Response(labels, None)
        rows = outputs["scores"].reshape(len(images), -1)
        scores = as_logits(rows, "probabilities" if rows.shape[1] == 1 and self._gives_probability else "logits")
        return Response(scores.argmax(1) if labels is None else labels, scores)
