"""Models that read anatomical terms: their network interfaces, and the choice of their prompts."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.core.console import note, warn
from medloom.core.errors import UserError, listing
from medloom.core.results import format_size
from medloom.core.settings import Shape
from medloom.data.checks import CheckedCase
from medloom.data.labels import Classes, Labels, label_key
from medloom.data.preprocessing.base import ScanInput
from medloom.data.preprocessing.protocols import protocol_index
from medloom.data.preprocessing.resample_channels import ResampleChannels
from medloom.data.terms import terms_of
from medloom.data.text import Tokenizer
from medloom.inference.model import LoadedModel
from medloom.io.volume import Array
from medloom.tasks.intervals import group_indices
from medloom.tasks.prompts import Prompt, require_scorable
from medloom.tasks.segmentation.base import MaskTarget

TEXTS_PER_BATCH = 256
FAR_FRACTION = 0.4
"""A prompt is far from a term beyond this fraction of the median distance between trained terms.

A fixed cosine would not do: one text encoder's vectors lie much closer together than another's.
"""
NEAREST_SHOWN = 3
AnnotatedTerms = dict[Hashable, set[str]]
"""The terms that some mask holds, for each data set."""


class TermNetwork(nn.Module, ABC):
    modality_names: tuple[str, ...]

    @abstractmethod
    def pooled(self, ids: Tensor) -> Tensor:
        """Returns (N, W) pooled text features of (N, L) tokens, which may be on the CPU."""

    @abstractmethod
    def queries(self, pooled: Tensor, modality: Tensor) -> Tensor:
        """Returns (..., D) queries, given (..., W) features and indices into `modality_names`."""


class PromptedSegmenter(TermNetwork):
    """A logit is the dot product of a prompt's vector and a voxel's features."""

    fused_levels = 1
    """The number of the decoder's levels whose logits add up to the result."""

    @abstractmethod
    def vectors_and_features(
        self, volumes: Tensor, queries: Tensor, levels: int = 1
    ) -> list[tuple[Tensor, Tensor]]:
        """Maps (B, N, D) queries to (B, N, C) vectors and (B, C, X, Y, Z) features, by level."""

    def forward(self, volumes: Tensor, queries: Tensor) -> Tensor:
        """Returns (B, N, X, Y, Z) logits."""
        return fused_logits(self.vectors_and_features(volumes, queries, self.fused_levels))


