"""Adds what the files beside the scans say: a table of cases or patients, or lists of splits."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medloom.core.errors import counted
from medloom.data.cases import Case, Discovered, Problem, unique_names
from medloom.data.layouts.columns import Columns, find_rows, read_rows
from medloom.data.layouts.contents import left_out
from medloom.data.layouts.label_columns import read_classes
from medloom.data.layouts.paths import entries_in, id_key, informative_folders
from medloom.data.layouts.words import only_names_splits, split_in
from medloom.data.settings import DataSettings, Role
from medloom.data.splits import split_name, unknown_split_message
from medloom.io import names
from medloom.io.files import UnusableFile, read_text


class CaseIndex:
    """Finds cases by their name, by the name that `predict` gives them, or by their folder."""

    def __init__(self, cases: Sequence[Case], root: Path) -> None:
        self._by_name, self._by_folder = defaultdict(set), defaultdict(set)
        for index, (case, unique) in enumerate(zip(cases, unique_names(cases), strict=True)):
            for name in (case.name, unique):
                self._by_name[id_key(name)].add(index)
            for name in (*case.place.parts[len(root.parts) : -1], case.patient):
                self._by_folder[id_key(name)].add(index)

    def named(self, cell: str) -> set[int]:
        spellings = (cell.replace("\\", "/"), names.stem(Path(cell.replace("\\", "/"))))
        return next(filter(None, (self._by_name.get(id_key(text)) for text in spellings)), set())

    def within(self, cell: str) -> set[int]:
        """Returns the cases of a folder or patient. BIDS tables may omit the `sub-` of an id."""
        by_folder = self._by_folder
        return by_folder.get(id_key(cell)) or by_folder.get(id_key(f"sub-{cell}"), set())


def add_table(discovered: Discovered, table: Path, settings: DataSettings, key: Role) -> None:
    """Adds the patients, splits, classes and other cells of a table whose `key` names cases."""
    rows = read_rows(table, settings, key)
    columns, cases = Columns(table, rows, settings), discovered.cases
    index, found = CaseIndex(cases, table.parent), {}
    for number, row in rows.items():
        name = columns.cell(row, key)
        if len(named := index.named(name)) > 1 and key != "patient":
            raise UnusableFile(
                table,
                f"names the case {name!r} in row {number}, but scans share that name. Write the "
                "name of its folder, or add an `image` column.",
            )
        matches = (index.within(name), named) if key == "patient" else (named, index.within(name))
        if indices := next(filter(None, matches), None):
            found[number] = indices
    if not found and key == "patient":
        return  # it is some other table
    # Next to `volume_ml`, the column `label` names a structure that `predict` measured.
    label = None if "volume_ml" in rows.headings else columns.of["label"]
    used = {*columns.of.values()}
    classes = read_classes(table, rows, label, used, settings, discovered.problems)
    # A table of patients often has yes-or-no columns, which must not displace the folders' classes.
    has_other_classes = key == "patient" and not label and any(c.class_labels for c in cases)
    if has_classes := bool(classes.names) and not has_other_classes:
        fields = {"classes": classes.names, "multi_label": classes.multi_label}
        sources = {id(case.source): replace(case.source, **fields) for case in cases}  # type: ignore[arg-type]
        cases[:] = (replace(c, source=sources[id(c.source)], class_labels=None) for c in cases)
    for number, indices in found.items():
        row = rows[number]
        if (split := columns.cell(row, "split")) and not split_name(split):
            raise UnusableFile(table, unknown_split_message(split, number))
        patient, labels = columns.cell(row, "patient"), classes.class_labels.get(number)
        for case_index in indices:
            case = cases[case_index]
            cases[case_index] = replace(
                case,
                patient=patient or case.patient,
                patient_id=patient or case.patient_id,
                split=split_name(split) or case.split,
                class_labels=labels if has_classes and labels is not None else case.class_labels,
                columns=(case.columns or {}) | columns.metadata(row),
            )
    if columns.of["split"] or (columns.of["patient"] and key != "patient"):
        listed = set().union(*found.values())
        unlisted = (case.place for n, case in enumerate(cases) if not (n in listed or case.split))
        reason = f"has no row in {table.name}, so its patient and its split are only assumed."
        discovered.problems += left_out(unlisted, reason)
    if unknown := [number for number in rows if number not in found]:
        message = (
            f"names the {'patient' if key == 'patient' else 'case'} "
            f"{columns.cell(rows[unknown[0]], key)!r} in row {unknown[0]}, but there is no such "
            f"scan ({counted(len(unknown), 'row')} in total)."
        )
        discovered.problems.append(Problem(table, "warning", message))


def add_label_table(discovered: Discovered, table: Path, settings: DataSettings) -> None:
    """Joins the table by the most specific column that it has."""
    if not table.is_file():
        raise UnusableFile(table, "is not a file. Check data.label_table.")
    keys: tuple[Role, ...] = "image", "case", "patient"
    key = next((key for key in keys if find_rows(table, settings, key) is not None), keys[0])
    before = [*discovered.cases]
    add_table(discovered, table, settings, key)
    if all(map(operator.is_, before, discovered.cases)) or not any(
        case.class_labels is not None for case in discovered.cases
    ):
        raise UnusableFile(
            table,
            f"gives no case a label. Check its labels, and that its `{key}` column names cases.",
        )


def names_case_folders(table: Path, settings: DataSettings) -> bool:
    """Returns whether a table's ids are folders with a volume, as in TotalSegmentator's."""
    entries = entries_in(table.parent)
    folders = {p.name: p for p in entries if informative_folders((p.name,)) and p.is_dir()}
    if not folders or not (rows := find_rows(table, settings, "image")):
        return False
    columns = Columns(table, rows, settings)
    if len(columns.images) != 1 or columns.of["mask"] or columns.structures:
        return False
    cells = (row[columns.images[0]] for row in rows.values())
    folder = next(filter(None, map(folders.get, cells)), None)
    return bool(folder and any(map(names.is_volume, entries_in(folder))))


def add_listed_splits(discovered: Discovered, folder: Path) -> None:
    """Gives the cases in a list such as `test_list.txt` that split, unless they have one."""
    lists = [
        (path, split)
        for path in entries_in(folder)
        if path.suffix.lower() == ".txt" and only_names_splits(path.stem)
        if (split := split_in(path.stem))
    ]
    cases = discovered.cases
    if not lists or all(case.split for case in cases):
        return
    index = CaseIndex(cases, folder)
    for path, split in sorted(lists, key=lambda entry: entry[1]):  # `test` wins over `train`
        for line in filter(None, map(str.strip, read_text(path).splitlines())):
            # A line may continue with a label, as in `1.png 0`.
            named = index.named(line) or index.named(line.split()[0])
            for number in named if len(named) == 1 else index.within(line):
                cases[number] = replace(cases[number], split=cases[number].split or split)
