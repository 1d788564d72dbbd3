"""Reads a folder of scans, whose sub-folders may name splits, patients, classes and masks."""

from pathlib import Path

from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source
from medloom.data.layouts.channels import group_channels, image_cases
from medloom.data.layouts.contents import (
    Contents,
    contents_of,
    leave_out_bids_extras,
    leave_out_companions,
)
from medloom.data.layouts.contrasts import cases_of_channels, contrasts_among
from medloom.data.layouts.dicom import with_series
from medloom.data.layouts.folder_names import (
    add_classes_and_patients,
    add_splits,
    with_patient_and_split,
)
from medloom.data.layouts.label_names import source_of_folder
from medloom.data.layouts.mask_files import masks_among
from medloom.data.layouts.pairing import add_masks
from medloom.data.layouts.paths import is_among_masks
from medloom.data.settings import DataSettings
from medloom.io import names
from medloom.io.formats.dicom.directory import is_dicomdir
from medloom.io.formats.dicom.series import Series


def read_folder(folder: Path, settings: DataSettings, channels: int | None = None) -> Discovered:
    """`folder` may also be a DICOMDIR, which stands for the files of its folder that it lists."""
    contents = contents_of(folder)
    export, folder = contents.export, folder.parent if is_dicomdir(folder) else folder
    leave_out_companions(contents)
    for stray in (series for series in export.series if is_among_masks(series.path, folder)):
        message = "is a DICOM image among masks, and is left out. Save it as DICOM SEG or NIfTI."
        contents.problems.append(Problem(stray.place, "warning", message))
    export.series = [series for series in export.series if not is_among_masks(series.path, folder)]
    masks = masks_in(contents, folder)
    leave_out_bids_extras(contents, folder, masks)
    # Runs of format 1 must resume with the cases and the patients that they began with.
    result, is_new = Discovered(problems=contents.problems), settings.split_version > 1
    has_volumes = bool(contents.volumes or any(series.affine for series in export.series))
    for is_2d, files in ((False, contents.volumes), (True, contents.images)):
        subset_masks, scans = (
            masks.intersection(files),
            [path for path in files if path not in masks],
        )
        source = source_of_folder(folder, subset_masks, folder)
        if is_2d:
            subset = image_cases(scans, source)
        else:
            contrasts = contrasts_among(scans, subset_masks, channels) if is_new else {}
            subset = cases_of_channels(contrasts, source)
            subset += group_channels([p for p in scans if p not in contrasts], source, channels)
        subset.cases = [with_patient_and_split(case, folder) for case in subset.cases]
        dicom = (series for series in export.series if is_2d != bool(series.affine))
        subset.cases += (_series_case(series, source) for series in dicom)
        add_splits(subset, folder)
        add_classes_and_patients(subset, folder, keeps_together=is_new)
        add_masks(
            subset, subset_masks, export.segmentations if is_2d != has_volumes else (), folder
        )
        result += subset
    return result


def masks_in(contents: Contents, root: Path) -> set[Path]:
    is_3d = {bool(series.affine) for series in contents.export.series}
    volumes = masks_among(contents.volumes, root, beside_series=True in is_3d)
    return volumes | masks_among(contents.images, root, beside_series=False in is_3d)


def _series_case(series: Series, source: Source) -> Case:
    case = Case(source, (series.place,), (UNKNOWN,), names.stem(series.place), "")
    return with_series(with_patient_and_split(case, source.path), [series])
