"""Preprocessing for text-prompted models, which take each channel as a separate scan.

Such a model adds the modality to every prompt, so `predict` never guesses the modality.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest

from medloom.core.console import warn
from medloom.core.errors import UserError, did_you_mean
from medloom.core.results import format_size
from medloom.core.settings import Shape, Tree, merge, resolved
from medloom.data.cases import UNKNOWN, Case, modality_name
from medloom.data.checks import CheckedCase
from medloom.data.preprocessing.base import Cases
from medloom.data.preprocessing.protocols import protocol_index
from medloom.data.preprocessing.resample import Resample, unseen_modality
from medloom.data.reading import LoadedCase, infer_modality
from medloom.io.files import UnusableFile, pretty_path, read_json
from medloom.io.formats.sat_arrays import is_converted
from medloom.io.model_folder import ModelInfo
from medloom.io.names import stem
from medloom.io.volume import Grid


class ResampleChannels(Resample):
    name, has_protocols = "resample_channels", True

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        self.known = [name for [name] in info.modalities]
        self.protocols = resolved(self.settings.protocols)
        self.patch_sizes: Sequence[Shape] = [*map(tuple, info.settings.get("protocol_crops", ()))]
        """The patch size of each protocol. If there are none, all have `patch_size`."""

    def patch_size_for(self, modality: str, grid: Grid) -> Shape:
        """Returns the patch size for a preprocessed scan."""
        if not self.patch_sizes:
            return self.patch_size
        return self.patch_sizes[protocol_index(self.protocols, modality, grid)]

    def inherited_settings(self) -> Tree:
        """Spacings are fitted again, because the new data may have other protocols."""
        unplanned = {name: {"spacing_mm": "auto"} for name in self.parameters if self.protocols}
        return merge(super().inherited_settings(), {"preparation": {"modalities": unplanned}})

    def summary(self) -> dict[str, str]:
        if not self.protocols:
            return super().summary()
        lines = {}
        for protocol, size in zip_longest(self.protocols, self.patch_sizes):
            scans = f"{protocol.modality} of {format_size([*map(round, protocol.scan_size_mm)])} mm"
            lines[scans] = (
                f"{format_size(protocol.spacing_mm)} mm, {self._intensities(protocol.modality)}, "
                f"patch size {format_size(size or self.patch_size)}"
            )
        return lines

    def describe(self, input_shape: Sequence[int]) -> Tree:
        description = super().describe(input_shape)
        if not self.protocols:
            return description
        description["steps"].insert(
            1,
            "Of the `protocols` with the scan's modality, take the one whose `scan_spacing_mm` and "
            "`scan_size_mm` are nearest to the scan's, by the sum of squared log ratios. Its "
            "`spacing_mm` replaces the modality's. The graph suits those with its `window`.",
        )
        pairs = zip_longest(self.protocols, self.patch_sizes)
        protocols = [entry.tree() | {"window": size or input_shape} for entry, size in pairs]
        return description | {"protocols": protocols}

    @staticmethod
    def channel_order(info: ModelInfo) -> None:
        return None

    @classmethod
    def _check_channels(
        cls, checked: CheckedCase, first: CheckedCase, seen: set[tuple[str, ...]]
    ) -> None:
        if not {*chain(*seen)}.issuperset(checked.stats.modalities):
            raise unseen_modality(checked)

    @classmethod
    def model_fields(cls, config: Tree, train: Cases) -> Tree:
        names = sorted({name for checked in train for name in checked.stats.modalities})
        return {"modalities": [(name,) for name in names]}

    def known_modality(self, modality: str) -> str:
        if modality_name(modality) not in self.known:
            raise UserError(
                f"the model was not trained on the modality {modality}. "
                + (did_you_mean(modality, self.known) or "It has seen no scan.")
            )
        return modality_name(modality)

    def with_modality(
        self, case: Case, modality: str | None = None, guessed: str | None = None
    ) -> Case:
        """Takes `modality`, else what the data or a BIDS sidecar says, else the model's only one.

        `guessed` comes from the scan's intensities, which only distinguish CT from MR.
        """
        path, names = case.images[0], case.modalities
        if modality:
            return replace(case, modalities=(self.known_modality(modality),) * len(names))
        if UNKNOWN in names:
            sidecar = path.with_name(f"{stem(path)}.json")
            stated = read_json(sidecar).get("Modality") if sidecar.is_file() else None
            stated = stated or (guessed if {*self.known} == {"ct", "mr"} else None)
            if not stated and len(self.known) > 1:
                raise UnusableFile(
                    path,
                    f"does not say whether it is {' or '.join(self.known)}. Say which, with --set "
                    "data.modality=NAME, predict's --modality, or a table's `modality` column.",
                )
            names = (modality_name(str(stated or "".join(self.known))),) * len(names)
        try:
            return replace(case, modalities=tuple(map(self.known_modality, names)))
        except UserError as error:
            raise UnusableFile(
                path,
                f"cannot be used: {error} --modality or --set data.modalities.OLD=NEW renames it.",
            ) from None

    def _trained_modalities(self, case: Case, loaded: LoadedCase) -> tuple[str, ...]:
        path, has_air = case.images[0], infer_modality(loaded.image.voxels[0]) == "ct"
        if has_air != (case.modalities[0] == "ct") and not is_converted(path):
            values = "has the values of CT" if has_air else "has no air, as most CT has"
            warn(f"{pretty_path(path)} is taken as {case.modalities[0]}, but {values}.")
        return case.modalities
