"""The HTTP messages between `keyfold serve` and its client."""

import os
import re

from pydantic import BaseModel, Field

from keyfold.data import Preprocessing
from keyfold.support.errors import require

PREDICT = "/v1/predict"
METADATA = "/v1/metadata"

PIXELS = "application/vnd.keyfold.pixels"
"""The media type of N×C×H×W bytes in the model's own shape, which it sees with no resizing or cropping."""

TOKEN_VARIABLE = "KEYFOLD_TOKEN"


class Metadata(BaseModel):
    """What a client needs to send queries. It tells nothing of the key, the weights or the recipe."""

    model: str = Field(description="Changes whenever the model may have changed.", max_length=200)
    classes: tuple[str, ...] = Field(min_length=2)
    preprocessing: Preprocessing
    scores: bool = Field(description="Whether predictions include scores.")
    randomised: bool = Field(description="Whether one image may get different answers.")
    max_images: int = Field(description="The most images in a request.", ge=1)
    max_bytes: int = Field(description="The largest body of a request.", ge=1)
    max_pixels: int = Field(description="The most pixels in all image files of a request.", ge=1)
    rate_limit: float = Field(description="Images a second for each client, or 0 for no limit.", ge=0)


class Prediction(BaseModel):
    """The decision on one image."""

    label: str | None = Field(description="The class's name, or null for a rejection.")
    index: int | None = Field(description="The class's place in the metadata's list, or null for a rejection.", ge=0)
    rejected: bool
    scores: list[float] | None = Field(default=None, description="A logit for each class, only with --scores.")


class Predictions(BaseModel):
    """One prediction for each image, in the order of the request."""

    model: str = Field(description="As in the metadata.")
    predictions: list[Prediction]


class Problem(BaseModel):
    """Why a request was refused."""

    detail: str


def checked_token(token: str | None = None) -> str | None:
    """Return `token`, or else the one in `$KEYFOLD_TOKEN`, if there is one. No error shows it."""
    token = (os.environ.get(TOKEN_VARIABLE, "") if token is None else token).strip()
    require(re.fullmatch(r"[!-~]*", token), f"the token (${TOKEN_VARIABLE}) must be printable ASCII without spaces")
    return token or None
