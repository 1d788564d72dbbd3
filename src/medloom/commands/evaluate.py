"""`medloom evaluate`"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from medloom.core import ranks
from medloom.core.console import collecting_score_warnings, is_notebook, labelling_score_warnings
from medloom.core.errors import UserError
from medloom.core.settings import check, merge
from medloom.data.layouts.columns import is_table
from medloom.data.settings import DataSettings, data_settings
from medloom.engine.launch import on_all_devices
from medloom.evaluation.differences import with_differences
from medloom.evaluation.files import checked_output, with_columns, write_evaluation
from medloom.evaluation.scorers import ModelScorer, Scorer, file_scorer
from medloom.evaluation.subgroups import subgroups, with_subgroups
from medloom.io.files import PathLike, absolute, read_yaml
from medloom.io.model_folder import holds_model
from medloom.io.run_folder import RunFolder
from medloom.io.tables import column_key, read_table
from medloom.methods.loading import load_ensemble, prediction_task, task_of
from medloom.report.page import Section
from medloom.tasks.base import Options, PredictionTask
from medloom.tasks.prompts import parse_prompts
from medloom.tasks.results import Evaluation, Scored
from medloom.tasks.selection import select_same_cases, select_scored_cases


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
    by: str | Sequence[str] | None = None,
    against: PathLike | None = None,
    out: PathLike | None = None,
    tolerance_mm: float = 1.0,
    devices: int | None = None,
    nodes: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    set: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Score a model, or the masks or the `predictions.csv` in the folder `predictions`.

    `model` is a model or run folder, or a model from `medloom.load`. `data` is a folder, a table,
    a pattern or a pandas DataFrame, or a list of those.

    Without `split` it takes `test`, else `val`, else every case that the model was not trained on.
    `tolerance_mm` is the surface Dice tolerance. `out` receives the report, tables and figures.
    A text-prompted model is prompted with the data's labels; a `prompt` selects or rewords one.
    `tta` and `ensemble` work as in `predict`. The folds of a cross-validation, or a folder of
    their runs, give a pooled `val`, where each case is scored by the fold that held it out.

    `by` names columns of the data's table, whose subgroups are also scored. `against` is another
    model, or a folder of predictions, from which the paired difference is given.
    """
    if (model is None) == (predictions is None):
        raise UserError("give either a model, or a folder of predictions with --predictions.")
    if not 0 <= tolerance_mm < np.inf:
        raise UserError(f"--tolerance-mm is {tolerance_mm}. Give a distance of 0 or more.")
    if model is None and (tta or ensemble):
        raise UserError("--tta and --ensemble need a model. Leave them out with --predictions.")
    settings, columns = data_settings(data, set), [by] if isinstance(by, str) else [*(by or ())]
    output = None if out is None else checked_output(absolute(out), settings.sources)
    options = Options(parse_prompts(prompt), tta=tta, tolerance_mm=tolerance_mm)
    other = None if against is None else _other_scorer(against, options, device, precision)
    with collecting_score_warnings() as warnings:
        if model is None:
            options.refuse_others((), "--predictions")
            scorer = file_scorer(absolute(predictions or ""), tolerance_mm)
            scored = _score(scorer, other, settings, split, columns)
        else:
            models = load_ensemble(model, ensemble, device, precision)
            task, settings = task_of(models.info), _with_run_columns(settings, model)
            options.refuse_others(task.flags, str(models.first))
            settings = _with_label_column(settings, models.info.label_column)
            if issubclass(task, PredictionTask) or columns or other:
                scorer = ModelScorer(prediction_task(models.first, options), models, options)
                scored = _score(scorer, other, settings, split, columns)
            else:
                scored = task.evaluate(models, options, settings, split)
    result = replace(scored.evaluation, warnings=warnings)
    if (output or is_notebook()) and ranks.is_first():
        title = f"Evaluation of {model or predictions}" + f" against {against}" * bool(other)
        added = [section for section in result.details if section not in scored.tables]
        sections = [*scored.tables[:1], *result.comparisons, *scored.tables[1:], *added]
        sections += scored.figures()
        if output:
            write_evaluation(output, title, result, sections)
        result = replace(result, _report=[*map(Section.without_drawings, sections)])
    return result


def _other_scorer(against: PathLike, options: Options, device: str, precision: str) -> Scorer:
    """The other model gets the same prompts if it takes any, but no test-time augmentation."""
    if not holds_model(against):
        return file_scorer(absolute(against), options.tolerance_mm or 0)
    models = load_ensemble(against, None, device, precision)
    prompts = options.prompt if "prompt" in task_of(models.info).flags else ()
    options = replace(options, prompt=prompts, tta=False)
    return ModelScorer(prediction_task(models.first, options), models, options)


def _score(
    scorer: Scorer,
    other: Scorer | None,
    settings: DataSettings,
    split: str | None,
    columns: Sequence[str],
) -> Scored:
    kinds = [side.target.kind for side in (scorer, other or scorer)]
    if kinds[0] != kinds[1]:
        raise UserError(
            f"{kinds[0]} cannot be compared with {kinds[1]}. Give --against the same kind."
        )
    selection = select_scored_cases(settings, split, scorer.target, scorer.models)
    groups, score, baseline = subgroups(selection.cases, columns), scorer.prepare(selection), None
    if other:
        with labelling_score_warnings("for --against"):
            baseline = other.prepare(
                select_same_cases(settings, selection, other.target, other.models)
            )()
    scored = score()
    result = replace(
        scored.evaluation, per_case=with_columns(scored.evaluation.per_case, selection.cases)
    )
    result = with_subgroups(result, scored, groups)
    if baseline:
        result = with_differences(result, scored, baseline, len(selection.cases))
    return scored._replace(evaluation=result)


def _with_label_column(settings: DataSettings, column: str | None) -> DataSettings:
    """Scores the column that the model learnt, in any data that has it."""
    if not column or "label" in settings.columns:
        return settings
    tables = [*filter(is_table, map(Path, settings.sources))]
    headers = (read_table(table, lambda cells: column_key(column) in cells) for table in tables)
    if len(tables) < len(settings.sources) or not all(headers):
        return settings
    return settings.model_copy(update={"columns": settings.columns | {"label": column}})


def _with_run_columns(settings: DataSettings, model: PathLike) -> DataSettings:
    """A run's own tables are read with the columns that it used. A model folder has none."""
    path = absolute(model)
    folds = (config.parent for config in sorted(path.glob("*/config.yaml")))
    for run in map(RunFolder, (path, path.parent, *folds)):
        saved = read_yaml(run.config).get("data", {}) if run.inputs.is_file() else {}
        if saved and {*settings.sources} <= {*saved["sources"]}:
            known = {key: saved[key] for key in ("columns", "findings") if key in saved}
            if [*settings.sources] == saved["sources"]:
                known["masks"] = saved.get("masks", ())
            return check(DataSettings, merge(known, settings.model_dump(exclude_unset=True)))
    return settings
