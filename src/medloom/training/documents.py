"""The documents of a run: its `report.html`, and the model card, which is a model's `README.md`."""

import json
from collections.abc import Container, Mapping, Sequence
from textwrap import indent
from typing import Any

from medloom.core import ranks
from medloom.core.settings import Tree
from medloom.core.version import __version__
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.engine.method import Validation
from medloom.engine.trainer import Trainer
from medloom.io.model_folder import ModelInfo
from medloom.io.run_folder import RunFolder
from medloom.methods.base import Training, training_class_of
from medloom.report.figures import ReportFigure, curve_figure
from medloom.report.page import Section, write_page
from medloom.tasks.results import TITLES

Table = Sequence[Mapping[str, str]]

SPELLINGS = TITLES | {"dice": "Dice", "knn": "kNN"}
MONITORED = {"spread": "Spread of the features (0 is a collapse)", "rank": "Rank of the features"}


def model_card(
    info: ModelInfo, facts: Tree | None = None, scores: Table = (), warnings: Sequence[str] = ()
) -> str:
    """Returns a card for the Hugging Face Hub, with a run's `facts` and validation `scores`."""
    method, preprocessor = training_class_of(info), preprocessor_of(info)
    kind = method.task.model_kind
    origin = (
        f"trained for {info.steps:,} steps on {len(info.trained_on):,} scans."
        if info.steps
        else "converted from a published checkpoint. The scans it has seen are not known."
    )
    inputs = {"modalities": info.modalities, "labels": info.labels, **preprocessor.parameters}
    recipe = {"recipe": info.recipe, "fold": info.fold, **(facts or {}), "medloom": __version__}
    metrics = (
        "On the preprocessed validation cases, with 95% confidence intervals over patients.\n\n"
        + "\n\n".join(map(_block, scores))
        if scores
        else "None are recorded. `medloom evaluate` scores the model."
    )
    if info.planned_steps and info.steps < info.planned_steps:
        step = f"step {info.steps:,} of {info.planned_steps:,}"
        origin += f"\n**Warning: its run stopped early, or is still going, at {step}.**"
    if warnings:
        lines = (f"\n    {json.dumps(warning, ensure_ascii=False)}" for warning in warnings)
        metrics += "\n\n**Warnings about its validation scores:**\n" + "".join(lines)
    thresholds = {name: float(f"{label.threshold:.4g}") for name, label in info.calibration.items()}
    inputs["operating thresholds of the calibrated probabilities"] = thresholds
    inputs["postprocessing"] = method.task.describe_postprocessing(info)
    bases = f"base_model: {json.dumps(info.bases)}\n" if info.bases else ""
    base_licence = " It carries the weights of its `base_model`, whose licence holds too."
    return f"""\
---
library_name: medloom
license: unknown
tags: {json.dumps(["medical-imaging", info.method])}
{bases}---

# A medloom model

This is {kind} for {preprocessor.spatial_dims}D data, from the method `{info.method}`,
{origin}
It is for research, not for clinical use.

## Use

MODEL is this folder or, on the Hugging Face Hub, `hf:OWNER/NAME`.

    {method.task.usage(info, "MODEL")}

## Input and output

{_block(inputs)}

`config.json` has the network's sizes.

## Recipe and data

{_block(recipe)}

## Metrics

{metrics}

## Licence

Whoever shares this model sets `license` at the top of this file, within the terms of its training
data.{base_licence if bases else ""}

## Citation

{method.paper}
"""


def _block(values: Mapping[str, object]) -> str:
    # An indented block of JSON keeps a label's name from being rendered as Markdown.
    lines = (
        f"{json.dumps(key, ensure_ascii=False)}: {json.dumps(value, ensure_ascii=False)}"
        for key, value in values.items()
        if value or value == 0
    )
    return indent("\n".join(lines), "    ")


def trained_model_card(
    training: Training[Any, Any],
    info: ModelInfo,
    checksum: str,
    scores: Table,
    scored: int,
    warnings: Sequence[str],
) -> str:
    """`checksum` is that of the training data, and `scores` cover `scored` validation cases."""
    data, config = training.data, training.config
    facts = {
        "training cases": len(data.train),
        "training patients": len({cached.checked.case.patient_key for cached in data.train}),
        "unlabelled training cases": len(training.unlabelled) or None,
        "validation cases": len(data.val),
        "validation cases scored": scored or None,
        "data fingerprint": checksum,
        "batch size": config.batch_size,
        "seed": config.seed,
    }
    return model_card(info, facts, scores, warnings)


def write_run_report(
    run: RunFolder,
    training: Training[Any, Any],
    trainer: Trainer,
    last: Validation,
    scores: Table,
    warnings: Sequence[str],
) -> None:
    data, config, init, network = training.data, training.config, training.init, trainer.network
    saved = training.model_weights(network)
    buffers = dict(network.named_buffers())
    parameters = sum(weight.numel() for key, weight in saved.items() if key not in buffers)
    subset = f" ({len(last.by_case):,} scored)" if 0 < len(last.by_case) < len(data.val) else ""
    unlabelled = f"{len(training.unlabelled):,} unlabelled, " if training.unlabelled else ""
    facts = {
        "Recipe": config.recipe,
        "Started from": config.init or (str(init.path) if init else "random weights"),
        "Cases": f"{len(data.train):,} train, {unlabelled}{len(data.val):,} validation{subset}",
        "Steps": f"{trainer.settings.steps:,}, with a batch size of {config.batch_size}",
        "Parameters": f"{parameters:,}",
        "Hardware": f"{ranks.world_size()} × {config.device}, {config.precision}",
    }
    about_scores = (
        "The final model's metrics on the validation cases, as preprocessed for training, "
        "with 95% confidence intervals over patients."
        if scores
        else "No validation case was scored, so nothing here says how the model does on new scans."
    )
    sections = [
        Section("Validation", about_scores, table=scores),
        Section("Curves", figures=_curves(run, training.outside_sets)),
        *training.sections(network, last),
        Section("Settings", code=run.config.read_text(encoding="utf-8"), folded=True),
    ]
    write_page(run.report, f"Run {run.path.name}", facts, sections, warnings)


def _curves(run: RunFolder, outside_sets: Container[str]) -> list[ReportFigure]:
    lines = run.read_metrics()

    def by_step(name: str) -> dict[int, float]:
        return {line["step"]: line[name] for line in lines if name in line}

    losses = {"training": by_step("loss"), "validation": by_step("val_loss")}
    curves = [curve_figure("Loss", {name: series for name, series in losses.items() if series})]
    for key in lines[-1]:
        if key.startswith("val_") and key != "val_loss" and "/" not in key:
            name = key.removeprefix("val_")
            words = " ".join(SPELLINGS.get(word, word) for word in name.split("_"))
            curves.append(curve_figure(f"Validation {words}", {name: by_step(key)}))
        elif key.removeprefix("val_").partition("/")[0] in outside_sets:
            curves.append(curve_figure(key.removeprefix("val_"), {key: by_step(key)}))
        elif key in MONITORED:
            curves.append(curve_figure(MONITORED[key], {key: by_step(key)}))
    return [*curves, curve_figure("Learning rate", {"lr": by_step("lr")})]
