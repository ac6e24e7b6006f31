"""Harden image classifiers against adversarial examples, and measure how much they withstand.

Images are N×C×H×W floats in [0, 1], or uint8. Start with `load_data`, `train`, `attack` and `audit`.
"""

import ast
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keyfold import attacks as attacks
    from keyfold import defence as defence
    from keyfold import training as training
    from keyfold.attacks.base import Stage as Stage
    from keyfold.attacks.run import AttackResult as AttackResult
    from keyfold.attacks.run import attack as attack
    from keyfold.attacks.universal import universal_patch as universal_patch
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
    from keyfold.threats import L1 as L1
    from keyfold.threats import L2 as L2
    from keyfold.threats import Linf as Linf
    from keyfold.threats import Patch as Patch
    from keyfold.threats import Spatial as Spatial
    from keyfold.threats import Threat as Threat
    from keyfold.training import Classifier as Classifier
    from keyfold.training import Recipe as Recipe
    from keyfold.training.own_loop import AdversarialLoss as AdversarialLoss

__version__ = "0.4.0"

# The imports above are the public API. Each is read from this file and carried out on first use,
# so that `keyfold --help` does not wait for PyTorch.
if not TYPE_CHECKING:
    _imports = [node for node in ast.walk(ast.parse(__loader__.get_source(__name__))) if type(node) is ast.ImportFrom]
    _MODULES = {alias.asname: node.module for node in _imports for alias in node.names if alias.asname}
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'keyfold' has no attribute '{name}'")
        if _MODULES[name] == __name__:
            return importlib.import_module(f"keyfold.{name}")
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
