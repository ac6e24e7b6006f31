"""Errors that a user can cause. Each message names the cause and, where there is one, the fix."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class KeyfoldError(Exception):
    """Base of every error that bad input or a wrong setting can cause."""


class SettingError(KeyfoldError, ValueError):
    """An option has a value that cannot work."""


class DataError(KeyfoldError, ValueError):
    """Images or labels cannot be read, or do not suit the model."""


class ModelError(KeyfoldError):
    """A model cannot be opened, or cannot do what is asked of it."""


class BundleError(ModelError):
    """A saved model is damaged, or was written by a newer release."""


class Unprovable(ModelError):
    """A model cannot be given certified bounds."""


class SecretError(KeyfoldError):
    """A key is missing, damaged or wrong. The message never holds key material."""


class OutputError(KeyfoldError):
    """A result cannot be written without harming other work."""


def require(condition: object, message: str) -> None:
    """Raise `SettingError` with `message` unless `condition` holds."""
    if not condition:
        raise SettingError(message)


def first_line(error: object) -> str:
    """Return the start of another library's error, to quote as a cause."""
    return str(error).strip().partition("\n")[0][:300]


def did_you_mean(word: object, choices: Collection[str]) -> str:
    """Return the end of a message that suggests the choice spelt most like `word`, or nothing if none is near."""
    near = get_close_matches(word[:80].lower(), choices, 1) if isinstance(word, str) else []
    return f" (did you mean '{near[0]}'?)" if near else ""


def no_such(kind: str, name: object, choices: Collection[str]) -> str:
    """Return the message for a `name` that is none of the `choices`, such as those of the `kind` "recipe"."""
    return f"there is no {kind} '{name}'{did_you_mean(name, choices)}; choose from {', '.join(choices)}"


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the import of an optional library, so that its absence names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise KeyfoldError(
            f"this needs {error.name}, from keyfold's '{extra}' extra: pip install '.[{extra}]' in the checkout"
        ) from None