def fused_logits(levels: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Takes `vectors_and_features`. Each level adds its logits to the coarser level's."""
    (vectors, features), *coarser = levels
    logits = (vectors @ features.flatten(2)).unflatten(2, features.shape[2:])
    if not coarser:
        return logits
    return logits + F.interpolate(fused_logits(coarser), logits.shape[2:], mode="trilinear")


class AtlasNetwork(TermNetwork):
    @abstractmethod
    def forward(self, volumes: Tensor, masks: Tensor) -> Tensor:
        """Returns (B, M, D) embeddings of the regions under (B, M, X, Y, Z) masks."""


class TermModel(LoadedModel):
    """A model with a text encoder for anatomical terms."""

    network: TermNetwork
    preprocessor: ResampleChannels

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.read_tokenizer(self.settings.text.length, pad_id=0)

    @torch.no_grad()
    def pooled(self, texts: Sequence[str]) -> Tensor:
        batches = torch.from_numpy(self.tokenizer(texts)).split(TEXTS_PER_BATCH)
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

    def window_for(self, scan: ScanInput) -> Shape:
        modality, grid = scan.case.modalities[0], scan.volume.grid
        return self.settings.window.size or self.preprocessor.patch_size_for(modality, grid)

    def unseen_terms(self, scan: ScanInput) -> tuple[str, set[str]]:
        """Returns the scan's protocol in words, and the terms trained only on other protocols."""
        info, modalities, protocols = self.info, scan.case.modalities, self.preprocessor.protocols
        kind = "+".join(modalities)
        unseen = {n for n, seen in info.label_modalities.items() if {*modalities}.isdisjoint(seen)}
        if sum(protocol.modality == modalities[0] for protocol in protocols) > 1:
            index = protocol_index(protocols, modalities[0], scan.volume.grid)
            kind += f" of about {format_size([*map(round, protocols[index].scan_size_mm)])} mm"
            unseen |= {n for n, seen in info.label_protocols.items() if index not in seen}
        return kind, {label_key(info.labels[n]) for n in unseen}

    def example_inputs(self, batch: int) -> dict[str, tuple[int, ...]]:
        return super().example_inputs(batch) | {"prompts": (batch, batch + 1, self.settings.width)}


class TermMaskTarget(MaskTarget):
    """Masks whose labels are identified by their terms, and may overlap."""

    def identity(
        self, train: Sequence[CheckedCase], labels: Labels, classes: Classes
    ) -> list[object]:
        data_sets = group_indices([checked.case.source.key for checked in train])
        return [data_sets, [checked.stats.overlaps for checked in train]]


def annotated_terms(cases: Iterable[CheckedCase], rename: Mapping[str, str]) -> AnnotatedTerms:
    """A label that a data set lists, but that none of its masks holds, is not annotated there."""
    annotated: AnnotatedTerms = defaultdict(set)
    for checked in cases:
        source, present = checked.case.source, {*checked.stats.mask_values}
        terms = terms_of(source, rename).items()
        annotated[source.key] |= {term for term, values in terms if present & {*values}}
    return annotated


def prompts_for_scoring(
    model: TermModel,
    requested: Sequence[Prompt],
    cases: Sequence[CheckedCase],
    annotated: AnnotatedTerms,
) -> Sequence[Prompt]:
    """Returns the requested prompts, or else the data's labels that the model was trained on."""
    listed: dict[Hashable, tuple[str, dict[str, None]]] = {}
    for source in {id(checked.case.source): checked.case.source for checked in cases}.values():
        terms = dict.fromkeys(terms_of(source, model.settings.terms.rename))
        listed.setdefault(source.key, (source.name, {}))[1].update(terms)
    labels = {term: None for _, terms in listed.values() for term in terms}
    require_scorable(requested, labels)
    trained = {*map(label_key, model.info.labels.values())} or labels
    if not (prompts := requested or [Prompt(term) for term in labels if term in trained]):
        raise UserError(
            f"the model was trained on none of the data's labels ({', '.join(labels)}). "
            'Say what each is, with --prompt "LABEL=your words".'
        )
    asked = {label_key(prompt.name) for prompt in prompts}
    for key, (name, terms) in listed.items():
        if absent := sorted(terms.keys() & asked - annotated[key]):
            warn(
                f"no scored mask of {name} holds {', '.join(absent)}. There that is taken as "
                "not annotated, and is not scored."
            )
    return prompts


def warn_of_untrained(model: TermModel, texts: Sequence[str]) -> None:
    model.tokenizer.warn_of_truncation(texts, "prompts")
    synonyms = chain(*model.settings.terms.synonyms.values())
    trained = [*dict.fromkeys(map(label_key, (*model.info.labels.values(), *synonyms)))]
    if not trained or not (new := [text for text in texts if text not in trained]):
        return
    known = F.normalize(model.pooled(trained))
    median_distance = F.pdist(known.cpu()).median() ** 2 / 2 if len(known) > 1 else 0
    nearest = (F.normalize(model.pooled(new)) @ known.T).topk(min(NEAREST_SHOWN, len(trained)))
    distant, similar = [], []
    for text, cosines, indices in zip(new, *nearest, strict=True):
        terms = [trained[index] for index in indices]
        if 1 - cosines[0].item() > FAR_FRACTION * median_distance:
            distant.append(f"{text}: the nearest are {', '.join(terms)}")
        else:
            similar.append(f"{text}: much like {terms[0]}")
    if similar:
        note(f"Untrained terms may get a similar term's mask\n{listing(similar)}")
    if distant:
        warn(
            "these prompts are far from every term that the model was trained on, so their "
            f"masks may show anything\n{listing(distant)}"
        )
