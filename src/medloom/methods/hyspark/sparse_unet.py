"""Sparse masked pre-training of a U-Net, after Spark3D (Wald et al., 2025, arXiv:2410.23132)."""

from typing import Any

import torch
from torch import Tensor, nn

from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.hybrid import VisiblePatches
from medloom.networks.encoders.residual_unet import visible_voxels
from medloom.networks.heads import unet_decoder
from medloom.networks.ops.convolutions import Pointwise


class SparseUNet(nn.Module):
    def __init__(self, encoder: Encoder[Any], channels: int) -> None:
        super().__init__()
        self.encoder = encoder.module
        self.mask_tokens = nn.ParameterList(map(torch.zeros, encoder.widths))
        self.decoder, widths = unet_decoder(encoder)
        self.to_voxels = Pointwise(widths[0], channels)

    def forward(self, volumes: Tensor, visible: VisiblePatches) -> Tensor:
        """Reconstructs (B, C, X, Y, Z) volumes from their visible tokens."""
        mask = visible.mask()
        *skips, x = (
            features.where(visible_voxels(mask, features), token.to(features).view(-1, 1, 1, 1))
            for features, token in zip(self.encoder(volumes, mask), self.mask_tokens, strict=True)
        )
        for stage, skip in reversed([*zip(self.decoder, skips, strict=True)]):
            x = stage(x, skip)
        return self.to_voxels(x)
