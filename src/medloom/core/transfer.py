"""From the host to a device, without waiting for the work that is queued there."""

from typing import Any

import torch
from torch import Tensor


def sent(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`new_tensor` and a plain `to` would wait. MPS needs that, or it may read freed memory."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type != "mps")


def sent_like(values: Any, like: Tensor) -> Tensor:
    return sent(values, like.device, like.dtype)
