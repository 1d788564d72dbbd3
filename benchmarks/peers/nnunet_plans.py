"""Prints the 3D plans of nnU-Net's ResEnc planner for fingerprints, as JSON.

python nnunet_plans.py '[[CASES, SHAPE, SPACING, CHANNELS, CLASSES, CARD_GB], ...]'
"""

import json
import math
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

NAME = "Dataset001_Task"


def plan(cases: int, shape: list, spacing: list, channels: int, classes: int, gb: float) -> dict:
    from nnunetv2.experiment_planning.experiment_planners.residual_unets import (
        residual_encoder_unet_planners as planners,
    )
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    description = {
        "channel_names": dict.fromkeys(range(channels), "zscore"),
        "labels": {"background": 0} | {str(value): value for value in range(1, classes)},
        "dataset": {},
    }
    (home / "raw" / NAME / "dataset.json").write_text(json.dumps(description))
    fingerprint = {"median_relative_size_after_cropping": 1}
    (home / "preprocessed" / NAME / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))
    presets = {8: planners.nnUNetPlannerResEncM, 24: planners.nnUNetPlannerResEncL}
    planner = presets.get(gb, planners.nnUNetPlannerResEncXL)(NAME, gb)
    # nnU-Net has the slice axis first.
    found = planner.get_plans_for_configuration(
        np.array(spacing[::-1]), shape[::-1], "3d_fullres", cases * math.prod(shape), {}
    )
    with torch.device("meta"):
        network = get_network_from_plans(*found["architecture"].values(), channels, classes)
    return {
        "patch": [*map(int, found["patch_size"][::-1])],
        "batch": found["batch_size"],
        "parameters": sum(weight.numel() for weight in network.parameters()),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        for kind in ("raw", "preprocessed", "results"):
            (home / kind / NAME).mkdir(parents=True)
            os.environ[f"nnUNet_{kind}"] = str(home / kind)
        print(json.dumps([plan(*request) for request in json.loads(sys.argv[1])]))
