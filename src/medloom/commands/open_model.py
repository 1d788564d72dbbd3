"""A model folder on a device, and a case's way through it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from medloom.core.console import warn
from medloom.core.errors import UserError, counted, did_you_mean
from medloom.core.settings import check, resolved
from medloom.data.cases import UNKNOWN, Case, modality_name
from medloom.data.preparation import prepare
from medloom.data.reading import LoadedCase
from medloom.engine.hardware import Hardware
from medloom.engine.settings import HardwareSettings
from medloom.io.files import PathLike, UnusableFile, shown
from medloom.io.model_folder import ModelFolder
from medloom.io.volume import Array
from medloom.methods import registry
from medloom.tasks.masks import Box, MaskPredictor
from medloom.tasks.segmenter import Segmenter
from medloom.tasks.settings import WindowSettings


class OpenModel:
    """What `predict`, `evaluate` and `load` share."""

    def __init__(self, model: PathLike, device: str, precision: str) -> None:
        folder = ModelFolder.open(model)
        self.path, self.info = folder.path, folder.info
        self.hardware = Hardware.choose(
            check(HardwareSettings, {"device": device, "precision": precision})
        )
        self.settings = check(
            registry.config_class(self.info.method).kept_with_model, self.info.settings
        )
        with torch.random.fork_rng([]):
            network = registry.training_class(self.info.method).network_for(self.info)
        try:
            network.load_state_dict(folder.weights())
        except RuntimeError:
            raise UnusableFile(
                self.path, "has weights that do not fit its config.json. Copy the model again."
            ) from None
        self.network = self.hardware.place(network).eval()

    def require_masks(self) -> None:
        if self.info.task != "masks":
            raise UserError(
                f"{shown(self.path)} is an encoder, which gives no masks. Fine-tune it first: "
                f"medloom train segment-small --init {shown(self.path)} --data LABELLED --out RUN"
            )

    def expecting(self, case: Case, modality: str | None = None) -> Case:
        """The case with as many channels as the model takes, in `modality` if that is given."""
        channels = self.info.channels
        if modality:
            kinds = {kind[0]: kind for kind in self.info.modalities}
            if modality_name(modality) not in kinds:
                raise UserError(
                    f"the model was not trained on {modality}. {did_you_mean(modality, kinds)}"
                )
            return replace(case, modalities=kinds[modality_name(modality)])
        if len(case.modalities) == channels:
            return case
        if len(case.modalities) > 1:
            have = counted(len(case.modalities), "channel")
            raise UnusableFile(
                case.images[0],
                f"has {have}, but the model takes {channels}. Give it those it was trained on.",
            )
        return replace(case, modalities=(UNKNOWN,) * channels)

    def classes(
        self,
        case: Case,
        loaded: LoadedCase,
        on_probabilities: Callable[[Box, Array], None] | None = None,
    ) -> Array:
        """Classes 0, 1, ... on the upright grid of the case's image."""
        assert isinstance(self.network, Segmenter)
        path = case.images[0]
        prepared = prepare(
            loaded.image, self._modalities(case, loaded), self.settings.preparation, path
        )
        window = WindowSettings.model_validate(self.info.settings.get("window", {}))
        predictor = MaskPredictor(self.network, resolved(self.settings.crop), window)
        with self.hardware.autocast():
            return predictor.classes(prepared, loaded.image.grid, on_probabilities)

    def label_map(self, classes: Array) -> Array:
        """Classes as the labels' own values."""
        values = np.array([0, *self.info.labels])
        return values.astype(np.uint8 if values.max() < 256 else np.int16)[classes]

    def _modalities(self, case: Case, loaded: LoadedCase) -> tuple[str, ...]:
        known, path = self.info.modalities, case.images[0]
        if case.modalities in known:
            return case.modalities
        # Values tell CT from the rest, and no more.
        is_ct = [modality == "ct" for modality in loaded.modalities]
        alike = [kind for kind in known if [modality == "ct" for modality in kind] == is_ct]
        seems, trained = "+".join(loaded.modalities), " or ".join(map("+".join, known))
        if len(alike or known) > 1:
            raise UnusableFile(path, f"could be {trained}. Say which: --set data.modality=NAME.")
        if not alike:
            warn(f"{shown(path)} seems to be {seems}, but the model was trained on {trained}.")
        return (alike or known)[0]
