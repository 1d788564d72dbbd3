"""The demo's data set: blocks of the MNI152 template (Fonov et al., 2011)."""

from itertools import product
from pathlib import Path

import nibabel as nib
import numpy as np

from medloom.io.files import write_json
from medloom.io.formats.nifti import write_nifti
from medloom.io.tables import write_csv

TEMPLATE = Path(__file__).with_name("mni152")
BLOCK_SIZE = 48
# The template is left-right symmetric, so it is split front from back, with 16 mm between.
Y_STARTS = {"train": (64, 112), "val": (0,)}
X_STARTS = Z_STARTS = (0, 48, 96)
ORIGIN = (26, 40, 16)
"""The first voxel of the packaged part in the whole template, by which the blocks are named."""
MIN_BRAIN_FRACTION = 0.2


def write_demo_data(folder: Path) -> Path:
    """Writes a table with its scans and masks, and returns a scan that is not trained on."""
    scan, labels = (nib.Nifti1Image.load(TEMPLATE / f"{name}.nii.gz") for name in ("t1", "tissue"))
    intensities, tissue = scan.get_fdata(dtype=np.float32) / 255, np.asarray(labels.dataobj)
    write_json(folder / "labels.json", {"1": "grey matter", "2": "white matter"})

    rows = []
    for split, starts in Y_STARTS.items():
        for corner in product(X_STARTS, starts, Z_STARTS):
            box = tuple(slice(start, start + BLOCK_SIZE) for start in corner)
            if np.mean(tissue[box] > 0) >= MIN_BRAIN_FRACTION:
                header = scan.slicer[box].header
                name = "block_{:03d}_{:03d}_{:03d}.nii.gz".format(*np.add(corner, ORIGIN))
                image, mask = f"images/{name}", f"labels/{name}"
                write_nifti(folder / image, intensities[box], header)
                write_nifti(folder / mask, tissue[box], header)
                rows.append({"image": image, "mask": mask, "split": split, "modality": "mr"})
    write_csv(folder / "cases.csv", rows)
    return folder / rows[-1]["image"]
