"""The settings that methods build on."""

from typing import Annotated, ClassVar, Literal

from pydantic import field_validator

from medloom.core.settings import Auto, Count, Resume, Settings, Shape
from medloom.data.settings import (
    AugmentSettings,
    DataSettings,
    ImageSettings,
    PreprocessingSettings,
    ViewSettings,
)
from medloom.engine.settings import BatchSize, TrainSettings
from medloom.io import run_folder
from medloom.networks.settings import BackboneSettings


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
    """Postprocessing fitted on `val`: `auto` calibrates class probabilities and sets thresholds."""


# pydantic lists the last base's fields first, and `config.yaml` follows that order.
class RunConfig(TrainSettings, RunIdentity):
    """The content of `config.yaml`. Each method adds its own settings."""

    kept_with_model: ClassVar[type[Settings]]
    """The base class that holds the settings which a model folder keeps."""

    def batches(self) -> dict[str, BatchSize]:
        """Returns each global batch size, under the name of the setting that limits one pass."""
        return {"micro_batch_size" if self.micro_batch_size else "--batch-size": self.batch}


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


class ImageModelSettings(Settings):
    """The settings that every 2D model keeps."""

    backbone: BackboneSettings = BackboneSettings()
    images: ImageSettings = ImageSettings()
    """Preprocessing of whole 2D images."""


class ImageRunConfig(ImageModelSettings, RunConfig):
    kept_with_model: ClassVar[type[Settings]] = ImageModelSettings

    views: ViewSettings = ViewSettings()
    """Augmentation of whole 2D images."""
