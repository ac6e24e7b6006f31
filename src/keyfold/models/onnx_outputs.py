"""Which outputs of an ONNX graph are its decision and its scores."""

import re
from typing import Any

import numpy as np

_LAYERS = re.compile("Gemm|MatMul|Einsum|Conv|Pool|Reduce")
_SQUASHING = re.compile("Sigmoid|Softmax|Exp$")


def choose_outputs(arrays: dict[str, Any], count: int) -> dict[str, str]:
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


def is_probability(graph: Any, output: str) -> bool:
    """Tell whether a sigmoid, softmax or exp lies between the last layer of `graph` and `output`."""
    wanted = {output}
    # ONNX lists a graph's nodes in the order in which they can run.
    for node in reversed(graph.node):
        if wanted.intersection(node.output) and node.op_type != "Shape" and not _LAYERS.search(node.op_type):
            if _SQUASHING.search(node.op_type):
                return True
            wanted.update(node.input)
    return False
