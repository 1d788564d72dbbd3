"""InfoNCE in which samples with the same labels are not each other's negatives."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.data.cases import Case
from medloom.data.classes import classes_of
from medloom.data.labels import label_key
from medloom.tasks.bootstrap import numbered


def label_guided_loss(logits: Tensor, groups: Tensor) -> Tensor:
    """Of (B, B) logits, summed over the samples. A sample's group stands for its labels."""
    own = torch.arange(len(groups), device=groups.device)
    left_out = (groups[:, None] == groups) & (own[:, None] != own)
    return _both_ways(logits.masked_fill(left_out, -torch.inf), own)


def shared_findings_loss(logits: Tensor, findings: Tensor, weight: float) -> Tensor:
    """Soft targets, after MedCLIP (Wang et al., 2022, arXiv:2210.10163), for few pairs.

    A report counts for an image by `weight` times the cosine of their `findings`; its own, 1 more.
    """
    targets = weight * findings @ findings.T + torch.eye(len(logits), device=logits.device)
    return _both_ways(logits, targets / targets.sum(1, keepdim=True))


def _both_ways(logits: Tensor, targets: Tensor) -> Tensor:
    images, texts = (F.cross_entropy(way, targets, reduction="sum") for way in (logits, logits.T))
    return (images + texts) / 2


def label_groups(cases: Sequence[Case]) -> list[int]:
    """One number for cases that are equal in every column. Blank and uncertain count as absent.

    A case without labels equals no other, and nor do cases whose sources have other columns.
    """
    sources = {case.source.path: case.source for case in cases}
    columns = {path: frozenset(map(label_key, own.classes)) for path, own in sources.items()}
    return numbered(
        [
            row
            if case.class_labels is None
            else (columns[case.source.path], frozenset(map(label_key, classes_of(case))))
            for row, case in enumerate(cases)
        ]
    )
