"""Loading a MODEL argument as a model or an ensemble on a device, ready for its task."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from medloom.core.console import note, warn
from medloom.core.errors import UserError
from medloom.core.settings import check
from medloom.data.splits import parse_fold
from medloom.engine.hardware import Hardware
from medloom.engine.settings import HardwareSettings
from medloom.inference.model import Ensemble, LoadedModel
from medloom.io.files import PathLike, absolute
from medloom.io.model_folder import ModelInfo, folds_in, is_name
from medloom.methods import registry
from medloom.methods.base import load_network, training_class_of
from medloom.networks.pretrained import open_model_folder
from medloom.tasks.base import Options, PredictionTask, Task


def task_of(info: ModelInfo) -> type[Task]:
    return training_class_of(info).task


def load_model(model: PathLike, device: str, precision: str) -> LoadedModel:
    folder = open_model_folder(model)
    settings = check(HardwareSettings, {"device": device, "precision": precision})
    hardware, info = Hardware.choose(settings).for_this_rank(), folder.info
    settings_class = registry.method(info.method).config.kept_with_model if info.method else None
    return task_of(info).model_class(
        info,
        settings_class and check(settings_class, info.settings),
        hardware.place(load_network(folder)).eval(),
        folder=folder,
        hardware=hardware,
    )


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
