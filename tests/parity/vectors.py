"""How a parity vector stores tensors and gradients, and how far a candidate lies from it.

A vector is an ``.npz`` file. A large tensor is kept as every n-th element of its row-major
flattening. A gradient is kept as its norm and its projection on a direction that follows from
the parameter's published key, which exposes a wrong sign or layout that the norm would hide.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import torch

from weights import tensor

Arrays = Mapping[str, np.ndarray]


def record(name: str, value: torch.Tensor, keep: int = 4096) -> dict[str, np.ndarray]:
    """Returns the entries that represent one tensor: `name`, `name.step` and `name.shape`."""
    flat = value.detach().reshape(-1)
    step = max(1, math.ceil(flat.numel() / keep))
    while math.gcd(step, flat.numel()) != 1:  # or whole rows and channels would be skipped
        step += 1
    return {
        name: flat[::step].float().numpy(),
        f"{name}.step": np.array(step),
        f"{name}.shape": np.array(value.shape, dtype=np.int64),
    }


def error(vector: Arrays, name: str, value: torch.Tensor) -> float:
    """Returns the relative L2 distance of `value` from the recorded tensor."""
    shape = tuple(vector[f"{name}.shape"])
    if tuple(value.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, the vector has {shape}")
    expected = vector[name].astype(np.float64)
    actual = value.detach().reshape(-1)[:: int(vector[f"{name}.step"])].double().numpy()
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30))


def record_gradients(gradients: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    """Returns `grad.keys`, `grad.norm` and `grad.dot` for gradients under published keys."""
    keys = sorted(gradients)
    flat = [gradients[key].detach().double().reshape(-1) for key in keys]
    directions = [
        tensor(f"direction/{key}/", g.shape).double().sign()
        for key, g in zip(keys, flat, strict=False)
    ]
    return {
        "grad.keys": np.array(keys),
        "grad.norm": np.array([float(g.norm()) for g in flat]),
        "grad.dot": np.array([float(g @ d) for g, d in zip(flat, directions, strict=False)]),
    }


def gradient_errors(vector: Arrays, gradients: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """Returns each recorded gradient's distance from its candidate, relative to its norm.

    A gradient that is zero but for rounding (a bias ahead of a normalisation) is measured
    against a thousandth of the largest norm instead.
    """
    keys = [str(key) for key in vector["grad.keys"]]
    actual = record_gradients({key: gradients[key] for key in keys})
    scale = np.maximum(vector["grad.norm"], 1e-3 * vector["grad.norm"].max())
    distance = np.maximum(
        abs(actual["grad.norm"] - vector["grad.norm"]), abs(actual["grad.dot"] - vector["grad.dot"])
    )
    return dict(zip(keys, (distance / scale).tolist(), strict=False))
