"""Settings of `segment`."""

from typing import Literal

from medloom.core.settings import Auto, Count, Fraction, Positive
from medloom.engine.settings import BatchSize, OptimizerSettings
from medloom.inference.settings import SlidingWindowSettings
from medloom.methods.settings import (
    AdaptedRunConfig,
    ImageModelSettings,
    NetworkChoice,
    VolumeModelSettings,
    VolumeRunConfig,
)


class SegmentModel(NetworkChoice, VolumeModelSettings, ImageModelSettings):
    network: Literal["unet", "hybrid", "timm", "transformers"] = "hybrid"
    """Architecture: a U-Net, HySparK's network, or a library's 2D `backbone`. `--init` sets it."""
    supervised_scales: Count = 1
    """Deep supervision: the number of decoder scales with a loss. Its weight halves at each."""
    window: SlidingWindowSettings = SlidingWindowSettings()
    find_orientation: bool | Auto = False
    """Orientation search: whether thick slices are turned to where the model is most confident."""


# The planner resolves each `auto` before the engine reads it, so the engine's types have none.
class PlannedOptimizerSettings(OptimizerSettings):
    lr: Positive | Auto = 1e-3  # type: ignore[assignment]
    """Peak learning rate. `auto` is lower in a longer run."""


class SegmentConfig(SegmentModel, VolumeRunConfig, AdaptedRunConfig):
    kept_with_model, has_planner = SegmentModel, True

    optimizer: PlannedOptimizerSettings = PlannedOptimizerSettings()
    batch_size: Count | Auto = 2  # type: ignore[assignment]
    """Global batch size. `auto` takes the budget that the patch size leaves."""
    crop_voxels: Count | Auto = 96**3  # type: ignore[assignment]
    """Maximum number of voxels in an `auto` patch size. `auto` follows the budget."""
    min_batch_size: Count = 2
    """Minimum of an `auto` batch size, and the batch size for which the patch size is planned."""
    core_minutes: Positive | None = None
    """Compute to plan for without `--minutes`, in CPU core minutes. If not set, it is unlimited."""
    foreground: Fraction = 0.5
    """Foreground oversampling: the fraction of patches that are centred on a labelled voxel."""
    labelled_scans: Fraction = 0
    """Minimum fraction of patches from scans whose mask is not empty."""
    batch_dice: bool = False
    """Batch Dice: whether the Dice loss treats the global batch as one volume."""
    any_orientation: bool | Auto = False
    """Any orientation of 2D images or thick slices. `auto` is for colour and oblique MR."""
    swapped_labels: tuple[tuple[str, str], ...] | Auto = ()
    """Pairs of labels that a left-right flip swaps. `auto` finds them by their names and masks."""

    def batches(self) -> dict[str, BatchSize]:
        if self.tree()["batch_size"] == "auto":
            return self.changed({"batch_size": self.min_batch_size}).batches()
        return super().batches()


CONFIG = SegmentConfig
