"""Settings that are plain data: checked when made, frozen, and stored as JSON."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from keyfold.core.errors import SettingError


class Spec(BaseModel):
    """Base of recipes and their parts. A wrong field raises `SettingError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise SettingError(f"{type(self).__name__}: {explain(error)}") from None

    def but(self, /, **changes: Any) -> Self:
        """Return a checked copy with some fields changed."""
        return type(self)(**(dict(self) | changes))


def explain(error: ValidationError) -> str:
    """Say in one line what is first wrong, without quoting the input."""
    first = error.errors(include_input=False)[0]
    where, what = ".".join(map(str, first["loc"]))[:80], first["msg"].removeprefix("Value error, ")[:300]
    return f"{where}: {what}" if where else what
