"""PyTorch's fused AdamW, without its needless copy of each convolution's gradient.

On a CPU, PyTorch makes every gradient contiguous and then ignores that copy. With channels-last
weights, the copy takes longer than the update.
"""

from typing import Any

from torch import Tensor, optim


class AdamW(optim.AdamW):
    def _init_group(self, group: dict[str, Any], *lists: list[Tensor]) -> bool:
        is_complex = super()._init_group(group, *lists)
        for tensors in lists:
            tensors[:] = map(_in_memory_order, tensors)
        return is_complex


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1) if tensor.is_cpu and not tensor.is_contiguous() else tensor
