"""Reads SAT's JSON Lines format, in which each line gives a scan, its data set and its labels."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from medloom.core.console import note
from medloom.core.errors import counted
from medloom.data.cases import (
    Case,
    Discovered,
    Piece,
    Problem,
    Source,
    modality_name,
    split_channel,
)
from medloom.data.labels import label_key
from medloom.data.layouts.dicom import SeriesFinder, with_series
from medloom.data.layouts.paths import path_in, patient_by_path
from medloom.data.splits import split_name
from medloom.io.files import UnusableFile, read_text
from medloom.io.volume import RAS, is_orientation

Text = Annotated[str, Field(min_length=1)]
Box = Annotated[list[NonNegativeInt], Field(min_length=6, max_length=6)]


class _Line(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    image: str = ""
    mask: str | None = None
    label: Annotated[list[Text], Field(min_length=1)]
    modality: Text
    dataset: Text
    patient_id: str | None = Field(None, validation_alias=AliasChoices("patient_id", "patient"))
    official_split: str | None = Field(
        None, validation_alias=AliasChoices("split", "official_split")
    )
    orientation_code: str = RAS
    renorm_image: str | None = None
    renorm_segmentation_dir: str | None = None
    renorm_y1x1z1_y2x2z2: list[Box | Literal[False]] = []


def holds_sat_lines(path: Path) -> bool:
    if path.suffix.lower() != ".jsonl" or not path.is_file():
        return False
    try:
        first = json.loads(read_text(path).lstrip().partition("\n")[0])
    except ValueError:
        return False
    return isinstance(first, dict) and "dataset" in first and isinstance(first.get("label"), list)


def read_sat_lines(path: Path) -> Discovered:
    result = Discovered()
    sources: dict[tuple[str, ...], Source] = {}
    for number, text in enumerate(read_text(path).split("\n"), start=1):
        if not text.strip():
            continue
        try:
            line = _parse_line(text)
            labels = dict(enumerate(line.label, start=1))
            source = Source(path, labels, data_set=line.dataset)
            source = sources.setdefault((line.dataset, *line.label), source)
            result.cases.append(_case(line, source))
        except ValueError as error:
            message = f"line {number}: {error}. Correct the line."
            result.problems.append(Problem(path, "error", message))
        except UnusableFile as error:
            message = f"(line {number} of {path.name}) {error.reason}"
            result.problems.append(Problem(error.path, "error", message))
    if non_ras := [case.orientation for case in result.cases if case.orientation != RAS]:
        note(
            f"{path.name} gives {counted(len(non_ras), 'scan')} an orientation other than {RAS}. "
            f"Outside such a file, scans of that kind need --set data.orientation={non_ras[0]}."
        )
    return result


def _parse_line(text: str) -> _Line:
    try:
        line = _Line.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(": ".join([*map(str, first["loc"][:1]), first["msg"]])) from None
    if not (line.image or line.renorm_image):
        raise ValueError("it does not name an image")
    if len({*map(label_key, line.label)}) < len(line.label):
        raise ValueError("it lists a label twice")
    if not is_orientation(line.orientation_code):
        raise ValueError(f"{line.orientation_code} is not an orientation code such as RAS")
    if line.renorm_segmentation_dir and len(line.renorm_y1x1z1_y2x2z2) != len(line.label):
        raise ValueError("renorm_y1x1z1_y2x2z2 needs a box, or false, for each label")
    return line


def _case(line: _Line, source: Source) -> Case:
    """Prefers the converted files if the line names them, since only they define every label."""
    image = _file(line.renorm_image or line.image, source.path)
    name = split_channel(image)[0]
    patient = f"{line.dataset}/{line.patient_id or _patient(image, name, source.path)}"
    split = split_name(line.official_split or "")
    case = Case(source, (image,), (modality_name(line.modality),), name, patient, split=split)
    case = replace(case, patient_id=line.patient_id)
    if not line.renorm_image:
        mask = _file(line.mask, source.path) if line.mask else None
        case = with_series(case, [SeriesFinder().at(image, as_volume=True)], keep_patient=True)
        return replace(case, mask=mask, orientation=line.orientation_code)
    if not line.renorm_segmentation_dir:
        return case
    folder = _file(line.renorm_segmentation_dir, source.path)
    boxes = enumerate(zip(line.label, line.renorm_y1x1z1_y2x2z2, strict=True), start=1)
    pieces = (Piece(n, folder / f"{name}.npy", tuple(box[:3])) for n, (name, box) in boxes if box)
    return replace(case, mask=folder, pieces=tuple(pieces))


def _patient(image: Path, name: str, jsonl: Path) -> str:
    folders = [folder.name for folder in reversed(image.parents) if folder not in jsonl.parents]
    return patient_by_path(folders, name)


def _file(text: str, jsonl: Path) -> Path:
    """Resolves a path from the file's folder or, as SAT's code does, from the working directory."""
    candidates = [path_in(folder, text) for folder in (jsonl.parent, Path.cwd())]
    if path := next(filter(Path.exists, candidates), None):
        return path
    raise UnusableFile(candidates[0], "does not exist. Correct the path, or remove the line.")
