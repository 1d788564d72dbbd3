"""A table with a row a case, and paths relative to itself."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medloom.core.errors import did_you_mean
from medloom.data.cases import Case, Found, Problem, Source, modality_name, split_channel
from medloom.data.channels import telling_names
from medloom.data.labels import read_label_names
from medloom.data.layouts.class_columns import read_classes
from medloom.data.layouts.folder import is_litter, patient_by_path
from medloom.data.layouts.report_columns import SECTIONS, WHOLE, ReportColumns
from medloom.data.settings import DataSettings, Role
from medloom.data.splits import split_name, unknown_split
from medloom.io import nifti, tables
from medloom.io.files import UnusableFile, absolute
from medloom.io.pictures import SUFFIXES, is_picture
from medloom.io.predictions_file import PredictionsFile

USUAL_NAMES: dict[Role, tuple[str, ...]] = {
    "image": ("image", "image_path", "image_file", "img", "scan", "path", "file", "filename"),
    "mask": ("mask", "mask_path", "mask_file", "label_path", "segmentation", "seg"),
    "label": ("label", "dx", "diagnosis", "class", "class_name", "category", "target", "labels"),
    "text": ("text", "report", "report_text", "radiology_report", "caption", "report_path"),
    "findings": ("findings", "report_findings", "section_findings"),
    "impression": (
        *("impression", "impressions", "report_impression", "section_impression"),
        "conclusion",
    ),
    "patient": (
        *("patient", "patient_id", "patientid", "subject", "subject_id", "participant_id"),
        "lesion_id",
    ),
    "split": ("split", "subset", "partition"),
    "modality": ("modality",),
    "case": ("case", "case_id"),
}


def _names(role: Role, settings: DataSettings) -> tuple[str, ...]:
    chosen = settings.columns.get(role)
    return (tables.column_key(chosen),) if chosen else USUAL_NAMES[role]


class Columns:
    """Which of a table's columns plays which role."""

    def __init__(self, table: Path, rows: tables.Rows, settings: DataSettings) -> None:
        first = next(iter(rows.values()))
        self.of = {
            role: next((name for name in _names(role, settings) if name in first), None)
            for role in USUAL_NAMES
        }
        for role, name in settings.columns.items():
            if self.of[role] is None:
                raise UnusableFile(table, f"has no column {name}. {did_you_mean(name, first)}")

        def holds_files(column: str) -> bool:
            paths = (Path(row[column]) for row in rows.values())
            return any(nifti.is_nifti(path) or is_picture(path) for path in paths)

        if (label := self.of["label"]) and holds_files(label):
            self.of["label"], self.of["mask"] = None, self.of["mask"] or label
        self.reports = ReportColumns.find(rows, self.of, settings)
        self.of |= dict.fromkeys((*WHOLE, *SECTIONS))
        if self.of["label"] in self.reports.taken:
            self.of["label"] = None
        channels = [name for name in first if name.startswith("image_") and holds_files(name)]
        self.images = [image] if (image := self.of["image"]) else channels

    def cell(self, row: dict[str, str], role: Role) -> str:
        column = self.of[role]
        return row[column] if column else ""


def _read(table: Path, settings: DataSettings, role: Role) -> tables.Rows | None:
    names = _names(role, settings)

    def is_header(cells: Sequence[str]) -> bool:
        # A line cut at the wrong separator leaves that separator in its cells.
        words = [cell for cell in cells if cell.replace("_", "").isalnum()]
        channels = [word for word in words if word.startswith("image_")]
        return any(cell in names for cell in cells) or (role == "image" and len(channels) > 1)

    return tables.read_table(table, is_header)


def read_rows(table: Path, settings: DataSettings, role: Role) -> tables.Rows:
    """The rows of a table that must have a column for `role`."""
    rows = _read(table, settings, role)
    if rows is None:
        raise UnusableFile(
            table,
            f"has no column `{_names(role, settings)[0]}`. "
            f"Add one, or name it with --set data.columns.{role}=NAME.",
        )
    if not rows:
        raise UnusableFile(table, "has a header but no rows. Add a row for each case.")
    return rows


