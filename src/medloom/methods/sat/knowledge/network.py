"""A text tower, and an atlas tower that describes what lies under a mask."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.methods.sat.knowledge.settings import KnowledgeModel
from medloom.methods.sat.text_encoder import ReadsTerms, token_projection
from medloom.networks.encoders.plain_unet import PlainNet
from medloom.networks.ops.norms import at_least_float32
from medloom.tasks.prompted_segmentation.model import AtlasNetwork

FIRST_SCALE = 1 / 0.07
LARGEST_SCALE = 100


def region_means(levels: list[Tensor], masks: Tensor) -> Tensor:
    """(B, M, all levels' channels), under (B, M, X, Y, Z) masks."""
    means, masks = [], masks.to(at_least_float32(levels[-1]).dtype)
    with torch.autocast(masks.device.type, enabled=False):
        for level, features in enumerate(levels):
            # By the maximum, so that a small structure never vanishes.
            masks = F.max_pool3d(masks, 2) if level else masks
            sums = masks.flatten(2) @ at_least_float32(features).flatten(2).mT
            means.append(sums / masks.flatten(2).sum(2, keepdim=True).clamp(min=1))
    return torch.cat(means, dim=2)


class Knowledge(ReadsTerms, AtlasNetwork):
    def __init__(self, settings: KnowledgeModel) -> None:
        super().__init__(settings)
        self.encoder = PlainNet(settings.unet)
        self.token_projection = token_projection(settings.unet, settings.width)
        self.log_scale = nn.Parameter(torch.tensor(math.log(FIRST_SCALE)))

    def forward(self, volumes: Tensor, masks: Tensor) -> Tensor:
        return self.token_projection(region_means(self.encoder(volumes), masks))

    def logits(self, first: Tensor, second: Tensor) -> Tensor:
        """Scaled cosines of two lists of vectors."""
        a, b = (F.normalize(at_least_float32(own)) for own in (first, second))
        return self.log_scale.exp() * a @ b.T

    @torch.no_grad()
    def bound_scale(self) -> None:
        self.log_scale.clamp_(0, math.log(LARGEST_SCALE))
