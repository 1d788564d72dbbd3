"""Settings for finding, preparing and augmenting scans."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from medloom.core.errors import UserError
from medloom.core.settings import (
    Auto,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Resume,
    Settings,
    Spacing,
    check,
    unflatten,
)
from medloom.data.cases import modality_name
from medloom.data.splits import parse_fold
from medloom.io.files import PathLike, absolute
from medloom.io.volume import RAS, is_orientation

Role = Literal[
    "image",
    "mask",
    "label",
    "text",
    "findings",
    "impression",
    "patient",
    "split",
    "modality",
    "case",
]


class DataSettings(Settings):
    sources: Annotated[tuple[str, ...], Resume.PATH] = ()
    """Folders or tables; `--data` sets them."""
    columns: dict[Role, str] = Field(default_factory=dict)
    """A table's own name for a column, such as `patient: subject_code`."""
    findings: tuple[str, ...] | Auto = "auto"
    """A table's 0/1 columns to learn. `auto` is all of them, where there is no `label`."""
    modality: str = "auto"
    """Modality of scans whose source names none. `auto` tells CT by its Hounsfield units."""
    modalities: dict[str, str] = Field(default_factory=dict)
    """The modality that a source's own word stands for, such as `LGE: mr`."""
    orientation: str = RAS
    """Where the axes of volumes are turned to point, such as `ASR`. The model keeps it."""
    train_cases: Count | None = None
    """Train on only this many cases. A smaller choice lies within every larger one."""
    train_share: Annotated[float, Field(gt=0, le=1)] = 1
    """Train on only this share of the patients, with every class among them. Shares are nested."""
    share_seed: Annotated[int, Field(ge=0)] = 0
    """Which patients that is."""
    fold: str | None = None
    """`K/N` validates on part K of N of the patients outside `test`, and trains on the others."""

    @field_validator("fold", mode="before")
    @classmethod
    def _check_fold(cls, fold: object) -> str | None:
        if fold is None:
            return None
        number, count = parse_fold(str(fold))
        return f"{number}/{count}"

    @model_validator(mode="after")
    def _check_orientation(self) -> Self:
        if not is_orientation(self.orientation):
            raise ValueError("orientation needs a letter each of R or L, A or P, and S or I")
        return self


class IntensityWindow(Settings):
    """Fixed intensities, as for CT: clip to `low`..`high`, subtract `mean`, divide by `std`."""

    low: float
    """Lowest value kept."""
    high: float
    """Highest value kept."""
    mean: float
    """The value that becomes 0."""
    std: Positive
    """The difference that becomes 1."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        return self


class ModalitySettings(Settings):
    spacing_mm: Spacing | Auto = "auto"
    """Voxel size along the patient's right, front and top; `auto` is the median scan's."""
    intensity: IntensityWindow | Literal["zscore", "clipped", "auto"] = "auto"
    """`zscore` standardises each scan, `clipped` after SAT's clipping. `auto` fits CT a window."""


class PreprocessingSettings(Settings):
    modalities: Annotated[dict[str, ModalitySettings], Resume.FITTED] = Field(default_factory=dict)
    """Spacing and normalisation by modality (`ct`, `mr`, `pet`, ...)."""
    spacing_mm: Spacing | None = None
    """One spacing for every modality, in place of those above."""
    intensity: Literal["zscore", "clipped"] | None = None
    """One normalisation for every modality that is left to `auto` above."""
    max_voxels: Count | None = None
    """An `auto` spacing grows until the median scan has no more voxels than this."""
    trim: bool = True
    """Cut off the empty border: zeros, or for a window whatever lies below it."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in self.modalities:
            if name != modality_name(name):
                raise ValueError(f"write the modality {name} as {modality_name(name)}")
        return self


class AugmentSettings(Settings):
    flip: tuple[Fraction, Fraction, Fraction] = (0, 0, 0)
    """Chance of mirroring left-right, back-front and bottom-top."""
    warp: Fraction = 0
    """Chance of a random rotation and zoom."""
    rotation_degrees: Annotated[float, Field(ge=0, le=30)] = 15
    """Largest rotation about each axis. It is bounded so that left stays on the left."""
    zoom: Annotated[float, Field(ge=0, le=1)] = 0.15
    """Each axis is stretched or shrunk by a factor of up to 1 + this."""
    intensity: Fraction = 0
    """Chance of each of the four changes below, for each channel."""
    scale: Fraction = 0.1
    """Values are multiplied by 1 ± this."""
    shift: NonNegative = 0.1
    """Values are moved by ± this."""
    gamma: NonNegative = 0
    """Contrast is bent by an exponent of up to 1 + this, or its inverse."""
    noise: NonNegative = 0
    """Largest standard deviation of added Gaussian noise."""

    def flip_by_axis(self, orientation: str) -> list[float]:
        """Those chances, for the axes of a volume that is turned so."""
        return [self.flip["RASLPI".index(letter) % 3] for letter in orientation]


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
    mean: Annotated[tuple[float, ...] | Auto, Resume.FITTED] = "auto"
    """Of each channel, from 0 to 1; `auto` is that of `--init`, or else of the training images."""
    std: Annotated[tuple[Positive, ...] | Auto, Resume.FITTED] = "auto"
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
    flip: Fraction = 0
    """Chance of mirroring left and right."""
    jitter: Fraction = 0
    """Chance of the four changes below, in a random order."""
    brightness: Fraction = 0
    """Values are multiplied by 1 ± this."""
    contrast: Fraction = 0
    """Their distance from the image's mean is multiplied by 1 ± this."""
    saturation: Fraction = 0
    """Their distance from grey is multiplied by 1 ± this."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0
    """The hue moves by ± this share of a turn."""
    grey: Fraction = 0
    """Chance of losing all colour."""
    blur: tuple[Fraction, Fraction] = (0, 0)
    """Chance of a Gaussian blur, in the first view and in the second."""
    blur_kernel: Count = 3
    """Its side in pixels; odd."""
    blur_sigma: tuple[Positive, Positive] = (1, 2)
    """Its least and most standard deviation."""
    solarise: tuple[Fraction, Fraction] = (0, 0)
    """Chance of inverting the values above a half, in the first view and in the second."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.area[0] > self.area[1] or self.blur_sigma[0] > self.blur_sigma[1]:
            raise ValueError("area and blur_sigma give the least value first")
        if self.blur_kernel % 2 == 0:
            raise ValueError("blur_kernel must be odd")
        return self


class _DataOnly(Settings):
    data: DataSettings


def as_sources(data: PathLike | Sequence[PathLike]) -> tuple[str, ...]:
    """Returns one DATA argument, or several, as absolute paths."""
    paths = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise UserError(
                f"this takes paths, and was given a {type(path).__name__}. Save a table as a file; "
                "pass an image in memory to medloom.load(MODEL).predict or .embed."
            )
    return tuple(str(absolute(path)) for path in paths)


def data_settings(
    data: PathLike | Sequence[PathLike], overrides: Mapping[str, Any] | None
) -> DataSettings:
    """Builds the settings of a command whose `--set` reaches only `data.*`."""
    return check(_DataOnly, unflatten({**(overrides or {}), "data.sources": as_sources(data)})).data
