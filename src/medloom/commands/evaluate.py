"""`medloom evaluate`"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from medloom.commands import mask_evaluation
from medloom.commands.configuration import as_read_by, data_settings
from medloom.commands.ensemble import Ensemble
from medloom.commands.evaluation import Evaluation
from medloom.commands.evaluation_cases import select_cases
from medloom.commands.label_evaluation import (
    predictions_of_file,
    predictions_of_model,
    report_sections,
    summarise_labels,
)
from medloom.commands.labelling import Labeller
from medloom.commands.mask_sources import FromFiles, FromModel
from medloom.commands.mask_summary import summarise_masks
from medloom.commands.prompted_evaluation import FromPrompts
from medloom.commands.prompting import refuse_prompts
from medloom.commands.report_evaluation import score_image_text
from medloom.commands.term_evaluation import score_terms
from medloom.core import ranks
from medloom.core.errors import UserError
from medloom.engine.launch import on_all_devices
from medloom.io.files import PathLike, UnusableFile, absolute
from medloom.io.model_folder import Task
from medloom.io.predictions_file import PredictionsFile
from medloom.io.run_folder import RunFolder
from medloom.io.tables import write_csv
from medloom.report.page import Section, write_page
from medloom.tasks.prompts import parse_prompts
from medloom.tasks.term_retrieval import ABOUT

_OWN_FILES = {
    "cases.csv": rb"label,dice,nsd,hd95|true_label,predicted_label|place_of_(report|answer)",
    "report.html": b"<title>Evaluation of",
}
"""What `--out` gets, each with a mark by which an earlier one is known."""


@on_all_devices
def evaluate(
    model: PathLike | None = None,
    data: PathLike | Sequence[PathLike] = (),
    *,
    predictions: PathLike | None = None,
    split: str | None = None,
    prompt: str | Sequence[str] | None = None,
    tta: bool = False,
    ensemble: PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    tolerance_mm: float = 1.0,
    devices: int | None = None,
    nodes: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    set: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Score a model, or the masks or the `predictions.csv` in the folder `predictions`.

    Without `split` it takes `test`, else `val`, else every case that the model was not trained on.
    `tolerance_mm` is that of the surface Dice. `out` gets `cases.csv` and `report.html`.
    A model that reads text is asked for the data's labels; a `prompt` chooses or rewords one.
    `tta` and `ensemble` are those of `predict`. The folds of a cross-validation, or a folder of
    their runs, give a pooled `val`, where each case is scored by the fold that held it out.
    """
    if (model is None) == (predictions is None):
        raise UserError("give either a model, or a folder of predictions with --predictions.")
    if not 0 <= tolerance_mm < np.inf:
        raise UserError(f"--tolerance-mm is {tolerance_mm}. Give a distance of 0 or more.")
    folder = None if out is None else _checked_out(absolute(out))
    if model is None and (tta or ensemble):
        raise UserError("--tta and --ensemble need a model. Leave them out with --predictions.")
    models = None if model is None else Ensemble.open(model, ensemble, tta, device, precision)
    opened = models.first if models else None
    prompts = parse_prompts(prompt)
    refuse_prompts(opened, prompts, multi_label=False)
    file = PredictionsFile(absolute(predictions or ""))
    settings = data_settings(data, set)
    settings = as_read_by(settings, model) if model else settings
    if models and opened and opened.info.task == "terms":
        if not models.is_plain:
            raise UserError("a text encoder is scored alone. Leave out --tta and --ensemble.")
        result = score_terms(opened, settings, split)
        if folder and ranks.is_first():
            _write(folder, model, result, [Section("Retrieval", ABOUT, result.retrieval_table)])
        return result
    if opened:
        opened.refuse_encoder()
    elif not file.folder.is_dir():
        raise UnusableFile(
            file.folder, "is not a folder. Give the one that holds the masks or predictions.csv."
        )
    task: Task = opened.info.task if opened else "labels" if file.path.is_file() else "masks"
    if models:
        name, checked = select_cases(settings, split, task, models.info, folded=models.folded_scans)
        models.hold_out(checked)
    else:
        name, checked = select_cases(settings, split, task, None)
    sections: Callable[[], Sequence[Section]]
    if models and task == "reports":
        result, sections = score_image_text(models, name, [own.case for own in checked], prompts)
    elif task == "masks":
        find: mask_evaluation.MaskSource
        if models and models.first.info.reads_terms:
            find = FromPrompts(models, checked, prompts)
            score = partial(find.score, tolerance_mm=tolerance_mm)
        else:
            find = FromModel(models) if models else FromFiles(file.folder, checked)
            score = partial(mask_evaluation.score_label_map, find=find, tolerance_mm=tolerance_mm)
        scored = mask_evaluation.score_masks(checked, score)
        result = summarise_masks(name, scored)
        sections = partial(mask_evaluation.report_sections, result, scored, find, tolerance_mm)
    else:
        cases = [case.case for case in checked]
        found = (
            predictions_of_model(Labeller.of(models), cases)
            if models
            else predictions_of_file(file, cases)
        )
        result = summarise_labels(name, cases, found)
        sections = partial(report_sections, result, cases, found)
    if folder and ranks.is_first():
        _write(folder, model or predictions, result, sections())
    return result


def _write(folder: Path, scored: object, result: Evaluation, sections: Sequence[Section]) -> None:
    facts = {"Split": result.split, "Cases": f"{result.cases:,}"}
    write_page(folder / "report.html", f"Evaluation of {scored}", facts, sections)
    write_csv(folder / "cases.csv", result.per_case, rounded=result.task == "masks")


def _checked_out(folder: Path) -> Path:
    if RunFolder(folder).config.exists():
        raise UnusableFile(
            folder, "is a run folder, with a report of its own. Choose another --out."
        )
    for name, mark in _OWN_FILES.items():
        if (folder / name).exists() and not re.search(mark, (folder / name).read_bytes()):
            raise UnusableFile(
                folder / name, "exists, and is no earlier evaluation. Choose another --out."
            )
    if folder.is_file():
        raise UnusableFile(folder, "is a file. Choose a folder for --out.")
    return folder
