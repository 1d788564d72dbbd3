"""Reconstruction error on the hidden patches, each standardised by itself."""

import torch
from einops import rearrange
from torch import Tensor

from medloom.networks.norms import at_least_float32
from medloom.networks.visible import to_voxels


def patch_statistics(volumes: Tensor, patch: int) -> tuple[Tensor, Tensor]:
    """The mean and the deviation of the patch around each voxel, each (B, 1, X, Y, Z)."""
    patches = rearrange(
        volumes, "b c (x i) (y j) (z k) -> b x y z (c i j k)", i=patch, j=patch, k=patch
    )
    variance, mean = torch.var_mean(patches, dim=-1)  # unbiased, as published
    return to_voxels(mean, patch), to_voxels((variance + 1e-6).sqrt(), patch)


def squared_error(reconstruction: Tensor, volumes: Tensor, scored: Tensor, patch: int) -> Tensor:
    """Summed over the voxels that `scored`, (B, 1, X, Y, Z), marks; averaged over the channels."""
    mean, deviation = patch_statistics(volumes, patch)
    error = at_least_float32(reconstruction) - (volumes - mean) / deviation
    return (error.square() * scored).sum() / volumes.shape[1]
