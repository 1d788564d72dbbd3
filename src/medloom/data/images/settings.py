"""Settings for preparing and augmenting 2D images."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from medloom.core.settings import Auto, Count, Positive, Settings, Share

Area = Annotated[float, Field(gt=0, le=1)]


class ImageSettings(Settings):
    size: Annotated[int, Field(ge=8, le=4096)] = 224
    """Side of the network's input."""
    fit: Literal["squash", "crop"] = "squash"
    """`squash` resizes the whole image to that square; `crop` keeps its shape and its middle."""
    resampling: Literal["bilinear", "bicubic"] = "bilinear"
    """How it is resized."""
    channels: Annotated[int, Field(ge=1, le=3)] | Auto = "auto"
    """1 for grey or 3 for colour; `auto` is 3 if `--init` or any training image has colour."""
    white: Count | Auto = "auto"
    """White in an image of more than 8 bits; `auto` fits the training images, as 4095 fits 12."""
    mean: tuple[float, ...] | Auto = "auto"
    """Of each channel, from 0 to 1; `auto` is that of `--init`, or else of the training images."""
    std: tuple[Positive, ...] | Auto = "auto"
    """Likewise."""

    @field_validator("channels")
    @classmethod
    def _grey_or_colour(cls, channels: int | Literal["auto"]) -> int | Literal["auto"]:
        if channels == 2:
            raise ValueError("an image has 1 channel or 3")
        return channels

    @field_validator("mean", "std")
    @classmethod
    def _one_a_channel(cls, values: tuple[float, ...] | Auto) -> tuple[float, ...] | Auto:
        if values != "auto" and len(values) not in (1, 3):
            raise ValueError("give one value, or three for red, green and blue")
        return values


class ViewSettings(Settings):
    """A random view of an image, in the order of its steps. The defaults change nothing."""

    area: tuple[Area, Area] = (1, 1)
    """Least and most share of the image in the crop."""
    aspect: Annotated[float, Field(ge=1)] = 4 / 3
    """Largest ratio of the crop's sides."""
    rotation_degrees: Annotated[float, Field(ge=0, le=180)] | Auto = 0.0
    """Largest rotation; `auto` is 180 for colour images, which seldom have an up, else 10."""
    flip: Share = 0
    """Chance of mirroring left and right."""
    jitter: Share = 0
    """Chance of the four changes below, in a random order."""
    brightness: Share = 0
    """Values are multiplied by 1 ± this."""
    contrast: Share = 0
    """Their distance from the image's mean is multiplied by 1 ± this."""
    saturation: Share = 0
    """Their distance from grey is multiplied by 1 ± this."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0
    """The hue moves by ± this share of a turn."""
    grey: Share = 0
    """Chance of losing all colour."""
    blur: tuple[Share, Share] = (0, 0)
    """Chance of a Gaussian blur, in the first view and in the second."""
    blur_kernel: Count = 3
    """Its side in pixels; odd."""
    blur_sigma: tuple[Positive, Positive] = (1, 2)
    """Its least and most standard deviation."""
    solarise: tuple[Share, Share] = (0, 0)
    """Chance of inverting the values above a half, in the first view and in the second."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.area[0] > self.area[1] or self.blur_sigma[0] > self.blur_sigma[1]:
            raise ValueError("area and blur_sigma give the least value first")
        if self.blur_kernel % 2 == 0:
            raise ValueError("blur_kernel must be odd")
        return self
