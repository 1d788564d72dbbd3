"""The text tower, the atlas tower that embeds the region under a mask, and their losses."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.autocast import full_precision
from medloom.methods.sat.knowledge.settings import KnowledgeModel
from medloom.methods.sat.text_encoder import TermEncoder, token_projection
from medloom.networks.encoders.plain_unet import sat_encoder
from medloom.networks.ops.norms import at_least_float32
from medloom.tasks.prompted_segmentation.model import AtlasNetwork

INITIAL_SCALE = 1 / 0.07


def region_means(levels: list[Tensor], masks: Tensor) -> Tensor:
    """Averages all levels' features under (B, M, X, Y, Z) masks, which gives (B, M, channels)."""
    means, masks = [], masks.to(at_least_float32(levels[-1]).dtype)
    with full_precision(masks.device):
        for level, features in enumerate(levels):
            # Max pooling keeps a small structure from vanishing. `ceil_mode` keeps a single slice.
            masks = F.max_pool3d(masks, 2, ceil_mode=True) if level else masks
            sums = masks.flatten(2) @ at_least_float32(features).flatten(2).mT
            means.append(sums / masks.flatten(2).sum(2, keepdim=True).clamp(min=1))
    return torch.cat(means, dim=2)


class Knowledge(TermEncoder, AtlasNetwork):
    def __init__(self, settings: KnowledgeModel) -> None:
        super().__init__(settings)
        self.encoder = sat_encoder(settings.unet)
        self.token_projection = token_projection(settings.unet, settings.width)
        self.log_scale = nn.Parameter(torch.tensor(math.log(INITIAL_SCALE)))

    def forward(self, volumes: Tensor, masks: Tensor) -> Tensor:
        return self.token_projection(region_means(self.encoder(volumes), masks))

    def logits(self, first: Tensor, second: Tensor) -> Tensor:
        """Returns the scaled cosine similarities between two sets of embeddings."""
        a, b = (F.normalize(at_least_float32(vectors)) for vectors in (first, second))
        return self.log_scale.exp() * a @ b.T


def text_loss(logits: Tensor, terms: Tensor) -> Tensor:
    """Averages InfoNCE. All n pairs of one term are positives, each with the weight 1/√n."""
    same = (terms[:, None] == terms).to(logits.dtype)
    weights = same / same.sum(1, keepdim=True).sqrt()
    return -(weights * (logits.log_softmax(0) + logits.log_softmax(1))).sum() / (2 * len(terms))


def atlas_loss(logits: Tensor, terms: Tensor) -> Tensor:
    """Averages InfoNCE. As published, a term's other masks are neither positives nor negatives."""
    repeats = (terms[:, None] == terms).fill_diagonal_(False)
    logits = logits.masked_fill(repeats, -torch.inf)
    return -(logits.log_softmax(0).diagonal() + logits.log_softmax(1).diagonal()).mean() / 2
