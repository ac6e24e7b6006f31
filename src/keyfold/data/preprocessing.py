"""How an image file becomes the pixels that a model sees."""

from pydantic import BaseModel, ConfigDict, PositiveInt


class Preprocessing(BaseModel):
    """The shape of a model's input. A bundle stores it, so that every command decodes files alike."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    channels: PositiveInt
    height: PositiveInt
    width: PositiveInt

    @property
    def shape(self) -> tuple[int, int, int]:
        """C×H×W of one image."""
        return self.channels, self.height, self.width
