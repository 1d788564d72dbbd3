"""Reads DICOM as cases, from an exported folder, the folder of one series, or a single file."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from medloom.core.console import progress
from medloom.core.errors import counted
from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source, modality_name
from medloom.data.layouts.paths import PATIENT_NAMES, entries_in, files_under
from medloom.io import names
from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.directory import is_dicomdir, listed_files
from medloom.io.formats.dicom.files import is_dicom
from medloom.io.formats.dicom.headers import read_header
from medloom.io.formats.dicom.series import Series, as_image, sort_images

_ANONYMOUS = re.compile(r"anon(ymous|ymi[sz]ed)?|unknown|none|removed|0*|[x*_-]+", re.IGNORECASE)


@dataclass
class Export:
    series: list[Series] = field(default_factory=list)
    segmentations: list[Path] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def read_export(files: Sequence[Path], shown: bool = True, keep_2d: Collection[str] = ()) -> Export:
    """Sorts the DICOM files among `files` into series. Slices in `keep_2d` stay 2D images."""
    candidates = [p for p in files if not names.has_suffix(p, names.VOLUMES + names.IMAGES)]
    headers, non_dicom = [], []
    with progress("Sorting", len(candidates), shown=shown) as advance:
        for path in candidates:
            if not is_dicomdir(path) and is_dicom(path):
                headers.append(read_header(path))
            elif not path.suffix[1:].isalpha() and re.search(r"\d", path.name):
                non_dicom.append(path)
            advance("")
    # A file that is named like the slices next to it but is not DICOM is a failed copy.
    patterns = {_pattern(header.path) for header in headers} if non_dicom else ()
    headers += (
        read_header(path) for path in non_dicom if _pattern(path) in patterns and path.is_file()
    )
    images = sort_images(headers, keep_2d)
    problems = [*map(Problem.of, images.errors)]
    problems += (Problem(path, "warning", message) for path, message in images.left_out)
    segmentations = [h.path for h in headers if h.kind in ("segmentation", "contours")]
    return Export(images.series, segmentations, problems)


def _pattern(path: Path) -> tuple[Path, str]:
    return path.parent, re.sub(r"[0-9A-Fa-f]*\d[0-9A-Fa-f]*", "#", path.name)


def with_series(case: Case, series: Sequence[Series | None], keep_patient: bool = False) -> Case:
    """`series` has the DICOM series of each of the case's images, or None for another format."""
    if not (present := tuple(filter(None, series))):
        return case
    modalities = case.modalities
    if len(modalities) == len(series):
        modalities = tuple(
            modality_name(dicom.modality)
            if modality == UNKNOWN and dicom and dicom.affine and dicom.modality != "OT"
            else modality
            for modality, dicom in zip(modalities, series, strict=True)
        )
    first = present[0]
    # Without a patient id, the series of one study at least stay in the same split.
    patient = first.study if _ANONYMOUS.fullmatch(first.patient) else first.patient
    # Anonymisers may give all patients one id, or each study a new one, so a folder's id wins.
    keep_patient = keep_patient or bool(PATIENT_NAMES.fullmatch(case.patient))
    if patient and not keep_patient:
        case = replace(case, patient=patient, patient_id=patient)
    images = tuple(s.path if s else path for path, s in zip(case.images, series, strict=True))
    return replace(case, images=images, modalities=modalities, series=present)


