"""Small scans with a bright box on the patient's left and a dark one on the right."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np

from support import pictures, reports, terms

INPUTS = Path(__file__).parents[1] / "inputs"
MORE_INPUTS = INPUTS.with_name("inputs-2")
LABELS = {"background": 0, "left box": 1, "right box": 2}

_COMMON = {"device": "cpu", "precision": "fp32", "crop": [16, 16, 8]}
_ENCODER = {
    "encoder": {
        "widths": [4, 8, 12],
        "blocks": [1, 1, 1],
        "expansions": [2, 2, 2],
        "heads": 2,
        "transformer_blocks": 1,
    }
}
TINY = {**pictures.TINY, **reports.TINY, **terms.TINY} | {
    "hyspark": _COMMON | _ENCODER | {"decoder_width": 16, "batch_size": 4},
    "hyspark-small": _COMMON | _ENCODER | {"decoder_width": 16},
    "hyspark-finetune": _COMMON | _ENCODER,
    "segment": _COMMON | {"unet.widths": [8, 16], "unet.blocks": 1},
    "segment-small": _COMMON | {"unet.widths": [8, 16]},
}
"""Settings that make each recipe train quickly."""


def flags(settings):
    """Converts settings to command-line flags."""
    return [
        f"--set={key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in settings.items()
    ]


def phantom(seed):
    """Returns an image, a mask and an affine. No two axes have the same length or spacing."""
    rng = np.random.default_rng(seed)
    shape = np.array([24, 17, 9]) + rng.integers(0, 3, 3)
    mask = np.zeros(shape, np.uint8)
    for value, x in ((1, 2), (2, 14)):
        corner = np.array([x, 3, 1]) + rng.integers(0, 3, 3)
        mask[tuple(map(slice, corner, corner + np.array([7, 8, 5])))] = value
    image = np.array([300, 500, 100])[mask] + rng.normal(0, 15, shape)
    affine = np.diag([1.0, 1.5, 2.5, 1.0])
    affine[:3, 3] = rng.integers(-50, 50, 3)
    return image.astype(np.float32), mask, affine


def save(path, voxels, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)
    return path


def voxels_of(path):
    return np.asarray(nib.load(path).dataobj)


def write_data_set(folder, train=8, val=3, channels=1, labels=LABELS, first_seed=0, modality="MRI"):
    rows = ["case,patient,split"]
    for index in range(train + val):
        image, mask, affine = phantom(first_seed + index)
        name = f"case{index}"
        for channel in range(channels):
            save(
                folder / "imagesTr" / f"{name}_{channel:04d}.nii.gz", image ** (channel + 1), affine
            )
        values = np.array([0, labels.get("left box", 0), labels.get("right box", 0)], np.uint8)
        save(folder / "labelsTr" / f"{name}.nii.gz", values[mask], affine)
        rows.append(f"{name},person{index},{'train' if index < train else 'val'}")
    description = {
        "channel_names": dict.fromkeys(map(str, range(channels)), modality),
        "labels": labels,
    }
    (folder / "dataset.json").write_text(json.dumps(description))
    (folder / "cases.csv").write_text("\n".join(rows))
    return folder
