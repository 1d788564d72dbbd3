"""A network that embeds images and texts in one space, and its way with texts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core.console import progress
from medloom.data.text import Tokenizer, cleaned, findings_and_impression
from medloom.io.volume import Array
from medloom.tasks.settings import TextSettings

TEXTS_AT_ONCE = 32


class ImageTextNetwork(nn.Module, ABC):
    """Called on (B, C, H, W) images, it gives their (B, E) embeddings. All have the length 1."""

    scale: nn.Parameter
    """From a cosine to a logit."""

    @abstractmethod
    def embed_texts(self, ids: Tensor) -> Tensor:
        """From (B, N) padded tokens to (B, E)."""

    @abstractmethod
    def embed_class(self, ids: Tensor) -> Tensor:
        """From the (P, N) tokens of one class's prompts to (E,)."""

    @abstractmethod
    def match_map(self, image: Tensor, direction: Tensor) -> Tensor:
        """What each patch of a (C, H, W) image adds to its embedding along `direction`; (h, w)."""

    def finish(self) -> None:
        """Makes a copy that will train no more as fast as it can be."""


@dataclass(frozen=True)
class TextEmbedder:
    network: ImageTextNetwork
    tokenizer: Tokenizer
    settings: TextSettings

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], title: str = "") -> Array:
        """(texts, E), of texts that are already cleaned."""
        vectors = []
        starts = range(0, len(texts), TEXTS_AT_ONCE)
        with progress(title, len(starts), shown=bool(title)) as advance:
            for start in starts:
                ids = self._tokens(texts[start : start + TEXTS_AT_ONCE])
                vectors += list(self.network.embed_texts(ids).cpu().numpy())
                advance("")
        return np.array(vectors)

    @torch.no_grad()
    def of_class(self, prompts: Sequence[str]) -> Array:
        return self.network.embed_class(self._tokens([*map(cleaned, prompts)])).cpu().numpy()

    def _tokens(self, texts: Sequence[str]) -> Tensor:
        return torch.from_numpy(self.tokenizer(texts))


def report_text(report: str, settings: TextSettings) -> str:
    """The words of a report that a model reads."""
    text = cleaned(report)
    return findings_and_impression(text) if settings.sections else text
