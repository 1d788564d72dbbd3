"""Cross-entropy with logit adjustment (Menon et al., 2021, arXiv:2007.07314).

In training, each logit gets its class's log share added, so that the network's own logits come out
as if the classes were equally common. Unlike weights on the cases, that adds no noise.
"""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from medloom.data.classes import UNCERTAIN
from medloom.io.volume import Array


def log_shares(truth: Array, multi_label: bool) -> Array:
    """Of each class among (cases, classes); for a finding, its log odds."""
    present, absent = ((truth == mark).sum(0).clip(min=1) for mark in (1, 0))
    return np.log(present / (absent if multi_label else present.sum()))


def label_loss(logits: Tensor, truth: Tensor, multi_label: bool) -> Tensor:
    """Summed over cases or, with `multi_label`, over the marks that are not uncertain."""
    if not multi_label:
        return F.cross_entropy(logits, truth.argmax(1), reduction="sum")
    present, known = (truth == 1).to(logits.dtype), (truth != UNCERTAIN).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, present, weight=known, reduction="sum")
