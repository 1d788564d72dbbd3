"""nnU-Net's `3d_fullres` as it plans it, but with a batch of 2, no mirroring and channels last.

python nnunet_hippocampus.py PRECISION FOLDER train DATA MINUTES
python nnunet_hippocampus.py PRECISION FOLDER predict SCANS OUT
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

NAME = "Dataset004_Hippocampus"


def planned(data: Path) -> tuple[dict, dict]:
    raw = home / "raw" / NAME
    rows = csv.DictReader((data / "cases.csv").read_text().splitlines())
    cases = [row["case"] for row in rows if row["split"] == "train"]
    for kind, channel in {"imagesTr": "_0000", "labelsTr": ""}.items():
        (raw / kind).mkdir(parents=True)
        for case in cases:
            shutil.copy(data / kind / f"{case}.nii.gz", raw / kind / f"{case}{channel}.nii.gz")
    about = {"channel_names": {"0": "MRI"}, "numTraining": len(cases), "file_ending": ".nii.gz"}
    about["labels"] = {"background": 0, "anterior": 1, "posterior": 2}
    (raw / "dataset.json").write_text(json.dumps(about))
    planner = Path(sys.executable).with_name("nnUNetv2_plan_and_preprocess")
    options = ["-d", "4", "-c", "3d_fullres", "-np", "2", "-npfp", "2"]
    subprocess.run([planner, *options], check=True, capture_output=True)
    plans = json.loads((home / "preprocessed" / NAME / "nnUNetPlans.json").read_text())
    plans["configurations"]["3d_fullres"]["batch_size"] = 2
    return plans | {"continue_training": False}, about


def train(data: Path, seconds: float) -> None:
    from nnunetv2.training.nnUNetTrainer.variants.data_augmentation import nnUNetTrainerNoMirroring

    plans, about = planned(data)
    trainer = nnUNetTrainerNoMirroring.nnUNetTrainerNoMirroring(
        plans, "3d_fullres", "all", about, torch.device("cpu")
    )
    trainer.on_train_start()
    in_precision(trainer.network).train()
    began, steps = time.perf_counter(), 0
    while (done := (time.perf_counter() - began) / seconds) < 1:
        trainer.optimizer.param_groups[0]["lr"] = trainer.initial_lr * (1 - done) ** 0.9
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.on_train_end()
    print(f"nnU-Net took {steps} steps")


def predict(scans: Path, out: Path) -> None:
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    [model] = (home / "results" / NAME).iterdir()
    predictor.initialize_from_trained_model_folder(str(model), ["all"])
    in_precision(predictor.network)
    out.mkdir(exist_ok=True)
    paths = sorted(scans.iterdir())
    predictor.predict_from_files_sequential(
        [[str(path)] for path in paths],
        [str(out / path.name.removesuffix(".nii.gz")) for path in paths],
    )
    for note in out.glob("*.json"):
        note.unlink()


def in_precision(network: torch.nn.Module) -> torch.nn.Module:
    """nnU-Net autocasts only on CUDA."""
    forward = torch.autocast("cpu", enabled=precision == "bf16")(network.forward)

    def with_float_logits(images: torch.Tensor) -> object:
        logits = forward(images)
        if isinstance(logits, list):
            return [own.float().contiguous() for own in logits]
        return logits.float()

    network.forward = with_float_logits
    return network.to(memory_format=torch.channels_last_3d)


if __name__ == "__main__":
    precision, place, verb, folder, last = sys.argv[1:]
    home = Path(place)
    os.environ |= {f"nnUNet_{own}": str(home / own) for own in ("raw", "preprocessed", "results")}
    os.environ |= {"nnUNet_compile": "false", "nnUNet_n_proc_DA": "1"}
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # or it takes 1
    torch.manual_seed(0)
    if verb == "train":
        train(Path(folder), 60 * float(last))
    else:
        predict(Path(folder), Path(last))
