"""Reconstruction error on the hidden patches, each standardised by itself."""

from einops import reduce
from torch import Tensor

from medloom.networks.encoders.sparse import to_voxels
from medloom.networks.ops.norms import at_least_float32


def patch_statistics(volumes: Tensor, scored: Tensor, patch: int) -> tuple[Tensor, Tensor]:
    """The mean and the deviation of each patch's scored voxels, each (B, 1, X, Y, Z)."""

    def patch_sums(values: Tensor) -> Tensor:
        sides = {"i": patch, "j": patch, "k": patch}
        sums = reduce(values * scored, "b c (x i) (y j) (z k) -> b x y z", "sum", **sides)
        return to_voxels(sums, patch)

    count = patch_sums(volumes.new_ones(()).expand_as(volumes))
    mean = patch_sums(volumes) / count.clamp(min=1)
    variance = patch_sums((volumes - mean) ** 2) / (count - 1).clamp(min=1)  # unbiased
    return mean, (variance + 1e-6).sqrt()


def squared_error(reconstruction: Tensor, volumes: Tensor, scored: Tensor, patch: int) -> Tensor:
    """Summed over voxels and averaged over channels.

    `scored`, (B, 1, X, Y, Z), marks the voxels that are hidden and are not padding.
    """
    mean, deviation = patch_statistics(volumes, scored, patch)
    error = (at_least_float32(reconstruction) - (volumes - mean) / deviation) * scored
    return error.square().sum() / volumes.shape[1]
