"""Reads a Medical Segmentation Decathlon or nnU-Net folder, described by its `dataset.json`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from medloom.core.console import note
from medloom.data.cases import (
    UNKNOWN,
    Case,
    Discovered,
    Problem,
    Source,
    modality_name,
    split_channel,
)
from medloom.data.layouts.channels import distinct_channel_names, group_channels, image_cases
from medloom.data.layouts.contents import left_out
from medloom.data.layouts.label_names import source_named_by
from medloom.data.layouts.masks import with_mask
from medloom.data.layouts.paths import files_under, path_in
from medloom.data.settings import DataSettings
from medloom.data.splits import parse_fold
from medloom.io.files import UnusableFile, is_occupied, read_json, read_text
from medloom.io.names import SCANS, has_suffix, is_2d_image, is_volume, stem


class _Entry(NamedTuple):
    images: Any
    mask: Any
    name: str
    split: str | None


def read_decathlon(description: Path, settings: DataSettings) -> Discovered:
    folder, content = description.parent, read_json(description)
    # Runs of format 1 numbered their regions 1, 2, ..., and must resume with those numbers.
    source = source_named_by(description, folder, in_class_order=settings.split_version > 1)
    names = content.get("channel_names") or content.get("modality") or {"0": ""}
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        raise UnusableFile(description, 'must number its channels from 0, as in {"0": "CT"}.')
    in_order = [str(names[str(number)]) for number in range(len(names))]
    modalities = tuple(map(modality_name, in_order))
    channel_names = distinct_channel_names(in_order)

    scans, masks = files_under(folder / "imagesTr"), files_under(folder / "labelsTr")
    is_scan = is_volume if any(map(is_volume, scans)) else is_2d_image
    if is_scan is is_volume:
        result = group_channels([*filter(is_scan, scans)], source, len(modalities))
    else:
        result = _read_2d_cases([*filter(is_scan, scans)], source)
    entries, on_disk = _listed_entries(content, description), {c.name: c for c in result.cases}
    listed = [_listed_case(entry, on_disk, source) for entry in entries]
    if any(entry.split != "val" for entry in entries):
        result = Discovered(listed)
    else:
        by_name, in_val = {stem(p): p for p in filter(is_scan, masks)}, {c.name for c in listed}
        train = (case for case in result.cases if case.name not in in_val)
        result.cases = [with_mask(case, by_name.get(case.name)) for case in train] + listed
    result.problems += _unused_files(result, scans, masks)
    if held_out := [name for name in ("imagesVa", "imagesTs") if _is_unread(folder / name, result)]:
        note(
            f"Leaving out {' and '.join(held_out)}, whose scans you can give to `medloom predict`."
        )
    result.cases = [
        replace(case, modalities=modalities, channel_names=channel_names)
        if case.dimensions == 3
        else case
        for case in result.cases
    ]
    result.cases = with_listed_fold(result.cases, folder, None) or result.cases
    return result


def _unused_files(found: Discovered, scans: Sequence[Path], masks: Sequence[Path]) -> list[Problem]:
    known = {path for case in found.cases for path in (*case.images, case.mask)}
    with_error = {split_channel(problem.path)[0] for problem in found.problems}

    def unused(files: Sequence[Path]) -> list[Path]:
        others = (path for path in files if path not in known and has_suffix(path, SCANS))
        return [path for path in others if split_channel(path)[0] not in with_error]

    return left_out(unused(scans), "is no case of dataset.json, and is left out.") + left_out(
        unused(masks), "has no scan among the cases of imagesTr, and is left out."
    )


def _is_unread(folder: Path, found: Discovered) -> bool:
    return is_occupied(folder) and all(case.images[0].parent != folder for case in found.cases)


def _read_2d_cases(files: list[Path], source: Source) -> Discovered:
    if [stem(file)[-5:] for file in files[:2]] == ["_0000", "_0001"] and any(
        stem(file).endswith("_0000") for file in files[2:]
    ):
        raise UnusableFile(
            files[1], "is the second channel of a 2D image. Save up to three as one RGB image."
        )
    return image_cases(files, source)


def _listed_entries(content: dict[str, Any], description: Path) -> list[_Entry]:
    """Reads the lists `training` and `validation`, and nnU-Net's mapping `dataset`."""
    entries, lists = [], {"training": None, "validation": "val"}
    if content.get("validation"):
        lists["training"] = "train"
    for key, split in lists.items():
        for entry in content.get(key) or ():
            if not isinstance(entry, dict) or "image" not in entry:
                raise UnusableFile(
                    description, f'must list "{key}" as {{"image": ..., "label": ...}}.'
                )
            entries.append(_Entry(entry["image"], entry.get("label"), "", split))
    named = content.get("dataset")
    for name, entry in named.items() if isinstance(named, dict) else ():
        if not (isinstance(entry, dict) and entry.get("images")):
            raise UnusableFile(
                description, 'must give each case of "dataset" as {"images": [...], "label": ...}.'
            )
        entries.append(_Entry(entry["images"], entry.get("label"), name, lists["training"]))
    return entries


def _listed_case(entry: _Entry, on_disk: dict[str, Case], source: Source) -> Case:
    cells = entry.images if isinstance(entry.images, list) and entry.images else [entry.images]
    images = tuple(path_in(source.path, str(cell)) for cell in cells)
    name = entry.name or stem(images[0]).removesuffix("_0000")
    # nnU-Net's first version lists `NAME.nii.gz` for the files `NAME_0000.nii.gz`, ...
    if name in on_disk and not images[0].exists():
        images = on_disk[name].images
    mask = path_in(source.path, str(entry.mask)) if entry.mask else None
    return with_mask(Case(source, images, (UNKNOWN,), name, name, split=entry.split), mask)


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
