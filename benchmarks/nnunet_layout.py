"""Writes a data set in nnU-Net's layout, with medloom's own split, for the peers to read."""

import json
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

from medloom.data.labels import Labels, class_numbers, to_label_values
from medloom.data.masks import classes_of_overlaps
from medloom.data.reading import load_case
from medloom.training.cases import select_training_cases
from medloom.training.config import configure
from medloom.training.request import Request


def export(data: Path, out: Path) -> tuple[dict[str, str], Labels]:
    """`train` becomes `imagesTr`, and `val` `imagesTs`. Returns the arguments of `rename_masks`."""
    config, _ = configure(Request.read("segment-small", {"data.sources": [str(data)]}))
    cases = select_training_cases(config, None)
    ending = ".png" if cases.preprocessor.spatial_dims == 2 else ".nii.gz"
    names = {}
    for number, checked in enumerate([*cases.train, *cases.val]):
        name, loaded = f"case{number:04}", load_case(checked.case)
        is_train = checked.case.split == "train"
        files = {f"images{'Tr' if is_train else 'Ts'}/{name}_0000": loaded.image.voxels[0]}
        if is_train:  # a peer has no notion of an organ that was not contoured
            table = class_numbers(checked.labels, cases.labels)
            classes = classes_of_overlaps(table, loaded.overlaps, cases.labels, {})[loaded.mask]
            files[f"labelsTr/{name}"] = classes.clip(0).astype(np.uint8)
        else:
            names[name + ending] = checked.case.name + ending
        for stem, voxels in files.items():
            path, stored = out / (stem + ending), loaded.in_original_orientation(voxels)
            path.parent.mkdir(parents=True, exist_ok=True)
            if ending == ".png":
                Image.fromarray(stored[..., 0].T.astype(np.uint8)).save(path)
            else:
                nibabel.save(nibabel.Nifti1Image(stored, loaded.scans[0].volume.affine), path)
    description = {
        "name": data.name,
        "channel_names": {"0": cases.train[0].stats.modalities[0]},
        "labels": {name: n for n, name in enumerate(["background", *cases.labels.values()])},
        "numTraining": len(cases.train),
        "file_ending": ending,
    }
    (out / "dataset.json").write_text(json.dumps(description))
    return names, cases.labels


def rename_masks(folder: Path, names: dict[str, str], labels: Labels) -> None:
    """Gives a peer's masks the names and the label values of the original data."""
    for written, name in names.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / written).rename(path)
        if path.suffix == ".png":
            Image.fromarray(to_label_values(np.asarray(Image.open(path)), labels)).save(path)
    is_2d = path.suffix == ".png"
    values = labels if is_2d else dict(enumerate(labels.values(), start=1))
    (folder / "labels.json").write_text(json.dumps(values))
