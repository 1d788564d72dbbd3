"""One vector for each prepared image or volume."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.settings import Shape, resolved
from medloom.core.tensors import to_device_of
from medloom.data.preprocessing.images import to_unit_range
from medloom.data.settings import ImageSettings
from medloom.io.volume import Array

IMAGES_AT_ONCE = 32
PIXELS_AT_ONCE = 16 * 224**2
LEAST_VARIETY = 1e-4


def normalised(images: Tensor, settings: ImageSettings) -> Tensor:
    """(B, C, H, W) from 0 to 1, as a network takes them."""
    mean, std = (
        to_device_of(resolved(values), images).view(-1, 1, 1)
        for values in (settings.mean, settings.std)
    )
    return (images - mean).div_(std).contiguous(memory_format=torch.channels_last)


def pooled(features: Tensor | Sequence[Tensor]) -> Tensor:
    """(B, D). A 3D encoder gives maps at several levels; their means stand side by side."""
    if isinstance(features, Tensor):
        return features
    return torch.cat([level.mean((2, 3, 4)) for level in features], dim=1)


def are_alike(features: Array) -> bool:
    """Whether (N, D) features differ by little more than their rounding."""
    return bool(np.linalg.norm(features.std(0)) <= LEAST_VARIETY * np.linalg.norm(features[0]))


@dataclass(frozen=True)
class Embedder(ABC):
    encoder: nn.Module

    @property
    def at_once(self) -> int:
        return 1

    @abstractmethod
    def _embed(self, inputs: Sequence[Array], like: Tensor) -> Tensor: ...

    @torch.no_grad()
    def __call__(self, inputs: Iterable[Array]) -> list[Array]:
        """A vector for each input. They are taken a few at a time."""
        like, waiting, vectors = next(self.encoder.parameters()), iter(inputs), []
        while batch := list(islice(waiting, self.at_once)):
            vectors += list(self._embed(batch, like).to(like.dtype).cpu().numpy())
        return vectors


@dataclass(frozen=True)
class ImageEmbedder(Embedder):
    settings: ImageSettings

    @property
    def at_once(self) -> int:
        return max(1, min(IMAGES_AT_ONCE, PIXELS_AT_ONCE // self.settings.size**2))

    def as_batch(self, inputs: Iterable[Array]) -> Tensor:
        images = torch.from_numpy(np.stack([to_unit_range(pixels) for pixels in inputs]))
        return normalised(images.to(next(self.encoder.parameters())), self.settings)

    def _embed(self, inputs: Sequence[Array], like: Tensor) -> Tensor:
        return self.encoder(self.as_batch(inputs))


@dataclass(frozen=True)
class VolumeEmbedder(Embedder):
    """The mean over the fewest windows that cover a volume, which bounds the memory."""

    crop: Shape

    def _embed(self, inputs: Sequence[Array], like: Tensor) -> Tensor:
        [voxels] = inputs
        starts = (
            np.linspace(0, max(side - window, 0), math.ceil(side / window)).round().astype(int)
            for side, window in zip(voxels.shape[1:], self.crop, strict=True)
        )
        vectors = []
        for start in product(*starts):
            part = torch.tensor(voxels[:, *map(slice, start, np.add(start, self.crop))]).to(like)
            short = np.subtract(self.crop, part.shape[1:]).tolist()
            part = F.pad(part, [pad for gap in short[::-1] for pad in (gap // 2, gap - gap // 2)])
            vectors.append(pooled(self.encoder(part[None])).to(like.dtype))
        return torch.stack(vectors).mean(0)
