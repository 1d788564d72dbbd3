"""Carries a patch's masks to the device as one label map, since a mask for each term is large."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from medloom.data.labels import IGNORED
from medloom.engine.method import Batch
from medloom.io.volume import Array
from medloom.methods.sat.vocabulary import Structures


class MaskPacker:
    """A voxel's code is its value, counted from `IGNORED`. Unused values share the last code."""

    def __init__(self, structures_by_scan: Iterable[Structures], max_masks: int) -> None:
        values = (chain(*structures.values()) for structures in structures_by_scan)
        self.codes, self.max_masks = max(chain(*values), default=0) - IGNORED + 2, max_masks

    def pack(self, mask: Array, structures: Structures, terms: Sequence[int]) -> Batch:
        members = np.zeros((self.max_masks, self.codes), bool)
        for row, term in zip(members, terms, strict=False):
            row[np.array(structures[term], int) - IGNORED] = True
        codes = np.minimum(mask.astype(np.int32) - IGNORED, self.codes - 1)
        return {
            "codes": torch.from_numpy(codes.astype(np.uint8) if self.codes <= 256 else codes),
            "members": torch.from_numpy(members),
        }


def unpack_masks(batch: Batch) -> Tensor:
    """Returns (B, masks, X, Y, Z) binary masks: one for each term, padded with empty ones."""
    pairs = zip(batch["members"], batch["codes"], strict=True)
    masks = [members.index_select(1, codes.flatten().int()) for members, codes in pairs]
    return torch.stack(masks).unflatten(2, batch["codes"].shape[1:])


def is_annotated(batch: Batch) -> Tensor:
    return batch["codes"] > 0
