"""A model folder's `README.md`."""

import json

from medloom.io.model_folder import ModelInfo

_KINDS = {
    "encoder": "encoder",
    "masks": "segmentation model",
    "labels": "classifier",
    "reports": "image-text model",
    "terms": "atlas and text encoder",
}
_ADAPTING = {2: "classify-small", 3: "segment-small"}


def model_card(info: ModelInfo, paper: str) -> str:
    kind = f"A {info.dimensions}D {_KINDS[info.task]}"
    adapting = _ADAPTING[info.dimensions]
    asking = " --prompt TERM --modality M" if info.reads_terms else ""
    use = {
        "encoder": f"medloom train {adapting} --data LABELLED --init THIS_FOLDER --out RUN",
        "reports": "medloom predict THIS_FOLDER IMAGE --prompt FINDING --out labels",
        "terms": "medloom train sat-small --data LABELLED --init THIS_FOLDER --out RUN",
    }.get(info.task, f"medloom predict THIS_FOLDER SCAN{asking} --out {info.task}")
    origin = (
        f"trained for {info.steps:,} steps on {len(info.trained_on):,} scans."
        if info.steps
        else "converted from a published checkpoint. The scans it has seen are not known."
    )
    # As JSON in an indented block, a label's name stays text.
    inputs = {
        "modalities": info.modalities,
        "labels": info.labels,
        "bases": info.bases,
        **(info.settings.get("images") or info.settings["preparation"]["modalities"]),
    }
    details = "\n".join(
        f"    {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}"
        for key, value in inputs.items()
        if value
    )
    return f"""\
---
library_name: medloom
tags: [medical-imaging, {info.method}]
---

# A medloom model

{kind} of the method `{info.method}`, {origin}
It is for research, not for clinical use.

## Use

    {use}

## Input and output

{details}

`config.json` has the network's sizes.

## Credit

{paper}
"""
