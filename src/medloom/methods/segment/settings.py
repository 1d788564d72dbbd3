"""Settings of `segment`."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from medloom.core.settings import Auto, Count, Fraction, Positive, Settings, Shape
from medloom.inference.settings import SlidingWindowSettings
from medloom.methods.planning.settings import PlannedRunConfig
from medloom.methods.settings import (
    AdaptedRunConfig,
    EncoderChoice,
    ImageModelSettings,
    VolumeModelSettings,
)


class PlannedWindowSettings(SlidingWindowSettings):
    size: Shape | Auto | None = None
    """Patch size for inference, if not `crop`. `auto` is a whole slice for a 2D U-Net."""


class SegmentModel(EncoderChoice, VolumeModelSettings, ImageModelSettings):
    network: Literal["unet", "hybrid", "sat", "timm", "transformers"] = "hybrid"
    """Architecture: a U-Net, HySparK's, SAT's, or a library's 2D `backbone`. `--init` sets it."""
    supervised_scales: Count = 1
    """Deep supervision: the number of decoder scales with a loss. Its weight halves at each."""
    window: PlannedWindowSettings = PlannedWindowSettings()
    find_orientation: bool | Auto = False
    """Orientation search: whether thick slices are turned to where the model is most confident."""


class SelfTrainingSettings(Settings):
    max_scans: Count | Auto | None = None
    """Maximum number of unlabelled scans. `auto` is as many as the run has time for."""
    fractions: tuple[Annotated[float, Field(gt=0, le=1)], ...] | Auto = (0.5, 0.8)
    """Fraction of the pseudo-labels that each stage after the supervised one learns from."""
    peak: Positive | Auto = 1.0
    """Learning rate multiplier for the stages after the supervised one."""
    min_teacher_dice: Fraction | Auto = 0.0
    """Dice on its own training masks that a teacher needs. `auto` is 0 with `unlabelled=use`."""
    labelled_share: Fraction = 0.35
    """Minimum fraction of the patches that come from labelled scans."""

    @field_validator("fractions")
    @classmethod
    def _has_a_stage(cls, fractions: tuple[float, ...] | Auto) -> tuple[float, ...] | Auto:
        if not fractions:
            raise ValueError("it needs at least one stage. For none, set unlabelled=ignore")
        return fractions


class SegmentConfig(SegmentModel, PlannedRunConfig, AdaptedRunConfig):
    kept_with_model = SegmentModel
    planned_groups = (*PlannedRunConfig.planned_groups, "augment")

    foreground: Fraction = 0.5
    """Foreground oversampling: the fraction of patches that are centred on a labelled voxel."""
    slice_jitter: Fraction = 0
    """Fraction of those patches that move to a nearby slice, if they are one slice thick."""
    labelled_scans: Fraction = 0
    """Minimum fraction of patches from scans whose mask is not empty."""
    batch_dice: bool = False
    """Batch Dice: whether the Dice loss treats the global batch as one volume."""
    any_orientation: bool | Auto = False
    """Any orientation of 2D images or thick slices. `auto` is for colour and oblique MR."""
    swapped_labels: tuple[tuple[str, str], ...] | Auto = ()
    """Pairs of labels that a left-right flip swaps. `auto` finds them by their names and masks."""
    unlabelled: Literal["use", "ignore"] | Auto = "ignore"
    """Semi-supervised learning from the training scans without a mask. `auto` is where it pays."""
    self_training: SelfTrainingSettings = SelfTrainingSettings()

    @property
    def may_use_unlabelled(self) -> bool:
        return self.unlabelled != "ignore"


CONFIG = SegmentConfig
