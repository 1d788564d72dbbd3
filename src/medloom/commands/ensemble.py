"""The models whose mean is a command's prediction: often just one, without mirrors."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from medloom.commands.open_model import OpenModel
from medloom.core.console import note, warn
from medloom.core.errors import UserError
from medloom.data.cases import Case
from medloom.data.checks import CheckedCase
from medloom.data.reading import LoadedCase
from medloom.data.splits import parse_fold
from medloom.io.files import PathLike, absolute, pretty_path
from medloom.io.model_folder import ModelInfo, folds_in, is_name
from medloom.io.volume import Array
from medloom.tasks.masks import OnProbabilities, most_probable


@dataclass
class Ensemble:
    members: Sequence[OpenModel]
    tta: bool = False
    _held_out_by: dict[object, Sequence[OpenModel]] = field(default_factory=dict, init=False)

    @classmethod
    def open(
        cls,
        model: PathLike,
        others: PathLike | Sequence[PathLike] | None,
        tta: bool,
        device: str,
        precision: str,
    ) -> "Ensemble":
        """Each may also be a folder that holds the runs of a cross-validation."""
        others = [others] if isinstance(others, str | os.PathLike) else others or []
        sources = [own for given in (model, *others) for own in _sources(given)]
        first, *later = members = [OpenModel(own, device, precision) for own in sources]
        for other in later:
            _require_alike(first, other)
        return cls(members, tta)

    @property
    def first(self) -> OpenModel:
        """It speaks for all, on what they take and give."""
        return self.members[0]

    @property
    def is_plain(self) -> bool:
        return len(self.members) == 1 and not self.tta

    @property
    def folded_scans(self) -> set[str]:
        """The digests of a cross-validation's scans, where all members are folds."""
        if not all(own.info.fold for own in self.members):
            return set()
        return {digest for own in self.members for digest in own.info.trained_on}

    @property
    def info(self) -> ModelInfo:
        """A scan counts as trained on if any member saw it; among folds, if none can score it."""
        seen = [{*own.info.trained_on} for own in self.members]
        before = {digest for own in self.members for digest in own.info.init_trained_on}
        together = set.intersection(*seen) if self.folded_scans else set.union(*seen)
        return self.first.info.model_copy(
            update={"trained_on": (*together,), "init_trained_on": (*before,)}
        )

    def digest(self) -> str:
        return " ".join([*(own.digest() for own in self.members), *["mirrored"] * self.tta])

    def hold_out(self, cases: Sequence[CheckedCase]) -> None:
        """From now on, each of these goes only to the folds that did not learn from it."""
        if len(self.members) == 1 or not self.folded_scans:
            return
        seen = {member: {*member.info.trained_on} for member in self.members}
        for own in cases:
            free = [member for member in seen if own.stats.digest not in seen[member]]
            if 0 < len(free) < len(seen):
                self._held_out_by[own.case.scan_key] = free
        if self._held_out_by:
            note("Each case is scored by the fold that did not learn from it, and all are pooled.")

    def members_for(self, case: Case) -> Sequence[OpenModel]:
        return self._held_out_by.get(case.scan_key, self.members)

    def classes(
        self, case: Case, loaded: LoadedCase, on_probabilities: OnProbabilities | None = None
    ) -> Array:
        """Classes 0, 1, ... on the upright grid of the case's image."""
        logits = [own.logits(case, loaded, self.tta) for own in self.members_for(case)]
        with self.first.hardware.autocast():
            return most_probable(logits, loaded.image.grid, on_probabilities)


def _sources(model: PathLike) -> Sequence[PathLike]:
    if is_name(model) or not (folds := folds_in(absolute(model))):
        return [model]
    names = sorted(str(own.info.fold) for own in folds)
    _, count = parse_fold(names[0])
    if names != sorted(f"{number + 1}/{count}" for number in range(count)):
        warn(f"{model} should hold each of {count} folds once, but holds {', '.join(names)}.")
    if len({own.info.steps for own in folds}) > 1:
        steps = ", ".join(f"{own.info.steps:,}" for own in folds)
        note(f"The folds were trained for {steps} steps.")
    return [own.path for own in folds]


def _require_alike(first: OpenModel, other: OpenModel) -> None:
    def traits(info: ModelInfo) -> dict[str, object]:
        asks_in_words = info.reads_terms or info.task == "reports"
        return {
            "kind": f"{info.dimensions}D {info.task}" + " from prompts" * asks_in_words,
            "channels": None if info.has_backbone else info.channel_names or info.channels,
            "orientation": info.orientation,
            "labels": None if asks_in_words else info.labels,
            "nesting of labels": info.nesting,
            "multi_label": None if asks_in_words else info.settings.get("multi_label"),
        }

    theirs = traits(other.info)
    for name, value in traits(first.info).items():
        if theirs[name] != value:
            raise UserError(
                f"{pretty_path(other.path)} and {pretty_path(first.path)} cannot be averaged, since they "
                f"differ in their {name}: {theirs[name]} and {value}. Give models of one task."
            )
