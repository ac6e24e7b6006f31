"""The attacks by name, and which of them can do what."""

from collections.abc import Callable, Mapping
from typing import Any

from keyfold import attacks
from keyfold.attacks.base import Attack
from keyfold.core.oracle import Access
from keyfold.support.errors import SettingError, did_you_mean, no_such, require
from keyfold.threats import Threat

METHODS: dict[str, type[Attack]] = {
    name.lower(): getattr(attacks, name) for name in attacks.__all__ if name != "Attack"
}

FIELDS = {name for kind in METHODS.values() for name in kind().settings}
"""The names of all attacks' settings."""


def default_method(threat: Threat) -> str:
    """Name the attack to run when the user names none."""
    preferred = ("fmn",) if threat.budget is None else ("patchpgd", "spatialgrid")
    return next((name for name in preferred if METHODS[name]().supports(threat)), "pgd")


def method_named(name: str, settings: Mapping[str, Any] | None = None) -> Attack:
    """Return the attack called `name`, in any case and with or without hyphens, with the given fields set."""
    plain = name.lower().replace("-", "").replace("_", "")
    kind = METHODS.get({"cw": "carliniwagner", "hsj": "hopskipjump"}.get(plain, plain))
    if kind is None:
        raise SettingError(no_such("attack", name, METHODS))
    known = kind().settings
    for setting in settings or {}:
        lack = f"{kind.__name__} has no setting '{setting}'{did_you_mean(setting, known)}"
        require(setting in known, f"{lack}; it has: {', '.join(known) or 'none'}")
    return kind(**(settings or {}))


def check_fit(method: Attack, threat: Threat, access: Access, *, targeted: bool) -> None:
    """Raise `SettingError`, naming the methods that would do, if `method` cannot do what is asked."""

    def demand(able: Callable[[Attack], bool], lack: str) -> None:
        if not able(method):
            others = {kind.__name__: kind() for kind in METHODS.values()}
            if access == Access.LABELS:
                del others["OnePixel"]
                others["OnePixel(labels_only=True)"] = attacks.OnePixel(labels_only=True)
            names = [name for name, other in others.items() if other.supports(threat) and able(other)]
            raise SettingError(f"{method.name} {lack}; in {threat.name} these can: {', '.join(names) or 'none'}")

    demand(lambda other: other.supports(threat), f"does not work in {threat.name}")
    demand(lambda other: other.minimal or threat.budget is not None, "cannot work without a budget")
    demand(lambda other: other.targeted or not targeted, "cannot aim at a target class")
    demand(
        lambda other: other.access <= access,
        f"needs {method.access.name.lower()}, and cannot work with this model's {access.name.lower()}",
    )
