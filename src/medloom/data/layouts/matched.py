"""Reads the scans that a pattern matches, with the masks of a second pattern or the usual ones."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from medloom.data.cases import UNKNOWN, Case, Discovered, Problem, Source, Structure, modality_name
from medloom.data.layouts.contents import Contents, contents_of, left_out
from medloom.data.layouts.contrasts import cases_of_channels
from medloom.data.layouts.dicom import with_series
from medloom.data.layouts.folder import masks_in
from medloom.data.layouts.folder_names import add_splits, with_patient_and_split
from medloom.data.layouts.label_names import source_of_folder
from medloom.data.layouts.masks import with_masks
from medloom.data.layouts.pairing import add_masks
from medloom.data.layouts.paths import files_under, split_of_folder
from medloom.data.layouts.pattern import Fields, Pattern
from medloom.data.layouts.words import split_in
from medloom.io import names
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.formats.dicom.series import Series


def read_pattern(scans: Pattern, masks: Pattern | None) -> Discovered:
    """Without `masks`, the masks below the pattern's first folder are found by the usual rules."""
    root, contents = scans.root, contents_of(scans.root)
    series = {entry.place: entry for entry in contents.export.series}
    files = [*contents.volumes, *contents.images]
    matched = _matching(scans, files) | {
        place: fields
        for place, entry in series.items()
        if (fields := _fields_of_series(scans, entry)) is not None
    }
    named_masks = _named_masks(masks) if masks else {}
    if matched.keys() <= named_masks.keys():  # as with `{case}/ct.nii` and `{case}/{structure}.nii`
        named_masks = {path: named_masks[path] for path in named_masks if path not in matched}
    mask_files = {*named_masks} if masks else _usual_masks(contents, matched, root)
    if not (matched := {path: matched[path] for path in matched if path not in mask_files}):
        raise _no_match(scans, "scan", [*files, *series])
    source = source_of_folder(scans.path, mask_files, root)
    classes = {fields["label"] for fields in matched.values() if "label" in fields}
    result = _cases(scans, matched, replace(source, classes=tuple(sorted(classes))))
    by_case = [matched[case.images[0]] for case in result.cases]
    result.cases = [
        _with_fields(with_patient_and_split(case, root), found, series)
        for case, found in zip(result.cases, by_case, strict=True)
    ]
    if "split" not in scans.choices:
        add_splits(result, root)
    if masks:
        _add_named_masks(result, by_case, named_masks, scans, masks)
    else:
        add_masks(result, mask_files, contents.export.segmentations, root)
    others = {*files, *series} - matched.keys() - mask_files
    result.problems += left_out(others, "does not match the pattern, and is left out.")
    # A pattern is also the way to skip a damaged file.
    result.problems += (
        problem
        if scans.fields_of(problem.path) is not None
        else replace(problem, severity="warning")
        for problem in contents.problems
    )
    return result


def _matching(pattern: Pattern, files: Sequence[Path]) -> dict[Path, Fields]:
    return {path: fields for path in files if (fields := pattern.fields_of(path)) is not None}


def _fields_of_series(pattern: Pattern, series: Series) -> Fields | None:
    """A pattern may name the folder of a DICOM series, or its files."""
    matches = map(pattern.fields_of, (series.place, series.path.parent, series.path))
    return next((fields for fields in matches if fields is not None), None)


def _usual_masks(contents: Contents, matched: Collection[Path], root: Path) -> set[Path]:
    masks = masks_in(contents, root)
    return masks - {*matched} if masks.issuperset(matched) else masks


def _named_masks(pattern: Pattern) -> dict[Path, Fields]:
    files = files_under(pattern.root)
    readable = [path for path in files if names.has_suffix(path, names.SCANS) or not path.suffix]
    if not (matched := _matching(pattern, readable)):
        raise _no_match(pattern, "mask", readable)
    return matched


def _no_match(pattern: Pattern, noun: str, files: Sequence[Path]) -> UnusableFile:
    if not files:
        return UnusableFile(pattern.path, f"matches no {noun}, as its folder holds none. Check it.")
    return UnusableFile(
        pattern.path,
        f"matches no {noun}. It must match a whole path with its extension, such as "
        f"{pretty_path(files[0])}. A field does not match a /, but **/ matches any folders.",
    )


def _cases(pattern: Pattern, files: Mapping[Path, Fields], source: Source) -> Discovered:
    if "structure" in pattern.choices:
        raise UnusableFile(pattern.path, "has {structure}, which belongs in --set data.masks.")
    if "channel" not in pattern.choices:
        stems = zip(files, map(names.stem, files), strict=True)
        return Discovered([Case(source, (path,), (UNKNOWN,), name, name) for path, name in stems])
    result = cases_of_channels(files, source, pattern.choices["channel"])
    if any(len(case.images) > 1 and names.is_2d_image(case.images[0]) for case in result.cases):
        raise UnusableFile(
            pattern.path,
            "gives 2D images several channels. Save up to three as one RGB image, or give the "
            "field another name than {channel} to make each file a case.",
        )
    return result


def _with_fields(case: Case, fields: Fields, series: Mapping[Path, Series]) -> Case:
    if name := fields.get("split"):
        if not (split := split_of_folder(name) or split_in(name)):
            raise UnusableFile(
                case.images[0], f"has {name!r} for {{split}}, which must be train, val or test."
            )
        case = replace(case, split=split)
    if patient := fields.get("patient"):
        case = replace(case, patient=patient, patient_id=patient)
    if modality := fields.get("modality"):
        case = replace(case, modalities=(modality_name(modality),) * len(case.images))
    case = replace(
        case,
        class_labels={fields["label"]: 1} if "label" in fields else None,
        columns={name: value for name, value in fields.items() if name != "channel"},
    )
    return with_series(case, [*map(series.get, case.images)], bool(patient))


def _add_named_masks(
    discovered: Discovered,
    case_fields: Sequence[Fields],
    files: Mapping[Path, Fields],
    scans: Pattern,
    masks: Pattern,
) -> None:
    """A mask belongs to the scan that agrees with it in the fields that both patterns have."""
    shared = [name for name in masks.choices if name in scans.choices.keys() - {"channel"}]
    if not shared:
        raise UnusableFile(
            masks.path, "shares no field with the scans' pattern. Give both one, such as {case}."
        )
    cases_by_key, masks_by_key = defaultdict(list), defaultdict(list)
    for index, fields in enumerate(case_fields):
        cases_by_key[tuple(map(fields.get, shared))].append(index)
    for path, fields in files.items():
        masks_by_key[tuple(map(fields.get, shared))].append(path)
    unmatched = []
    for key, paths in masks_by_key.items():
        if len(indices := cases_by_key[key]) != 1:
            unmatched += paths
            continue
        case = discovered.cases[indices[0]]
        if "structure" in masks.choices:
            structures = tuple(Structure(path, files[path]["structure"]) for path in paths)
            case = replace(case, mask=paths[0], structures=structures)
        elif other := next((path for path in paths if files[path] != files[paths[0]]), None):
            message = (
                f"and {pretty_path(paths[0])} are masks of one scan. In data.masks, name one of "
                "them, or write {structure} if they differ in that, or * to add them together."
            )
            discovered.problems.append(Problem(other, "error", message))
        else:
            case = with_masks(case, paths)
        discovered.cases[indices[0]] = case
    fields_text = " and ".join(f"{{{name}}}" for name in shared)
    reason = f"agrees with no scan in {fields_text}, or with several, so this mask is left out."
    discovered.problems += left_out(unmatched, reason)
