"""The pretrained encoders of timm and transformers, presented as model folders.

Each is loaded by its own library. No code from a model's repository runs.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from medloom.core.console import warn
from medloom.core.errors import UserError, counted
from medloom.core.settings import Tree, check
from medloom.data.preprocessing.resize import Resize
from medloom.data.settings import ImageSettings
from medloom.io import hub
from medloom.io.files import PathLike, UnusableFile, absolute, pretty_path, read_json
from medloom.io.model_folder import (
    COLOUR,
    GREY,
    HUB,
    OPEN_CLIP_CONFIG,
    TIMM,
    TIMM_FOLDER,
    TIMM_HUB,
    ModelFolder,
    ModelInfo,
)
from medloom.io.torch_files import refuse_nan
from medloom.networks.encoders.timm import timm_config
from medloom.networks.encoders.transformers import (
    ARCHITECTURES,
    CONFIG_KEYS,
    VisionModel,
    model_and_config,
)
from medloom.networks.pretrained import WEIGHTS
from medloom.networks.settings import BackboneSettings

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
WEIGHT_FILES = [name + end for name in WEIGHTS for end in ("", ".index.json")]
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_HALF = dict.fromkeys(_IMAGENET, (0.5, 0.5, 0.5))
USUAL_PROCESSORS: dict[str, Tree] = {
    "vit": _HALF | {"resample": Image.Resampling.BILINEAR},
    "dinov2": _IMAGENET,
    "dinov2_with_registers": _IMAGENET,
    "clip": {
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    },
    "siglip": _HALF,
}


@dataclass(frozen=True)
class LibraryModel(ModelFolder):
    load: Callable[[], nn.Module]
    """Downloads the weights if it must, and returns the encoder."""

    def weights(self) -> dict[str, Tensor]:
        return dict(self._loaded)

    @cached_property
    def _loaded(self) -> dict[str, Tensor]:
        with torch.random.fork_rng([]):
            weights = self.load().state_dict(prefix="encoder.")
        refuse_nan(self.path, weights)
        return weights

    def __getstate__(self) -> Tree:
        """Another process reads the weights for itself."""
        return vars(replace(self))


def open_model_folder(model: PathLike) -> ModelFolder:
    """Opens a MODEL argument: a folder or a name, of medloom, of timm or of transformers."""
    name = str(model)
    if name.startswith(TIMM) and not name.startswith((TIMM_HUB, TIMM_FOLDER)):
        return _timm_by_name(name.removeprefix(TIMM))
    prefix = next((start for start in (TIMM_HUB, TIMM_FOLDER, HUB) if name.startswith(start)), "")
    rest, is_on_hub = name.removeprefix(prefix), prefix in (TIMM_HUB, HUB)
    source = _Source(name, rest if is_on_hub else absolute(rest))
    folder = source.folder_with()
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if isinstance(config, dict) and not (folder / OPEN_CLIP_CONFIG).is_file():
        if "architecture" in config:
            return _timm_model(source, config)
        if "model_type" in config:
            return _transformers_model(source, config)
    if prefix.startswith(TIMM):
        raise UserError(f"{name} has no config.json of timm. Check the name.")
    return ModelFolder.open(model)


@dataclass(frozen=True)
class _Source:
    name: str
    place: Path | str
    """A folder, or a name on the Hub."""

    def folder_with(self, *files: str) -> Path:
        """Returns a folder with the config, and with whichever of these files the model has."""
        if isinstance(self.place, Path):
            return self.place
        return hub.download(self.place, ["config.json", *files])

    def folder_with_weights(self) -> Path:
        if isinstance(self.place, Path):
            return self.place
        file = hub.fetch(self.place, WEIGHT_FILES)
        shards = read_json(file).get("weight_map", {}).values() if file.suffix == ".json" else ()
        return self.folder_with(file.name, *sorted({*shards}))

    def model(
        self, backbone: BackboneSettings, images: Tree, load: Callable[[], nn.Module]
    ) -> LibraryModel:
        # A path is private, so only a name on the Hub is recorded.
        if isinstance(self.place, Path):
            return LibraryModel(self.place, _info(backbone, images, None), load)
        return LibraryModel(Path(self.name), _info(backbone, images, self.place), load)

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the libraries raise many kinds for a damaged file
            name = pretty_path(self.place) if isinstance(self.place, Path) else self.name
            raise UserError(
                f"{name} cannot be loaded ({hub.first_line(error)}). Copy the whole model again."
            ) from None


def _info(backbone: BackboneSettings, images: Tree, hub_name: str | None) -> ModelInfo:
    settings = check(ImageSettings, images | {"white": 255})
    return ModelInfo(
        method=None,
        recipe=backbone.library,
        task="encoder",
        encoder=backbone.library,
        preprocessor=Resize.name,
        is_base=True,
        modalities=(GREY if settings.channels == 1 else COLOUR,),
        bases=(hub_name.partition("@")[0],) if hub_name else (),
        settings={"backbone": backbone.model_dump(exclude_unset=True), "images": settings.tree()},
    )


# timm


def _timm_images(config: Tree) -> Tree:
    channels, size, _ = config["input_size"]
    images = {"size": size, "channels": channels, "resampling": config["interpolation"]}
    return images | {key: config[key][:channels] for key in ("mean", "std")}


def _timm_by_name(name: str) -> LibraryModel:
    import timm

    config = timm_config(name)
    if not config.has_weights:
        others = timm.list_pretrained(f"{config.architecture}.*")
        raise UserError(
            f"timm has no pretrained weights for {name}. "
            + (f"Try {TIMM}{others[0]}." if others else f"Use --set backbone.name={name}.")
        )
    # The name includes the tag, because timm's default weights may change.
    tagged = ".".join(filter(None, (config.architecture, config.tag)))
    info = _info(BackboneSettings(name=tagged), _timm_images(vars(config)), config.hf_hub_id)
    return LibraryModel(Path(TIMM + name), info, partial(_download_timm, tagged))


def _download_timm(name: str) -> nn.Module:
    import timm

    advice = "On an offline machine, download it elsewhere and copy the HF_HOME folder."
    with hub.downloading(TIMM + name, advice):
        return timm.create_model(name, pretrained=True, num_classes=0)


def _timm_model(source: _Source, config: Tree) -> LibraryModel:
    with source.explaining_failures():
        usual = vars(timm_config(config["architecture"]))
        # UNI states its layer scale beside `model_args`, and asks its users to pass it on.
        arguments = {"init_values": config["init_values"]} if config.get("init_values") else {}
        arguments |= config.get("model_args") or {}
        images = _timm_images(usual | config.get("pretrained_cfg", config))
        images["channels"] = arguments.get("in_chans", images["channels"])
        # A run decides these.
        kept = {
            key: arguments[key]
            for key in arguments.keys() - {"img_size", "in_chans", "num_classes"}
        }
        backbone = BackboneSettings(name=config["architecture"]).with_arguments(kept)
    return source.model(backbone, images, partial(_load_timm, source, kept))


def _load_timm(source: _Source, arguments: Tree) -> nn.Module:
    import timm

    name = f"local-dir:{source.folder_with_weights()}"
    with source.explaining_failures():
        return timm.create_model(name, True, checkpoint_path=None, num_classes=0, **arguments)


# transformers


def _transformers_model(source: _Source, config: Tree) -> LibraryModel:
    name = str(config["model_type"]).removesuffix("_vision_model")
    if name not in ARCHITECTURES:
        raise UserError(
            f"{source.name} is a {name} model, and medloom takes transformers' ViT, DINOv2, CLIP "
            f"and SigLIP. Other image encoders may be in timm: give {TIMM}NAME."
        )
    with source.explaining_failures():
        _, complete = model_and_config(name, config.get("vision_config") or config)
        arguments = {key: getattr(complete, key) for key in CONFIG_KEYS if hasattr(complete, key)}
        images = _processor_images(source, name, arguments)
    text = json.dumps(arguments, sort_keys=True)
    backbone = BackboneSettings(library="transformers", name=name, arguments=text)
    return source.model(backbone, images, partial(_load_transformers, source, name, arguments))


def _processor_images(source: _Source, name: str, arguments: Tree) -> Tree:
    """Reads the image processor's settings. Its central crop is left out: a scan's rim matters."""
    folder, channels = source.folder_with(*PROCESSOR_FILES), arguments["num_channels"]
    files = [read_json(folder / file) for file in PROCESSOR_FILES if (folder / file).is_file()]
    if not files:
        warn(f"{source.name} has no {PROCESSOR_FILES[0]}, so the usual one of {name} is assumed.")
    stated = files[0].get("image_processor", files[0]) if files else {}
    processor = USUAL_PROCESSORS[name] | {k: v for k, v in stated.items() if v is not None}
    if not processor.get("do_normalize", True):
        processor |= {"image_mean": 0, "image_std": 1}
    size = processor.get("crop_size" if processor.get("do_center_crop") else "size")
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    return {
        "size": size or arguments["image_size"],
        "channels": channels,
        "resampling": Image.Resampling(
            processor.get("resample", Image.Resampling.BICUBIC)
        ).name.lower(),
        **{key: _per_channel(processor[f"image_{key}"], channels) for key in ("mean", "std")},
    }


def _per_channel(values: Any, channels: int) -> list[float]:
    return [*values][:channels] if isinstance(values, list | tuple) else [values] * channels


def _load_transformers(source: _Source, name: str, arguments: Tree) -> nn.Module:
    folder, (model_class, config) = source.folder_with_weights(), model_and_config(name, arguments)
    options = {"dtype": torch.float32, "local_files_only": True, "output_loading_info": True}
    with source.explaining_failures(), _quiet_transformers():
        model, report = model_class.from_pretrained(
            folder, config=config, **options, **dict(ARCHITECTURES[name].model_arguments)
        )
    # The library would fill these with random numbers. No image uses the mask token.
    if missing := sorted(key for key in report["missing_keys"] if "mask_token" not in key):
        raise UnusableFile(
            folder,
            f"lacks {counted(len(missing), 'tensor')}, such as {missing[0]}. Copy it again.",
        )
    return VisionModel(name, model)


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hides its progress bar, and its list of the heads and text towers that were left out."""
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
