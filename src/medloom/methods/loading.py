"""Loading a MODEL argument as a model or an ensemble on a device, ready for its task."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from medloom.core.console import note, warn
from medloom.core.errors import UserError
from medloom.core.memory import refusing_lack_of_memory
from medloom.core.settings import check
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.data.preprocessing.resize import Resize
from medloom.data.settings import ImageSettings
from medloom.data.splits import parse_fold
from medloom.engine.hardware import Hardware
from medloom.engine.settings import HardwareSettings
from medloom.inference.model import Ensemble, LoadedModel
from medloom.io.files import PathLike, absolute, pretty_path
from medloom.io.model_folder import ModelFolder, ModelInfo, folds_in, is_name
from medloom.methods import registry
from medloom.methods.base import load_network, training_class_of
from medloom.networks.encoders.families import ENCODERS, encoder_of
from medloom.networks.encoders.image import wrong_size
from medloom.networks.library_models import open_model_folder
from medloom.tasks.base import Options, PredictionTask, Task
from medloom.tasks.embedding.task import Embedding


def task_of(info: ModelInfo) -> type[Task]:
    return training_class_of(info).task


@refusing_lack_of_memory()
def load_model(model: PathLike, device: str, precision: str, size: object = None) -> LoadedModel:
    """`size` replaces the input size of a 2D encoder."""
    folder = open_model_folder(model) if size is None else _at_size(open_model_folder(model), size)
    settings = check(HardwareSettings, {"device": device, "precision": precision})
    hardware, info = Hardware.choose(settings).for_this_rank(), folder.info
    settings_class = registry.method(info.method).config.kept_with_model if info.method else None
    network = load_network(folder)
    if size is not None:
        encoder_of(info, network).check_input((info.channels, *preprocessor_of(info).input_shape))
    return task_of(info).model_class(
        info,
        settings_class and check(settings_class, info.settings),
        hardware.place(network).eval(),
        folder=folder,
        hardware=hardware,
    )


def _at_size(folder: ModelFolder, size: object) -> ModelFolder:
    info, name = folder.info, pretty_path(folder.path)
    if task_of(info) is not Embedding or info.preprocessor != Resize.name:
        raise UserError(f"{name} is not a 2D encoder alone, so images.size cannot be set.")
    images = check(ImageSettings, info.settings["images"] | {"size": size})
    fixed = ENCODERS[info.encoder].input_constraints(info.settings).get("images", {})
    if fixed.get("size", images.size) != images.size:
        raise wrong_size(name, images.size, fixed["size"])
    settings = info.settings | {"images": images.tree()}
    return replace(folder, info=info.model_copy(update={"settings": settings}))


def load_ensemble(
    model: PathLike, others: PathLike | Sequence[PathLike] | None, device: str, precision: str
) -> Ensemble[LoadedModel]:
    """Loads the models. Each may also be a folder that holds the runs of a cross-validation."""
    others = [others] if isinstance(others, str | os.PathLike) else others or []
    sources = [source for path in (model, *others) for source in _expand_folds(path)]
    first, *rest = members = [load_model(source, device, precision) for source in sources]
    for other in rest:
        for (name, expected), (_, actual) in zip(_traits(first), _traits(other), strict=False):
            if actual != expected:
                raise UserError(
                    f"{other} and {first} cannot be averaged, since they differ in their "
                    f"{name}: {actual} and {expected}. Give models of one task."
                )
    return Ensemble(members)


def _traits(model: LoadedModel) -> Iterator[tuple[str, object]]:
    task, preprocessor = task_of(model.info), model.preprocessor
    yield "kind", f"{task.model_kind} in {preprocessor.spatial_dims}D"
    if not preprocessor.converts_channels:
        yield "channels", model.info.channel_names or preprocessor.channels
    yield "orientation", model.info.orientation
    yield from task.ensemble_traits(model.info).items()


def _expand_folds(model: PathLike) -> Sequence[PathLike]:
    if is_name(model) or not (folds := folds_in(absolute(model))):
        return [model]
    names = sorted(str(fold.info.fold) for fold in folds)
    _, count = parse_fold(names[0])
    if names != sorted(f"{number + 1}/{count}" for number in range(count)):
        warn(f"{model} should hold each of {count} folds once, but holds {', '.join(names)}.")
    if len({fold.info.steps for fold in folds}) > 1:
        steps = ", ".join(f"{fold.info.steps:,}" for fold in folds)
        note(f"The folds were trained for {steps} steps.")
    return [fold.path for fold in folds]


def prediction_task(
    model: LoadedModel, options: Options
) -> type[PredictionTask[Any, Any, Any, Any]]:
    """Returns the model's task. It refuses an encoder, and flags that the task does not take."""
    task = task_of(model.info)
    if not issubclass(task, PredictionTask):
        raise task.needs_fine_tuning(model)
    options.refuse_others(task.flags, str(model))
    return task
