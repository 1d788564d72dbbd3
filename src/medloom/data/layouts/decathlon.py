"""A Medical Segmentation Decathlon or nnU-Net folder, described by its `dataset.json`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source, modality_name
from medloom.data.labels import parse_labels, parse_regions
from medloom.data.layouts.channels import group_channels, image_cases, telling_names
from medloom.data.layouts.paths import path_in
from medloom.data.layouts.structures import with_mask
from medloom.data.layouts.walking import files_under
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
    modalities, channel_names = tuple(map(modality_name, in_order)), telling_names(in_order)

    scans = files_under(folder / "imagesTr")
    is_scan = is_volume if any(map(is_volume, scans)) else is_2d_image
    if is_scan is is_volume:
        found = group_channels([*filter(is_scan, scans)], source, len(modalities))
    else:
        found = _pictures([*filter(is_scan, scans)], source)
    if content.get("training"):
        found = _listed(content["training"], found, source, description)
    else:
        masks = {stem(path): path for path in filter(is_scan, files_under(folder / "labelsTr"))}
        found.cases = [with_mask(case, masks.pop(case.name, None)) for case in found.cases]
        for path in masks.values():
            found.problems.append(
                Problem(path, "warning", "has no scan in imagesTr, and is left out.")
            )
    found.cases = [
        replace(case, modalities=modalities, channel_names=channel_names)
        if case.dimensions == 3
        else case
        for case in found.cases
    ]
    found.cases = with_listed_fold(found.cases, folder, None) or found.cases
    return found


def _pictures(files: list[Path], source: Source) -> Discovered:
    if [stem(own)[-5:] for own in files[:2]] == ["_0000", "_0001"] and any(
        stem(own).endswith("_0000") for own in files[2:]
    ):
        raise UnusableFile(
            files[1], "is a picture's second channel. Save up to three as one RGB picture."
        )
    return image_cases(files, source)


def _source(declared: Any, description: Path) -> Source:
    entries = declared.values() if isinstance(declared, dict) else ()
    if not any(isinstance(entry, list) and len(entry) > 1 for entry in entries):
        return Source(description.parent, *parse_labels(declared, description))
    labels, ignore, regions = parse_regions(declared, description)
    return Source(description.parent, labels, ignore, regions=regions)


def _listed(entries: Any, on_disk: Discovered, source: Source, description: Path) -> Discovered:
    # nnU-Net's first version lists `NAME.nii.gz` for the files `NAME_0000.nii.gz`, ...
    channel_files = {case.name: case.images for case in on_disk.cases}
    found = Discovered()
    for entry in entries:
        if not isinstance(entry, dict) or "image" not in entry:
            raise UnusableFile(description, 'must list "training" as {"image": ..., "label": ...}.')
        image = path_in(source.path, str(entry["image"]))
        name = stem(image).removesuffix("_0000")
        images = (image,) if image.exists() else channel_files.get(name, (image,))
        mask = path_in(source.path, str(entry["label"])) if entry.get("label") else None
        found.cases.append(with_mask(Case(source, images, (UNKNOWN,), name, patient=name), mask))
    return found


def with_listed_fold(cases: Sequence[Case], folder: Path, fold: str | None) -> list[Case] | None:
    """The splits of nnU-Net's fold of that number, or of its first; None if it lists no such."""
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
