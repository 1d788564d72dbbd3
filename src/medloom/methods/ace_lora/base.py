"""What the setting `base` names."""

from medloom.core.errors import UserError
from medloom.io.files import absolute
from medloom.io.hub import NotFetched
from medloom.io.model_folder import OPEN_CLIP_CONFIG, ModelFolder
from medloom.methods.ace_lora.paired_base import paired_base
from medloom.methods.ace_lora.published_open_clip import open_clip_base
from medloom.methods.ace_lora.settings import AceConfig


def open_base(config: AceConfig) -> ModelFolder:
    try:
        return _open(config)
    except NotFetched as error:
        flag = "base=FOLDER" if isinstance(config.base, str) else "base.image=FOLDER, or base.text"
        raise UserError(f"{error} That is --set {flag}.") from None


def _open(config: AceConfig) -> ModelFolder:
    if config.base is None:
        raise UserError("there is no model to adapt. Name one with --set base=NAME, or --init.")
    if not isinstance(config.base, str):
        return paired_base(config.base)
    folder = absolute(config.base)
    if (folder / "config.json").is_file() and not (folder / OPEN_CLIP_CONFIG).is_file():
        raise UserError(
            f"{config.base} has no {OPEN_CLIP_CONFIG}. Give a medloom model to --init, "
            "and one of transformers to ace-lora-small, as base.image or base.text."
        )
    return open_clip_base([config.base])
