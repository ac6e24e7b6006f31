"""Threats: what an attacker may do to an image. Each has its own file, and is listed in `THREATS`."""

from collections.abc import Sequence

from keyfold.support.errors import KeyfoldError, SettingError, require
from keyfold.threats.base import Radius, Threat
from keyfold.threats.l0 import L0
from keyfold.threats.l1 import L1
from keyfold.threats.l2 import L2
from keyfold.threats.linf import Linf
from keyfold.threats.norm import Norm
from keyfold.threats.patch import Patch
from keyfold.threats.spatial import Spatial

__all__ = [
    "L0",
    "L1",
    "L2",
    "THREATS",
    "Linf",
    "Norm",
    "Patch",
    "Radius",
    "Spatial",
    "Threat",
    "Threats",
    "budgeted",
    "parse_threat",
]

THREATS: dict[str, type[Threat]] = {kind.name: kind for kind in (Linf, L2, L1, L0, Patch, Spatial)}

_EXAMPLES = "linf:8/255, l2:0.5, l1:12, l0:3, patch:5, patch:2% or spatial:30,3"

Threats = Threat | str | Sequence[Threat | str]


def parse_threat(threat: str | Threat) -> Threat:
    """Read text such as `linf:8/255` or `spatial:30,3`, or a name alone for no budget. A `Threat` passes through."""
    if isinstance(threat, Threat):
        return threat
    name, colon, amount = (part.strip() for part in str(threat).lower().replace("∞", "inf").partition(":"))
    hint = f"write a threat as {_EXAMPLES}"
    require(name in THREATS, f"'{threat}' names no known norm or other threat ({', '.join(THREATS)}): {hint}")
    try:
        return THREATS[name].parse(amount) if colon else THREATS[name]()
    except KeyfoldError:
        raise
    except (ValueError, ArithmeticError):
        raise SettingError(f"'{amount}' is not a budget: {hint}") from None


def budgeted(threats: Threats) -> tuple[Threat, ...]:
    """Return one threat or several as a tuple without repeats. Each must have a budget."""
    listed = threats if isinstance(threats, Sequence) and not isinstance(threats, str) else [threats]
    parsed = tuple(dict.fromkeys(map(parse_threat, listed)))
    require(parsed, "at least one threat is needed, such as linf:8/255")
    for threat in parsed:
        require(threat.budget is not None, f"the threat '{threat}' needs a budget, as in {_EXAMPLES}")
    return parsed
