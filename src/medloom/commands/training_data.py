"""Fitting a run's preparation to its training cases, and saying what came of it."""

from dataclasses import replace
from statistics import median
from typing import Any

from medloom.commands.training_cases import TrainingCases
from medloom.core.console import note
from medloom.core.errors import counted
from medloom.core.results import sides
from medloom.core.settings import resolved
from medloom.data.checks import CheckedCase
from medloom.data.preprocessing.fingerprint import fit_preprocessing
from medloom.data.preprocessing.images import cache_images, fit_images
from medloom.data.preprocessing.volume_cache import cache_volumes
from medloom.data.settings import IntensityWindow, ModalitySettings, ViewSettings
from medloom.io.model_folder import ModelFolder
from medloom.methods import registry
from medloom.methods.settings import ImageRunConfig, RunConfig, VolumeRunConfig
from medloom.methods.training import Training, TrainingData


def fit_to_data(
    config: RunConfig, cases: TrainingCases, init: ModelFolder | None
) -> Training[Any, Any]:
    """The method with its prepared cases, and with no `auto` left that depends on them."""
    facts = [case.stats for case in cases.train]
    data: TrainingData[Any]
    is_2d = bool(cases.train) and cases.train[0].case.dimensions == 2
    if is_2d and isinstance(config, ImageRunConfig):
        images = fit_images(config.images, facts)
        parts = (
            cache_images(cases.train, images, config.views),
            cache_images(cases.val, images, None),
        )
        data = TrainingData(*parts, cases.labels, cases.classes)
        config = config.model_copy(update={"images": images})
    else:
        assert isinstance(config, VolumeRunConfig)
        if is_2d:
            cases = _in_one_colour(cases, init)
            facts = [case.stats for case in cases.train]
        preparation = fit_preprocessing(config.preparation, facts)
        for name in sorted(config.preparation.modalities.keys() - preparation.modalities.keys()):
            note(f"No training scan is {name}, so the preparation for {name} is not used.")
        train, val = (cache_volumes(part, preparation) for part in (cases.train, cases.val))
        data = TrainingData(train, val, cases.labels, cases.classes, cases.statements)
        config = config.model_copy(update={"preparation": preparation})
    return registry.training_class(config.method)(config, data, init)


def _in_one_colour(cases: TrainingCases, init: ModelFolder | None) -> TrainingCases:
    """That of `init`; else colour, if any training image has it."""
    kind = (
        init.info.modalities[0]
        if init
        else max((own.stats.modalities for own in cases.train), key=len)
    )
    train, val = (
        [
            CheckedCase(replace(own.case, modalities=kind), replace(own.stats, modalities=kind))
            for own in part
        ]
        for part in (cases.train, cases.val)
    )
    return replace(cases, train=train, val=val)


def described(training: Training[Any, Any]) -> dict[str, str]:
    data, config = training.data, training.config
    lines = {"cases": f"{len(data.train):,} train, {len(data.val):,} val"} if data.train else {}
    lines |= training.describe()
    if not data.train:
        return lines
    if training.task in ("labels", "reports") and data.labels:
        counts = (data.classes.truth([own.checked.case for own in data.train]) == 1).sum(0)
        names = (f"{name} ({n:,})" for name, n in zip(data.classes.names, counts, strict=True))
        lines["findings" if config.multi_label else "classes"] = ", ".join(names)
    elif data.labels and not training.reads_terms:
        lines["labels"] = ", ".join(data.labels.values())
        if nesting := training.info.nesting:
            lines["nested"] = "; ".join(
                f"{data.labels[outer]} holds {', '.join(data.labels[own] for own in within)}"
                for outer, within in nesting.items()
            )
    if training.task == "reports":
        reports = [str(own.checked.case.report) for own in data.train]
        words = median(len(report.split()) for report in reports)
        lines["reports"] = f"{len(set(reports)):,} different ones, of a median {words:g} words"
    if training.info.flat:
        [first, *_] = config.preparation.modalities.values()
        reduced = resolved(first.spacing_mm)[0]
        lines["images"] = counted(
            training.info.channels, "channel"
        ) + f", reduced {reduced:.3g} times" * (reduced != 1)
        return lines | {"crop": sides(resolved(config.crop)[:2])}
    if data.dimensions == 3:
        lines |= {name: _modality(own) for name, own in config.preparation.modalities.items()}
        return lines | {"crop": sides(resolved(config.crop))}
    images = config.images
    mean, std = (", ".join(f"{n:.3f}" for n in values) for values in (images.mean, images.std))
    white = f"; white is {images.white}" if images.white != 255 else ""
    size = f"{sides([images.size] * 2)}, {counted(images.channels, 'channel')}"
    mirrored = ", and mirrored" if config.views.flip else ""
    return lines | {
        "images": f"{size}; mean {mean}; std {std}{white}",
        "views": f"turned by up to {config.views.rotation_degrees:g}°{mirrored}"
        if config.views != ViewSettings()
        else "the images as they are",
    }


def _modality(modality: ModalitySettings) -> str:
    spacing, window = sides(resolved(modality.spacing_mm)), modality.intensity
    if isinstance(window, IntensityWindow):
        return f"{spacing} mm, clipped to {window.low:g}..{window.high:g}"
    return f"{spacing} mm, each scan {'clipped and ' * (window == 'clipped')}standardised"
