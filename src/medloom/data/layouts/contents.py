"""Lists what a folder holds, and warns of each file that may be a scan but is left out."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from medloom.core.errors import MAX_LISTED, counted
from medloom.data.cases import Problem
from medloom.data.layouts.dicom import Export, files_of_dicomdir, read_export
from medloom.data.layouts.mask_files import masks_by_name, scans_named_by
from medloom.data.layouts.paths import files_under, is_among_masks
from medloom.data.layouts.words import words_of
from medloom.io import names, tables
from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.directory import is_dicomdir
from medloom.io.formats.dicom.files import is_dicom
from medloom.io.formats.itk import data_files, is_itk
from medloom.io.scans import FORMATS

_NOTES = (
    *(".txt", ".md", ".rst", ".pdf", ".doc", ".docx", ".rtf", ".html", ".htm", ".bib", ".cff"),
    *(".json", ".xml", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".log", ".bval", ".bvec", ".db"),
    *(".py", ".ipynb", ".m", ".r", ".sh", ".md5", ".sha256", ".safetensors", ".svg", ".xls"),
    *tables.SUFFIXES,
)
_OUTLINES = (".json", ".xml")
_TIME_SERIES = re.compile(
    r"(?<![a-z])(4d|bold|fmri|dwi|dti|asl|cine|dce|dsc|perf(usion)?)(?![a-z])"
)
_MADE_FROM_A_SCAN = re.compile(
    r"(superpixel|overlay|thumb(nail)?|preview|heatmap|visuali[sz]ation|screenshot)s?"
    r"|annotated|overlaid"
)
_BIDS_EXTRAS = ("derivatives", "sourcedata")


@dataclass
class Contents:
    volumes: list[Path]
    images: list[Path]
    """The 2D images."""
    export: Export
    problems: list[Problem]


def left_out(paths: Iterable[Path], reason: str) -> list[Problem]:
    """Warns of each path or, if they are too many to list, of the first with their number."""
    listed = sorted(paths)
    if len(listed) > MAX_LISTED:
        reason += f" The same holds for {counted(len(listed) - 1, 'more file')}."
    shown = listed[:1] if len(listed) > MAX_LISTED else listed
    return [Problem(path, "warning", reason) for path in shown]


def contents_of(folder: Path) -> Contents:
    problems: list[Problem] = []
    files = (files_of_dicomdir if is_dicomdir(folder) else files_under)(folder, problems)
    volumes, images = [*filter(names.is_volume, files)], [*filter(names.is_2d_image, files)]
    export = read_export(files, keep_2d=scans_named_by(masks_by_name(images, folder)))
    read = {*map(str, volumes + images), *(f for series in export.series for f in series.files)}
    reported = {problem.path for problem in export.problems}
    others = [path for path in files if str(path) not in read and path not in reported]
    problems += export.problems + _unread(others, volumes, images, folder)
    return Contents(volumes, images, export, problems)


def _unread(
    files: Sequence[Path], volumes: Sequence[Path], images: Sequence[Path], root: Path
) -> list[Problem]:
    stems = {path.with_name(names.stem(path)) for path in (*volumes, *images)} if files else ()

    def may_hold_data(path: Path) -> bool:
        if names.has_suffix(path, _OUTLINES) and is_among_masks(path, root):
            return path.with_suffix("") not in stems and path.stem not in ("labels", "dataset")
        is_note = names.has_suffix(path, _NOTES) or path.name.isalpha() or "tfevents" in path.name
        return not (is_note or is_dicom(path))

    unread = {*filter(may_hold_data, files)}
    for header in filter(is_itk, volumes if unread else ()):
        with suppress(UnusableFile):  # the scan's reader will say what is wrong
            unread.difference_update(data_files(header))
    by_suffix = defaultdict(list)
    for path in unread:
        if not (names.has_suffix(path, (".img", ".img.gz")) and _without_suffixes(path) in stems):
            by_suffix[path.suffix.lower() if path.suffix[1:].isalnum() else ""].append(path)
    reason = (
        f"is not read. If it holds scans or masks, unpack or convert it: medloom reads {FORMATS}."
    )
    return [problem for key in sorted(by_suffix) for problem in left_out(by_suffix[key], reason)]


def _without_suffixes(path: Path) -> Path:
    return path.with_name(re.sub(r"(?i)\.img(\.gz)?$", "", path.name))


def leave_out_companions(contents: Contents) -> None:
    """Removes the time series and the previews that accompany the scans, and warns of them."""
    time_series = {*filter(_is_time_series, contents.volumes)}
    if len(time_series) < len(contents.volumes) + len(contents.export.series):
        contents.volumes = [path for path in contents.volumes if path not in time_series]
        reason = "is a 4D series, and is left out. To use it, save each frame as a 3D file."
        contents.problems += left_out(time_series, reason)
    previews = {
        path
        for path in contents.images
        if any(map(_MADE_FROM_A_SCAN.fullmatch, _last_words(names.stem(path), path.parent.name)))
    }
    if len(previews) < len(contents.images) + len(contents.volumes) + len(contents.export.series):
        contents.images = [path for path in contents.images if path not in previews]
        reason = "seems to be an image that was made from a scan, and is left out."
        contents.problems += left_out(previews, f"{reason} To use it, name it in a table.")


def _last_words(*texts: str) -> list[str]:
    return [word for text in texts for word in words_of(text)[-1:]]


def _is_time_series(path: Path) -> bool:
    if not (names.has_suffix(path, names.NIFTI) and _TIME_SERIES.search(names.stem(path).lower())):
        return False
    import nibabel

    try:
        return max(nibabel.load(path).shape[3:], default=1) > 1
    except Exception:  # the scan's reader will say what is wrong
        return False


def leave_out_bids_extras(contents: Contents, root: Path, masks: Collection[Path]) -> None:
    """Removes the scans below BIDS's `derivatives` and `sourcedata`, if there are others."""

    def extra_folder(path: Path) -> Path | None:
        parts = path.parts[len(root.parts) : -1]
        depth = next((n for n, part in enumerate(parts, start=1) if part in _BIDS_EXTRAS), 0)
        return root.joinpath(*parts[:depth]) if depth and path not in masks else None

    export, files = contents.export, contents.volumes + contents.images
    scans = [*(path for path in files if path not in masks), *(s.path for s in export.series)]
    if None in (folders := {*map(extra_folder, scans)}) and len(folders) > 1:
        contents.volumes = [path for path in contents.volumes if not extra_folder(path)]
        contents.images = [path for path in contents.images if not extra_folder(path)]
        export.series = [series for series in export.series if not extra_folder(series.path)]
        reason = "holds scans that are left out, as BIDS intends. To use them, give it as the data."
        contents.problems += left_out(filter(None, folders), reason)
