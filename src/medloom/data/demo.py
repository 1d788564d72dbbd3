"""The demo's data set: blocks of the MNI152 template (Fonov et al., 2011), as nilearn ships it."""

from itertools import product
from pathlib import Path

import numpy as np

from medloom.io.files import write_json
from medloom.io.formats.nifti import write_nifti
from medloom.io.tables import write_csv

BLOCK_SIZE = 48
# The template is left-right symmetric, so it is split front from back, with 16 mm between.
Y_STARTS = {"train": (104, 152), "val": (40,)}
X_STARTS, Z_STARTS = (26, 74, 122), (16, 64, 112)
MIN_BRAIN_FRACTION = 0.2


def write_demo_data(folder: Path) -> Path:
    """Writes a table with its scans and masks, and returns a scan that is not trained on."""
    from nilearn import datasets

    scan = datasets.load_mni152_template(resolution=1)
    grey = datasets.load_mni152_gm_template(resolution=1).get_fdata(dtype=np.float32)
    white = datasets.load_mni152_wm_template(resolution=1).get_fdata(dtype=np.float32)
    tissue = np.argmax([1 - grey - white, grey, white], axis=0).astype(np.uint8)
    write_json(folder / "labels.json", {"1": "grey matter", "2": "white matter"})

    rows = []
    for split, starts in Y_STARTS.items():
        for corner in product(X_STARTS, starts, Z_STARTS):
            box = tuple(slice(start, start + BLOCK_SIZE) for start in corner)
            if np.mean(tissue[box] > 0) >= MIN_BRAIN_FRACTION:
                block, name = scan.slicer[box], "block_{:03d}_{:03d}_{:03d}.nii.gz".format(*corner)
                image, mask = f"images/{name}", f"labels/{name}"
                write_nifti(folder / image, block.get_fdata(dtype=np.float32), block.header)
                write_nifti(folder / mask, tissue[box], block.header)
                rows.append({"image": image, "mask": mask, "split": split, "modality": "mr"})
    write_csv(folder / "cases.csv", rows)
    return folder / rows[-1]["image"]
