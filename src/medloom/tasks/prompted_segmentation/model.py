"""What a network that reads anatomical terms must offer, and the way from words to its vectors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.settings import Shape
from medloom.data.checks import CheckedCase
from medloom.data.classes import Classes
from medloom.data.labels import Labels, label_key
from medloom.data.preprocessing.resample_channels import ResampleChannels
from medloom.data.text import Tokenizer
from medloom.inference.model import LoadedModel
from medloom.io.volume import Array
from medloom.tasks.bootstrap import numbered
from medloom.tasks.segmentation.base import MaskTarget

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


class TermModel(LoadedModel):
    """A model with a text encoder for anatomical terms."""

    network: TermNetwork
    preprocessor: ResampleChannels

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.read_tokenizer(self.settings.text.length, pad_id=0)

    @torch.no_grad()
    def pooled(self, texts: Sequence[str]) -> Tensor:
        batches = torch.from_numpy(self.tokenizer(texts)).split(TEXTS_AT_ONCE)
        return torch.cat([self.network.pooled(ids) for ids in batches]).to(self.weight)

    @torch.no_grad()
    def queries(self, pooled: Tensor, modality: str) -> Tensor:
        index = torch.tensor(self.network.modality_names.index(modality), device=pooled.device)
        return self.network.queries(pooled, index).to(pooled)

    def unit_vectors(self, texts: Sequence[str]) -> Array:
        return F.normalize(self.pooled(texts)).cpu().numpy()

    def _embed_texts(self, texts: Sequence[str], modality: str | None) -> Array:
        """With a modality, the result is the query that the segmentation network takes."""
        terms = [*map(label_key, texts)]
        self.tokenizer.warn_of_truncation(terms, "texts")
        if modality is None:
            return self.unit_vectors(terms)
        modality = self.preprocessor.known_modality(modality)
        return self.queries(self.pooled(terms), modality).cpu().numpy()


class PromptedModel(TermModel):
    network: PromptedSegmenter

    @property
    def input_shape(self) -> Shape:
        return self.settings.window.size or self.preprocessor.patch_size

    def example_inputs(self, batch: int) -> dict[str, tuple[int, ...]]:
        return super().example_inputs(batch) | {"prompts": (batch, batch + 1, self.settings.width)}


class TermMaskTarget(MaskTarget):
    """Masks whose labels are known by their words, so they may overlap."""

    def identity(
        self, train: Sequence[CheckedCase], labels: Labels, classes: Classes
    ) -> list[object]:
        data_sets = numbered([checked.case.source.key for checked in train])
        return [data_sets, [checked.stats.overlaps for checked in train]]
