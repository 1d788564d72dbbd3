"""`medloom evaluate`"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medloom.core import ranks
from medloom.core.errors import UserError
from medloom.core.settings import check, merge
from medloom.data.settings import DataSettings, data_settings
from medloom.engine.launch import on_all_devices
from medloom.io.files import PathLike, UnusableFile, absolute, read_yaml
from medloom.io.predictions import PredictionsFile
from medloom.io.run_folder import RunFolder
from medloom.io.tables import write_csv
from medloom.methods.loading import load_ensemble, task_of
from medloom.report.page import write_page
from medloom.tasks.base import Options
from medloom.tasks.classification.report import evaluate_predictions_file
from medloom.tasks.prompts import parse_prompts
from medloom.tasks.results import Evaluation, Scored
from medloom.tasks.segmentation.predicted_files import evaluate_mask_files

_OUTPUT_SIGNATURES = {
    "cases.csv": rb"label,dice,nsd,hd95|true_label,predicted_label|place_of_(report|answer)",
    "report.html": b"<title>Evaluation of",
}
"""The files written to `--out`, each with a pattern that identifies an earlier evaluation's."""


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
    `tolerance_mm` is the surface Dice tolerance. `out` receives `cases.csv` and `report.html`.
    A text-prompted model is prompted with the data's labels; a `prompt` selects or rewords one.
    `tta` and `ensemble` work as in `predict`. The folds of a cross-validation, or a folder of
    their runs, give a pooled `val`, where each case is scored by the fold that held it out.
    """
    if (model is None) == (predictions is None):
        raise UserError("give either a model, or a folder of predictions with --predictions.")
    if not 0 <= tolerance_mm < np.inf:
        raise UserError(f"--tolerance-mm is {tolerance_mm}. Give a distance of 0 or more.")
    folder = None if out is None else _checked_out(absolute(out))
    if model is None and (tta or ensemble):
        raise UserError("--tta and --ensemble need a model. Leave them out with --predictions.")
    options = Options(parse_prompts(prompt), tta=tta, tolerance_mm=tolerance_mm)
    settings = data_settings(data, set)
    if model is None:
        options.refuse_others((), "--predictions")
        result, sections = _score_files(absolute(predictions or ""), settings, split, tolerance_mm)
    else:
        models = load_ensemble(model, ensemble, device, precision)
        task = task_of(models.info)
        options.refuse_others(task.flags, str(models.first))
        result, sections = task.evaluate(models, options, _with_run_columns(settings, model), split)
    if folder and ranks.is_first():
        facts = {"Split": result.split, "Cases": f"{result.cases:,}"}
        title = f"Evaluation of {model or predictions}"
        write_page(folder / "report.html", title, facts, sections())
        write_csv(folder / "cases.csv", result.per_case, rounded=False)
    return result


def _score_files(
    folder: Path, settings: DataSettings, split: str | None, tolerance_mm: float
) -> Scored:
    if not folder.is_dir():
        raise UnusableFile(
            folder, "is not a folder. Give the one that holds the masks or predictions.csv."
        )
    if (file := PredictionsFile(folder)).path.is_file():
        return evaluate_predictions_file(file, settings, split)
    return evaluate_mask_files(folder, settings, split, tolerance_mm)


def _checked_out(folder: Path) -> Path:
    if RunFolder(folder).config.exists():
        raise UnusableFile(
            folder, "is a run folder, with a report of its own. Choose another --out."
        )
    for name, signature in _OUTPUT_SIGNATURES.items():
        if (folder / name).exists() and not re.search(signature, (folder / name).read_bytes()):
            raise UnusableFile(
                folder / name, "exists, and is not an earlier evaluation. Choose another --out."
            )
    if folder.is_file():
        raise UnusableFile(folder, "is a file. Choose a folder for --out.")
    return folder


def _with_run_columns(settings: DataSettings, model: PathLike) -> DataSettings:
    """A run's own tables are read with the columns that it used. A model folder has none."""
    path = absolute(model)
    folds = (config.parent for config in sorted(path.glob("*/config.yaml")))
    for run in map(RunFolder, (path, path.parent, *folds)):
        saved = read_yaml(run.config).get("data", {}) if run.inputs.is_file() else {}
        if saved and {*settings.sources} <= {*saved["sources"]}:
            known = {key: saved[key] for key in ("columns", "findings") if key in saved}
            return check(DataSettings, merge(known, settings.model_dump(exclude_unset=True)))
    return settings
