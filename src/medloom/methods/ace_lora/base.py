"""What the setting `base` names."""

from medloom.core.errors import UserError
from medloom.io.model_folder import ModelFolder
from medloom.methods.ace_lora.paired_base import paired_base
from medloom.methods.ace_lora.published_open_clip import open_clip_base
from medloom.methods.ace_lora.settings import AceConfig


def open_base(config: AceConfig) -> ModelFolder:
    if config.base is None:
        raise UserError("there is no model to adapt. Name one with --set base=NAME, or --init.")
    return (
        open_clip_base([config.base]) if isinstance(config.base, str) else paired_base(config.base)
    )
