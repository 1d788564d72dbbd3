"""DICOM files as cases: an export's folder, a series' folder, or one file."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from medloom.core.console import progress
from medloom.core.errors import counted
from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, modality_name
from medloom.data.layouts.folder_names import PATIENT_NAMES
from medloom.data.layouts.walking import files_under
from medloom.io import names
from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.files import is_dicom
from medloom.io.formats.dicom.headers import read_header
from medloom.io.formats.dicom.series import Series, as_image, sort_images

_NO_ONE = re.compile(r"anon(ymous|ymi[sz]ed)?|unknown|none|removed|0*|[x*_-]+", re.IGNORECASE)


@dataclass
class Export:
    series: list[Series] = field(default_factory=list)
    segmentations: list[Path] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def read_export(files: Sequence[Path], shown: bool = True, apart: Collection[str] = ()) -> Export:
    """Of those among `files` that are DICOM. Slices named in `apart` stay 2D images."""
    others = [own for own in files if not names.has_suffix(own, names.VOLUMES + names.IMAGES)]
    headers, strays = [], []
    with progress("Sorting", len(others), shown=shown) as advance:
        for path in others:
            if path.name.upper() != "DICOMDIR" and is_dicom(path):
                headers.append(read_header(path))
            elif not path.suffix[1:].isalpha() and re.search(r"\d", path.name):
                strays.append(path)
            advance("")
    # A file that is named like the slices beside it, but is no DICOM, has failed to copy.
    patterns = {_pattern(own.path) for own in headers} if strays else ()
    headers += (
        read_header(path) for path in strays if _pattern(path) in patterns and path.is_file()
    )
    images = sort_images(headers, apart)
    problems = [*map(Problem.of, images.errors)]
    problems += (Problem(path, "warning", message) for path, message in images.left_out)
    if contours := [own.path for own in headers if own.kind == "contours"]:
        message = (
            f"holds radiotherapy contours, which are not read ({counted(len(contours), 'file')}). "
            "Convert them to DICOM SEG or NIfTI."
        )
        problems.append(Problem(contours[0], "warning", message))
    drawn = [own.path for own in headers if own.kind == "segmentation"]
    return Export(images.series, drawn, problems)


def _pattern(path: Path) -> tuple[Path, str]:
    return path.parent, re.sub(r"[0-9A-Fa-f]*\d[0-9A-Fa-f]*", "#", path.name)


def with_series(case: Case, series: Sequence[Series | None], keep_patient: bool = False) -> Case:
    """`series` is what each of the case's images stands for, if that is DICOM."""
    if not (given := tuple(filter(None, series))):
        return case
    modalities = case.modalities
    if len(modalities) == len(series):
        modalities = tuple(
            modality_name(own.modality)
            if named == UNKNOWN and own and own.affine and own.modality != "OT"
            else named
            for named, own in zip(modalities, series, strict=True)
        )
    first = given[0]
    # Without a name, the series of one study at least stay together.
    patient = first.study if _NO_ONE.fullmatch(first.patient) else first.patient
    # Anonymisers give everyone one ID, or each study its own; a folder's name is then the truth.
    keep_patient = keep_patient or bool(PATIENT_NAMES.fullmatch(case.patient))
    return replace(
        case,
        images=tuple(
            own.path if own else path for path, own in zip(case.images, series, strict=True)
        ),
        modalities=modalities,
        patient=case.patient if keep_patient or not patient else patient,
        series=given,
    )


class SeriesFinder:
    """For paths that a table or a command names. It sorts each folder once."""

    def __init__(self) -> None:
        self._by_file: dict[Path, dict[str, list[Series]]] = {}
        self._errors: dict[Path, list[Problem]] = {}

    def at(self, path: Path, as_volume: bool = False) -> Series | None:
        """None for another format. A slice is a 2D image, unless a volume is asked for."""
        if names.has_suffix(path, names.VOLUMES + names.IMAGES):
            return None
        if path.is_dir():
            export = read_export(files_under(path), shown=False)
            return _only(export.series, export.problems, path)
        if not (path.exists() and is_dicom(path)):
            return None
        header = read_header(path)
        if header.fault:
            raise header.fault
        if header.kind != "image":
            raise UnusableFile(path, f"is DICOM {header.modality}, and no scan. Give its images.")
        if not all(header.planes) or (len(header.planes) == 1 and not as_volume):
            return as_image(header)
        if len(header.planes) > 1:
            export = read_export([path], shown=False)
            return _only(export.series, export.problems, path)
        if (folder := path.parent) not in self._by_file:
            export = read_export(
                sorted(own for own in folder.iterdir() if not names.is_litter(own.name))
            )
            self._errors[folder], self._by_file[folder] = export.problems, defaultdict(list)
            for series in export.series:
                for file in {*series.files}:
                    self._by_file[folder][file].append(series)
        holding = self._by_file[folder][str(path)]
        return _only(holding, [] if holding else self._errors[folder], path)


def _only(series: Sequence[Series], problems: Sequence[Problem], path: Path) -> Series:
    for problem in problems:
        if problem.severity == "error":
            raise UnusableFile(problem.path, problem.message)
    if not series:
        raise UnusableFile(path, "holds no DICOM series. Name a scan's file, or a series' folder.")
    if len(series) > 1:
        raise UnusableFile(
            path, f"holds {len(series)} scans, where one should be. Name one of that one's files."
        )
    return series[0]


def as_volumes(found: Discovered) -> Discovered:
    """Where volumes are needed, a slice stands for its series."""
    finder, result = SeriesFinder(), Discovered(problems=[*found.problems])
    cases: dict[object, Case] = {}
    for case in found.cases:
        try:
            if case.series and case.dimensions == 2 and (whole := finder.at(case.images[0], True)):
                case = with_series(replace(case, name=names.stem(whole.place)), [whole], True)
            cases.setdefault((case.scan_key, case.mask), case)
        except UnusableFile as error:
            result.problems.append(Problem.of(error))
    return Discovered([*cases.values()], [*dict.fromkeys(result.problems)])


def as_slices(found: Discovered) -> Discovered:
    """Where 2D images are needed, each file of a series is one."""
    cases = []
    for case in found.cases:
        if len(case.images) > 1 or not case.series or any(case.series[0].frames):
            cases.append(case)
            continue
        for file in case.series[0].files:
            path = Path(file)
            one = replace(case.series[0], place=path, files=(file,), frames=(0,), affine=None)
            own = replace(case, images=(path,), name=names.stem(path), mask=None, structures=())
            cases.append(replace(own, series=(one,), modalities=(UNKNOWN,)))
    return Discovered(cases, found.problems)
