"""Harden image classifiers against adversarial examples, and measure how much they withstand.

Images are N×C×H×W floats in [0, 1], or uint8. Start with `load_data`, `train`, `attack` and `audit`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keyfold import attacks as attacks
    from keyfold import defence as defence
    from keyfold import training as training
    from keyfold.attacks.run import AttackResult as AttackResult
    from keyfold.attacks.run import attack as attack
    from keyfold.attacks.stage import Stage as Stage
    from keyfold.core.victim import GradientPath as GradientPath
    from keyfold.core.victim import Response as Response
    from keyfold.core.victim import SurrogateFront as SurrogateFront
    from keyfold.core.victim import Victim as Victim
    from keyfold.data import Data as Data
    from keyfold.data import load_data as load_data
    from keyfold.data import load_test as load_test
    from keyfold.defence import Key as Key
    from keyfold.distributed import cluster as cluster
    from keyfold.evaluation.auditor import audit as audit
    from keyfold.evaluation.report import Report as Report
    from keyfold.models.architecture import open_architecture as open_architecture
    from keyfold.models.bundle import load as load
    from keyfold.models.bundle import save as save
    from keyfold.models.opening import open_model as open_model
    from keyfold.models.training import train as train
    from keyfold.support.errors import KeyfoldError as KeyfoldError
    from keyfold.support.images import REJECTED as REJECTED
    from keyfold.support.progress import show_progress as show_progress
    from keyfold.threats import L0 as L0
    from keyfold.threats import L2 as L2
    from keyfold.threats import Linf as Linf
    from keyfold.threats import Threat as Threat
    from keyfold.training import Classifier as Classifier
    from keyfold.training import Recipe as Recipe

__version__ = "0.3.0"

# Names are imported on first use, so that `keyfold --help` does not wait for PyTorch.
_HOMES = {
    "attacks.run": ("AttackResult", "attack"),
    "support.errors": ("KeyfoldError",),
    "support.images": ("REJECTED",),
    "support.progress": ("show_progress",),
    "threats": ("L0", "L2", "Linf", "Threat"),
    "core.victim": ("GradientPath", "Response", "SurrogateFront", "Victim"),
    "attacks.stage": ("Stage",),
    "data": ("Data", "load_data", "load_test"),
    "defence": ("Key",),
    "evaluation.auditor": ("audit",),
    "evaluation.report": ("Report",),
    "models.bundle": ("load", "save"),
    "models.architecture": ("open_architecture",),
    "models.opening": ("open_model",),
    "models.training": ("train",),
    "training": ("Classifier", "Recipe"),
    "distributed": ("cluster",),
}
_PACKAGES = ("attacks", "defence", "training")

if not TYPE_CHECKING:
    __all__ = [*_PACKAGES, *(name for names in _HOMES.values() for name in names)]

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"keyfold.{name}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"keyfold.{home}"), name)
        raise AttributeError(f"module 'keyfold' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
