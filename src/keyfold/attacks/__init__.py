"""The attacks. Each holds settings only; `keyfold.attack` runs one against a model."""

from keyfold.attacks.annealed import AnnealedPGD
from keyfold.attacks.apgd import APGD
from keyfold.attacks.base import Attack
from keyfold.attacks.carlini_wagner import CarliniWagner
from keyfold.attacks.deepfool import DeepFool
from keyfold.attacks.fab import FAB
from keyfold.attacks.fmn import FMN
from keyfold.attacks.hop_skip_jump import HopSkipJump
from keyfold.attacks.one_pixel import OnePixel
from keyfold.attacks.patch_pgd import PatchPGD
from keyfold.attacks.pgd import FGSM, IFGSM, PGD
from keyfold.attacks.random_search import PatchRS, SparseRS, Square
from keyfold.attacks.rays import RayS
from keyfold.attacks.sigma_zero import SigmaZero
from keyfold.attacks.spatial_grid import SpatialGrid

__all__ = [
    "APGD",
    "FAB",
    "FGSM",
    "FMN",
    "IFGSM",
    "PGD",
    "AnnealedPGD",
    "Attack",
    "CarliniWagner",
    "DeepFool",
    "HopSkipJump",
    "OnePixel",
    "PatchPGD",
    "PatchRS",
    "RayS",
    "SigmaZero",
    "SparseRS",
    "SpatialGrid",
    "Square",
]
