"""Mixed precision that also works on the `meta` device, where a step's memory is measured."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_IN_HALF = {
    *(F.conv2d, F.conv3d, F.conv_transpose2d, F.conv_transpose3d),
    *(F.linear, F.scaled_dot_product_attention),
    *(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, torch.einsum),
}
_IN_FLOAT32 = {F.layer_norm, F.group_norm, F.softmax, Tensor.softmax, Tensor.log_softmax}

_meta_dtype: ContextVar[torch.dtype | None] = ContextVar("meta_dtype", default=None)


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """Computes in `dtype` where that is safe. With None it turns mixed precision off."""
    if device.type == "meta":
        return _meta_autocast(dtype)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    return autocast(device, None)


@contextmanager
def _meta_autocast(dtype: torch.dtype | None) -> Iterator[None]:
    token = _meta_dtype.set(dtype)
    try:
        with _CastingAsOnCuda():
            yield
    finally:
        _meta_dtype.reset(token)


class _CastingAsOnCuda(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if (half := _meta_dtype.get()) and (func in _IN_HALF or func in _IN_FLOAT32):
            dtype = half if func in _IN_HALF else torch.float32
            args = [_cast(value, dtype) for value in args]
            kwargs = {name: _cast(value, dtype) for name, value in (kwargs or {}).items()}
        return func(*args, **(kwargs or {}))


def _cast(value: object, dtype: torch.dtype) -> object:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value
