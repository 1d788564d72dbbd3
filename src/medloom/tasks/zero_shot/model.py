"""A model that embeds images and texts in one space, and its zero-shot classifier."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core.console import progress
from medloom.data.labels import label_key
from medloom.data.text import Tokenizer, clean_text, findings_and_impression
from medloom.inference.model import LoadedModel
from medloom.inference.settings import TextSettings
from medloom.io.volume import Array
from medloom.tasks.prompts import Prompt

TEXTS_PER_BATCH = 32
NAMES_FOR_NORMAL = ("normal", "no finding", "no findings", "healthy")


class ImageTextNetwork(nn.Module, ABC):
    """Maps (B, C, H, W) images to (B, E) embeddings. All its embeddings are L2-normalised."""

    scale: nn.Parameter
    """The logit scale, which turns a cosine similarity into a logit."""

    @abstractmethod
    def embed_texts(self, ids: Tensor) -> Tensor:
        """Maps (B, N) padded tokens to (B, E) embeddings."""

    @abstractmethod
    def embed_class(self, ids: Tensor) -> Tensor:
        """Maps the (P, N) tokens of one class's prompts to an (E,) embedding."""

    @abstractmethod
    def match_map(self, image: Tensor, direction: Tensor) -> Tensor:
        """Returns the (h, w) saliency of a (C, H, W) image's patches for the text `direction`."""


def report_text(report: str, settings: TextSettings) -> str:
    """Returns the cleaned part of a report that a model reads."""
    text = clean_text(report)
    return findings_and_impression(text) if settings.sections else text


class ImageTextModel(LoadedModel):
    network: ImageTextNetwork

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.read_tokenizer(self.settings.text.length, self.settings.text_encoder.pad_id)

    def encode(self, batch: Tensor) -> Tensor:
        return self.network(batch)

    def _embed_texts(self, texts: Sequence[str], modality: str | None) -> Array:
        texts = [report_text(text, self.settings.text) for text in texts]
        self.tokenizer.warn_of_truncation(texts, "texts")
        return np.array(self.embed_reports(texts))

    @torch.no_grad()
    def embed_reports(self, texts: Sequence[str], title: str = "") -> list[Array]:
        """Embeds texts that `report_text` has already cleaned."""
        embeddings, starts = [], range(0, len(texts), TEXTS_PER_BATCH)
        with progress(title, len(starts), shown=bool(title)) as advance, self.autocast():
            for start in starts:
                ids = torch.from_numpy(self.tokenizer(texts[start : start + TEXTS_PER_BATCH]))
                embeddings += list(self.network.embed_texts(ids).cpu().numpy())
                advance("")
        return embeddings

    @torch.no_grad()
    def _embed_prompt(self, prompt: Prompt) -> Array:
        texts = [*map(clean_text, prompt.texts(self.settings.text.templates))]
        with self.autocast():
            embedding = self.network.embed_class(torch.from_numpy(self.tokenizer(texts)))
        return embedding.cpu().numpy().astype(np.float64)

    def zero_shot_weights(self, prompts: Sequence[Prompt], multi_label: bool) -> Array:
        """Returns (prompts, E) weights, whose product with an image embedding gives the logits.

        In multi-label mode, a label is contrasted with "No Finding", and not with its
        negation, because reports name a finding also when they deny it.
        """
        weights, text = np.array([*map(self._embed_prompt, prompts)]), self.settings.text
        if multi_label:
            normal, abnormal = map(self._embed_prompt, map(Prompt, (text.normal, text.abnormal)))
            means_normal = {*NAMES_FOR_NORMAL, label_key(text.normal)}
            for row, prompt in zip(weights, prompts, strict=True):
                if label_key(prompt.name) not in means_normal:
                    row -= normal
                else:  # reports call single organs "normal", even in patients who are ill
                    row[:] = (row if prompt.typed else normal) - abnormal
        return self.network.scale.item() * weights
