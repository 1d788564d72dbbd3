"""The rank of this process, from the flags and the launcher, and splitting work across ranks.

Everything here also works in a single process, without torch, so callers need no second code path.
"""

import gc
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from medloom.core.errors import ProcessLost, UserError, counted

T = TypeVar("T")
R = TypeVar("R")

INDEPENDENT_HINT = "For processes that work independently, give each --nodes 1 --devices 1."


@dataclass(frozen=True)
class Layout:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    devices: int = 1
    """The number of processes on each node."""
    address: str | None = None
    """The rendezvous address of processes that a launcher started."""
    may_have_own_gpu: bool = field(default=False, compare=False)
    """Whether a scheduler started the process, and so may have hidden the others' GPUs from it."""

    @property
    def nodes(self) -> int:
        return math.ceil(self.world_size / self.devices)


def layouts_for(devices: int | None, nodes: int | None) -> list[Layout]:
    """Returns the layout of this process, or the layouts of the processes that it must start."""
    for flag, count in {"--devices": devices, "--nodes": nodes}.items():
        if count is not None and count < 1:
            raise UserError(f"{flag} is {count}. Give 1 or more.")
    current = Layout() if devices == nodes == 1 else launcher_layout()
    if nodes not in (None, current.nodes):
        raise UserError(
            f"--nodes is {nodes}, but the command was started on {counted(current.nodes, 'node')}. "
            "Start it on each of them, with srun or torchrun."
        )
    if devices in (None, current.devices):
        return [current]
    if current.devices > 1:
        raise UserError(
            f"--devices is {devices}, but the launcher started {current.devices} processes on this "
            f"node. Give --devices {current.devices}. {INDEPENDENT_HINT}"
        )
    assert devices is not None
    expanded = Layout(
        world_size=current.world_size * devices, devices=devices, address=current.address
    )
    return [
        replace(expanded, rank=current.rank * devices + n, local_rank=n) for n in range(devices)
    ]


def launcher_layout() -> Layout:
    """Reads the variables of `torchrun` or `srun`. `torchrun` wins, as it may run under `srun`."""
    by_torchrun = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    layout = _torchrun_layout() if by_torchrun else _srun_layout()
    return layout if layout.world_size > 1 else Layout()


def _torchrun_layout() -> Layout:
    return Layout(
        rank=_env_int("RANK"),
        world_size=_env_int("WORLD_SIZE"),
        local_rank=_env_int("LOCAL_RANK"),
        devices=_env_int("LOCAL_WORLD_SIZE", 1),
        address=_address(os.environ["MASTER_ADDR"], _env_int("MASTER_PORT")),
    )


def _srun_layout() -> Layout:
    # SLURM_NTASKS would be wrong: it is also set in the batch script, which is a single process.
    tasks = _env_int("SLURM_STEP_NUM_TASKS", 1)
    hosts = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
    port = 20000 + (16 * _env_int("SLURM_JOB_ID") + _env_int("SLURM_STEP_ID")) % 10000
    return Layout(
        rank=_env_int("SLURM_PROCID"),
        world_size=tasks,
        local_rank=_env_int("SLURM_LOCALID"),
        devices=math.ceil(tasks / _env_int("SLURM_STEP_NUM_NODES", 1)),
        address=_address(
            os.environ.get("MASTER_ADDR", hosts.split(",")[0]), _env_int("MASTER_PORT", port)
        ),
        may_have_own_gpu=True,
    )


def _env_int(variable: str, default: int = 0) -> int:
    return int(os.environ.get(variable) or default)


def _address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


@dataclass
class _State:
    layout: Layout
    long_timeout_group: Any = None
    """A process group with a long timeout, for waits such as for another rank's cases."""
    is_in_shard: bool = False


_state = _State(Layout())


@contextmanager
def using_layout(process_layout: Layout, long_timeout_group: Any) -> Iterator[None]:
    before = _state.layout, _state.long_timeout_group
    _state.layout, _state.long_timeout_group = process_layout, long_timeout_group
    try:
        yield
    finally:
        _state.layout, _state.long_timeout_group = before


def layout() -> Layout:
    return _state.layout


def rank() -> int:
    return _state.layout.rank


def world_size() -> int:
    return _state.layout.world_size


def is_first() -> bool:
    """Returns whether this is rank 0, which writes the outputs that all ranks have in common."""
    return rank() == 0


def is_in_shard() -> bool:
    return _state.is_in_shard and world_size() > 1


def should_print() -> bool:
    """Rank 0 prints what all ranks know. Within `distribute`, each rank prints for its shard."""
    return is_first() or is_in_shard()


@contextmanager
def detecting_lost_processes() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise ProcessLost(
            f"process {rank()} lost contact with another process, whose message gives the cause. "
            "Run the same command to resume."
        ) from None


def gather(value: T, long_timeout: bool = False) -> list[T]:
    """Returns every rank's Python value, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        from torch.distributed import all_gather_object

        with detecting_lost_processes():
            all_gather_object(values, value, _state.long_timeout_group if long_timeout else None)
    return values


def wait_for_all() -> None:
    gather(None, long_timeout=True)


def on_first(work: Callable[[], R]) -> R:
    """Runs `work` on rank 0 and returns its result on every rank."""
    [result] = distribute(lambda shard: [work() for _ in shard], [None])
    return result


def require_same(value: object, message: str) -> None:
    if any(other != value for other in gather(value, long_timeout=True)):
        raise UserError(message)


def distribute(work: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]) -> list[R]:
    """Returns each item's result, in order. Every rank runs `work` on its shard, even if empty."""
    count, was_in_shard = world_size(), _state.is_in_shard
    _state.is_in_shard = True
    try:
        # Items are assigned round-robin, because neighbouring items tend to be similar in cost.
        results = list(work(items[rank() :: count]))
    finally:
        _state.is_in_shard = was_in_shard
    shards = gather(results, long_timeout=True)
    return [shards[index % count][index // count] for index in range(len(items))]


def defer_full_garbage_collection() -> None:
    """Makes full collections rare, in a process that medloom started and so may configure.

    They would traverse PyTorch's million objects again and again while it is imported, which took
    a quarter of the start-up. Short-lived cycles are still collected as usual.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
