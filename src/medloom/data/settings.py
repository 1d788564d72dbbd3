"""Settings for finding, preparing and augmenting scans."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from medloom.core.settings import Auto, Count, NonNegative, Positive, Settings, Share, Spacing
from medloom.data.cases import modality_name
from medloom.data.folds import parse_fold
from medloom.io.volume import UPRIGHT, is_orientation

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
    sources: tuple[str, ...] = ()
    """Folders or tables; `--data` sets them."""
    columns: dict[Role, str] = Field(default_factory=dict)
    """A table's own name for a column, such as `patient: subject_code`."""
    findings: tuple[str, ...] | Auto = "auto"
    """A table's 0/1 columns to learn. `auto` is all of them, where there is no `label`."""
    modality: str = "auto"
    """Modality of scans whose source names none. `auto` tells CT by its Hounsfield units."""
    modalities: dict[str, str] = Field(default_factory=dict)
    """The modality that a source's own word stands for, such as `LGE: mr`."""
    orientation: str = UPRIGHT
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


class Window(Settings):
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
    intensity: Window | Literal["zscore", "clipped", "auto"] = "auto"
    """`zscore` standardises each scan, `clipped` after SAT's clipping. `auto` fits CT a window."""


class PreparationSettings(Settings):
    modalities: dict[str, ModalitySettings] = Field(default_factory=dict)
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
    flip: tuple[Share, Share, Share] = (0, 0, 0)
    """Chance of mirroring left-right, back-front and bottom-top."""
    warp: Share = 0
    """Chance of a random rotation and zoom."""
    rotation_degrees: Annotated[float, Field(ge=0, le=30)] = 15
    """Largest rotation about each axis. It is bounded so that left stays on the left."""
    zoom: Annotated[float, Field(ge=0, le=1)] = 0.15
    """Each axis is stretched or shrunk by a factor of up to 1 + this."""
    intensity: Share = 0
    """Chance of each of the four changes below, for each channel."""
    scale: Share = 0.1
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
