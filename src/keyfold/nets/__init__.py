"""The built-in networks. Each takes N×C×H×W images in [0, 1] and returns N×K logits."""

from keyfold.nets.catalogue import ARCHITECTURES, Architecture, Shape, architecture_for, build_network

__all__ = ["ARCHITECTURES", "Architecture", "Shape", "architecture_for", "build_network"]
