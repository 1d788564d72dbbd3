"""Settings for finding, preprocessing and augmenting scans."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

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
    resolved,
    unflatten,
)
from medloom.data.cases import modality_name
from medloom.data.splits import parse_fold
from medloom.io.files import PathLike, absolute
from medloom.io.formats.dicom.values import Intensities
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
    """Data sources: folders, tables or patterns. `--data` sets them."""
    masks: Annotated[tuple[str, ...], Resume.PATH] = ()
    """Mask patterns, one for each pattern among the sources, such as `study/{case}/gtv.nii.gz`."""
    label_table: Annotated[str | None, Resume.PATH] = None
    """Label table: a second table, whose rows are joined to the cases by image, case or patient."""
    columns: dict[Role, str] = Field(default_factory=dict)
    """Column names of a table, by role, such as `patient: subject_code`."""
    findings: tuple[str, ...] | Auto = "auto"
    """Multi-label targets: a table's 0/1 columns. `auto` is all of them, if there is no `label`."""
    modality: str = "auto"
    """Modality of scans whose source names none. `auto` recognises CT by its Hounsfield units."""
    modalities: dict[str, str] = Field(default_factory=dict)
    """Modality aliases: the modality that a source's name stands for, such as `LGE: mr`."""
    orientation: str = RAS
    """Orientation that volumes are reoriented to, such as `ASR`. It is stored with the model."""
    dicom_intensities: Intensities = "standard"
    """DICOM values in training: `rescaled` leaves out SUV, pixel padding and an X-ray's window."""
    train_cases: Count | None = None
    """Maximum number of training cases. A smaller subset is contained in every larger one."""
    train_share: Annotated[float, Field(gt=0, le=1)] = 1
    """Fraction of the training patients to use, stratified by class. The subsets are nested."""
    labelled_patients: Count | None = None
    """Number of training patients who keep their labels. The others count as unlabelled."""
    share_seed: Annotated[int, Field(ge=0)] = 0
    """Random seed that selects the patients of `train_share` and `labelled_patients`."""
    fold: str | None = None
    """Cross-validation fold: `K/N` validates on fold K of N of the patients outside `test`."""
    patient_ids: Literal["shared", "per-source"] = "shared"
    """Scope of patient ids: `per-source` if the same id means different patients in two sources."""
    split_version: Annotated[int, Field(ge=1, le=2)] = 2
    """Splitting rule. Runs of format 1 have 1, which splits each source alone, by ids as spelt."""

    @field_validator("masks", mode="before")
    @classmethod
    def _one_or_several(cls, masks: object) -> object:
        return (
            (os.fspath(masks),) if masks and isinstance(masks, str | os.PathLike) else masks or ()
        )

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
    """An intensity window, as for CT: clip to `low`..`high`, subtract `mean`, divide by `std`."""

    low: float
    """Lower clipping bound."""
    high: float
    """Upper clipping bound."""
    mean: float
    """Mean that is subtracted."""
    std: Positive
    """Standard deviation that the values are divided by."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        return self


class ModalitySettings(Settings):
    spacing_mm: Spacing | Auto = "auto"
    """Target spacing along the right, anterior and superior axes. `auto` is the median spacing."""
    intensity: IntensityWindow | Literal["zscore", "clipped", "auto"] = "auto"
    """Normalisation: `zscore` per scan, `clipped` after SAT's clipping. `auto` fits a CT window."""


class Protocol(Settings):
    modality: str
    """Modality of the protocol's scans."""
    scan_spacing_mm: Spacing
    """Median spacing of the protocol's scans, before resampling."""
    scan_size_mm: Spacing
    """Median field of view of the protocol's scans."""
    spacing_mm: Spacing
    """Target spacing of the scans that are nearest to this protocol."""


