"""Measures the time and peak memory of the whole `medloom predict` command, with SAT.

python benchmarks sat_memory prompts MODEL CT    1 and 100 prompts, on CT at 512 × 512 × 300 mm
python benchmarks sat_memory window              one window of SAT-Nano, with its text encoder
"""

import argparse
import json
import tempfile
from itertools import product
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.processing import conform
from timing import run_in_subprocess, timed

PARITY = Path(__file__).parents[1] / "tests" / "parity"
PAIRED = ["kidney", "lung", "adrenal gland", "femur", "hip", "humerus", "scapula", "clavicle"]
OTHER_STRUCTURES = [
    *("liver", "spleen", "gallbladder", "stomach", "pancreas", "aorta", "inferior vena cava"),
    *("portal and splenic vein", "duodenum", "small bowel", "colon", "spinal cord", "heart"),
    *("esophagus", "trachea", "thyroid", "urinary bladder", "prostate", "sacrum", "sternum"),
    *("liver tumor", "kidney cyst", "rectum", "pulmonary artery", "superior vena cava"),
    *("anterior hippocampus", "posterior hippocampus", "skull"),
]
MUSCLES = ["iliopsoas", "gluteus maximus", "gluteus medius", "autochthon"]
PROMPTS = [
    *OTHER_STRUCTURES,
    *map(" ".join, product(("left", "right"), [*PAIRED, *MUSCLES])),
    *(f"{side} rib {n}" for side in ("left", "right") for n in range(1, 13)),
    *(
        f"{part} vertebra {n + 1}"
        for part, count in {"cervical": 7, "thoracic": 12, "lumbar": 5}.items()
        for n in range(count)
    ),
]


def write_large_ct(ct: Path, folder: Path) -> None:
    nib.save(conform(nib.load(ct), (512, 512, 300), order=1, cval=-1000), folder / "ct.nii.gz")


def write_nano(folder: Path) -> None:
    """Writes SAT-Nano with random weights, which cost as much to run as the real ones."""
    import torch

    import medloom

    for name in ("manifest", "manifest_text"):
        shapes = json.loads((PARITY / "sat" / f"{name}.json").read_text())
        state = {
            key: torch.randn(shape) / 50 for key, shape in shapes.items() if isinstance(shape, list)
        }
        torch.save({"model_state_dict": state}, folder / name)
    medloom.import_checkpoint(
        "sat", [folder / "manifest", folder / "manifest_text"], folder / "nano"
    )
    voxels = np.random.default_rng(0).integers(1, 500, (288, 288, 96), np.int16)
    nib.save(nib.Nifti1Image(voxels, np.diag([1, 1, 3, 1])), folder / "ct.nii.gz")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["prompts", "window"])
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("ct", type=Path, nargs="?")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.what == "window":
            run_in_subprocess(write_nano, folder)
            model, counts = folder / "nano", [100]
        else:
            run_in_subprocess(write_large_ct, options.ct, folder)
            model, counts = options.model, [1, 100, 1, 100]
        for count in counts:
            flags = [f"--prompt={prompt}" for prompt in PROMPTS[:count]]
            out = ["--modality", "ct", "--out", folder / str(count)]
            cost = timed("predict", model, folder / "ct.nii.gz", *flags, *out)
            print(f"{len(flags)} prompts: {cost}", flush=True)


if __name__ == "__main__":
    main()
