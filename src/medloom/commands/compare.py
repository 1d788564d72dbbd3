"""`medloom compare`"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from medloom.comparison.adaptation import FineTuning, Probing
from medloom.comparison.results import Comparison, summarise, write_comparison
from medloom.comparison.trials import candidates_for
from medloom.core.console import note
from medloom.core.errors import UserError, did_you_mean
from medloom.data.discover import discover
from medloom.data.layouts.channels import in_channel_order
from medloom.data.preprocessing.registry import preprocessor_of
from medloom.data.preprocessing.resample import Resample
from medloom.data.settings import DataSettings, as_sources, data_settings
from medloom.engine.launch import refuse_launcher
from medloom.io.files import PathLike, UnusableFile, absolute, is_occupied
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.run_folder import RunFolder
from medloom.methods import registry
from medloom.networks.pretrained import open_model_folder
from medloom.tasks.targets import select_scored_cases, warn_of_seen
from medloom.training.request import LENGTHS

WAYS = ("auto", "probe", "fine-tune")
STEPS = 500
PROBE_SEEDS = 5


def compare(
    models: PathLike | Sequence[PathLike],
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    fractions: str | float | Sequence[float] = (0.1, 1),
    seeds: int | None = None,
    adapt: str = "auto",
    steps: int | None = None,
    recipe: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    set: Mapping[str, Any] | None = None,
) -> Comparison:
    """Adapt each encoder, and its network from random weights, on the same labelled patients.

    `adapt` is `probe` or `fine-tune`; `auto` probes labels, unless `steps` is given, and fine-tunes
    masks. `set` reaches `recipe`. Called again, it does only what `out` still lacks.
    """
    refuse_launcher("compare")
    shares, folder, chosen = _shares(fractions), absolute(out), dict(set or {})
    _check_call(folder, seeds, adapt, chosen)
    given = models if isinstance(models, Sequence) and not isinstance(models, str) else [models]
    sources = {str(model): open_model_folder(model) for model in given}
    if not sources:
        raise UserError("there is no model to compare. Name one, or timm:NAME.")
    first = next(iter(sources.values())).info
    if len({preprocessor_of(source.info).spatial_dims for source in sources.values()}) > 1:
        raise UserError("2D and 3D models cannot be compared on the same data. Give one kind.")

    of_data = data_settings(data, {key: chosen[key] for key in chosen if key.startswith("data.")})
    steps = chosen.pop("steps", None) if steps is None else steps
    probes = adapt == "probe" or chosen.get("freeze") == "encoder"
    chosen |= {"data.sources": as_sources(data), "steps": STEPS if steps is None else steps}
    chosen |= {
        key: value
        for key, value in {"device": device, "precision": precision}.items()
        if value != "auto"
    }
    candidates = candidates_for(sources, recipe or _recipe_for(first, of_data), chosen)
    task = registry.method(candidates[0].config.method).training.task
    if task.primary_metric is None:
        raise UserError(
            f"{recipe} gives no labels or masks of its own. Name a classify or segment recipe."
        )
    can_probe = task.primary_metric.linear_probe is not None
    by_regression = can_probe and adapt != "fine-tune" and (probes or steps is None)
    if probes and not by_regression:
        candidates = [own.changed({"freeze": "encoder"}) for own in candidates]

    _check_channels(sources, of_data)
    unseen = first.model_copy(update={"trained_on": (), "init_trained_on": ()})
    split, cases = select_scored_cases(of_data, None, task.target, unseen, held_out=True)
    for name, source in sources.items():
        warn_of_seen(cases, [*source.info.trained_on, *source.info.init_trained_on], name)
    trials = (Probing if by_regression else FineTuning)(
        folder / "trials", task, candidates[0], cases
    )
    seeds = seeds or (PROBE_SEEDS if by_regression else 1)
    with RunFolder(folder).locked():
        outcomes = {}
        for share in shares:
            for own in candidates:
                note(f"{own.name}, with {share * 100:g}% of the labelled patients")
                outcomes[own.name, share] = [trials.outcome(own, share, n) for n in range(seeds)]
        result = summarise(candidates, outcomes, trials, split)
        write_comparison(folder, result)
    return result


def _shares(fractions: str | float | Sequence[float]) -> list[float]:
    try:
        parts = (
            fractions
            if isinstance(fractions, Iterable) and not isinstance(fractions, str)
            else str(fractions).split(",")
        )
        shares = sorted({float(part) for part in parts})
    except (TypeError, ValueError):
        shares = []
    if not shares or not all(0 < share <= 1 for share in shares):
        raise UserError(
            f"--fractions is {fractions}. Give shares above 0 and up to 1, as in 0.1,1."
        )
    return shares


def _check_call(folder: Path, seeds: int | None, adapt: str, chosen: Mapping[str, Any]) -> None:
    if seeds is not None and seeds < 1:
        raise UserError(f"--seeds is {seeds}. Give 1 or more.")
    if adapt not in WAYS:
        raise UserError(f"--adapt is {adapt}. {did_you_mean(adapt, WAYS)}")
    own = {*LENGTHS, "init", "data.train_cases", "data.train_share", "data.share_seed"} - {"steps"}
    if clashes := sorted(own & chosen.keys()):
        raise UserError(
            f"{clashes[0]} cannot be set here. Every model gets the same --steps and --fractions."
        )
    if is_occupied(folder) and not (folder / "trials").is_dir():
        raise UnusableFile(
            folder, "exists, and is no earlier comparison. Choose a new or empty folder for --out."
        )


def _check_channels(models: Mapping[str, ModelFolder], data: DataSettings) -> None:
    """Random weights would take the data's order of channels, and a model its own."""
    for name, model in models.items():
        if wanted := model.info.channel_names:
            first = next(iter(discover(data).cases), None)
            if first and in_channel_order(first, wanted) != first:
                raise UserError(
                    f"{name} takes the channels {', '.join(wanted)}, but the data has "
                    f"{', '.join(first.channel_names)}. Give them in the model's order."
                )


def _recipe_for(model: ModelInfo, data: DataSettings) -> str:
    has_masks = isinstance(preprocessor_of(model), Resample) and any(
        case.mask for case in discover(data).cases
    )
    return "segment-small" if has_masks else "classify-small"
