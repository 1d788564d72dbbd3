"""The settings that methods build on."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from medloom.core.settings import (
    Auto,
    Count,
    NonNegative,
    Resume,
    Settings,
    Shape,
    flatten,
    resolved,
)
from medloom.data.settings import (
    AugmentSettings,
    DataSettings,
    ImageSettings,
    PreprocessingSettings,
    ViewSettings,
)
from medloom.engine.settings import BatchSize, TrainSettings
from medloom.io import run_folder
from medloom.networks.settings import (
    PYRAMID_STRIDE,
    BackboneSettings,
    HybridEncoderSettings,
    PlainUNetSettings,
    UNetSettings,
)

Adapt = Literal["probe", "last-blocks", "lora", "fine-tune"]
CachedViews = Annotated[Annotated[int, Field(ge=0)] | Auto, Resume.MEASURED]
PLANNED = (
    *(f"augment.{key}" for key in ("flip", "elastic", "bias_field", "blur", "low_resolution")),
    *(f"augment.{key}" for key in ("warp", "rotation_degrees", "zoom")),
    *(f"augment.{key}" for key in ("intensity", "scale", "shift", "gamma")),
    *(f"unet.{key}" for key in ("widths", "blocks", "finest_blocks", "block_convolutions")),
    "unet.normalisation",
    "preparation.max_voxels",
    "preparation.max_excess",
)
"""The settings in shared groups that can be `auto` only in a method with a planner."""


class RunIdentity(Settings):
    format_version: int = run_folder.FORMAT_VERSION
    """Format version of the run folder."""
    recipe: str
    """Recipe that these settings start from."""
    method: str
    """Training method."""
    data: DataSettings = DataSettings()
    init: Annotated[str | None, Resume.PATH] = None
    """Initial weights: a pretrained model to start from."""
    postprocessing: Literal["auto", "none"] = "auto"
    """Postprocessing fitted on `val`: calibration, or the removal of a mask's stray parts."""
    outside_sets: Annotated[dict[str, str], Resume.PATH] = Field(default_factory=dict)
    """External data sets, by name, that each validation also scores. Nothing is fitted on them."""


# pydantic lists the last base's fields first, and `config.yaml` follows that order.
class RunConfig(TrainSettings, RunIdentity):
    """The content of `config.yaml`. Each method adds its own settings."""

    kept_with_model: ClassVar[type[Settings]]
    """The base class that holds the settings which a model folder keeps."""

    def batches(self) -> dict[str, BatchSize]:
        """Returns each global batch size, under the name of the setting that limits one pass."""
        return {"micro_batch_size" if self.micro_batch_size else "--batch-size": self.batch}

    @property
    def may_use_unlabelled(self) -> bool:
        """Whether the training scans that lack the task's labels are offered to the method."""
        return False


class VolumeModelSettings(Settings):
    """The settings that every 3D model keeps, so that inference preprocesses as training did."""

    preparation: PreprocessingSettings = PreprocessingSettings()
    """Preprocessing of volumes, and of images for 2D segmentation."""
    crop: Shape | Auto = "auto"
    """Patch size in voxels. `auto` is the median scan shape, reduced to fit `crop_voxels`."""

    @field_validator("crop", mode="before")
    @classmethod
    def _has_three_sides(cls, crop: object) -> object:
        if isinstance(crop, list | tuple) and len(crop) == 2:
            raise ValueError("give three sides; for 2D images the last is 1, as in [256,256,1]")
        return crop


class VolumeRunConfig(VolumeModelSettings, RunConfig):
    crop_voxels: Count = 96**3
    """Maximum number of voxels in an `auto` patch size."""
    crops_per_scan: Count = 1
    """Patches per scan: consecutive samples from one scan. `batch_size` counts patches."""
    augment: AugmentSettings = AugmentSettings()
    """Augmentation of patches: for volumes, and for 2D segmentation."""

    planned_groups: ClassVar[tuple[str, ...]] = ()
    """The groups whose keys in `PLANNED` the method resolves."""

    @model_validator(mode="after")
    def _refuse_unplanned_auto(self) -> Self:
        groups = {key.partition(".")[0] for key in PLANNED}.difference(self.planned_groups)
        values = flatten(self.model_dump(include=groups))
        if keys := [key for key in PLANNED if values.get(key) == "auto"]:
            raise ValueError(f"this recipe does not plan {' or '.join(keys)}. Give a value")
        return self


