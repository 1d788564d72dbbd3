"""The settings that every method's training shares."""

import math
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from medloom.core.settings import Auto, Count, Fraction, NonNegative, Positive, Resume, Settings

Momentum = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["fp32", "bf16", "fp16", "fp64"]


class BatchSize(NamedTuple):
    whole: int
    at_once: int | None = None

    @property
    def passes(self) -> int:
        return math.ceil(self.whole / (self.at_once or self.whole))


class GroupSettings(Settings):
    lr_scale: NonNegative = 1
    """Factor on the learning rate."""
    decay_scale: NonNegative = 1
    """Factor on the weight decay."""


class MuonSettings(Settings):
    lr_scale: NonNegative = 6
    """Factor on the learning rate of the kernels that Muon moves."""
    decay_scale: NonNegative = 4
    """Factor on their weight decay."""


class OptimizerSettings(Settings):
    name: Literal["adamw", "muon", "sgd"] = "adamw"
    """The update rule. `muon` is for the kernels of convolutions, and leaves the rest to AdamW."""
    lr: Positive = 1e-3
    """Peak learning rate. It is not scaled with the batch."""
    weight_decay: NonNegative = 0
    """Weight decay at the first step."""
    final_weight_decay: NonNegative | None = None
    """If set, the weight decay moves to this on a cosine."""
    betas: tuple[Momentum, Momentum] = (0.9, 0.999)
    """AdamW's averaging rates. The first is also Muon's momentum."""
    muon: MuonSettings = MuonSettings()
    momentum: Momentum = 0.9
    """SGD's momentum."""
    nesterov: bool = False
    """Whether SGD's momentum looks ahead."""
    clip: Positive | None = None
    """Largest norm of the gradient."""
    groups: dict[str, GroupSettings] = Field(default_factory=dict)
    """Factors for a part of the network, such as `encoder`, or for `vectors`: biases and norms."""


class StageSettings(Settings):
    length: Positive = 1
    """The stage's length, relative to the other stages'."""
    warmup: Fraction | None = None
    """Share of the stage spent warming up, if not the schedule's."""
    peak: Positive = 1
    """Factor on the learning rate."""


class ScheduleSettings(Settings):
    shape: Literal["cosine", "polynomial", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup: Fraction = 0.05
    """Share of the steps over which it rises linearly."""
    start: Fraction = 0.005
    """The first step's rate, as a share of the peak."""
    end: Fraction = 0.001
    """The last step's rate, as a share of the peak."""
    ends_after_last_step: bool = False
    """Whether the rate reaches `end` one step later, so that the last step still learns."""
    counts_from_one: bool = False
    """SAT's way: the first step is already one step up, and the last is not quite at `end`."""
    power: Positive = 0.9
    """Exponent of the polynomial."""
    stages: tuple[StageSettings, ...] = Field((StageSettings(),), min_length=1)
    """Each stage warms up and falls by itself; the optimiser's state carries over."""


class HardwareSettings(Settings):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), Resume.MACHINE] = "auto"
    """`auto` takes CUDA, else MPS, else the CPU."""
    precision: Annotated[Precision | Auto, Resume.MEASURED] = "auto"
    """`auto` is bf16 where the hardware has it. `fp64` is for checking results."""


class TrainSettings(HardwareSettings):
    seed: Annotated[int, Field(ge=0)] = 0
    """Fixes the first weights, the order of the cases and every augmentation."""
    steps: Count | None = None
    """Updates in the run."""
    epochs: Annotated[Positive | None, Resume.MAY_CHANGE] = None
    """Passes over the training cases, if `steps` is not set."""
    minutes: Positive | None = None
    """Time for the whole command, if `steps` is not set."""
    batch_size: Count = 2
    """Samples in an update, over all devices."""
    micro_batch_size: Annotated[Count | None, Resume.MAY_CHANGE] = None
    """Samples held at once, over all devices. Batch norm then sees only these."""
    recompute: Annotated[bool, Resume.MAY_CHANGE] = False
    """Saves memory by computing the network's activations again for the gradient."""
    tf32: Annotated[bool, Resume.MAY_CHANGE] = True
    """In fp32 on CUDA, whether products round their inputs to TF32, which is much faster."""
    freeze: str | None = None
    """A part of the network that does not train, such as `encoder`."""
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    validate_every: Annotated[Count | Auto, Resume.MAY_CHANGE] = "auto"
    """Steps between validations; `auto` is five a run, or fewer if they would be slow."""
    validation_cases: Annotated[Count | Auto, Resume.MAY_CHANGE] = "auto"
    """Most cases in a validation; `auto` is 100 volumes or 3,200 images, or fewer if slow."""
    save_every: Annotated[Count | None, Resume.MAY_CHANGE] = None
    """Steps between checkpoints. If not set, about twice a minute."""
    devices: Annotated[Count, Resume.MACHINE] = 1
    """Processes on each node, each with one GPU or a share of the CPU."""
    threads: Annotated[Count | Auto, Resume.MAY_CHANGE] = "auto"
    """CPU threads over a node's processes. The count changes the rounding, so a run keeps it."""
    workers: Annotated[Annotated[int, Field(ge=0)] | Auto, Resume.MACHINE] = "auto"
    """Processes that prepare samples, for each device; `auto` is none on a CPU."""

    @property
    def batch(self) -> BatchSize:
        return BatchSize(self.batch_size, self.micro_batch_size)

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if not (self.steps or self.epochs or self.minutes):
            raise ValueError("a run needs a length: set steps, epochs or minutes")
        return self