class SeriesFinder:
    """Finds the series of a path from a table or a command. Each folder is sorted only once."""

    def __init__(self) -> None:
        self._by_file: dict[Path, dict[str, list[Series]]] = {}
        self._errors: dict[Path, list[Problem]] = {}

    def at(self, path: Path, as_volume: bool = False) -> Series | None:
        """Returns None for other formats. A slice is a 2D image, unless `as_volume` is set."""
        if names.has_suffix(path, names.VOLUMES + names.IMAGES):
            return None
        if path.is_dir() or is_dicomdir(path):
            files = files_under(path) if path.is_dir() else listed_files(path)[0]
            export = read_export(files, shown=False)
            return _single_series(export.series, export.problems, path)
        if not (path.exists() and is_dicom(path)):
            return None
        header = read_header(path)
        if header.fault:
            raise header.fault
        if header.kind != "image":
            raise UnusableFile(path, f"is DICOM {header.modality}, not a scan. Give its images.")
        if not all(header.planes) or (len(header.planes) == 1 and not as_volume):
            return as_image(header)
        if len(header.planes) > 1:
            export = read_export([path], shown=False)
            return _single_series(export.series, export.problems, path)
        if (folder := path.parent) not in self._by_file:
            export = read_export(entries_in(folder))
            self._errors[folder], self._by_file[folder] = export.problems, defaultdict(list)
            for series in export.series:
                for file in {*series.files}:
                    self._by_file[folder][file].append(series)
        matches = self._by_file[folder][str(path)]
        return _single_series(matches, [] if matches else self._errors[folder], path)


def _single_series(series: Sequence[Series], problems: Sequence[Problem], path: Path) -> Series:
    for problem in problems:
        if problem.severity == "error":
            raise UnusableFile(problem.path, problem.message)
    if not series:
        raise UnusableFile(path, "holds no DICOM series. Name a scan's file, or a series' folder.")
    if len(series) > 1 and all(str(path) in volume.files for volume in series):
        raise UnusableFile(
            path,
            f"holds {len(series)} volumes, where one is needed. Give the file or its folder to a "
            "command, which makes a case of each, or convert it to NIfTI with dcm2niix.",
        )
    if len(series) > 1:
        raise UnusableFile(
            path, f"holds {len(series)} scans instead of one. Name a file of the scan to use."
        )
    return series[0]


def read_dicom_file(path: Path) -> Discovered | None:
    """Makes a case of an image, or of each volume of a multi-frame file. Else returns None."""
    planes = read_header(path).planes if is_dicom(path) else ()
    export = read_export([path], shown=False) if len(planes) > 1 and all(planes) else Export()
    if not export.series:
        if not (single := SeriesFinder().at(path)):
            return None
        export = Export([single])
    source, patient = Source(path.parent), names.stem(path)
    cases = [
        with_series(Case(source, (path,), (UNKNOWN,), names.stem(series.place), patient), [series])
        for series in export.series
    ]
    return Discovered(cases, export.problems)


def files_of_dicomdir(path: Path, problems: list[Problem]) -> list[Path]:
    files, missing = listed_files(path)
    if missing:
        message = (
            f"lists {counted(len(missing), 'file')} that cannot be found, such as {missing[0]}, "
            "so a series may lack slices. Copy the whole export again."
        )
        problems.append(Problem(path, "warning", message))
    return files


def as_volumes(discovered: Discovered) -> Discovered:
    """Replaces each DICOM slice with its whole series, for models that need volumes."""
    finder, result = SeriesFinder(), Discovered(problems=[*discovered.problems])
    cases: dict[object, Case] = {}
    for case in discovered.cases:
        try:
            if case.series and case.dimensions == 2 and (series := finder.at(case.images[0], True)):
                case = with_series(replace(case, name=names.stem(series.place)), [series], True)
            cases.setdefault((case.scan_key, case.mask), case)
        except UnusableFile as error:
            result.problems.append(Problem.of(error))
    return Discovered([*cases.values()], [*dict.fromkeys(result.problems)])


def as_slices(discovered: Discovered) -> Discovered:
    """Makes each file of a series a separate case, for models that need 2D images."""
    cases = []
    for case in discovered.cases:
        if len(case.images) > 1 or not case.series or any(case.series[0].frames):
            cases.append(case)
            continue
        for file in case.series[0].files:
            path = Path(file)
            series = replace(case.series[0], place=path, files=(file,), frames=(0,))
            series = replace(series, affine=None, uneven_indices=())
            image = replace(case, images=(path,), series=(series,), modalities=(UNKNOWN,))
            cases.append(replace(image, name=names.stem(path), mask=None, structures=()))
    return Discovered(cases, discovered.problems)
