"""A model folder on a device, and a case's way through it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from medloom.commands.model_source import open_source
from medloom.commands.term_modality import known_modality, with_modality
from medloom.core.console import warn
from medloom.core.errors import UserError, counted, did_you_mean
from medloom.core.settings import check, resolved
from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, modality_name
from medloom.data.discover import as_trained, discover, keep_dimensions
from medloom.data.labels import label_key
from medloom.data.preprocessing.images import resize_image
from medloom.data.preprocessing.volumes import preprocess_volume
from medloom.data.reading import (
    LoadedCase,
    LoadedImage,
    is_nearly_black,
    load_case,
    load_image,
    modality_by_values,
)
from medloom.data.settings import DataSettings
from medloom.data.text import Tokenizer
from medloom.engine.hardware import Hardware
from medloom.engine.settings import HardwareSettings
from medloom.io.files import PathLike, UnusableFile, pretty_path
from medloom.io.formats.sat_arrays import is_converted
from medloom.io.model_folder import ModelFolder
from medloom.io.volume import Array, Volume
from medloom.methods import registry
from medloom.methods.encoders import backbone_for, embedder_for
from medloom.methods.settings import ImageModelSettings
from medloom.methods.timm_model import TimmModel
from medloom.tasks.image_text import ImageTextNetwork, TextEmbedder, report_text
from medloom.tasks.masks import MaskPredictor, Planes
from medloom.tasks.mirroring import Mirrored
from medloom.tasks.segmenter import Segmenter
from medloom.tasks.settings import SlidingWindowSettings
from medloom.tasks.terms import TermNetwork, TermReader


class OpenModel:
    """What `predict`, `embed`, `evaluate` and `load` share."""

    def __init__(self, model: PathLike, device: str, precision: str) -> None:
        folder = open_source(model)
        self.folder, self.path, self.info = folder, folder.path, folder.info
        self.hardware = Hardware.choose(
            check(HardwareSettings, {"device": device, "precision": precision})
        ).for_this_rank()
        with torch.random.fork_rng([]):
            self.settings, network = _rebuilt(folder)
        try:
            network.load_state_dict(folder.weights())
        except RuntimeError:
            raise UnusableFile(
                self.path, "has weights that do not fit its config.json. Copy the model again."
            ) from None
        self.network = self.hardware.place(network).eval()
        if isinstance(network, ImageTextNetwork):
            network.finish()
            length, pad_id = self.settings.text.length, self.settings.text_encoder.pad_id
            self._tokenizer = Tokenizer(folder.tokenizer(), length, pad_id)
        elif isinstance(network, TermNetwork):
            tokenizer = Tokenizer(folder.tokenizer(), self.settings.text.length, pad_id=0)
            self.term_reader = TermReader(network, tokenizer)

    def digest(self) -> str:
        """Changes with anything that changes its results, but for the device."""
        return f"{self.folder.file_digest()} {self.hardware.precision}"

    def refuse_encoder(self) -> None:
        if self.info.task == "terms":
            raise UserError(
                f"{pretty_path(self.path)} is a text encoder, which gives no masks. Train SAT with it: "
                f"medloom train sat-small --init {pretty_path(self.path)} --data LABELLED --out RUN"
            )
        if self.info.task != "encoder":
            return
        recipe = "classify-small" if self.info.dimensions == 2 else "segment-small"
        raise UserError(
            f"{pretty_path(self.path)} is an encoder, which gives no masks or labels. Fine-tune it "
            f"first: medloom train {recipe} --init {pretty_path(self.path)} --data LABELLED --out RUN\n"
            "`medloom compare` scores an encoder, and `medloom embed` writes its features."
        )

    def find_inputs(self, settings: DataSettings) -> Discovered:
        """Each scan once, without its mask."""
        found = discover(
            as_trained(settings, self.info), self.info.channels, self.info.channel_order
        )
        found = keep_dimensions(found, [self.info.dimensions], pretty_path(self.path))
        cases = {
            (case.scan_key, case.source.data_set and id(case.source)): replace(case, mask=None)
            for case in found.cases
        }
        return Discovered([*cases.values()], found.problems)

    def read_input(self, case: Case, problems: list[Problem], modality: str | None = None) -> Array:
        """A case's file as the network takes it. Doubts about it go to `problems`."""
        if self.info.has_backbone:
            return self.prepared_image(load_image(case.images[0]), case.images[0], problems)
        case = self.expecting(case, modality)
        loaded = load_case(case)
        problems += loaded.warnings
        return self.prepared_volume(case, loaded).voxels[: self.info.channels]

    def prepared_image(self, image: LoadedImage, path: Path, problems: list[Problem]) -> Array:
        problems += (Problem(path, "warning", doubt) for doubt in image.doubts)
        # All 16 bits leave no doubt.
        if self.settings.images.white < (white := image.full_scale or 0) != 2**16 - 1:
            doubt = (
                f"is deeper than the model's training images, and is read with {white} as white."
            )
            problems.append(Problem(path, "warning", doubt))
        if is_nearly_black(image.full_scale, model_white := resolved(self.settings.images.white)):
            doubt = (
                f"has no value above {white}, and is nearly black to this model, whose white is "
                f"{model_white}. Scale it to that, or give it in 8 bits."
            )
            problems.append(Problem(path, "warning", doubt))
        if image.pixels.shape[2] > self.info.channels:
            problems.append(Problem(path, "warning", "has colour, but the model takes it as grey."))
        return resize_image(image, self.settings.images.size, self.settings.images)

    def prepared_volume(self, case: Case, loaded: LoadedCase) -> Volume:
        modalities = self._modalities(case, loaded)
        return preprocess_volume(
            loaded.image, modalities, self.settings.preparation, case.images[0]
        )

    def features(self, inputs: Iterable[Array]) -> list[Array]:
        with self.hardware.autocast():
            return embedder_for(self.network, self.info)(inputs)

    @property
    def text_embedder(self) -> TextEmbedder:
        if not isinstance(self.network, ImageTextNetwork):
            raise UserError(
                f"{pretty_path(self.path)} reads no text. Give a model of ace-lora or SAT."
            )
        return TextEmbedder(self.network, self._tokenizer, self.settings.text)

    def text_features(self, texts: Sequence[str], modality: str | None = None) -> Array:
        """(texts, E). Each is read as a report is, or as a term: with a modality, as a prompt."""
        if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
            raise UserError("a text to embed is empty. Give each one some words.")
        if self.info.reads_terms:
            reader, terms = self.term_reader, [*map(label_key, texts)]
            reader.tokenizer.warn_of_truncation(terms, "texts")
            if modality is None:
                return reader.unit_vectors(terms)
            return (
                reader.queries(reader.pooled(terms), known_modality(self.info, modality))
                .cpu()
                .numpy()
            )
        embed = self.text_embedder
        texts = [report_text(text, embed.settings) for text in texts]
        embed.tokenizer.warn_of_truncation(texts, "texts")
        with self.hardware.autocast():
            return embed(texts)

    def expecting(self, case: Case, modality: str | None = None) -> Case:
        """The case with as many channels as the model takes, in `modality` if that is given."""
        if self.info.reads_terms:
            return with_modality(self.info, case, modality)
        if self.info.flat:
            return replace(case, modalities=self.info.modalities[0])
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

    def logits(self, case: Case, loaded: LoadedCase, tta: bool) -> Planes:
        """On the upright grid of the case's image. The caller sets the precision."""
        network, info = self.network, self.info
        assert isinstance(network, Segmenter)
        if tta:
            labels = [*info.labels.values()]
            network = Mirrored(network, labels, info.sideways_axis, info.mirrored_axes)
        window = SlidingWindowSettings.model_validate(info.settings.get("window", {}))
        predictor = MaskPredictor(network, resolved(self.settings.crop), window)
        return predictor.logits(self.prepared_volume(case, loaded), loaded.image.grid)

    def _modalities(self, case: Case, loaded: LoadedCase) -> tuple[str, ...]:
        known, path = self.info.modalities, case.images[0]
        if self.info.reads_terms:
            has_air = modality_by_values(loaded.image.voxels[0]) == "ct"
            if has_air != (case.modalities[0] == "ct") and not is_converted(path):
                values = "has the values of CT" if has_air else "has no air, as most CT has"
                warn(f"{pretty_path(path)} is taken as {case.modalities[0]}, but {values}.")
            return case.modalities
        if case.modalities in known:
            return case.modalities
        # Values tell CT from the rest, and no more.
        is_ct = [modality == "ct" for modality in loaded.modalities]
        alike = [kind for kind in known if [modality == "ct" for modality in kind] == is_ct]
        seems, trained = "+".join(loaded.modalities), " or ".join(map("+".join, known))
        if len(alike or known) > 1:
            raise UnusableFile(path, f"could be {trained}. Say which: --set data.modality=NAME.")
        if not alike:
            warn(
                f"{pretty_path(path)} seems to be {seems}, but the model was trained on {trained}."
            )
        return (alike or known)[0]


def _rebuilt(folder: ModelFolder) -> tuple[Any, nn.Module]:
    """The method's settings for a model, and its network with random weights."""
    info = folder.info
    if isinstance(folder, TimmModel):
        return check(ImageModelSettings, info.settings), nn.ModuleDict(
            {"encoder": backbone_for(info)}
        )
    settings = check(registry.config_class(info.method).kept_with_model, info.settings)
    return settings, registry.training_class(info.method).network_for(info)
