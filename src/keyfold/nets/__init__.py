"""The built-in networks. Each takes N×C×H×W images in [0, 1] and returns N×K logits."""

from keyfold.nets.catalogue import ARCHITECTURES, Architecture, architecture_for, build_network
from keyfold.nets.layers import Shape

__all__ = ["ARCHITECTURES", "Architecture", "Shape", "architecture_for", "build_network"]
