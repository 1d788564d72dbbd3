"""Smooth random fields over a patch, for elastic deformation and bias fields."""

import torch
from torch import Tensor

from medloom.core.settings import Shape
from medloom.core.tensors import to_device_of

CONTROL_POINTS = 5
"""The number of evenly spaced control points along each side of a patch."""
CONTROL_SHAPE = (CONTROL_POINTS,) * 3


def smooth_field(control: Tensor, size: Shape, like: Tensor) -> Tensor:
    """Turns (*CONTROL_SHAPE, C) values into (X, Y, Z, C), as Gaussian-weighted means of them."""
    field = to_device_of(control, like)
    for side in size:
        distances = torch.linspace(0, CONTROL_POINTS - 1, side) - torch.arange(len(field))[:, None]
        weights = (-2 * distances.square()).softmax(0)  # sigma is half of the points' spacing
        field = torch.tensordot(field, to_device_of(weights, like), dims=([0], [0]))
    return field.movedim(0, -1)
