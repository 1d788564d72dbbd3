"""Reproducible stand-ins for checkpoints and inputs that are too large to store.

A manifest maps each state-dict key of a published model to its shape. The values follow from
the key alone, so a full-size checkpoint in the published layout can be rebuilt anywhere.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F


def _noise(name: str, shape: Sequence[int]) -> torch.Tensor:
    # RandomState, unlike Generator, promises the same stream in every NumPy release.
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tuple(shape))
    return torch.from_numpy(np.asarray(values, dtype=np.float32))


def tensor(key: str, shape: Sequence[int]) -> torch.Tensor:
    """Returns one state-dict entry, scaled so that activations stay near unit size."""
    if key.endswith("num_batches_tracked"):
        return torch.zeros(tuple(shape), dtype=torch.long)
    noise = _noise(key, shape)
    if key.endswith("running_var"):
        return 1 + 0.1 * noise.abs()
    if len(shape) <= 1:
        return 1 + 0.1 * noise if key.endswith("weight") else 0.05 * noise
    return noise / math.sqrt(math.prod(shape[1:]))


def state_dict(manifest: str | Path) -> dict[str, torch.Tensor]:
    """Builds the state dict that a manifest file describes.

    An entry whose value is a string, not a shape, is an alias of the key that it names.
    """
    entries = json.loads(Path(manifest).read_text())
    state = {
        key: tensor(key, shape) for key, shape in entries.items() if not isinstance(shape, str)
    }
    return state | {
        key: state[target] for key, target in entries.items() if isinstance(target, str)
    }


def sample_input(name: str, shape: Sequence[int]) -> torch.Tensor:
    """Returns a batch of 2D or 3D images, (B, C, *spatial): smooth blobs plus fine noise."""
    batch, channels, *spatial = shape
    coarse = _noise(f"{name}/coarse", (batch, channels, *(max(2, n // 16) for n in spatial)))
    mode = "bilinear" if len(spatial) == 2 else "trilinear"
    return F.interpolate(coarse, size=spatial, mode=mode) + 0.25 * _noise(f"{name}/fine", shape)
