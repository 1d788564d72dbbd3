"""Whether a command may go on with the run that is already in its folder."""

from medloom.core.errors import UserError, listing
from medloom.core.settings import Tree, check, flatten
from medloom.io.files import pretty_path, read_json
from medloom.io.run_folder import RunFolder
from medloom.methods.settings import RunConfig

BASE_KEYS = ("base", "base.image", "base.text")
FREE = {
    *("device", "devices", "threads", "workers", "micro_batch_size", "window.batch"),
    *("recompute", "tf32", "atlas.micro_batch_size"),
    *("save_every", "validate_every", "validation_cases"),
    # Files may move: their content is compared instead. A length is compared in steps.
    *("data.sources", "init", *BASE_KEYS, "epochs", "minutes"),
}
"""Settings that may change while a run goes on."""

MEASURED = ("precision", "threads", "validate_every", "validation_cases")
"""Settings whose `auto` depends on the machine, and that a run keeps."""


def saved_config(run: RunFolder, config: RunConfig) -> RunConfig | None:
    """The settings of the run in the folder, if there is one. Another recipe's run is refused."""
    saved = run.saved_settings()
    if saved is None:
        return None
    if saved.get("recipe") != config.recipe:
        raise UserError(
            f"{pretty_path(run.path)} holds a run of the recipe {saved.get('recipe')}, "
            f"not {config.recipe}. Choose another --out."
        )
    return check(type(config), saved)


def keep_measured(config: RunConfig, saved: RunConfig) -> RunConfig:
    kept = {key: getattr(saved, key) for key in MEASURED if getattr(config, key) == "auto"}
    if config.steps is None and config.minutes == saved.minutes is not None:
        kept["steps"] = saved.steps
    return config.changed(kept)


def refuse_other_settings(run: RunFolder, config: RunConfig, saved: RunConfig) -> None:
    """Compares all that is settled so far; called again once every `auto` is."""
    asked, before = flatten(config.tree()), flatten(saved.tree())
    settled = {key for key, value in asked.items() if value != "auto"} - FREE
    if config.steps is None:
        settled = settled - {"steps"} | ({"minutes"} if config.minutes else set())
    if bool(config.init) != bool(saved.init):
        settled.add("init")
    # A group, a column or a term that only one side names differs too.
    named = (
        "optimizer.groups.",
        "data.columns.",
        "data.modalities.",
        "terms.",
        "sampling.data_sets.",
        "ratios.",
    )
    settled |= {key for key in before if key.startswith(named)}
    differences = [
        f"{key}: {_spelt(before.get(key))} in the run, {_spelt(asked.get(key))} now"
        for key in sorted(settled)
        if before.get(key) != asked.get(key) and not _is_fitted_later(key, asked, before)
    ]
    if differences:
        remedy = (
            f"It is finished; --init {pretty_path(run.path)} starts from its weights."
            if run.report.exists()
            else f"Or go on with: medloom train {pretty_path(run.config)}"
        )
        raise UserError(
            f"{pretty_path(run.path)} holds a run with other settings\n"
            f"{listing(differences)}\nChoose another --out for a new run. {remedy}"
        )


def _spelt(value: object) -> str:
    return "not set" if value is None else str(value)


def _is_fitted_later(key: str, asked: Tree, before: Tree) -> bool:
    """A modality that the data lacks is dropped, and a normalisation takes the data's channels."""
    if key in ("images.mean", "images.std"):
        return len(asked[key]) != len(before[key])
    modality = ".".join(key.split(".")[:3])
    return key.startswith("preparation.modalities.") and f"{modality}.spacing_mm" not in before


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
