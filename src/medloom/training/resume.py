"""Resumes a run. It keeps its saved settings, and only the user's overrides are compared to them.

A recipe's defaults play no part, so a run that an earlier release began is finished as it began.
Each setting declares on its field whether it may change: see `core.settings.Resume`.
"""

from pathlib import Path
from typing import Any

from medloom.core.errors import UserError, listing
from medloom.core.settings import NULLS, Resume, Tree, check, flatten, merge, unflatten
from medloom.io.files import pretty_path, read_json
from medloom.io.run_folder import RunFolder
from medloom.methods.settings import RunConfig
from medloom.training.request import LENGTHS, with_paths_from

REMEDY = "Give what it was started with, or choose another --out for a new run."


def saved_config(run: RunFolder, recipe: str, config_class: type[RunConfig]) -> RunConfig | None:
    """Returns the settings of the run in the folder, if any. Another recipe's run is refused."""
    if (saved := run.saved_settings()) is None:
        return None
    if saved.get("recipe") != recipe:
        raise UserError(
            f"{pretty_path(run.path)} holds a run of the recipe {saved.get('recipe')}, "
            f"not {recipe}. Choose another --out."
        )
    return check(config_class, with_paths_from(run.path, saved, config_class))


def resumed_config(run: RunFolder, saved: RunConfig, overrides: Tree) -> RunConfig:
    """Returns the saved settings with the overrides applied, or refuses those that differ."""
    config_class, before = type(saved), saved.tree()
    auto_keys = read_json(run.inputs).get("auto") if run.inputs.is_file() else None

    def is_already_resolved(key: str, value: Any) -> bool:
        """An `auto` that the run has resolved keeps its value, whatever a planner says now."""
        if value != "auto":
            return (key in LENGTHS and value in NULLS) or (key == "earlier_lengths" and not value)
        # A run that has no record of its `auto` settings is trusted to have had the same ones.
        return (
            auto_keys is None
            or key in auto_keys
            or saved.resume_rule(key) in (Resume.MEASURED, Resume.MAY_CHANGE)
        )

    changes = {
        key: value
        for key, value in flatten(with_paths_from(Path.cwd(), overrides, config_class)).items()
        if not is_already_resolved(key, value)
    }
    kept = {key: before[key] for key in before if saved.resume_rule(key) is not Resume.MACHINE}
    try:
        config = check(config_class, merge(kept, unflatten(changes)))
    except UserError as error:
        raise UserError(
            f"{error}\n{pretty_path(run.path)} holds a run, so the settings above were "
            "checked together with its saved ones."
        ) from None
    if config.epochs != saved.epochs and "steps" not in changes:
        config = config.changed({"steps": None})  # the data says how many steps those epochs are
    refuse_other_settings(run, config, saved, is_fitted=False)
    return config


def refuse_other_settings(
    run: RunFolder, config: RunConfig, saved: RunConfig, is_fitted: bool = True
) -> None:
    """Compares the resolved settings. `is_fitted` says whether the preprocessing is fitted."""
    now, before, differences = flatten(config.tree()), flatten(saved.tree()), []
    unresolved = [f"{key}." for key, value in now.items() if value == "auto"]
    unresolved += ["steps."] * (config.steps is None)
    for key in sorted(now.keys() | before.keys()):
        rule, new, old = config.resume_rule(key), now.get(key), before.get(key)
        if rule.is_path:
            differs = bool(new) != bool(old)
        else:
            is_strict = rule.is_strict and (is_fitted or rule is not Resume.FITTED)
            differs = is_strict and new != old and not f"{key}.".startswith((*unresolved,))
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
    """`inputs` holds checksums of the training data and of `--init`."""
    before: Tree = read_json(run.inputs) if run.inputs.exists() else inputs
    start = f"{pretty_path(run.path)} holds a run that was started with"
    if before["data"] != inputs["data"]:
        # The per-case checksums are optional in a run's format.
        cases = _changed_cases((inputs | before)["cases"], inputs["cases"])
        fallback = ". The names of its labels, its terms or its order may have changed. "
        detail = f"\n{listing(cases)}\n" if cases else fallback
        raise UserError(
            f"{start} other training data, listed in {pretty_path(run.splits)}{detail}{REMEDY}"
        )
    if before["init"] != inputs["init"]:
        raise UserError(f"{start} another --init model, or another base. {REMEDY}")


def refuse_other_unlabelled(run: RunFolder, digests: dict[str, str]) -> None:
    before = read_json(run.inputs).get("unlabelled", {}) if run.inputs.exists() else digests
    if [*before.values()] != [*digests.values()]:
        changes = _changed_cases(before, digests) or ["their order has changed"]
        raise UserError(
            f"{pretty_path(run.path)} holds a run that was started with other unlabelled scans, "
            f"listed in {pretty_path(run.splits)}\n{listing(changes)}\n{REMEDY}"
        )


def _changed_cases(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Compares the cases by content, so that a renamed case does not count as changed."""
    known, present = {*before.values()}, {*now.values()}
    removed = [name for name, digest in before.items() if digest not in present and name not in now]
    return [
        f"{name} {'has changed' if name in before else 'has been added'}"
        for name, digest in now.items()
        if digest not in known
    ] + [f"{name} is gone" for name in removed]