class PreprocessingSettings(Settings):
    modalities: Annotated[dict[str, ModalitySettings], Resume.FITTED] = Field(default_factory=dict)
    """Spacing and normalisation by modality (`ct`, `mr`, ...). `ct_2` is a second CT channel."""
    protocols: Annotated[tuple[Protocol, ...] | Auto, Resume.FITTED] = ()
    """Acquisition protocols of a SAT model, each with its own spacing. `auto` finds them."""
    window_per_channel: bool = True
    """Whether each of several CT channels gets its own intensity window, as `ct`, `ct_2`, ..."""
    spacing_mm: Spacing | None = None
    """Target spacing for every modality, which overrides those above."""
    intensity: Literal["zscore", "clipped"] | None = None
    """Intensity normalisation for every modality that is left at `auto` above."""
    max_voxels: Count | Auto | None = None
    """Maximum voxel count of the median scan, for an `auto` spacing. `auto` follows the budget."""
    max_excess: Annotated[float, Field(ge=1)] | Auto = 1.0
    """Factor by which small structures may raise `max_voxels`. `auto` is 8 where that is `auto`."""
    slice_axis: Annotated[Annotated[int, Field(ge=0, le=2)] | Auto | None, Resume.FITTED] = None
    """Slice axis: where thick slices are stacked, at any tilt. `auto` sets it for such data."""
    image_pixels: Annotated[Count | Auto | None, Resume.FITTED] = None
    """Common size of 2D images, in pixels. `auto` is their median, but at most `max_voxels`."""
    white: Annotated[Count | None, Resume.FITTED] = None
    """White level: if set, 2D images are scaled to 0..1 first, as a pretrained encoder needs."""
    trim: bool = True
    """Foreground cropping: remove the border of zeros, or of values below the intensity window."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in self.modalities:
            modality = re.sub(r"_\d+$", "", name)
            if modality_name(name) not in (name, modality):
                raise ValueError(f"write the modality {name} as {modality_name(name)}")
        return self

    def of_channels(self, modalities: Sequence[str]) -> list[ModalitySettings]:
        """A channel without settings of its own has those of its modality."""
        pairs = zip(channel_keys(modalities), modalities, strict=True)
        return [self.modalities.get(key) or self.modalities[modality] for key, modality in pairs]


def channel_keys(modalities: Sequence[str]) -> list[str]:
    """Numbers the channels that repeat a modality: `ct`, `ct_2`, ..."""
    seen, keys = Counter[str](), []
    for modality in modalities:
        seen[modality] += 1
        keys.append(modality if seen[modality] == 1 else f"{modality}_{seen[modality]}")
    return keys


class AugmentSettings(Settings):
    flip: tuple[Fraction, Fraction, Fraction] | Auto = (0, 0, 0)
    """Flip probability: left-right, posterior-anterior, inferior-superior. `segment` has `auto`."""
    warp: Fraction | Auto = 0.0
    """Probability of rotation and scaling. In `segment`, `auto` is higher with few patients."""
    rotation_degrees: Annotated[float, Field(ge=0, le=180)] | Auto = 15.0
    """Maximum rotation about each axis. `segment` allows 30 where left must stay on the left."""
    zoom: Annotated[float, Field(ge=0, le=1)] | Auto = 0.15
    """Scaling range: each axis is stretched or shrunk by a factor of up to 1 + this."""
    intensity: Fraction | Auto = 0.0
    """Probability of each of the four intensity augmentations below, for each channel."""
    scale: Fraction | Auto = 0.1
    """Intensity scaling: values are multiplied by 1 ± this."""
    shift: NonNegative | Auto = 0.1
    """Intensity shift: values are offset by ± this."""
    gamma: NonNegative | Auto = 0.0
    """Gamma augmentation: the exponent is up to 1 + this, or its inverse."""
    noise: NonNegative = 0
    """Gaussian noise: its maximum standard deviation."""
    elastic: Fraction | Auto = 0.0
    """Probability of elastic deformation. In `segment`, `auto` is higher with less data."""
    bias_field: Fraction | Auto = 0.0
    """Probability of a bias field, for each channel. `auto` is as for `elastic`, but 0 for CT."""
    blur: Fraction | Auto = 0.0
    """Probability of Gaussian blur, for each channel. `auto` is as for `elastic`."""
    low_resolution: Fraction | Auto = 0.0
    """Probability of simulated low resolution, for each channel. `auto` is as for `elastic`."""

    def flip_by_axis(self, orientation: str) -> list[float]:
        """Returns the flip probability of each axis of a volume in this orientation."""
        return [resolved(self.flip)["RASLPI".index(letter) % 3] for letter in orientation]


Area = Annotated[float, Field(gt=0, le=1)]


class ImageSettings(Settings):
    size: Annotated[int, Field(ge=8, le=4096)] = 224
    """Input size: the side of the network's square input, in pixels."""
    fit: Literal["squash", "crop"] = "squash"
    """Resize mode: `squash` resizes the whole image; `crop` keeps its aspect ratio and centre."""
    resampling: Literal["bilinear", "bicubic", "lanczos", "nearest", "box", "hamming"] = "bilinear"
    """Interpolation method for resizing."""
    channels: Annotated[int, Field(ge=1, le=3)] | Auto = "auto"
    """Input channels: 1 (grey) or 3 (RGB). `auto` is 3 if `--init` or a training image is RGB."""
    white: Count | Auto = "auto"
    """White level of images above 8 bits. `auto` follows the training images: 4095 for 12 bits."""
    mean: Annotated[tuple[float, ...] | Auto, Resume.FITTED] = "auto"
    """Normalisation mean per channel, in 0 to 1. `auto` is `--init`'s, or the training images'."""
    std: Annotated[tuple[Positive, ...] | Auto, Resume.FITTED] = "auto"
    """Normalisation standard deviation per channel. `auto` works as for `mean`."""

    @field_validator("channels")
    @classmethod
    def _grey_or_colour(cls, channels: int | Literal["auto"]) -> int | Literal["auto"]:
        if channels == 2:
            raise ValueError("an image has 1 channel or 3")
        return channels

    @field_validator("mean", "std")
    @classmethod
    def _one_per_channel(cls, values: tuple[float, ...] | Auto) -> tuple[float, ...] | Auto:
        if values != "auto" and len(values) not in (1, 3):
            raise ValueError("give one value, or three for red, green and blue")
        return values


