"""What a MODEL argument names."""

from medloom.io.files import PathLike
from medloom.io.model_folder import TIMM, ModelFolder


def open_source(model: PathLike) -> ModelFolder:
    """A model folder, a run folder, `hf:OWNER/NAME` or `timm:NAME`."""
    if not str(model).startswith(TIMM):
        return ModelFolder.open(model)
    from medloom.methods.timm_model import TimmModel

    return TimmModel.named(str(model).removeprefix(TIMM))
