"""`medloom train`"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medloom.core.errors import UserError, counted, require_extra
from medloom.core.results import Result, Rows
from medloom.data.settings import as_sources
from medloom.io.files import PathLike, absolute, pretty_path
from medloom.io.run_folder import RunFolder
from medloom.training.request import Request

if TYPE_CHECKING:
    from medloom.training.plan import Plan


@dataclass(frozen=True)
class TrainResult(Result):
    run: Path
    model: Path
    report: Path
    steps: int
    metrics: dict[str, float]
    """The last step's loss and validation metrics."""
    warnings: list[str] = field(default_factory=list)
    """The reasons to doubt those metrics."""

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {key: str(getattr(self, key)) for key in ("run", "model", "report")}

    def _rows(self) -> dict[str, Rows]:
        return {"steps": RunFolder(self.run).read_metrics()}

    def _page(self) -> Path:
        return self.report

    def __str__(self) -> str:
        scores = "".join(
            f", {name} {value:.3f}" for name, value in self.metrics.items() if "/" not in name
        )
        return (
            f"Trained for {counted(self.steps, 'step')}{scores}\n"
            f"Model:  {pretty_path(self.model)}\nReport: {pretty_path(self.report)}"
        )


def train(
    recipe: PathLike,
    data: PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    *,
    init: PathLike | None = None,
    adapt: str | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    fold: str | None = None,
    devices: int | None = None,
    nodes: int | None = None,
    save_every: int | None = None,
    keep_every: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    set: Mapping[str, Any] | None = None,
    dry_run: bool = False,
) -> "TrainResult | Plan":
    """Train a recipe, by name or as a YAML file, into the run folder `out`.

    `data` is a folder, a table, a pattern or a pandas DataFrame, or a list of those. `init` is a
    model or run folder, `timm:NAME`, `hf:OWNER/NAME`, or a model from `medloom.load`.

    A second call resumes from the last checkpoint, with the run's saved settings. `set` overrides
    any setting by its dotted key, as in `{"optimizer.lr": 1e-3}`. An argument left as None keeps
    the recipe's value. `fold`, such as "2/5", holds out that cross-validation fold of the patients.
    `adapt` says how much of `init` trains: `probe`, `last-blocks`, `lora`, `fine-tune` or `auto`.
    `devices` is per node. Under `torchrun` or `srun`, it and `nodes` follow from the launcher.
    With `dry_run`, it returns the `settings`, `parameters` and `memory_gb`, and needs no `out`.
    """
    started = time.time()
    flags = {
        "data.sources": list(as_sources(data)) if data else None,
        "init": init and str(init),
        "adapt": adapt,
        "steps": steps,
        "epochs": epochs,
        "minutes": minutes,
        "batch_size": batch_size,
        "seed": seed,
        "data.fold": fold,
        "devices": devices,
        "save_every": save_every,
        "keep_every": keep_every,
        "device": device,
        "precision": precision,
    }
    flags = {key: value for key, value in flags.items() if value is not None}
    request = Request.read(recipe, {**(set or {}), **flags})
    run = None if dry_run else RunFolder(_run_path(recipe, out))
    request.refuse_unknown_keys()
    # These load torch, which is slow, so a mistyped setting is reported first.
    from medloom.training.config import configure, settings_for
    from medloom.training.dry_run import plan_run
    from medloom.training.run import TrainingJob

    # A saved `config.yaml` lists every setting, whether or not its run used it.
    typed = [] if "format_version" in request.overrides else [*request.overrides]
    if run is None:
        return plan_run(*configure(request), typed)
    config, init_model = settings_for(request, run)
    if config.tracker:
        require_extra(config.tracker, f"tracker={config.tracker}")
    job = TrainingJob(config, init_model, run, started, request.auto_keys, typed)
    last = job.launch(config.devices if "devices" in request.overrides else None, nodes)
    metrics = {
        name: value for name, value in last.items() if name == "loss" or name.startswith("val_")
    }
    return TrainResult(run.path, run.model, run.report, last["step"], metrics, run.read_warnings())


def _run_path(recipe: PathLike, out: PathLike | None) -> Path:
    if out is not None:
        return absolute(out)
    parent = RunFolder(absolute(recipe).parent)
    if parent.config != absolute(recipe):
        raise UserError("the run has no folder. Name one with --out, as in --out runs/first.")
    return parent.path