class ViewSettings(Settings):
    """Augmentations of a 2D image, in the order they are applied. The defaults change nothing."""

    area: tuple[Area, Area] = (1, 1)
    """Random resized crop: the minimum and maximum fraction of the image's area."""
    aspect: Annotated[float, Field(ge=1)] = 4 / 3
    """Maximum aspect ratio of the random crop."""
    rotation_degrees: Annotated[float, Field(ge=0, le=180)] | Auto = 0.0
    """Maximum rotation. `auto` is 180 for colour images, which seldom have an upright, else 10."""
    flip: Fraction = 0
    """Probability of a horizontal flip."""
    jitter: Fraction = 0
    """Probability of colour jitter: the four changes below, in a random order."""
    brightness: Fraction = 0
    """Brightness jitter: values are multiplied by 1 ± this."""
    contrast: Fraction = 0
    """Contrast jitter: differences from the image's mean are multiplied by 1 ± this."""
    saturation: Fraction = 0
    """Saturation jitter: differences from grey are multiplied by 1 ± this."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0
    """Hue jitter: the hue shifts by ± this fraction of a turn."""
    grey: Fraction = 0
    """Probability of conversion to greyscale."""
    blur: tuple[Fraction, Fraction] = (0, 0)
    """Probability of Gaussian blur, in the first view and in the second."""
    blur_kernel: Count = 3
    """Blur kernel size in pixels, which must be odd."""
    blur_sigma: tuple[Positive, Positive] = (1, 2)
    """Blur sigma: its minimum and maximum."""
    solarise: tuple[Fraction, Fraction] = (0, 0)
    """Probability of solarisation (inverting values above 0.5), in the first and second view."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.area[0] > self.area[1] or self.blur_sigma[0] > self.blur_sigma[1]:
            raise ValueError("area and blur_sigma give the minimum first")
        if self.blur_kernel % 2 == 0:
            raise ValueError("blur_kernel must be odd")
        return self


class _DataOnly(Settings):
    data: DataSettings


def as_sources(data: PathLike | Sequence[PathLike]) -> tuple[str, ...]:
    """Returns one DATA argument, or several, as absolute paths."""
    paths = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    return tuple(str(absolute(path)) for path in paths)


def data_settings(
    data: PathLike | Sequence[PathLike], overrides: Mapping[str, Any] | None
) -> DataSettings:
    """Builds the settings of a command whose `--set` reaches only `data.*`."""
    return check(_DataOnly, unflatten({**(overrides or {}), "data.sources": as_sources(data)})).data
