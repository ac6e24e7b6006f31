"""An ONNX file as a victim that answers queries and has no gradients."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyfold.core.errors import DataError, ModelError, needs_extra
from keyfold.core.images import shape_text, to_uint8
from keyfold.core.victim import Response, Victim, View, logits_of
from keyfold.data import Preprocessing
from keyfold.data.source import reading
from keyfold.models.network import Standardise, Statistics
from keyfold.nets.heads import blaming

_INPUTS = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_BYTES = "tensor(uint8)"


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


class OnnxModel(Victim):
    """Runs a graph under onnxruntime on the CPU, from N×C×H×W images in [0, 1] to labels and any scores.

    The graph takes N×C×H×W or N×H×W×C, as floats or uint8. Its first N×K output of floats is the scores. Its first
    output of N integers, if it has one, is the decision, in which -1 is a rejection.
    """

    def __init__(self, path: Path, statistics: Statistics | None = None) -> None:
        super().__init__()
        self.path = path.resolve()
        self.standardise = Standardise(*statistics or ((0.0,), (1.0,)))
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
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
        self.scores = next((out.name for out in outputs if out.type in _INPUTS and len(out.shape) != 1), None)
        self.labels = next((out.name for out in outputs if "tensor(int" in out.type and len(out.shape) == 1), None)
        if not (self.scores or self.labels):
            raise ModelError(f"{path} returns neither N×K scores nor N labels")

    @cached_property
    def _session(self) -> Any:
        try:
            with reading(self.path, "an ONNX model"):
                return open_session(self.path)
        except DataError as error:
            raise ModelError(str(error)) from None

    def extra_repr(self) -> str:
        """Name the graph by its content, since an audit tells models apart by their `repr` and tensors."""
        with self.path.open("rb") as file:
            return f"sha256={hashlib.file_digest(file, 'sha256').hexdigest()}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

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
                return Preprocessing(channels=channels, height=height, width=width), names
        return None, names

    def _run(self, images: Tensor, outputs: list[str]) -> list[Tensor]:
        pixels = to_uint8(images.detach()) if self.eight_bit else self.standardise(images.detach())
        pixels = pixels.permute(0, 2, 3, 1) if self.channels_last else pixels
        array = np.ascontiguousarray(pixels.cpu().numpy(), _INPUTS.get(self.input_type))
        size = self.batch or len(array)
        # A graph that was traced at one batch size takes no other, so the last batch is filled up.
        array = np.resize(array, (len(array) + -len(array) % size, *array.shape[1:])) if len(array) % size else array
        with blaming(f"{self.path} fails on images of {shape_text(images.shape[1:])} (C×H×W)"):
            parts = [self._session.run(outputs, {self.input: part}) for part in np.split(array, len(array) // size)]
            joined = [np.concatenate(output)[: len(images)] for output in zip(*parts, strict=True)]
        return [torch.from_numpy(output).to(images.device) for output in joined]

    def respond(self, images: Tensor) -> Response:
        """Answer a query of N×C×H×W images in [0, 1]."""
        names = [name for name in (self.labels, self.scores) if name]
        outputs = self._run(images, names)
        if not self.scores:
            return Response(outputs[0].long(), None)
        scores = logits_of(outputs[-1].float().reshape(len(images), -1), len(images))
        return Response(outputs[0].long() if self.labels else scores.argmax(1), scores)

    def forward(self, images: Tensor) -> Tensor:
        """Return the N×K scores, which carry no gradient."""
        scores = self.respond(images).scores
        if scores is None:
            raise ModelError(f"{self.path} returns labels and no scores")
        return scores

    def views(self) -> dict[str, View]:
        """Return no views: only the query and transfer attackers apply."""
        return {}
