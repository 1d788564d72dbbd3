"""Reads a Medical Segmentation Decathlon or nnU-Net folder, described by its `dataset.json`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source, modality_name
from medloom.data.labels import parse_labels, parse_regions
from medloom.data.layouts.channels import distinct_channel_names, group_channels, image_cases
from medloom.data.layouts.masks import with_mask
from medloom.data.layouts.paths import files_under, path_in
from medloom.data.splits import parse_fold
from medloom.io.files import UnusableFile, read_json, read_text
from medloom.io.names import is_2d_image, is_volume, stem


def read_decathlon(description: Path) -> Discovered:
    folder, content = description.parent, read_json(description)
    source = _source(content.get("labels", {}), description)
    names = content.get("channel_names") or content.get("modality") or {"0": ""}
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        raise UnusableFile(description, 'must number its channels from 0, as in {"0": "CT"}.')
    in_order = [str(names[str(number)]) for number in range(len(names))]
    modalities = tuple(map(modality_name, in_order))
    channel_names = distinct_channel_names(in_order)

    scans = files_under(folder / "imagesTr")
    is_scan = is_volume if any(map(is_volume, scans)) else is_2d_image
    if is_scan is is_volume:
        result = group_channels([*filter(is_scan, scans)], source, len(modalities))
    else:
        result = _read_2d_cases([*filter(is_scan, scans)], source)
    if content.get("training"):
        result = _read_listed_cases(content["training"], result, source, description)
    else:
        masks = {stem(path): path for path in filter(is_scan, files_under(folder / "labelsTr"))}
        result.cases = [with_mask(case, masks.pop(case.name, None)) for case in result.cases]
        message = "has no scan in imagesTr, and is left out."
        result.problems += (Problem(path, "warning", message) for path in masks.values())
    result.cases = [
        replace(case, modalities=modalities, channel_names=channel_names)
        if case.dimensions == 3
        else case
        for case in result.cases
    ]
    result.cases = with_listed_fold(result.cases, folder, None) or result.cases
    return result


def _read_2d_cases(files: list[Path], source: Source) -> Discovered:
    if [stem(file)[-5:] for file in files[:2]] == ["_0000", "_0001"] and any(
        stem(file).endswith("_0000") for file in files[2:]
    ):
        raise UnusableFile(
            files[1], "is the second channel of a 2D image. Save up to three as one RGB image."
        )
    return image_cases(files, source)


def _source(declared: Any, description: Path) -> Source:
    entries = declared.values() if isinstance(declared, dict) else ()
    if not any(isinstance(entry, list) and len(entry) > 1 for entry in entries):
        return Source(description.parent, *parse_labels(declared, description))
    labels, ignore, regions = parse_regions(declared, description)
    return Source(description.parent, labels, ignore, regions=regions)


def _read_listed_cases(
    entries: Any, on_disk: Discovered, source: Source, description: Path
) -> Discovered:
    # nnU-Net's first version lists `NAME.nii.gz` for the files `NAME_0000.nii.gz`, ...
    channel_files = {case.name: case.images for case in on_disk.cases}
    result = Discovered()
    for entry in entries:
        if not isinstance(entry, dict) or "image" not in entry:
            raise UnusableFile(description, 'must list "training" as {"image": ..., "label": ...}.')
        image = path_in(source.path, str(entry["image"]))
        name = stem(image).removesuffix("_0000")
        images = (image,) if image.exists() else channel_files.get(name, (image,))
        mask = path_in(source.path, str(entry["label"])) if entry.get("label") else None
        result.cases.append(with_mask(Case(source, images, (UNKNOWN,), name, patient=name), mask))
    return result


def with_listed_fold(cases: Sequence[Case], folder: Path, fold: str | None) -> list[Case] | None:
    """Applies a fold of nnU-Net's `splits_final.json`, by default the first.

    Returns None if the file is missing or has a different number of folds.
    """
    if not (path := folder / "splits_final.json").is_file():
        return None
    try:
        folds = json.loads(read_text(path))
        number, count = parse_fold(fold) if fold else (0, len(folds))
        if count != len(folds):
            return None
        chosen = folds[number % max(count, 1)]
        splits = {name: split for split in ("train", "val") for name in chosen[split]}
    except (ValueError, LookupError, TypeError):
        raise UnusableFile(path, 'must be a list of {"train": [...], "val": [...]}.') from None
    return [
        case if case.split == "test" else replace(case, split=splits.get(case.name))
        for case in cases
    ]
