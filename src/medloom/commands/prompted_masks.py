"""Asking a model for masks in words: which prompts, in which modality, and what comes back."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.commands.ensemble import Ensemble
from medloom.commands.open_model import OpenModel
from medloom.core.console import note, warn
from medloom.core.errors import UserError, listing
from medloom.core.settings import resolved
from medloom.data.cases import Case
from medloom.data.labels import Labels, label_key
from medloom.data.reading import LoadedCase
from medloom.data.terms import terms_of
from medloom.io.files import pretty_path
from medloom.io.volume import Array
from medloom.tasks.mirroring import mean_mask, other_side
from medloom.tasks.prompted_masks import (
    THRESHOLD,
    LabelMap,
    Part,
    PromptedPredictor,
    mean_of,
    on_grid,
)
from medloom.tasks.prompts import Prompt
from medloom.tasks.terms import PromptedSegmenter

FAR = 0.4
"""A prompt is far from a term at this share of the usual cosine distance between trained terms.

A fixed cosine would not do: one text encoder's vectors lie much closer together than another's.
"""
NEAREST_SHOWN = 3


class PromptedMasks:
    """Each prompt is read once, however many scans follow."""

    def __init__(
        self, models: Ensemble, prompts: Sequence[Prompt], cases: Sequence[Case] = ()
    ) -> None:
        """Without prompts: those that SAT's lines list for `cases`, or else all trained terms."""
        model = self.model = models.first
        self.models, self._are_given = models, bool(prompts)
        self._are_listed = bool(cases and not prompts) and all(own.source.data_set for own in cases)
        names = [*model.info.labels.values()]
        if self._are_listed:
            sources = {id(own.source): own.source for own in cases}.values()
            names = [term for own in sources for term in terms_of(own, model.settings.terms.rename)]
        by_key = {label_key(name): Prompt(name) for name in names}
        if not (prompts := prompts or [*by_key.values()]):
            raise UserError(
                f"{pretty_path(model.path)} does not list its terms. Say what to look for, as in "
                '--prompt liver --prompt "left kidney".'
            )
        self.labels: Labels = {n: own.name for n, own in enumerate(prompts, start=1)}
        self._wordings = [[*map(label_key, own.texts(["{}"]))] for own in prompts]
        self._texts = [*dict.fromkeys(text for own in self._wordings for text in own)]
        model.term_reader.tokenizer.warn_of_truncation(self._texts, "prompts")
        self._pooled = {own: own.term_reader.pooled(self._texts) for own in models.members}
        self._mirrored = {
            own: own.term_reader.pooled([other_side(text) or text for text in self._texts])
            for own in models.members
            if models.tta
        }
        self._seen_in = {
            label_key(model.info.labels[number]): own
            for number, own in model.info.label_modalities.items()
        }
        self._told: set[tuple[str, ...]] = set()
        self._warn_of_far()

    def _warn_of_far(self) -> None:
        synonyms = self.model.settings.terms.synonyms.values()
        trained = [*self.model.info.labels.values(), *(text for own in synonyms for text in own)]
        trained = [*dict.fromkeys(map(label_key, trained))]
        if not trained or not (
            new := [n for n, own in enumerate(self._texts) if own not in trained]
        ):
            return
        known = F.normalize(self.model.term_reader.pooled(trained))
        usual = F.pdist(known.cpu()).median() ** 2 / 2 if len(known) > 1 else 0
        cosines = F.normalize(self._pooled[self.model][new]) @ known.T
        nearest = zip(new, *cosines.topk(min(NEAREST_SHOWN, len(trained))), strict=True)
        far, near = [], []
        for row, values, places in nearest:
            text, terms = self._texts[row], [trained[n] for n in places]
            if 1 - values[0].item() > FAR * usual:
                far.append(f"{text}: the nearest are {', '.join(terms)}")
            else:
                near.append(f"{text}: much like {terms[0]}")
        if near:
            note(f"Untrained terms may get a similar term's mask\n{listing(near)}")
        if far:
            warn(
                "these prompts are far from every term that the model was trained on, so their "
                f"masks may show anything\n{listing(far)}"
            )

    def asked(self, case: Case) -> list[int]:
        """The labels to look for in a case whose modality is settled."""
        wanted, insists = self.labels, self._are_given or self._are_listed
        if self._are_listed:
            own = terms_of(case.source, self.model.settings.terms.rename)
            wanted = {number: name for number, name in wanted.items() if name in own}
        foreign = {
            number: name
            for number, name in wanted.items()
            if {*case.modalities}.isdisjoint(self._seen_in.get(label_key(name), case.modalities))
        }
        if foreign and case.modalities not in self._told:
            self._told.add(case.modalities)
            kind, names = "+".join(case.modalities), listing([*foreign.values()])
            if insists:
                warn(f"the model never saw these in {kind}; do not trust their masks\n{names}")
            else:
                note(f"In {kind}, only --prompt looks for what the model never saw there\n{names}")
        return [number for number in wanted if insists or number not in foreign]

    def parts(
        self, case: Case, loaded: LoadedCase, numbers: Sequence[int], above: float = THRESHOLD
    ) -> Iterator[Iterator[Part]]:
        """For each of these labels, where on the case's upright grid its probability is `above`."""
        if not numbers:
            return iter(())
        first, *others = members = self.models.members_for(case)
        if not others:
            return self._parts_of(first, case, loaded, numbers, above)
        each = [self._parts_of(own, case, loaded, numbers, above=0) for own in members]
        return (mean_of(own, loaded.image.grid.shape) for own in zip(*each, strict=True))

    def _parts_of(
        self, model: OpenModel, case: Case, loaded: LoadedCase, numbers: Sequence[int], above: float
    ) -> Iterator[Iterator[Part]]:
        assert isinstance(model.network, PromptedSegmenter)
        prepared, settings = model.prepared_volume(case, loaded), model.settings
        size = settings.window.size or resolved(settings.crop)
        predictor = PromptedPredictor(model.network, size, settings.window)

        def probabilities(voxels: Array, pooled: Tensor) -> Iterator[Array]:
            queries = [model.term_reader.queries(pooled, own) for own in case.modalities]
            asked = torch.stack([self._of_labels(numbers, own) for own in queries])
            with model.hardware.autocast():
                return predictor.probabilities(voxels, asked)

        found = probabilities(prepared.voxels, self._pooled[model])
        if self.models.tta:
            axis = model.info.sideways_axis
            mirrored = probabilities(
                np.flip(prepared.voxels, axis + 1).copy(), self._mirrored[model]
            )
            found = map(mean_mask, found, (np.flip(own, axis) for own in mirrored))
        return (on_grid(own, prepared.grid, loaded.image.grid, above) for own in found)

    def _of_labels(self, numbers: Sequence[int], queries: Tensor) -> Tensor:
        """Each label's mean over the `queries` of its texts."""
        of_text = dict(zip(self._texts, queries, strict=True))
        wordings = (self._wordings[number - 1] for number in numbers)
        return torch.stack(
            [torch.stack([*map(of_text.__getitem__, own)]).mean(0) for own in wordings]
        )

    def classes(self, case: Case, loaded: LoadedCase, numbers: Sequence[int]) -> Array:
        label_map = LabelMap(loaded.image.grid.shape)
        for number, parts in zip(numbers, self.parts(case, loaded, numbers), strict=True):
            for part in parts:
                label_map.add(number, part)
        return label_map.classes
