"""Builds a run's settings from its recipe, its data, `--init` and the user's overrides."""

from dataclasses import replace
from pathlib import Path

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from medloom.core.console import muted
from medloom.core.errors import UserError
from medloom.core.settings import NULLS, check, flatten, merge, unflatten
from medloom.data.discover import KINDS, discover, most_common_dimensions
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.data.preprocessing.resize import inherited_image_settings
from medloom.data.settings import ImageSettings
from medloom.engine.settings import ScheduleSettings
from medloom.io.files import pretty_path
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.run_folder import RunFolder
from medloom.methods.loading import task_of
from medloom.methods.settings import RunConfig
from medloom.networks.encoders.families import ENCODERS, IMAGE_ENCODERS, encoder_of
from medloom.networks.library_models import open_model_folder
from medloom.training.request import Request, with_paths_from
from medloom.training.resume import resumed_config, saved_config


def configure(
    request: Request, init: ModelFolder | None = None
) -> tuple[RunConfig, ModelFolder | None]:
    """Returns the checked settings and the model to start from, which may be open already."""
    if init is None and request.overrides.get("init") not in NULLS:
        init = open_model_folder(str(request.overrides["init"]))
    if request.variants.keys() & {"for_images", "for_volumes"}:
        request = request.with_variant(
            "for_images" if _dimensions(request, init) == 2 else "for_volumes"
        )
    if (init.info.encoder if init else request.overrides.get("network")) == "unet":
        request = request.with_variant("for_unet")
    if init:
        config = _from_init(request, init)
    elif init := request.method.training.open_base(config := request.config()):
        config = _from_base(request, init)
    # With absolute paths, `config.yaml` repeats the run from any working folder.
    return check(type(config), with_paths_from(Path.cwd(), config.tree(), type(config))), init


def _dimensions(request: Request, init: ModelFolder | None) -> int:
    if init:
        return preprocessor_of(init.info).spatial_dims
    # Making the folds would read every scan, before the run's processes can share that work.
    data = request.config().data.changed({"fold": None})
    with muted():  # the run reads the data again, and prints its notes then
        discovered, training = discover(data), request.method.training
    dimensions = [kind.spatial_dims for kind in training.preprocessors]
    return most_common_dimensions(discovered, dimensions, training.task.target.uses_masks)


def _from_init(request: Request, init: ModelFolder) -> RunConfig:
    training, info = request.method.training, init.info
    preprocessor, encoder = preprocessor_of(info), ENCODERS[info.encoder]
    is_2d = info.encoder in IMAGE_ENCODERS
    has_same_input = any(
        isinstance(preprocessor, kind) and preprocessor.spatial_dims == kind.spatial_dims
        for kind in training.preprocessors
    )
    if not (
        (has_same_input or is_2d)
        and {encoder.name, encoder.transfers_as} & {family.name for family in training.encoders}
        and info.settings.keys() >= {*training.init_needs}
    ):
        raise UserError(
            f"{pretty_path(init.path)} is {task_of(info).model_kind} for "
            f"{KINDS[preprocessor.spatial_dims]}s (encoder: {info.encoder}), which "
            f"{request.recipe['recipe']} cannot start from. {training.init_hint}"
        )
    defaults = preprocessor.inherited_settings() if has_same_input else {}
    if is_2d:
        request = _with_image_encoder(request, info)
        defaults = defaults | inherited_image_settings(info)
    if info.steps:  # imported weights were never trained on medloom's reading of DICOM
        defaults = merge(defaults, {"data": {"dicom_intensities": info.dicom_intensities}})
    if request.recipe.get("schedule", {}).get("warmup") == "0":
        # Without a warm-up, the gradients of a new head would damage the pretrained encoder.
        defaults["schedule"] = {"warmup": ScheduleSettings().warmup}
    fixed = merge(training.network_settings(init), encoder.input_constraints(info.settings))
    return request.config(fixed, defaults | training.default_settings(init))


def _with_image_encoder(request: Request, info: ModelInfo) -> Request:
    with torch.device("meta"):
        encoder = encoder_of(info)
    request = request.with_variant("for_image_encoders")
    # Batch norm makes a network indifferent to the scale of its weights, and so to large updates.
    if not any(isinstance(layer, _BatchNorm) for layer in encoder.module.modules()):
        request = request.with_variant("for_transformers")
    if not (vit := encoder.transformer):
        return request
    size = int(request.recipe.get("images", {}).get("size", ImageSettings().size))
    whole_patches = {"images": {"size": max(2, round(size / vit.patch_size)) * vit.patch_size}}
    return replace(request, recipe=merge(request.recipe, whole_patches))


def _from_base(request: Request, base: ModelFolder) -> RunConfig:
    """A base model fixes the encoders. Its preprocessing applies unless the recipe sets it."""
    training, in_recipe = request.method.training, flatten(request.recipe)
    from_base = flatten(training.default_settings(base))
    defaults = unflatten({key: value for key, value in from_base.items() if key not in in_recipe})
    if base.info.encoder in IMAGE_ENCODERS:
        request = _with_image_encoder(request, base.info)
    return request.config(training.network_settings(base), defaults, source="the base")


def settings_for(request: Request, run: RunFolder) -> tuple[RunConfig, ModelFolder | None]:
    """Returns the settings of a new or resumed run, and the model that it starts from."""
    saved = saved_config(run, request.recipe["recipe"], request.method.config)
    if saved is None:
        return configure(request)
    config = resumed_config(run, saved, request.overrides)
    if config.init:
        return config, open_model_folder(config.init)
    return config, request.method.training.open_base(config)
