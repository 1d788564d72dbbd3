"""The settings that methods build on."""

from typing import Annotated, ClassVar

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
    """Of the run folder."""
    recipe: str
    """The recipe that these settings start from."""
    method: str
    """The method that trains."""
    data: DataSettings = DataSettings()
    init: Annotated[str | None, Resume.PATH] = None
    """A model to start from."""


# pydantic lists the last base's fields first, and `config.yaml` follows that order.
class RunConfig(TrainSettings, RunIdentity):
    """The content of `config.yaml`. Each method adds its own settings."""

    kept_with_model: ClassVar[type[Settings]]
    """The base class that holds the settings which a model folder keeps."""

    def batches(self) -> dict[str, BatchSize]:
        """Those that the devices share, each under the setting that bounds a pass."""
        return {"micro_batch_size" if self.micro_batch_size else "--batch-size": self.batch}


class VolumeModelSettings(Settings):
    """What every 3D model keeps, so that it treats a new scan as it treated its training scans."""

    preparation: PreprocessingSettings = PreprocessingSettings()
    crop: Shape | Auto = "auto"
    """Voxels of a sample; `auto` is the median scan, cut down to `crop_voxels`."""


class VolumeRunConfig(VolumeModelSettings, RunConfig):
    crop_voxels: Count = 96**3
    """Most voxels in an `auto` crop."""
    crops_per_scan: Count = 1
    """Samples in a row that come from one scan. `batch_size` counts samples."""
    augment: AugmentSettings = AugmentSettings()


class ImageModelSettings(Settings):
    """What every 2D model keeps."""

    backbone: BackboneSettings = BackboneSettings()
    images: ImageSettings = ImageSettings()


class ImageRunConfig(ImageModelSettings, RunConfig):
    kept_with_model: ClassVar[type[Settings]] = ImageModelSettings

    views: ViewSettings = ViewSettings()
