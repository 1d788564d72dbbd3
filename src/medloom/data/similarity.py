"""Compares thumbnails: roughly by their spectra, and closely by their detail after alignment.

Every function takes (B, SIDE, SIDE) batches. Lengths are in pixels of a thumbnail.
"""

from functools import cache

import numpy as np

from medloom.data.signatures import SIDE
from medloom.io.volume import Array

BANDS = ((2.0, 5.0), (1.0, 2.5), (0.5, 1.1))
"""The sigmas of differences of Gaussians, by which images are aligned from coarse to fine."""
STEPS = 2
"""The Gauss-Newton steps in each band."""
CONTRAST_SIGMA = 0.8
NOISE_LEVEL = 0.15
"""Detail that is fainter than this many grey levels counts for little."""
MAX_FREQUENCY = 10
"""In cycles a side. A small zoom moves higher frequencies to other Fourier coefficients."""
OUTLIER_FRACTION = 0.05
"""The fraction of the area that is ignored where it differs most, as under an annotation."""
SUBPIXELS = 16

_RAMP = np.linspace(-1, 1, SIDE, dtype=np.float32)


def descriptors(thumbnails: Array) -> Array:
    """Returns unit vectors of Fourier magnitudes, which a shift of the image hardly changes."""
    window = np.hanning(SIDE + 2)[1:-1].astype(np.float32)
    spectra = np.fft.rfft2(_detail(thumbnails, BANDS[-1]) * np.outer(window, window))
    rows, columns = np.ix_(np.fft.fftfreq(SIDE, 1 / SIDE), np.fft.rfftfreq(SIDE, 1 / SIDE))
    is_kept = (np.hypot(rows, columns) <= MAX_FREQUENCY) & (rows * columns != 0)
    magnitudes = np.abs(spectra[:, is_kept])
    return np.asarray(magnitudes / (np.linalg.norm(magnitudes, axis=1, keepdims=True) + 1e-6))


def similarities(first: Array, second: Array) -> Array:
    """Returns each pair's trimmed correlation of fine detail after alignment, from -1 to 1."""
    count = len(first)
    transforms = np.zeros((count, 2, 2), np.float32)
    for band in BANDS:
        fixed, moving = _detail(first, band), _detail(second, band)
        transforms = _refined(transforms, fixed, moving)
    moved, overlap = _warped(moving, transforms)
    errors = _blurred(overlap * (fixed - moved) ** 2).reshape(count, -1)
    energies = _blurred(overlap * (fixed**2 + moved**2)).reshape(count, -1)
    rank = int((1 - OUTLIER_FRACTION) * SIDE**2)
    is_kept = errors <= np.partition(errors, rank)[:, rank, None]
    error, energy = (errors * is_kept).sum(1), (energies * is_kept).sum(1)
    return np.asarray((energy - error) / (energy + 1e-6))


def _detail(thumbnails: Array, band: tuple[float, float]) -> Array:
    """Band-passes each axis in turn, and normalises the local contrast.

    This also removes horizontal and vertical lines, which unrelated images share: frames,
    collimator edges, the spine, and layers of tissue in ultrasound.
    """
    band_pass = _gaussian(band[0]) - _gaussian(band[1])
    detail = band_pass @ thumbnails.astype(np.float32) @ band_pass.T
    return np.asarray(detail / np.sqrt(_blurred(detail**2, CONTRAST_SIGMA) + NOISE_LEVEL**2))


def _refined(transforms: Array, fixed: Array, moving: Array) -> Array:
    """Improves the (B, axis, 2) shifts and stretches by the Lucas-Kanade method."""
    down, across = np.gradient(fixed, axis=(1, 2))
    derivatives = [down, down * _RAMP[:, None], across, across * _RAMP]
    jacobian = np.stack(derivatives, 1).reshape(len(fixed), 4, -1)
    inverse = np.linalg.inv(jacobian @ jacobian.mT + 1e-3 * np.eye(4, dtype=np.float32))
    for _ in range(STEPS):
        moved, overlap = _warped(moving, transforms)
        residuals = ((fixed - moved) * overlap).reshape(len(fixed), -1, 1)
        transforms = transforms + (inverse @ (jacobian @ residuals)).reshape(-1, 2, 2)
        transforms = transforms.clip(-SIDE / 8, SIDE / 8)
    return transforms


def _warped(images: Array, transforms: Array) -> tuple[Array, Array]:
    """Returns the resampled images, and a mask of what is inside the border before and after."""
    positions = np.arange(SIDE) + transforms[..., :1] + transforms[..., 1:] * _RAMP  # (B, 2, SIDE)
    weights = _lanczos()[np.rint(positions.clip(0, SIDE - 1) * SUBPIXELS).astype(int)]
    is_inside = (positions > 0.5) & (positions < SIDE - 1.5) & (np.abs(_RAMP) < 1)
    overlap = is_inside[:, 0, :, None] & is_inside[:, 1, None, :]
    return weights[:, 0] @ images @ weights[:, 1].mT, overlap


def _blurred(images: Array, sigma: float = 1.0) -> Array:
    return np.asarray(_gaussian(sigma) @ images @ _gaussian(sigma).T)


@cache
def _gaussian(sigma: float) -> Array:
    distances = np.subtract.outer(np.arange(SIDE), np.arange(SIDE)) / sigma
    weights = np.exp(-(distances**2) / 2) * (np.abs(distances) < 4)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


@cache
def _lanczos() -> Array:
    """The weights that interpolate a row of pixels, for every subpixel position."""
    distances = np.arange((SIDE - 1) * SUBPIXELS + 1)[:, None] / SUBPIXELS - np.arange(SIDE)
    weights = np.sinc(distances) * np.sinc(distances / 3) * (np.abs(distances) < 3)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)
