"""A trial that is a whole run of the recipe, and goes on from its checkpoint like any other."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medloom.commands.contestants import Candidate
from medloom.commands.ensemble import Ensemble
from medloom.commands.label_evaluation import predictions_of_model
from medloom.commands.labelling import Labeller
from medloom.commands.mask_evaluation import dice_by_label
from medloom.commands.mask_sources import FromModel
from medloom.commands.open_model import OpenModel
from medloom.commands.train import run_training
from medloom.commands.trials import Trials
from medloom.data.checks import CheckedCase
from medloom.io.run_folder import RunFolder
from medloom.io.volume import Array


class FineTuning(Trials):
    def how(self, candidate: Candidate) -> str:
        config = candidate.config
        frozen = f", with the {config.freeze} frozen" if config.freeze else ""
        return f"{config.steps:,} steps of {config.recipe}{frozen}"

    def _adapt(
        self, candidate: Candidate, chosen: Sequence[CheckedCase], folder: Path
    ) -> tuple[dict[str, Array], float]:
        run, config = RunFolder(folder / "run"), candidate.config
        # The comparison scores the model itself, so the run's own validation is kept short.
        brief = {
            "validate_every": config.steps,
            "validation_cases": 1 if self.task == "masks" else 64,
        }
        config = config.changed(
            {key: value for key, value in brief.items() if getattr(config, key) == "auto"}
        )
        run_training(config, candidate.init, run, time.time(), config.devices, nodes=1)
        shutil.rmtree(run.checkpoints, ignore_errors=True)
        # The usual step stands for all, so that a pause between two calls does not count.
        gaps = np.diff([line["time"] for line in run.read_metrics()])
        seconds = float(np.median(gaps)) * (len(gaps) + 1) if len(gaps) else 0.0
        model = OpenModel(run.model, config.device, config.precision)
        if self.task == "labels":
            found = predictions_of_model(
                Labeller.of(Ensemble([model])), [own.case for own in self.scored]
            )
            return dict(zip(found.classes.names, found.probabilities.T, strict=True)), seconds
        dices = [dice_by_label(case, FromModel(Ensemble([model]))(case)) for case in self.scored]
        names = {name: None for own in dices for name in own}
        return {name: np.array([own.get(name, np.nan) for own in dices]) for name in names}, seconds
