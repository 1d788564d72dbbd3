"""Sends a run's metrics to Weights & Biases or MLflow. No path, scan or patient goes with them."""

import os
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.core.settings import Tree, flatten
from medloom.engine.method import Scores
from medloom.engine.settings import TrainSettings
from medloom.io.files import read_json, write_json
from medloom.io.run_folder import RunFolder

PROJECT = "medloom"


class Tracker(ABC):
    """The service's own environment variables say where the metrics go."""

    id: str
    """The service's ID of the run, by which a resumed run continues it."""

    @abstractmethod
    def __init__(self, run: RunFolder, earlier_id: str | None, settings: Tree) -> None: ...

    @abstractmethod
    def log(self, step: int, metrics: Scores) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class WandB(Tracker):
    def __init__(self, run: RunFolder, earlier_id: str | None, settings: Tree) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.id = earlier_id or secrets.token_hex(8)
        # By default it also uploads the console's output and the command, which name patients.
        private = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_save_requirements=False,
            quiet=True,
        )
        project = os.environ.get("WANDB_PROJECT", PROJECT)
        self._run = wandb.init(
            project=project,
            name=run.path.name,
            id=self.id,
            resume="allow",
            dir=run.path,
            config=settings,
            settings=private,
        )

    def log(self, step: int, metrics: Scores) -> None:
        self._run.log(metrics, step=step)

    def close(self) -> None:
        self._run.finish()


class MLflow(Tracker):
    def __init__(self, run: RunFolder, earlier_id: str | None, settings: Tree) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        self._pending: Any = None
        if earlier_id:
            self.id = earlier_id
            return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        self.id = client.create_run(experiment, run_name=run.path.name).info.run_id
        client.log_batch(self.id, params=[Param(key, str(settings[key])) for key in settings])

    def log(self, step: int, metrics: Scores) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        names = {name: re.sub(r"[^\w/ -]", "_", name) for name in metrics}  # as MLflow demands
        entries = [Metric(names[name], value, now, step) for name, value in metrics.items()]
        self._pending = self._client.log_batch(self.id, entries, synchronous=False)

    def close(self) -> None:
        if self._pending:
            self._pending.wait()
        self._client.set_terminated(self.id)


TRACKERS: dict[str, type[Tracker]] = {"wandb": WandB, "mlflow": MLflow}


class Tracking:
    """A tracker that fails to start is an error. One that fails later only causes a warning."""

    def __init__(self, run: RunFolder, settings: TrainSettings) -> None:
        self._tracker: Tracker | None = None
        if not (name := settings.tracker):
            return
        ids = read_json(run.trackers) if run.trackers.is_file() else {}
        # The settings of the data and of the method may hold paths and terms.
        shared = flatten(settings.model_dump(mode="json", include={*TrainSettings.model_fields}))
        try:
            self._tracker = TRACKERS[name](run, ids.get(name), shared)
        except Exception as error:
            raise UserError(
                f"{name} could not start: {error}\nFix that, or add --set tracker=null."
            ) from None
        write_json(run.trackers, ids | {name: self._tracker.id})

    def log(self, step: int, metrics: Scores) -> None:
        if self._tracker:
            with self._surviving_failure():
                self._tracker.log(step, metrics)

    def close(self) -> None:
        if self._tracker:
            with self._surviving_failure():
                self._tracker.close()

    @contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._tracker = None
            warn(f"the tracker failed ({error}), so the metrics now go only to metrics.jsonl.")
