"""Detects the layout of each DATA argument and lists its cases."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from medloom.core.console import note
from medloom.core.errors import UserError, counted
from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source, modality_name
from medloom.data.layouts.channels import (
    channel_files,
    group_channels,
    image_cases,
    in_channel_order,
    renamed_channels_warning,
)
from medloom.data.layouts.columns import find_tables, is_table, unused_table_warnings
from medloom.data.layouts.decathlon import read_decathlon, with_listed_fold
from medloom.data.layouts.dicom import as_slices, as_volumes, read_dicom_file
from medloom.data.layouts.folder import read_folder
from medloom.data.layouts.masks import with_structures_as_labels
from medloom.data.layouts.matched import read_pattern
from medloom.data.layouts.metadata import (
    add_label_table,
    add_listed_splits,
    add_table,
    names_case_folders,
)
from medloom.data.layouts.pattern import Pattern, is_pattern
from medloom.data.layouts.published_tables import (
    ground_truth_tables,
    mimic_tables,
    read_mimic,
    read_tables,
)
from medloom.data.layouts.sat_lines import holds_sat_lines, read_sat_lines
from medloom.data.patients import identified, read_and_group
from medloom.data.settings import DataSettings, Role
from medloom.data.splits import assign_fold
from medloom.data.terms import term_files
from medloom.io import names
from medloom.io.files import UnusableFile, absolute, collecting_encoding_warnings, pretty_path
from medloom.io.formats.dicom.directory import is_dicomdir
from medloom.io.formats.sat_arrays import is_converted
from medloom.io.model_folder import ModelInfo
from medloom.io.scans import FORMATS
from medloom.io.volume import RAS

KINDS = {2: "2D image", 3: "3D volume"}


def discover(
    settings: DataSettings, channels: int | None = None, channel_names: Sequence[str] | None = ()
) -> Discovered:
    """Lists the cases of every source, without duplicates.

    `channels` and `channel_names` are those of the model, if there is one. If `channel_names` is
    None, each source keeps its channel order.
    """
    if not settings.sources:
        raise UserError("no data was given. Name a folder of scans or a table with --data.")
    result, fold, listed_sources = Discovered(), settings.fold, set()
    masks = _mask_patterns(settings)
    for path in dict.fromkeys(map(absolute, settings.sources)):
        try:
            with _reporting_encodings(result.problems):
                source = _read_source(path, masks.get(path), settings, channels)
                if settings.label_table:
                    add_label_table(source, absolute(settings.label_table), settings)
            source = with_structures_as_labels(source)
            cases = [identified(_with_defaults(case, settings), settings) for case in source.cases]
            folder = path if path.is_dir() else path.parent
            if fold and (listed := with_listed_fold(cases, folder, fold)):
                cases = listed
                listed_sources.add(cases[0].source.path)
            elif fold and settings.split_version == 1:
                cases = assign_fold(cases, fold)
            if channel_names is not None:
                channel_names = channel_names or next((c.channel_names for c in cases), ())
                cases = [in_channel_order(case, channel_names) for case in cases]
                result.problems += renamed_channels_warning(cases, channel_names)
            result.cases += cases
            result.problems += source.problems
        except UnusableFile as error:
            result.problems.append(Problem.of(error))
    unlisted = any(case.source.path not in listed_sources for case in result.cases)
    if fold and unlisted and settings.split_version > 1:
        result.cases = assign_fold(read_and_group(result.cases), fold, listed_sources)
    return _without_repeats(result)


@contextmanager
def _reporting_encodings(problems: list[Problem]) -> Iterator[None]:
    with collecting_encoding_warnings() as messages:
        try:
            yield
        finally:  # a garbled name may be why the source cannot be read
            problems += (Problem(path, "warning", text) for path, text in messages.items())


def _without_repeats(discovered: Discovered) -> Discovered:
    result = Discovered(problems=discovered.problems)
    seen: dict[object, Case] = {}
    for case in discovered.cases:
        # Two lines of a SAT file may list the same scan with different labels.
        label_names = (*(case.source.labels or {}).values(),) if case.source.data_set else ()
        first = seen.setdefault((case.scan_key, case.mask, label_names), case)
        if first is case:
            result.cases.append(case)
        elif conflict := _conflict(first, case):
            message = f"is listed twice, {conflict}"
            result.problems.append(Problem(case.images[0], "warning", message))
    return result


def _conflict(first: Case, case: Case) -> str | None:
    """Describes how two entries for the same scan disagree, if they do."""
    labels = first.class_labels, case.class_labels
    if None not in labels and labels[0] != labels[1]:
        return "with different labels. Merge them into one row."
    if first.split != case.split:
        return f"in two splits; it stays in {first.split or 'the first'}."
    if first.report != case.report and case.report:
        return "with different reports; only the first is used."
    return None


def with_model_orientation(settings: DataSettings, model: ModelInfo) -> DataSettings:
    """Uses the orientation that the model was trained with, unless the user has set one."""
    if "orientation" in settings.model_fields_set:
        return settings
    return settings.model_copy(update={"orientation": model.orientation})


def most_common_dimensions(
    discovered: Discovered, dimensions: Sequence[int], with_masks: bool = False
) -> int:
    counts = Counter(case.dimensions for case in discovered.cases if case.mask or not with_masks)
    if with_masks and not counts:
        return most_common_dimensions(discovered, dimensions)
    return max(dimensions, key=counts.__getitem__)


def keep_dimensions(
    discovered: Discovered, dimensions: Sequence[int], consumer: str, with_masks: bool = False
) -> Discovered:
    """Keeps the 2D or 3D cases that `consumer` accepts. If it accepts both, the majority wins."""
    chosen = most_common_dimensions(discovered, dimensions, with_masks)
    if chosen == 3 and any(case.series and case.dimensions == 2 for case in discovered.cases):
        discovered = as_volumes(discovered)
    elif chosen == 2 and all(case.dimensions == 3 for case in discovered.cases):
        discovered, volume_count = as_slices(discovered), len(discovered.cases)
        if len(discovered.cases) > volume_count:
            note(f"Using each of {len(discovered.cases):,} DICOM slices as a 2D image.")
    counts = Counter(case.dimensions for case in discovered.cases)
    other = 5 - chosen
    if counts[other] and not counts[chosen]:
        raise UserError(
            f"{consumer} takes {KINDS[chosen]}s, but {pretty_path(discovered.cases[0].images[0])} "
            f"is a {KINDS[other]}. Give {KINDS[chosen]}s, or another model or recipe."
        )
    if counts[other]:
        note(f"Using the {KINDS[chosen]}s; leaving out {counted(counts[other], KINDS[other])}.")
    cases = [case for case in discovered.cases if case.dimensions == chosen]
    return Discovered(cases, discovered.problems)


def _mask_patterns(settings: DataSettings) -> dict[Path, Path]:
    """Returns the mask pattern of each source that has one."""
    patterns = [*filter(is_pattern, map(absolute, settings.sources))]
    if settings.masks and len(settings.masks) != len(patterns):
        raise UserError(
            f"data.masks has {counted(len(settings.masks), 'pattern')}, but the data has "
            f"{len(patterns)}. Give one for each pattern of scans, such as "
            "'study/{case}/ct.nii.gz' --set 'data.masks=study/{case}/gtv.nii.gz'."
        )
    return dict(zip(patterns, map(absolute, settings.masks), strict=False))


def _read_source(
    path: Path, masks: Path | None, settings: DataSettings, channels: int | None
) -> Discovered:
    if is_pattern(path):
        pattern = Pattern(path)
        _check_exists(pattern.root)
        result = read_pattern(pattern, Pattern(masks) if masks else None)
        return _with_metadata(result, pattern.root, settings)
    _check_exists(path)
    if is_dicomdir(path):
        return read_folder(path, settings, channels)
    if term_files(path):
        raise UnusableFile(path, "holds terms, not scans. Only sat-knowledge learns from them.")
    if holds_sat_lines(path):
        return read_sat_lines(path)
    if tables_by_kind := mimic_tables(path):
        return read_mimic(tables_by_kind, settings)
    if is_table(path) or (path.suffix.lower() == ".txt" and path.is_file()):
        return _read_case_tables([path], path.parent, settings, channels)
    if path.is_file() and path.suffix.lower() != ".json":
        return _read_file(path, channels)
    description = path if path.is_file() else path / "dataset.json"
    if description.is_file():
        result = read_decathlon(description, settings)
    elif tables := find_tables(path, settings, "image") + ground_truth_tables(path):
        if len(tables) == 1 and holds_sat_lines(tables[0]):
            return read_sat_lines(tables[0])
        return _read_case_tables(tables, path, settings, channels)
    else:
        result = read_folder(path, settings, channels)
    if not (result.cases or result.problems):
        raise UnusableFile(
            path,
            f"holds no scans. Give a folder of {FORMATS} files, a Decathlon or nnU-Net folder, "
            "a table with an `image` column, or a pattern.",
        )
    return _with_metadata(result, description.parent, settings, warns=not description.is_file())


def _check_exists(path: Path) -> None:
    if not path.exists():
        siblings = [other.name for other in path.parent.glob("*")]
        matches = get_close_matches(path.name, siblings, n=1)
        hint = f"Did you mean {matches[0]}?" if matches else "Check the path."
        raise UnusableFile(path, f"does not exist. {hint}")


def _read_case_tables(
    tables: Sequence[Path], folder: Path, settings: DataSettings, channels: int | None
) -> Discovered:
    if len(tables) == 1 and names_case_folders(tables[0], settings):
        result = read_folder(folder, settings, channels)
        add_table(result, tables[0], settings, "image")
        return result
    result = read_tables(tables, settings)
    if settings.split_version > 1:
        add_listed_splits(result, folder)
    return result


def _with_metadata(
    result: Discovered, folder: Path, settings: DataSettings, warns: bool = True
) -> Discovered:
    """Adds the folder's tables and split lists. Runs of format 1 read only its tables of cases."""
    tables: dict[Path, Role] = dict.fromkeys(find_tables(folder, settings, "case"), "case")
    if settings.split_version > 1:
        of_scans = find_tables(folder, settings, "image")
        of_patients = (t for t in find_tables(folder, settings, "patient") if t not in of_scans)
        of_folders = (table for table in of_scans if names_case_folders(table, settings))
        tables = {
            **dict.fromkeys(of_patients, "patient"),
            **dict.fromkeys(of_folders, "image"),
            **tables,
        }
    for table, key in tables.items():
        add_table(result, table, settings, key)
    if settings.split_version > 1:
        add_listed_splits(result, folder)
    if warns:
        result.problems += unused_table_warnings(folder, tables)
    return result


def _read_file(path: Path, channels: int | None) -> Discovered:
    source = Source(path.parent)
    if dicom := read_dicom_file(path):
        return dicom
    if names.is_2d_image(path):
        return image_cases([path], source)
    return group_channels(channel_files(path, channels or 1), source, channels)


def _with_defaults(case: Case, settings: DataSettings) -> Case:
    if case.dicom_intensities != settings.dicom_intensities:
        case = replace(case, dicom_intensities=settings.dicom_intensities)
    if case.dimensions == 2:
        return case
    modality = modality_name(settings.modality)
    renamed = {modality_name(old): modality_name(new) for old, new in settings.modalities.items()}
    keep_orientation = case.orientation != RAS or is_converted(case.images[0])
    mapped = (renamed.get(name, modality if name == UNKNOWN else name) for name in case.modalities)
    orientation = case.orientation if keep_orientation else settings.orientation
    return replace(case, modalities=tuple(mapped), orientation=orientation)
