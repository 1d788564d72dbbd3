"""Settings of `sat-knowledge`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from medloom.core.settings import Auto, Count, NonNegative, Resume, Settings
from medloom.engine.settings import BatchSize
from medloom.methods.sat.settings import SharedConfig, SharedModel


class KnowledgeModel(SharedModel):
    atlas_stage: bool | Auto = "auto"
    """Whether the last stage also learns from masks; `auto` is yes, if the data has some."""


class AtlasSettings(Settings):
    crops: Count = 4
    """Crops in a step, over all devices."""
    micro_batch_size: Annotated[Count | None, Resume.MAY_CHANGE] = None
    """Crops held at once, over all devices. The loss still sees them all."""
    masks: Annotated[int, Field(ge=2)] = 8
    """Most structures of one crop."""


class KnowledgeConfig(KnowledgeModel, SharedConfig):
    kept_with_model = KnowledgeModel

    atlas: AtlasSettings = AtlasSettings()
    ratios: dict[str, tuple[NonNegative, NonNegative]] = Field(default_factory=dict)
    """Factors on how often a file's definitions and its relations are drawn, by its bare name."""

    @property
    def crop_batch(self) -> BatchSize:
        return BatchSize(self.atlas.crops, self.atlas.micro_batch_size)

    def batches(self) -> dict[str, BatchSize]:
        key = "atlas.micro_batch_size" if self.atlas.micro_batch_size else "atlas.crops"
        return super().batches() | ({key: self.crop_batch} if self.atlas_stage else {})

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        if self.batch_size < 2:
            raise ValueError("a contrastive loss compares samples: give a batch_size of 2 or more")
        return self


CONFIG = KnowledgeConfig