def find_tables(folder: Path, settings: DataSettings, role: Role) -> list[Path]:
    """The tables directly in a folder that have a column for `role`."""
    files = sorted(path for path in folder.iterdir() if not is_litter(path.name))
    # What `predict` wrote among the data is not its truth.
    files = [path for path in files if path != PredictionsFile(folder).path]
    return [path for path in files if is_table(path) and _read(path, settings, role)]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in tables.SUFFIXES and path.is_file()


def path_in(folder: Path, written: str) -> Path:
    path = Path(written.replace("\\", "/"))
    # CheXpert's paths begin with the name of the table's own folder.
    from_above = path.parts[:1] == (folder.name,) and not (folder / folder.name).exists()
    return absolute((folder.parent if from_above else folder) / path)


def read_case_table(table: Path, settings: DataSettings) -> Found:
    rows = read_rows(table, settings, "image")
    columns = Columns(table, rows, settings)
    if not columns.images:
        raise UnusableFile(table, "has no column of files. Add one named `image`.")
    found = Found()
    taken = {*columns.of.values(), *columns.images, *columns.reports.taken}
    classes = read_classes(table, rows, columns.of["label"], taken, settings, found.problems)
    source = Source(table, read_label_names(table.parent), None, classes.names, classes.multi_label)
    for number, row in rows.items():
        try:
            case = _read_row(row, number, columns, source)
            found.cases.append(
                replace(case, marks=classes.marks.get(number), report=columns.reports.report(row))
            )
        except UnusableFile as error:
            found.problems.append(Problem(error.path, "error", error.reason))
    return found


def _read_row(row: dict[str, str], number: int, columns: Columns, source: Source) -> Case:
    table = source.path
    if blank := [column for column in columns.images if not row[column]]:
        raise UnusableFile(
            table, f"has no {blank[0]} in row {number}. Fill it in, or remove the row."
        )
    split = columns.cell(row, "split")
    if split and not split_name(split):
        raise UnusableFile(table, unknown_split(split, number))
    images = tuple(path_in(table.parent, row[column]) for column in columns.images)
    mask = path_in(table.parent, written) if (written := columns.cell(row, "mask")) else None
    for path in filter(None, (*images, mask)):
        if not path.exists():
            raise UnusableFile(
                path, f"(row {number} of {table.name}) does not exist. {_remedy(path)}"
            )
    modality = modality_name(columns.cell(row, "modality"))
    by_column = [modality_name(column.removeprefix("image")) for column in columns.images]
    # Whichever channel comes first, `NAME_0001` belongs to the case NAME.
    name, channel = split_channel(images[0])
    if is_picture(images[0]) and len(images) > 1:
        raise UnusableFile(table, f"has several pictures in row {number}. Give each its own row.")
    if channel and len(images) == 1:
        name = nifti.stem(images[0])
    # From the table's folder on, however the path is spelt, so that the data can move.
    in_common = set(table.parents)
    parents = [folder.name for folder in reversed(images[0].parents) if folder not in in_common]
    return Case(
        source,
        images,
        tuple(own if own in ("ct", "mr", "pet") else modality for own in by_column),
        name,
        patient=columns.cell(row, "patient") or patient_by_path(parents, name),
        mask=mask,
        split=split_name(split),
        channel_names=telling_names([column.removeprefix("image_") for column in columns.images]),
    )


def _remedy(missing: Path) -> str:
    # Only a few likely names: comparing each missing file with a whole folder takes n² time.
    likely = [nifti.stem(missing) + suffix for suffix in (*nifti.SUFFIXES, *SUFFIXES)]
    likely += [f"images/{name}" for name in likely]
    present = [name for name in likely if (missing.parent / name).exists()]
    return f"Did you mean {present[0]}?" if present else "Correct the path, or remove the row."
