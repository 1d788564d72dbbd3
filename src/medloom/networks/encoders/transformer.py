"""A plain vision transformer, block by block, whichever library has built it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Transformer:
    """The parts of a ViT. Its (B, N, D) tokens are the prefix tokens, and then the patches."""

    embed: Callable[[Tensor], Tensor]
    """From images to the input of the first block."""
    blocks: Sequence[nn.Module]
    norm: nn.Module
    """The norm after the last block."""
    width: int
    heads: int
    patch_size: int
    has_class_token: bool
    registers: int
    attention_layers: dict[str, str]
    """The name of each linear layer of a block's attention, and which of q, k, v and o it holds."""
    block_arguments: tuple[None, ...] = ()
    """What a block takes after the tokens."""

    def run(self, block: int, tokens: Tensor) -> Tensor:
        return self.blocks[block](tokens, *self.block_arguments)

    def patches(self, tokens: Tensor) -> Tensor:
        return tokens[:, self.has_class_token + self.registers :]

    def with_one_global_token(self, tokens: Tensor) -> Tensor:
        """Drops the registers. The mean of the patches stands in for a missing class token."""
        if self.has_class_token and not self.registers:
            return tokens
        patches = self.patches(tokens)
        first = tokens[:, :1] if self.has_class_token else patches.mean(1, keepdim=True)
        return torch.cat([first, patches], dim=1)

    def stages(self, module: nn.Module) -> list[list[nn.Parameter]]:
        """Returns the parameters of the embedding, and then those of each block.

        Whatever follows the last block, such as the norm, is a part of it.
        """
        firsts = {id(next(block.parameters())) for block in self.blocks}
        stages: list[list[nn.Parameter]] = [[]]
        for parameter in module.parameters():
            stages += [[]] * (id(parameter) in firsts)
            stages[-1].append(parameter)
        return stages

    def checkpoint_blocks(self) -> None:
        for block in self.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