class ImageModelSettings(Settings):
    """The settings that every 2D model keeps."""

    backbone: BackboneSettings = BackboneSettings()
    images: ImageSettings = ImageSettings()
    """Preprocessing of whole 2D images."""


class ImageRunConfig(ImageModelSettings, RunConfig):
    kept_with_model: ClassVar[type[Settings]] = ImageModelSettings

    views: ViewSettings = ViewSettings()
    """Augmentation of whole 2D images."""


class AdaptationSettings(Settings):
    blocks: Count = 2
    """Trained blocks of `last-blocks`. A convolutional network's blocks are its stages."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1
    """Layer-wise learning-rate decay: the factor from each block of `--init` to the one before."""
    lora_rank: Count = 8
    """LoRA rank."""
    cached_views: CachedViews = 0
    """Cached views of each case, for the frozen layers. 0 computes those anew in every step."""


class AdaptedRunConfig(RunConfig):
    """The settings of a method that trains a head on any encoder."""

    adapt: Annotated[Adapt | Auto, Resume.MEASURED] = "fine-tune"
    """Adaptation of `--init`: `probe`, `last-blocks`, `lora`, `fine-tune` or `auto`."""
    adaptation: AdaptationSettings = AdaptationSettings()


class NetworkChoice(Settings):
    """The settings of a method that can train either 3D encoder."""

    network: str
    encoder: HybridEncoderSettings = HybridEncoderSettings()
    """Sizes of the hybrid network, which is HySparK's."""
    unet: UNetSettings = UNetSettings()
    """Sizes of the U-Net."""

    @property
    def takes_single_slices(self) -> bool:
        """Whether a side of the patch size may be 1, whatever `patch_size_multiple` says."""
        return False

    @property
    def patch_size_multiple(self) -> Shape:
        """Each side of the patch size must be a multiple of these."""
        if self.network == "hybrid":
            return (self.encoder.token_size,) * 3
        if self.network != "unet":
            return PYRAMID_STRIDE, PYRAMID_STRIDE, 1
        x, y, z = map(math.prod, zip(*resolved(self.unet.strides), strict=True))
        return x, y, z


class EncoderChoice(NetworkChoice):
    """The settings of a method that can also put a head on SAT's image encoder."""

    sat_unet: PlainUNetSettings = PlainUNetSettings()
    """Sizes of SAT's image encoder. A SAT model as `--init` sets them."""

    @property
    def takes_single_slices(self) -> bool:
        return self.network == "sat" and self.sat_unet.residual

    @property
    def patch_size_multiple(self) -> Shape:
        is_sat = self.network == "sat"
        return (self.sat_unet.token_size,) * 3 if is_sat else super().patch_size_multiple


class WholeCaseModel(EncoderChoice, VolumeModelSettings, ImageModelSettings):
    """The data decides whether the 2D or the 3D settings are used."""

    network: Literal["hybrid", "unet", "sat"] = "hybrid"
    """3D encoder: HySparK's, the residual U-Net's, or SAT's. `--init` selects it."""
    readout_blocks: Annotated[int, Field(ge=0)] = 0
    """Blocks of a ViT that the head reads, evenly spaced. With 0 it reads the ViT's own output."""


class WholeCaseConfig(WholeCaseModel, VolumeRunConfig, ImageRunConfig, AdaptedRunConfig):
    kept_stages: Annotated[int, Field(ge=0)] = 0
    """Frozen stages: how many first stages of another library's encoder `fine-tune` skips."""
    head_penalty: NonNegative = 0
    """L2 penalty on a probe's head, or one with `readout_blocks`, as a multiple of the usual."""
