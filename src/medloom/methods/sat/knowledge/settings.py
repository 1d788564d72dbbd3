"""Settings of `sat-knowledge`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from medloom.core.settings import Auto, Count, NonNegative, Resume, Settings
from medloom.engine.settings import BatchSize
from medloom.methods.sat.settings import SharedConfig, SharedModel


class KnowledgeModel(SharedModel):
    atlas_stage: bool | Auto = "auto"
    """Whether the last stage also trains on masks. `auto` is true if the data has masks."""


class AtlasSettings(Settings):
    crops: Count = 4
    """Batch size of the atlas stage: patches per step, over all devices."""
    micro_batch_size: Annotated[Count | None, Resume.MAY_CHANGE] = None
    """Gradient accumulation: patches per pass, over all devices. The loss still sees them all."""
    masks: Annotated[int, Field(ge=2)] = 8
    """Maximum number of structures per patch."""


class KnowledgeConfig(KnowledgeModel, SharedConfig):
    kept_with_model = KnowledgeModel

    atlas: AtlasSettings = AtlasSettings()
    ratios: dict[str, tuple[NonNegative, NonNegative]] = Field(default_factory=dict)
    """Sampling weights of a file's definitions and of its relations, by the file's stem."""

    @property
    def atlas_batch(self) -> BatchSize:
        return BatchSize(self.atlas.crops, self.atlas.micro_batch_size)

    def batches(self) -> dict[str, BatchSize]:
        key = "atlas.micro_batch_size" if self.atlas.micro_batch_size else "atlas.crops"
        return super().batches() | ({key: self.atlas_batch} if self.atlas_stage else {})

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        if self.batch_size < 2:
            raise ValueError("a contrastive loss compares samples: give a batch_size of 2 or more")
        return self


CONFIG = KnowledgeConfig
