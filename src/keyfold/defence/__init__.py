"""Key-based Diversified Aggregation (Taran et al., 2020). Each block is a small value that a bundle stores."""

from keyfold.defence.ensemble import Ensemble
from keyfold.defence.filters import Autoencoder, Custom, LocalMean, Median, NoFilter, Outliers
from keyfold.defence.key import Key
from keyfold.defence.layout import Channel, Layout, Selection
from keyfold.defence.scramblers import Noise, Permutation, Sampling, SecretBands, SignFlips
from keyfold.defence.transforms import DCT, DFT, DWT, Identity, Learnable, Projection

__all__ = [
    "DCT",
    "DFT",
    "DWT",
    "Autoencoder",
    "Channel",
    "Custom",
    "Ensemble",
    "Identity",
    "Key",
    "Layout",
    "Learnable",
    "LocalMean",
    "Median",
    "NoFilter",
    "Noise",
    "Outliers",
    "Permutation",
    "Projection",
    "Sampling",
    "SecretBands",
    "Selection",
    "SignFlips",
]
