"""Resuming a run. It keeps its saved settings, and only what the user typed is compared to them.

A recipe's defaults play no part, so a run that an earlier release began is finished as it began.
Each setting declares on its field what it may do on resume: see `core.settings.Resume`.
"""

from pathlib import Path
from typing import Any

from medloom.core.errors import UserError, listing
from medloom.core.settings import NULLS, Resume, Tree, check, flatten, merge, unflatten
from medloom.io.files import pretty_path, read_json
from medloom.io.run_folder import RunFolder
from medloom.methods.settings import RunConfig
from medloom.training.request import LENGTHS, with_paths_from


def saved_config(run: RunFolder, recipe: str, kind: type[RunConfig]) -> RunConfig | None:
    """Returns the settings of the run in the folder, if any. Another recipe's run is refused."""
    if (saved := run.saved_settings()) is None:
        return None
    if saved.get("recipe") != recipe:
        raise UserError(
            f"{pretty_path(run.path)} holds a run of the recipe {saved.get('recipe')}, "
            f"not {recipe}. Choose another --out."
        )
    return check(kind, with_paths_from(run.path, saved, kind))


def resumed_config(run: RunFolder, saved: RunConfig, typed: Tree) -> RunConfig:
    """Returns the saved settings with the typed ones applied, or refuses those that differ."""
    kind, before = type(saved), saved.tree()
    auto_keys = read_json(run.inputs).get("auto") if run.inputs.is_file() else None

    def is_already_chosen(key: str, value: Any) -> bool:
        """Where the run has resolved an `auto`, its choice stands, whatever a planner says now."""
        if value != "auto":
            return key in LENGTHS and value in NULLS
        # A run that has no record of its `auto` settings is trusted to have had the same ones.
        return auto_keys is None or key in auto_keys or kind.resume_rule(key) is Resume.MEASURED

    given = {
        key: value
        for key, value in flatten(with_paths_from(Path.cwd(), typed, kind)).items()
        if not is_already_chosen(key, value)
    }
    kept = {key: before[key] for key in before if kind.resume_rule(key) is not Resume.MACHINE}
    try:
        config = check(kind, merge(kept, unflatten(given)))
    except UserError as error:
        raise UserError(
            f"{error}\n{pretty_path(run.path)} holds a run, whose saved settings count too. "
            "Choose another --out for a new run."
        ) from None
    if config.epochs != saved.epochs and "steps" not in given:
        config = config.changed({"steps": None})  # the data says how many steps those epochs are
    refuse_other_settings(run, config, saved, is_fitted=False)
    return config


def refuse_other_settings(
    run: RunFolder, config: RunConfig, saved: RunConfig, is_fitted: bool = True
) -> None:
    """Compares all that is decided so far. `is_fitted` says whether the preprocessing is."""
    now, before, differences = flatten(config.tree()), flatten(saved.tree()), []
    undecided = [f"{key}." for key, value in now.items() if value == "auto"]
    undecided += ["steps."] * (config.steps is None)
    for key in sorted(now.keys() | before.keys()):
        rule, new, old = config.resume_rule(key), now.get(key), before.get(key)
        if rule.is_path:
            differs = bool(new) != bool(old)
        else:
            is_strict = rule.is_strict and (is_fitted or rule is not Resume.FITTED)
            differs = is_strict and new != old and not f"{key}.".startswith((*undecided,))
        if differs:
            differences.append(f"{key}: {_text(old)} in the run, {_text(new)} now")
    if differences:
        remedy = (
            f"It is finished; --init {pretty_path(run.path)} starts from its weights."
            if run.report.exists()
            else f"Or resume it with: medloom train {pretty_path(run.config)}"
        )
        raise UserError(
            f"{pretty_path(run.path)} holds a run with other settings\n"
            f"{listing(differences)}\nChoose another --out for a new run. {remedy}"
        )


def _text(value: object) -> str:
    return "not set" if value is None else str(value)


def refuse_other_inputs(run: RunFolder, inputs: Tree) -> None:
    """`inputs` holds digests of the training data and of `--init`."""
    before: Tree = read_json(run.inputs) if run.inputs.exists() else inputs
    remedy = "Give what it was started with, or choose another --out for a new run."
    start = f"{pretty_path(run.path)} holds a run that was started with"
    if before["data"] != inputs["data"]:
        # The digests by case are optional in a run's format.
        cases = _changed_cases((inputs | before)["cases"], inputs["cases"])
        unseen = ". The names of its labels, its terms or its order may have changed. "
        detail = f"\n{listing(cases)}\n" if cases else unseen
        raise UserError(
            f"{start} other training data, listed in {pretty_path(run.splits)}{detail}{remedy}"
        )
    if before["init"] != inputs["init"]:
        raise UserError(f"{start} another --init model, or another base. {remedy}")


def _changed_cases(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """By content, since a case that was only renamed is the same."""
    known, present = {*before.values()}, {*now.values()}
    gone = [name for name, digest in before.items() if digest not in present and name not in now]
    return [
        f"{name} {'has changed' if name in before else 'is new'}"
        for name, digest in now.items()
        if digest not in known
    ] + [f"{name} is gone" for name in gone]
