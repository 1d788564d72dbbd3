"""`medloom compare`"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, get_args

from medloom.comparison.candidates import (
    Candidate,
    against_recipe,
    candidates_for,
    with_and_without_unlabelled,
)
from medloom.comparison.leaks import warn_of_compared_leaks
from medloom.comparison.results import FILES, Comparison, summarise, write_comparison
from medloom.comparison.subsets import Subset, parse_fractions, parse_patients
from medloom.comparison.trials import MIN_SEEDS, FineTuning, Probing, Trials
from medloom.core.console import collecting_score_warnings, note, warn_about_scores
from medloom.core.errors import UserError, counted, did_you_mean
from medloom.core.settings import Tree, flatten
from medloom.data.discover import discover
from medloom.data.labels import are_measurements
from medloom.data.layouts.channels import in_channel_order
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.data.preprocessing.resample import Resample
from medloom.data.settings import DataSettings, as_sources, data_settings
from medloom.engine.launch import refuse_launcher
from medloom.io.files import PathLike, UnusableFile, absolute, is_occupied
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.outputs import OutputFolder
from medloom.io.run_folder import RunFolder
from medloom.io.tables import column_key
from medloom.methods.settings import Adapt
from medloom.networks.library_models import open_model_folder
from medloom.tasks.selection import SplitData
from medloom.training.request import LENGTHS, Request

ADAPTATIONS = ("auto", *get_args(Adapt))
RESERVED_KEYS = {
    *LENGTHS,
    "init",
    "data.train_cases",
    "data.train_share",
    "data.share_seed",
    "data.labelled_patients",
}
STEPS, MINUTES, FRACTIONS = 500, 5, (0.1, 1)


def compare(
    models: PathLike | Sequence[PathLike],
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    fractions: str | float | Sequence[float] = FRACTIONS,
    patients: str | int | Sequence[int] | None = None,
    seeds: int | None = None,
    adapt: str = "auto",
    steps: int | None = None,
    minutes: float | None = None,
    recipe: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    set: Mapping[str, Any] | None = None,
) -> Comparison:
    """Adapt each encoder, and the same network from scratch, on the same labelled patients.

    Each of `models` is a model or run folder, `timm:NAME`, `hf:OWNER/NAME`, or a model from
    `medloom.load`. `data` is a folder, a table, a pattern or a pandas DataFrame, or a list of them.

    `adapt` is as in `train`, but `auto` is a linear probe for labels and values, unless `steps` is
    given. `set` overrides the settings of `recipe`. 2D encoders get one input size, unless
    `images.size` is `auto`. A second call runs only the trials that `out` still lacks.

    `patients` gives numbers of patients that keep their labels. The baseline is then the recipe
    with its own planned network, every trial has the same `minutes`, and a segmenter is also
    trained with the other patients' scans as unlabelled data. `models` may then be empty.
    """
    refuse_launcher("compare")
    fractions, folder, overrides = parse_fractions(fractions), absolute(out), flatten(set or {})
    counts = [] if patients is None else parse_patients(patients)
    if counts and fractions != [*FRACTIONS]:
        raise UserError("--patients and --fractions both set the number of labels. Give one.")
    _check_arguments(folder, seeds, adapt, overrides)
    output = OutputFolder(folder, "comparison")
    output.check(FILES)
    names = models if isinstance(models, Sequence) and not isinstance(models, str) else [models]
    sources = {str(model): open_model_folder(model) for model in names}
    first = next((source.info for source in sources.values()), None)
    if len({preprocessor_of(source.info).spatial_dims for source in sources.values()}) > 1:
        raise UserError("2D and 3D models cannot be compared on the same data. Give one kind.")

    data_overrides = {key: value for key, value in overrides.items() if key.startswith("data.")}
    settings = data_settings(data, data_overrides)
    steps = overrides.pop("steps", None) if steps is None else steps
    adapt = overrides.pop("adapt", adapt)
    frozen = adapt == "probe" or overrides.get("freeze") == "encoder"
    overrides |= {"data.sources": as_sources(data)} | _length(steps, minutes, bool(counts))
    flags = {"device": device, "precision": precision, "adapt": adapt}
    overrides |= {key: value for key, value in flags.items() if value != "auto"}
    recipe = recipe or _recipe_for(first, settings)
    task = Request.read(recipe, {}).method.training.task
    if task.primary_metric is None:
        raise UserError(
            f"{recipe} gives no labels or masks of its own. "
            "Name a classify, regress or segment recipe."
        )
    wants_probe = adapt in ("auto", "probe") and (frozen or (steps is None and minutes is None))
    linear_probe = task.primary_metric.has_probe and wants_probe
    candidates = candidates_for(sources, recipe, overrides)
    if frozen and not linear_probe:
        candidates = [candidate.changed({"freeze": "encoder"}) for candidate in candidates]
    if counts and not linear_probe:
        candidates = against_recipe(candidates, recipe, overrides)
    if len(candidates) < 2 and not (candidates and candidates[0].config.may_use_unlabelled):
        raise UserError("there is no model to compare. Name one, timm:NAME or hf:OWNER/NAME.")

    _check_channels(sources, settings)
    # A recipe file may also say who the patients are, and the trials must agree on the split.
    of_trials = candidates[0].config.data.model_dump(include={"patient_ids", "split_version"})
    settings = settings.model_copy(update=of_trials)
    trials_class = Probing if linear_probe else FineTuning
    with collecting_score_warnings() as warnings:
        scored = SplitData.of(settings, None, task.target, first, held_out=True)
        cases = scored.check(scored.split)
        scored.announce(cases)
        trials = trials_class(folder / "trials", task, candidates[0], cases)
        labelled = [entry.case for entry in trials.labelled.train]
        subsets = [Subset.of_patients(n, labelled) for n in counts] or [*map(Subset, fractions)]
        if "unlabelled" not in overrides:
            candidates = with_and_without_unlabelled(candidates, adds=bool(counts))
        with_unlabelled = any(candidate.config.may_use_unlabelled for candidate in candidates)
        warn_of_compared_leaks([*sources.values()], trials, scored, with_unlabelled)
        if caveat := trials.caveat():
            warn_about_scores(caveat)
        with RunFolder(folder).locked():
            # With few patients the score depends mostly on which are sampled, so one seed misleads.
            seed_counts = [seeds] if seeds else trials.default_seeds[-1 if counts else 0 :]
            result = _run_trials(trials, candidates, subsets, seed_counts, scored.split)
            result = replace(result, warnings=warnings, report=folder / "report.html")
            write_comparison(output, result)
    return result


def _run_trials(
    trials: Trials,
    candidates: Sequence[Candidate],
    subsets: Sequence[Subset],
    seed_counts: Sequence[int],
    split: str,
) -> Comparison:
    """Runs more seeds only if there is a verdict to confirm."""
    for seeds in seed_counts:
        outcomes = {}
        for subset, candidate in product(subsets, candidates):
            note(f"{candidate.name}, with {subset}")
            repeats = [trials.outcome(candidate, subset, n) for n in range(seeds)]
            outcomes[candidate.name, subset] = repeats
        result = summarise(candidates, outcomes, trials, split)
        if not result.has_verdict or seeds >= MIN_SEEDS:
            return result
        if seeds < seed_counts[-1]:
            note(f"One seed shows a difference, so {seed_counts[-1]} are run to rule out luck.")
    warn_about_scores(
        f"with {counted(seeds, 'seed')}, a verdict may be due to luck in training. "
        f"Confirm it with --seeds {MIN_SEEDS}."
    )
    return result


def _length(steps: int | None, minutes: float | None, is_timed: bool) -> Tree:
    if steps is not None and minutes is not None:
        raise UserError("--steps and --minutes both set a trial's length. Give one.")
    if steps is None and (is_timed or minutes is not None):
        return {"minutes": MINUTES if minutes is None else minutes}
    return {"steps": STEPS if steps is None else steps}


def _check_arguments(
    folder: Path, seeds: int | None, adapt: str, overrides: Mapping[str, Any]
) -> None:
    if seeds is not None and seeds < 1:
        raise UserError(f"--seeds is {seeds}. Give 1 or more.")
    if adapt not in ADAPTATIONS:
        raise UserError(f"--adapt is {adapt}. {did_you_mean(adapt, ADAPTATIONS)}")
    if conflicts := sorted(RESERVED_KEYS & overrides.keys() - {"steps"}):
        raise UserError(
            f"{conflicts[0]} cannot be set here. Every model gets the same length and labels."
        )
    if is_occupied(folder) and not (folder / "trials").is_dir():
        raise UnusableFile(
            folder,
            "exists, and is not an earlier comparison. Choose a new or empty folder for --out.",
        )


def _check_channels(models: Mapping[str, ModelFolder], data: DataSettings) -> None:
    """Refuses another channel order: a baseline would use the data's, and a model its own."""
    for name, model in models.items():
        if expected := model.info.channel_names:
            first = next(iter(discover(data).cases), None)
            if first and in_channel_order(first, expected) != first:
                raise UserError(
                    f"{name} takes the channels {', '.join(expected)}, but the data has "
                    f"{', '.join(first.channel_names)}. Give them in the model's order."
                )


def _recipe_for(model: ModelInfo | None, data: DataSettings) -> str:
    cases = discover(data).cases
    classes = {name for case in cases for name in case.class_labels or ()}
    # Images often have both masks and classes. A segmenter is then compared on the masks.
    prefers_masks = not model or isinstance(preprocessor_of(model), Resample) or not classes
    if prefers_masks and any(case.mask for case in cases):
        return "segment-small"
    has_values = any("value" in map(column_key, case.columns or ()) for case in cases)
    is_regression = are_measurements(classes) if classes else has_values
    return "regress-small" if is_regression else "classify-small"
