"""The training settings that all methods have in common."""

import math
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from medloom.core.settings import Auto, Count, Fraction, NonNegative, Positive, Resume, Settings

Momentum = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["fp32", "bf16", "fp16", "fp64"]


class BatchSize(NamedTuple):
    total: int
    micro_batch: int | None = None

    @property
    def accumulation_steps(self) -> int:
        return math.ceil(self.total / (self.micro_batch or self.total))


class GroupSettings(Settings):
    lr_scale: NonNegative = 1
    """Learning rate multiplier for this parameter group."""
    decay_scale: NonNegative = 1
    """Weight decay multiplier for this parameter group."""


class MuonSettings(Settings):
    lr_scale: NonNegative = 6
    """Learning rate multiplier for the kernels that Muon updates."""
    decay_scale: NonNegative = 4
    """Weight decay multiplier for the kernels that Muon updates."""


class OptimizerSettings(Settings):
    name: Literal["adamw", "muon", "sgd"] = "adamw"
    """Optimiser. `muon` updates the convolution kernels, and leaves the rest to AdamW."""
    lr: Positive = 1e-3
    """Peak learning rate. It is not scaled with the batch size."""
    weight_decay: NonNegative = 0
    """Weight decay at the first step."""
    final_weight_decay: NonNegative | None = None
    """Final weight decay: if set, the weight decay follows a cosine schedule to this value."""
    betas: tuple[Momentum, Momentum] = (0.9, 0.999)
    """AdamW's betas. The first is also Muon's momentum."""
    eps: Positive = 1e-8
    """AdamW's epsilon, which is added to the denominator of the update."""
    muon: MuonSettings = MuonSettings()
    momentum: Momentum = 0.9
    """Momentum of SGD."""
    nesterov: bool = False
    """Nesterov momentum: whether SGD uses it."""
    clip: Positive | None = None
    """Gradient clipping: the maximum norm of the gradient."""
    groups: dict[str, GroupSettings] = Field(default_factory=dict)
    """Parameter groups: multipliers for a part like `encoder`, or `vectors` (biases, norms)."""


class StageSettings(Settings):
    length: Positive = 1
    """Stage length, relative to the other stages."""
    warmup: Fraction | None = None
    """Warm-up fraction of this stage. If not set, it is that of the schedule."""
    peak: Positive = 1
    """Learning rate multiplier for this stage."""


class ScheduleSettings(Settings):
    shape: Literal["cosine", "polynomial", "step", "constant"] = "cosine"
    """Learning rate schedule: the shape of the decay after the warm-up."""
    warmup: Fraction = 0.05
    """Warm-up: the fraction of the steps over which the learning rate rises linearly."""
    start: Fraction = 0.005
    """Initial learning rate, as a fraction of the peak."""
    end: Fraction = 0.001
    """Final learning rate, as a fraction of the peak."""
    ends_after_last_step: bool = False
    """Schedule end: whether `end` is reached only after the last step, and not at it."""
    counts_from_one: bool = False
    """Step offset, as in SAT: warm-up starts one step in, and the last step is short of `end`."""
    power: Positive = 0.9
    """Polynomial decay: its exponent."""
    step_interval: Annotated[float, Field(gt=0, le=1)] = 0.25
    """Step decay: the fraction of the steps after the warm-up that lies between two drops."""
    step_factor: Fraction = 0.5
    """Step decay: the factor of each drop. This shape does not use `end`."""
    stages: tuple[StageSettings, ...] = Field((StageSettings(),), min_length=1)
    """Training stages: each has its own warm-up and decay; the optimiser's state carries over."""


class HardwareSettings(Settings):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), Resume.MACHINE] = "auto"
    """Device: `auto` takes CUDA, else MPS, else the CPU."""
    precision: Annotated[Precision | Auto, Resume.MEASURED] = "auto"
    """Mixed precision: `auto` is bf16 where the hardware has it. `fp64` is for verification."""


class TrainSettings(HardwareSettings):
    seed: Annotated[int, Field(ge=0)] = 0
    """Random seed: it fixes the initial weights, the order of the cases and every augmentation."""
    steps: Count | None = None
    """Training steps: the length of the run in optimiser steps."""
    epochs: Annotated[Positive | None, Resume.MAY_CHANGE] = None
    """Epochs: the number of passes over the training cases, if `steps` is not set."""
    minutes: Positive | None = None
    """Time budget in minutes for the whole command, if `steps` is not set."""
    earlier_lengths: tuple[tuple[Count, Count], ...] = ()
    """Changes of `steps` that kept `minutes`: the step of each, and the length until then."""
    batch_size: Count = 2
    """Global batch size: the samples in an optimiser step, over all devices."""
    micro_batch_size: Annotated[Count | None, Resume.MAY_CHANGE] = None
    """Gradient accumulation: samples per pass, over all devices. Batch norm sees only these."""
    recompute: Annotated[bool, Resume.MAY_CHANGE] = False
    """Gradient checkpointing: saves memory by recomputing activations in the backward pass."""
    tf32: Annotated[bool, Resume.MAY_CHANGE] = True
    """TF32: whether fp32 matrix products on CUDA round their inputs, which is much faster."""
    freeze: str | None = None
    """Frozen layers: a part of the network that is not trained, such as `encoder`."""
    freeze_batch_norm: bool = False
    """Frozen batch norm: whether the encoder keeps and uses the statistics of `--init`."""
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    validate_every: Annotated[Count | Auto, Resume.MAY_CHANGE] = "auto"
    """Validation interval in steps; `auto` validates five times a run, or fewer if slow."""
    validation_cases: Annotated[Count | Auto, Resume.MAY_CHANGE] = "auto"
    """Validation cases, at most; `auto` is 100 volumes or 3,200 images, or fewer if slow."""
    save_every: Annotated[Count | None, Resume.MAY_CHANGE] = None
    """Checkpoint interval in steps. If not set, one is saved about twice a minute."""
    keep_every: Annotated[Count | None, Resume.MAY_CHANGE] = None
    """Snapshot interval in steps: each snapshot is a model folder in the run's `snapshots`."""
    tracker: Annotated[Literal["wandb", "mlflow"] | None, Resume.MAY_CHANGE] = None
    """Experiment tracker that also receives the metrics: Weights & Biases, or MLflow."""
    devices: Annotated[Count, Resume.MACHINE] = 1
    """Devices per node: the number of processes, each with one GPU or a part of the CPU."""
    device_memory_gb: Annotated[Positive | None, Resume.MAY_CHANGE] = None
    """Device memory to plan for. If not set, it is the GPU's own, or 8 GB without a CUDA GPU."""
    threads: Annotated[Count | Auto, Resume.MAY_CHANGE] = "auto"
    """CPU threads per node. Their number changes the rounding, so a resumed run keeps it."""
    workers: Annotated[Annotated[int, Field(ge=0)] | Auto, Resume.MACHINE] = "auto"
    """Data loader workers per device, at most; `auto` is none on a CPU."""

    @property
    def batch(self) -> BatchSize:
        return BatchSize(self.batch_size, self.micro_batch_size)

    def keeps_snapshot(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if not (self.steps or self.epochs or self.minutes):
            raise ValueError("a run needs a length: set steps, epochs or minutes")
        steps = [0, *(step for step, _ in self.earlier_lengths), self.steps or 0]
        in_order = all(before < after for before, after in pairwise(steps))
        if self.earlier_lengths and not (in_order and all(a < b for a, b in self.earlier_lengths)):
            raise ValueError("earlier_lengths does not fit steps. To change steps, remove it")
        return self
