"""Reads a folder of scans, whose sub-folders may name splits, classes and masks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source
from medloom.data.layouts.channels import group_channels, image_cases
from medloom.data.layouts.dicom import read_export, with_series
from medloom.data.layouts.masks import add_masks, masks_among, scans_named_by
from medloom.data.layouts.paths import (
    PATIENT_NAMES,
    files_under,
    informative_folders,
    is_among_masks,
    label_names_for,
    patient_by_path,
    split_of_folder,
)
from medloom.io import names
from medloom.io.formats.dicom.series import Series


def read_folder(folder: Path, channels: int | None = None) -> Discovered:
    unreadable: list[Problem] = []
    files = files_under(folder, unreadable)
    volumes, images_2d = [*filter(names.is_volume, files)], [*filter(names.is_2d_image, files)]
    export = read_export(files, keep_2d=scans_named_by(masks_among(images_2d, folder, True)))
    result = Discovered(problems=unreadable + export.problems)
    for stray in (series for series in export.series if is_among_masks(series.path, folder)):
        message = "is a DICOM image among masks, and is left out. Save it as DICOM SEG or NIfTI."
        result.problems.append(Problem(stray.place, "warning", message))
    export.series = [series for series in export.series if not is_among_masks(series.path, folder)]
    series_3d = [series for series in export.series if series.affine]
    series_2d = [series for series in export.series if not series.affine]
    for is_2d, paths, dicom in ((False, volumes, series_3d), (True, images_2d, series_2d)):
        masks = masks_among(paths, folder, beside_series=bool(dicom))
        scans = [path for path in paths if path not in masks]
        classes = _classes_by_folder([*scans, *(series.place for series in dicom)], folder)
        labels = label_names_for(masks, folder, *sorted({path.parent for path in masks}))
        source = Source(folder, labels, classes=tuple(sorted({*classes.values()})))
        subset = image_cases(scans, source) if is_2d else group_channels(scans, source, channels)
        subset.cases = [_with_folder_metadata(case, classes) for case in subset.cases]
        subset.cases += (_series_case(series, source, classes) for series in dicom)
        gets_dicom_seg = is_2d != bool(series_3d or volumes)
        add_masks(subset, masks, {*export.segmentations} if gets_dicom_seg else (), folder)
        result.cases += subset.cases
        result.problems += subset.problems
    return result


def _series_case(series: Series, source: Source, classes: dict[Path, str]) -> Case:
    case = Case(source, (series.place,), (UNKNOWN,), names.stem(series.place), "")
    return with_series(_with_folder_metadata(case, classes), [series])


def _with_folder_metadata(case: Case, classes: dict[Path, str]) -> Case:
    path, is_2d_image = case.images[0], names.is_2d_image(case.images[0])
    parts = path.parts[len(case.source.path.parts) :]
    name = names.stem(path) if is_2d_image else case.name
    return replace(
        case,
        patient=patient_by_path(parts[:-1], name, is_2d_image),
        split=next(filter(None, map(split_of_folder, parts)), None),
        class_labels={classes[path]: 1} if path in classes else None,
    )


def _classes_by_folder(scans: Sequence[Path], root: Path) -> dict[Path, str]:
    """Takes the classes from the first folder level at which the scans differ.

    Folders that name splits or patients are not classes.
    """
    folders = {
        path: parts
        for path in scans
        if (parts := informative_folders(path.parts[len(root.parts) : -1]))
        and not PATIENT_NAMES.match(parts[0])
    }
    depths = range(min(map(len, folders.values()), default=1))
    differing = (n for n in depths if len({parts[n] for parts in folders.values()}) > 1)
    depth = next(differing, depths[-1])
    return {path: parts[depth] for path, parts in folders.items()}
