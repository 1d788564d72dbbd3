"""The eight rotations by right angles that keep thick slices in their plane.

They are the ways in which a stack of slices can lie in an array without being mirrored.
"""

from functools import cache

import numpy as np
from scipy.spatial.transform import Rotation

from medloom.io.volume import Array


@cache
def quarter_turns(slice_axis: int) -> Array:
    """Returns (8, 3, 3) matrices from the rotated axes to the scan's. The first is the identity."""
    normal, row, _ = np.roll(np.eye(3), -slice_axis, axis=0)
    rotations = [
        Rotation.from_rotvec(np.pi / 2 * turns * normal) * Rotation.from_rotvec(np.pi * over * row)
        for over in range(2)
        for turns in range(4)
    ]
    return Rotation.concatenate(rotations).as_matrix().round()
