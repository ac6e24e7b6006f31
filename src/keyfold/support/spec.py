"""Settings that are plain data: checked when made, frozen, and stored as JSON."""

import re
from collections.abc import Collection
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from keyfold.support.errors import SettingError, did_you_mean


class Spec(BaseModel):
    """Base of recipes and their parts. A wrong field raises `SettingError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise SettingError(f"{type(self).__name__}: {explain(error, type(self).model_fields)}") from None

    def but(self, /, **changes: Any) -> Self:
        """Return a checked copy with some fields changed."""
        return type(self)(**(dict(self) | changes))


def explain(error: ValidationError, fields: Collection[str] = ()) -> str:
    """Say in one line what is first wrong, without quoting the input. Suggest a near choice, or one of `fields`."""
    # A misspelt field is also a missing one, and only the first of these errors can suggest the spelling.
    first = min(error.errors(), key=lambda one: one["type"] == "missing")
    where, what = ".".join(map(str, first["loc"]))[:80], first["msg"].removeprefix("Value error, ")[:300]
    if first["type"] == "extra_forbidden":
        what += did_you_mean(first["loc"][-1], fields)
    elif first["type"] in ("literal_error", "union_tag_invalid"):
        context = first["ctx"]
        choices = re.findall("'(.*?)'", context.get("expected") or context["expected_tags"])
        what += did_you_mean(context.get("tag", first["input"]), choices)
    return f"{where}: {what}" if where else what
