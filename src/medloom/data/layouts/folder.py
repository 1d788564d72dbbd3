"""A folder of scans, whose sub-folders may name splits, classes and masks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source
from medloom.data.labels import read_label_names
from medloom.data.layouts.channels import group_channels, image_cases
from medloom.data.layouts.dicom import read_export, with_series
from medloom.data.layouts.folder_masks import add_masks, masks_among, scans_named_by
from medloom.data.layouts.folder_names import (
    PATIENT_NAMES,
    is_among_masks,
    own_folders,
    patient_by_path,
    split_of_folder,
)
from medloom.data.layouts.walking import files_under
from medloom.io import names
from medloom.io.formats.dicom.series import Series


def read_folder(folder: Path, channels: int | None = None) -> Discovered:
    files = files_under(folder)
    volumes, pictures = ([*filter(own, files)] for own in (names.is_volume, names.is_2d_image))
    export = read_export(files, apart=scans_named_by(masks_among(pictures, folder, True)))
    found = Discovered(problems=export.problems)
    for stray in (own for own in export.series if is_among_masks(own.path, folder)):
        message = "is a DICOM image among masks, and is left out. Save it as DICOM SEG or NIfTI."
        found.problems.append(Problem(stray.place, "warning", message))
    export.series = [own for own in export.series if not is_among_masks(own.path, folder)]
    stacks, images = (
        [own for own in export.series if bool(own.affine) == n] for n in (True, False)
    )
    for is_single_slice, own_files, series in ((False, volumes, stacks), (True, pictures, images)):
        masks = masks_among(own_files, folder, beside_series=bool(series))
        scans = [path for path in own_files if path not in masks]
        classes = _classes_by_folder([*scans, *(own.place for own in series)], folder)
        labels = read_label_names(folder, *sorted({path.parent for path in masks}))
        source = Source(folder, labels, classes=tuple(sorted({*classes.values()})))
        own = (
            image_cases(scans, source)
            if is_single_slice
            else group_channels(scans, source, channels)
        )
        own.cases = [_in_folder(case, classes) for case in own.cases]
        own.cases += (_of_series(one, source, classes) for one in series)
        takes_drawn = is_single_slice != bool(stacks or volumes)
        add_masks(own, masks, {*export.segmentations} if takes_drawn else (), folder)
        found.cases += own.cases
        found.problems += own.problems
    return found


def _of_series(series: Series, source: Source, classes: dict[Path, str]) -> Case:
    case = Case(source, (series.place,), (UNKNOWN,), names.stem(series.place), "")
    return with_series(_in_folder(case, classes), [series])


def _in_folder(case: Case, classes: dict[Path, str]) -> Case:
    path, is_2d_image = case.images[0], names.is_2d_image(case.images[0])
    parents = path.parts[len(case.source.path.parts) : -1]
    return replace(
        case,
        patient=patient_by_path(
            parents, names.stem(path) if is_2d_image else case.name, is_2d_image
        ),
        split=next(
            filter(None, map(split_of_folder, path.parts[len(case.source.path.parts) :])), None
        ),
        class_labels={classes[path]: 1} if path in classes else None,
    )


def _classes_by_folder(scans: Sequence[Path], root: Path) -> dict[Path, str]:
    """The first folders that tell scans apart. Those of splits and patients are no classes."""
    folders = {
        path: own
        for path in scans
        if (own := own_folders(path.parts[len(root.parts) : -1]))
        and not PATIENT_NAMES.match(own[0])
    }
    depths = range(min(map(len, folders.values()), default=1))
    depth = next((n for n in depths if len({own[n] for own in folders.values()}) > 1), depths[-1])
    return {path: own[depth] for path, own in folders.items()}
