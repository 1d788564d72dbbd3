"""Trains nnU-Net as planned, but with a small batch, no mirroring and channels last.

python nnunet.py PRECISION FOLDER train DATA MINUTES
python nnunet.py PRECISION FOLDER predict SCANS OUT
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import SimpleITK
import torch

NAME = "Dataset001_Task"
BATCH_SIZES = {"3d_fullres": 2, "2d": 8}
"""The planned ones would leave a CPU too few steps."""


def plan(data: Path) -> tuple[dict, str, dict]:
    shutil.copytree(data, home / "raw" / NAME)
    dataset_json = json.loads((data / "dataset.json").read_text())
    first = next((data / "imagesTr").iterdir())
    spacing = SimpleITK.ReadImage(first).GetSpacing()
    # A CPU gets far more steps from thick slices in 2D.
    configuration = "2d" if len(spacing) == 2 or max(spacing) > 3 * min(spacing) else "3d_fullres"
    planner = Path(sys.executable).with_name("nnUNetv2_plan_and_preprocess")
    options = ["-d", "1", "-c", configuration, "-np", "2", "-npfp", "2"]
    subprocess.run([planner, *options], check=True, capture_output=True)
    plans = json.loads((home / "preprocessed" / NAME / "nnUNetPlans.json").read_text())
    plans["configurations"][configuration]["batch_size"] = BATCH_SIZES[configuration]
    return plans | {"continue_training": False}, configuration, dataset_json


def train(data: Path, seconds: float) -> None:
    from nnunetv2.training.nnUNetTrainer.variants.data_augmentation import nnUNetTrainerNoMirroring

    plans, configuration, dataset_json = plan(data)
    trainer = nnUNetTrainerNoMirroring.nnUNetTrainerNoMirroring(
        plans, configuration, "all", dataset_json, torch.device("cpu")
    )
    trainer.on_train_start()
    with_autocast(trainer.network).train()
    start, steps = time.perf_counter(), 0
    while (progress := (time.perf_counter() - start) / seconds) < 1:
        trainer.optimizer.param_groups[0]["lr"] = trainer.initial_lr * (1 - progress) ** 0.9
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.on_train_end()
    print(f"nnU-Net took {steps} steps")


def predict(scans: Path, out: Path) -> None:
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    [model] = (home / "results" / NAME).iterdir()
    predictor.initialize_from_trained_model_folder(str(model), ["all"])
    with_autocast(predictor.network)
    out.mkdir(exist_ok=True)
    paths = sorted(scans.iterdir())
    predictor.predict_from_files_sequential(
        [[str(path)] for path in paths],
        [str(out / path.name.rpartition("_0000")[0]) for path in paths],
    )
    for sidecar in out.glob("*.json"):
        sidecar.unlink()


def with_autocast(network: torch.nn.Module) -> torch.nn.Module:
    """nnU-Net autocasts only on CUDA."""
    forward = torch.autocast("cpu", enabled=precision == "bf16")(network.forward)

    def with_float_logits(images: torch.Tensor) -> object:
        logits = forward(images)
        if isinstance(logits, list):
            return [level.float().contiguous() for level in logits]
        return logits.float()

    network.forward = with_float_logits
    is_3d = any(weight.ndim == 5 for weight in network.parameters())
    return network.to(memory_format=torch.channels_last_3d if is_3d else torch.channels_last)


if __name__ == "__main__":
    precision, home_path, verb, folder, last = sys.argv[1:]
    home = Path(home_path)
    os.environ |= {
        f"nnUNet_{name}": str(home / name) for name in ("raw", "preprocessed", "results")
    }
    os.environ |= {"nnUNet_compile": "false", "nnUNet_n_proc_DA": "1"}
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # else it uses 1
    torch.manual_seed(0)
    if verb == "train":
        train(Path(folder), 60 * float(last))
    else:
        predict(Path(folder), Path(last))
