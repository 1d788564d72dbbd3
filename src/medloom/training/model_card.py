"""A model folder's `README.md`, which is also its card on the Hugging Face Hub."""

import json
from collections.abc import Mapping, Sequence
from textwrap import indent

from medloom.core.version import __version__
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.io.model_folder import ModelInfo
from medloom.methods.base import training_class_of


def model_card(
    info: ModelInfo,
    training: Mapping[str, object] | None = None,
    scores: Sequence[Mapping[str, str]] = (),
) -> str:
    """`training` has facts on the run, and `scores` is its table of validation."""
    method, preprocessor = training_class_of(info), preprocessor_of(info)
    origin = (
        f"trained for {info.steps:,} steps on {len(info.trained_on):,} scans."
        if info.steps
        else "converted from a published checkpoint. The scans it has seen are not known."
    )
    inputs = {
        "modalities": info.modalities,
        "labels": info.labels,
        **preprocessor.parameters,
    }
    recipe = {"recipe": info.recipe, "fold": info.fold, **(training or {}), "medloom": __version__}
    metrics = (
        "On the validation cases, as prepared for training, with 95% intervals over patients.\n\n"
        + "\n\n".join(map(_block, scores))
        if scores
        else "None are recorded. `medloom evaluate` scores the model."
    )
    bases = f"base_model: {json.dumps(info.bases)}\n" if info.bases else ""
    carried = " It carries the weights of its `base_model`, whose licence holds too." * bool(bases)
    return f"""\
---
library_name: medloom
license: unknown
tags: {json.dumps(["medical-imaging", info.method])}
{bases}---

# A medloom model

This is {method.task.model_kind} for {preprocessor.spatial_dims}D data, from the method `{info.method}`,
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
data.{carried}

## Citation

{method.paper}
"""


def _block(values: Mapping[str, object]) -> str:
    # As JSON in an indented block, a label's name stays text.
    lines = (
        f"{json.dumps(key, ensure_ascii=False)}: {json.dumps(value, ensure_ascii=False)}"
        for key, value in values.items()
        if value or value == 0
    )
    return indent("\n".join(lines), "    ")
