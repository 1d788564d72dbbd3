"""What a head reads from an encoder, in two parts, so that the frozen part can be cached."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.transformer import Transformer
from medloom.networks.ops.norms import at_least_float32

CENTRE_SIGMA = 0.2
"""The width of the Gaussian that weights the central patches, as a fraction of the image's."""


class Readout(ABC):
    widths: tuple[int, ...]
    """The channels of each output."""

    @property
    @abstractmethod
    def frozen_fraction(self) -> float:
        """The fraction of the encoder that `start` runs, if none of its weights are trained."""

    @abstractmethod
    def start(self, inputs: Tensor) -> list[Tensor]:
        """Returns everything that `finish` needs."""

    def finish(self, state: list[Tensor]) -> list[Tensor]:
        return state

    def __call__(self, inputs: Tensor) -> list[Tensor]:
        return self.finish(self.start(inputs))


def _is_frozen(parameters: Iterable[nn.Parameter]) -> bool:
    return not any(parameter.requires_grad for parameter in parameters)


class PooledReadout(Readout):
    """The encoder's own (B, D) features."""

    def __init__(self, encoder: Encoder[Any]) -> None:
        self.encoder, self.widths = encoder, (encoder.pooled_width,)

    @property
    def frozen_fraction(self) -> float:
        return float(_is_frozen(self.encoder.module.parameters()))

    def start(self, inputs: Tensor) -> list[Tensor]:
        return [self.encoder.pooled(inputs)]


class PyramidReadout(PooledReadout):
    """The encoder's last (B, C, H, W) feature maps, from fine to coarse."""

    def __init__(self, encoder: Encoder[Any], count: int) -> None:
        self.encoder, self.widths = encoder, encoder.widths[-count:]

    def start(self, inputs: Tensor) -> list[Tensor]:
        return self.encoder.feature_maps(inputs)[-len(self.widths) :]


class TokenReadout(Readout):
    """The (B, N, D) tokens after a ViT's last block and its norm."""

    def __init__(self, encoder: nn.Module, vit: Transformer) -> None:
        self.encoder, self.vit, self.widths = encoder, vit, (vit.width,)

    @property
    def _frozen_blocks(self) -> int:
        """The last block always runs, so that its attention can be read."""
        return len([*takewhile(_is_frozen, self.vit.stages(self.encoder)[1:-1])])

    @property
    def frozen_fraction(self) -> float:
        return self._frozen_blocks / len(self.vit.blocks)

    def start(self, inputs: Tensor) -> list[Tensor]:
        return [self._run(self.vit.embed(inputs), range(self._frozen_blocks))]

    def finish(self, state: list[Tensor]) -> list[Tensor]:
        blocks = range(self._frozen_blocks, len(self.vit.blocks))
        return [self.vit.norm(self._run(at_least_float32(state[0]), blocks))]

    def _run(self, tokens: Tensor, blocks: range) -> Tensor:
        return reduce(lambda x, block: self.vit.run(block, x), blocks, tokens)


class BlockReadout(Readout):
    """Reads evenly spaced blocks of a ViT, since its last block has dropped much fine texture."""

    def __init__(self, encoder: Encoder[Any], count: int, pooled: bool) -> None:
        """An output is a (B, 3·D) vector if `pooled`, and otherwise a (B, D, H, W) feature map."""
        assert encoder.transformer
        self.encoder, self.vit = encoder, encoder.transformer
        depth = len(self.vit.blocks)
        self.blocks = {math.ceil(depth * (n + 1) / count) - 1 for n in range(count)}
        self.widths = (self.vit.width * (3 if pooled else 1),) * len(self.blocks)
        self._read: Callable[[Tensor], Tensor] = self._pool if pooled else self._as_map
        # The norm is applied after frozen blocks too, whose cached outputs must stay valid.
        self.vit.norm.requires_grad_(False)

    @property
    def _frozen_blocks(self) -> int:
        return max(0, len([*takewhile(_is_frozen, self.encoder.stages())]) - 1)

    @property
    def frozen_fraction(self) -> float:
        return self._frozen_blocks / len(self.vit.blocks)

    def start(self, inputs: Tensor) -> list[Tensor]:
        return self._run([self.vit.embed(inputs)], 0, self._frozen_blocks)

    def finish(self, state: list[Tensor]) -> list[Tensor]:
        return self._run(state, self._frozen_blocks, len(self.vit.blocks))

    def _run(self, state: list[Tensor], first: int, stop: int) -> list[Tensor]:
        """A state holds the outputs so far and, until the last block has run, the tokens."""
        if first == stop:
            return state
        *outputs, tokens = state
        for block in range(first, stop):
            tokens = self.vit.run(block, tokens)
            if block in self.blocks:
                outputs.append(self._read(self.vit.norm(tokens)))
        return outputs if stop == len(self.vit.blocks) else [*outputs, tokens]

    def _as_map(self, tokens: Tensor) -> Tensor:
        patches = self.vit.patches(tokens)
        return patches.mT.unflatten(2, (math.isqrt(patches.shape[1]),) * 2)

    def _pool(self, tokens: Tensor) -> Tensor:
        """Returns the class token, the patches' spread, and their centre-weighted mean.

        None of them depends on how the image is flipped or turned by a right angle.
        """
        tokens = at_least_float32(self.vit.with_one_global_token(tokens))
        patches = tokens[:, 1:]
        side = math.isqrt(patches.shape[1])
        offsets = (torch.arange(side, device=tokens.device, dtype=tokens.dtype) + 0.5) / side - 0.5
        distances = (offsets[:, None] ** 2 + offsets**2).flatten()
        weights = (-distances / (2 * CENTRE_SIGMA**2)).softmax(0)
        spread = ((patches - patches.mean(1, keepdim=True)).square().mean(1) + 1e-6).sqrt()
        return torch.cat([tokens[:, 0], spread, (weights[:, None] * patches).sum(1)], dim=1)
