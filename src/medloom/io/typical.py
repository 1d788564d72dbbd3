"""How a model folder describes its training data, so that `predict` can flag what is unlike it."""

from pydantic import BaseModel, ConfigDict


class TypicalFeatures(BaseModel):
    """The distribution of the training scans' embeddings."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mean: tuple[float, ...]
    radius: tuple[float, ...]
    """The semi-axes of an ellipsoid around the mean, beyond which a scan is flagged."""


class TypicalStructure(BaseModel):
    """The bounds of one label. A size is in mL or, for a 2D image, in percent of its area."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    min_size: float
    max_size: float
    max_parts: int
    is_always_present: bool
