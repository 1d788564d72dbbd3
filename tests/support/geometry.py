"""Random affines, and helpers that read a source as the commands do."""

import nibabel as nib
import numpy as np
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from medloom.data.discover import discover
from medloom.data.reading import load_case
from medloom.data.settings import DataSettings


@st.composite
def affines(draw):
    """Draws an affine with any rotation, handedness, spacing and origin."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    affine = np.eye(4)
    spacing = rng.uniform(0.4, 5, 3) * rng.choice([-1, 1], 3)
    affine[:3, :3] = Rotation.random(random_state=rng).as_matrix() * spacing
    affine[:3, 3] = rng.uniform(-500, 500, 3)
    return affine


def found_in(source, **settings):
    return discover(DataSettings(sources=(str(source),), **settings))


def only_case(source):
    [case] = found_in(source).cases
    return load_case(case)


def assert_same_in_patient(voxels, affine, expected, expected_affine):
    """Asserts that each voxel has the world position and the value of an expected voxel."""
    indices = np.indices(voxels.shape).reshape(3, -1).T
    coordinates = nib.affines.apply_affine(np.linalg.inv(expected_affine) @ affine, indices)
    assert voxels.size == expected.size
    np.testing.assert_allclose(coordinates, np.rint(coordinates).clip(0), atol=0.01)
    np.testing.assert_array_equal(voxels.ravel(), expected[*np.rint(coordinates).astype(int).T])


def assert_read_as(source, voxels, affine):
    image = only_case(source).image
    assert_same_in_patient(image.voxels[0], image.affine, voxels, affine)
