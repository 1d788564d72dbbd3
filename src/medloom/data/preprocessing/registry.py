"""The preprocessors, by the name that a model folder stores."""

from typing import Any

from medloom.core.console import warn
from medloom.data.cases import Discovered
from medloom.data.discover import discover, keep_dimensions, with_model_orientation
from medloom.data.preprocessing.base import Preprocessor
from medloom.data.preprocessing.resample import Resample, Resample2d
from medloom.data.preprocessing.resample_channels import ResampleChannels
from medloom.data.preprocessing.resize import Resize
from medloom.data.settings import DataSettings
from medloom.io.model_folder import ModelInfo

PREPROCESSORS: dict[str, type[Preprocessor[Any]]] = {
    kind.name: kind for kind in (Resize, Resample, Resample2d, ResampleChannels)
}


def preprocessor_of(info: ModelInfo) -> Preprocessor[Any]:
    return PREPROCESSORS[info.preprocessor](info)


def discover_for(
    settings: DataSettings, model: ModelInfo, consumer: str, with_masks: bool = False
) -> Discovered:
    """Finds the cases that a model takes, in its orientation and its order of channels."""
    preprocessor = preprocessor_of(model)
    settings = with_model_orientation(settings, model)
    asked = settings.dicom_intensities
    if "dicom_intensities" in settings.model_fields_set and asked != model.dicom_intensities:
        warn(f"data.dicom_intensities is for training. The model's is {model.dicom_intensities}.")
    settings = settings.model_copy(update={"dicom_intensities": model.dicom_intensities})
    discovered = discover(settings, preprocessor.channels, preprocessor.channel_order(model))
    return keep_dimensions(discovered, [preprocessor.spatial_dims], consumer, with_masks)
