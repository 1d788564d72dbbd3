"""What a network that reads anatomical terms must offer, and the way from words to its vectors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.data.text import Tokenizer
from medloom.io.volume import Array

TEXTS_AT_ONCE = 256


class TermNetwork(nn.Module, ABC):
    modality_names: tuple[str, ...]

    @abstractmethod
    def pooled(self, ids: Tensor) -> Tensor:
        """(N, W): what the text encoder makes of (N, L) tokens, which may be on the host."""

    @abstractmethod
    def queries(self, pooled: Tensor, modality: Tensor) -> Tensor:
        """(..., D), from (..., W) and each one's place in `modality_names`."""


class PromptedSegmenter(TermNetwork):
    """A logit is the dot product of a prompt's vector and a voxel's features."""

    @abstractmethod
    def vectors_and_features(
        self, volumes: Tensor, queries: Tensor, levels: int = 1
    ) -> list[tuple[Tensor, Tensor]]:
        """(B, N, C) and (B, C, X, Y, Z) for each of the finest levels, given (B, N, D) queries."""

    def forward(self, volumes: Tensor, queries: Tensor) -> Tensor:
        """Logits, (B, N, X, Y, Z)."""
        return torch.einsum("bnc,bcxyz->bnxyz", *self.vectors_and_features(volumes, queries)[0])


class AtlasNetwork(TermNetwork):
    @abstractmethod
    def forward(self, volumes: Tensor, masks: Tensor) -> Tensor:
        """(B, M, D): a vector for what lies under each of (B, M, X, Y, Z) masks."""


@dataclass(frozen=True)
class TermReader:
    network: TermNetwork
    tokenizer: Tokenizer

    @torch.no_grad()
    def pooled(self, texts: Sequence[str]) -> Tensor:
        like = next(self.network.parameters())
        parts = torch.from_numpy(self.tokenizer(texts)).split(TEXTS_AT_ONCE)
        return torch.cat([self.network.pooled(ids) for ids in parts]).to(like)

    @torch.no_grad()
    def queries(self, pooled: Tensor, modality: str) -> Tensor:
        place = torch.tensor(self.network.modality_names.index(modality), device=pooled.device)
        return self.network.queries(pooled, place).to(pooled)

    def unit_vectors(self, texts: Sequence[str]) -> Array:
        return F.normalize(self.pooled(texts)).cpu().numpy()
