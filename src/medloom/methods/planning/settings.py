"""The settings of a method that leaves its patch size, batch size and network to the planner."""

from typing import ClassVar

from medloom.core.settings import Auto, Count, Positive
from medloom.engine.settings import BatchSize, OptimizerSettings
from medloom.methods.settings import NetworkChoice, VolumeRunConfig


# The planner resolves each `auto` before the engine reads it, so the engine's types have none.
class PlannedOptimizerSettings(OptimizerSettings):
    lr: Positive | Auto = 1e-3  # type: ignore[assignment]
    """Peak learning rate. `auto` is lower in a longer run."""


class PlannedRunConfig(NetworkChoice, VolumeRunConfig):
    planned_groups: ClassVar[tuple[str, ...]] = ("unet", "preparation")

    optimizer: PlannedOptimizerSettings = PlannedOptimizerSettings()
    batch_size: Count | Auto = 2  # type: ignore[assignment]
    """Global batch size. `auto` takes the budget that the patch size leaves."""
    crop_voxels: Count | Auto = 96**3  # type: ignore[assignment]
    """Maximum number of voxels in an `auto` patch size. `auto` follows the budget."""
    min_batch_size: Count = 2
    """Minimum of an `auto` batch size, and the batch size for which the patch size is planned."""
    core_minutes: Positive | None = None
    """Compute to plan for without `--minutes`, in CPU core minutes. If not set, it is unlimited."""

    def batches(self) -> dict[str, BatchSize]:
        if self.tree()["batch_size"] == "auto":
            return self.changed({"batch_size": self.min_batch_size}).batches()
        return super().batches()
