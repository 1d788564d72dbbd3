"""Starts or resumes a run: launches its processes, checks and plans it, and trains it."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from medloom.core import ranks
from medloom.core.console import collecting_score_warnings, note, warn, warn_about_scores
from medloom.core.errors import UserError
from medloom.core.ranks import layouts_for
from medloom.core.settings import Tree, flatten, resolved, unflatten
from medloom.data.discover import KINDS
from medloom.engine import loop
from medloom.engine.batches import micro_batch_indices
from medloom.engine.failures import explaining_failures
from medloom.engine.hardware import Hardware
from medloom.engine.launch import launch, require_same_call
from medloom.engine.length import fixed_length, timed_length
from medloom.engine.trainer import Trainer
from medloom.io.files import pretty_path, to_yaml, write_json, write_text
from medloom.io.model_folder import ModelFolder
from medloom.io.run_folder import RunFolder
from medloom.io.tables import write_csv
from medloom.methods.base import Training
from medloom.methods.settings import RunConfig
from medloom.training.cases import (
    TrainingCases,
    build_training,
    digests_by_name,
    fit_preprocessor,
    select_training_cases,
)
from medloom.training.leaks import RunRecords
from medloom.training.memory import fit_to_memory
from medloom.training.outputs import RunOutputs
from medloom.training.outside_sets import read_outside_sets
from medloom.training.plan import fit_to_machine, indented, layouts_with_samples, summary_of
from medloom.training.resume import (
    refuse_other_inputs,
    refuse_other_settings,
    refuse_other_unlabelled,
    resumed_config,
    saved_config,
)
from medloom.training.versions import git_commit, versions


@dataclass(frozen=True)
class TrainingJob:
    config: RunConfig
    init: ModelFolder | None
    run: RunFolder
    started: float
    """When the command began, in Unix time."""
    auto_keys: Collection[str] = ()
    """The settings that were left to `auto`, including those that `init` has filled in."""
    typed_keys: Collection[str] = ()
    """The top-level settings that the user chose."""

    def launch(self, devices: int | None, nodes: int | None) -> Tree:
        """Trains in the requested number of processes, and returns the last line of the metrics."""
        layouts = layouts_with_samples(self.config, layouts_for(devices, nodes))
        config = self.config.changed({"devices": layouts[0].devices})
        still_auto = (key for key, value in flatten(config.tree()).items() if value == "auto")
        job = replace(self, config=config, auto_keys=sorted({*self.auto_keys, *still_auto}))
        return launch(job._in_each_process, layouts, config.device)

    def _in_each_process(self) -> Tree:
        config, run = self.config, self.run
        require_same_call(run.path, config.tree())
        with run.locked() if ranks.is_first() else nullcontext():
            # Read again under the lock, since another command may have begun a run meanwhile.
            if saved := ranks.on_first(partial(saved_config, run, config.recipe, type(config))):
                config = resumed_config(run, saved, config.tree())
            with collecting_score_warnings() as warnings:
                self._plan_and_train(config, saved, warnings)
            return ranks.on_first(lambda: run.read_metrics()[-1])

    def _plan_and_train(
        self, config: RunConfig, saved: RunConfig | None, warnings: list[str]
    ) -> None:
        init, run, hardware = self.init, self.run, Hardware.choose(config)
        config = ranks.on_first(lambda: fit_to_machine(config, hardware))
        hardware = Hardware(hardware.device, resolved(config.precision)).for_this_rank()
        cases = select_training_cases(config, init)
        inputs: Tree = {"data": cases.digest(), "init": init and init.digest()}
        inputs["versions"] = versions()
        ranks.require_same(inputs, "the nodes see different data, models or versions of medloom.")
        inputs |= {"cases": digests_by_name(cases.train), "auto": self.auto_keys}
        refuse_other_inputs(run, inputs)
        config, cases = fit_preprocessor(config, cases, init)
        if saved:  # before the cases are preprocessed, which may take long
            refuse_other_settings(run, config, saved)
        training = build_training(config, cases, init)
        config, cases = training.config, cases.using([c.checked for c in training.unlabelled])
        if unlabelled := digests_by_name(cases.used_unlabelled):
            inputs["unlabelled"] = unlabelled
        ranks.require_same(unlabelled, "the nodes see different unlabelled scans.")
        if config.steps or config.epochs:
            config = config.changed(fixed_length(training, config))
        if saved:
            refuse_other_settings(run, config, saved)
            refuse_other_unlabelled(run, unlabelled)
        if ranks.on_first(lambda: run.finished):
            for warning in run.read_warnings():  # its scores are printed again
                warn_about_scores(warning)
            return note(f"{pretty_path(run.path)} is already finished; nothing was changed.")
        note(f"{config.recipe} on {ranks.world_size()} × {config.device}, in {config.precision}")
        if saved:
            note(f"  settings: those saved in {pretty_path(run.config)}")
        note(indented(summary_of(training)))
        if unused := sorted(training.unused_settings() & {*self.typed_keys}):
            warn(
                f"these settings have no effect on {KINDS[training.data.dimensions]}s with the "
                f"{training.info.encoder} encoder: {', '.join(unused)}."
            )
        uses_batch_norm = _check_network(training)
        records = RunRecords.of(cases, init, run) if ranks.is_first() else None
        training.outside_sets = read_outside_sets(training)
        if records:
            outside = {f"scans of {name}": part for name, part in training.outside_sets.items()}
            for noun, scored in ({"validation scans": cases.val} | outside).items():
                records.warn_of_leaks(scored, noun, cases, config.data.patient_ids == "per-source")
        threads = max(1, resolved(config.threads) // config.devices)
        with explaining_failures(run.path), hardware.configured(threads, config.tf32):
            deadline, training.config = self.started + 60 * (config.minutes or 0), config
            training.prepare(hardware, deadline if config.steps is None else None)
            if not saved:
                self._fit_to_memory(training, hardware)
            if uses_batch_norm:
                _check_micro_batches(training)
            training.fill_cache()
            config, clock = training.config, None
            if config.steps is None:
                length, clock = timed_length(Trainer(training, config, hardware), deadline)
                config = config.changed(length)
            trainer = Trainer(training, config, hardware)
            if records:  # only the first process writes files
                _record_start(run, config, cases, inputs)
                records.keep_in(run)
                update = records.model_fields() | {"planned_steps": config.steps}
                training.info = training.info.model_copy(update=update)
            outputs = RunOutputs(run, training, trainer, inputs["data"], warnings)

            def keep_to_budget(step: int) -> None:
                nonlocal config
                if clock and (changes := clock.changes(trainer, step)):
                    trainer.settings = config = config.changed(changes)
                    training.info = training.info.model_copy(update={"planned_steps": config.steps})
                    if records:  # before any checkpoint that depends on it
                        write_text(run.config, to_yaml(config.tree()))

            outputs.finish(loop.train(trainer, run, outputs.save_model, keep_to_budget), records)

    def _fit_to_memory(self, training: Training[Any, Any], hardware: Hardware) -> None:
        if all(sizes := ranks.gather(training.config.device_memory_gb or hardware.memory_gb or 0)):
            fit = partial(fit_to_memory, training, ranks.world_size(), min(sizes), self.typed_keys)
            training.config = training.config.changed(unflatten(ranks.on_first(fit)))


def _record_start(run: RunFolder, config: RunConfig, cases: TrainingCases, inputs: Tree) -> None:
    # `config.yaml` is written first, because it marks the folder as a run.
    if not run.config.exists():
        write_text(run.config, to_yaml(config.tree()))
    if not run.inputs.exists():
        write_csv(run.splits, cases.split_rows)
        write_json(run.inputs, inputs | {"commit": git_commit()})
    note(f"Training for {config.steps:,} steps of {config.batch_size} samples.")


def _check_network(training: Training[Any, Any]) -> bool:
    """Prints any message about the network once, and early. Returns whether it has batch norm."""
    with torch.random.fork_rng([]):
        network, loaded = training.first_network()
    model = training.as_model(network)
    count = sum(weight.numel() for weight in network.parameters())
    note(f"  network: {model.encoder}, {count:,} parameters")
    model.encoder.check_input((model.preprocessor.channels, *model.input_shape))
    if loaded:
        note(loaded)
    return training.uses_batch_norm(network)


def _check_micro_batches(training: Training[Any, Any]) -> None:
    micro_batches = micro_batch_indices(training.config.batch)
    if training.data.dimensions == 2 and min(map(len, micro_batches)) < 2:
        raise UserError(
            "batch norm needs two images at a time, but a micro-batch would hold one. "
            "Raise --batch-size, or micro_batch_size."
        )
    if len(micro_batches) > 1:
        warn(
            f"batch norm sees only a micro-batch, 1/{len(micro_batches)} of the batch, "
            "so gradient accumulation changes the result."
        )
