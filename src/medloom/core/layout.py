"""Where each process stands among those of a command, from its flags and from its launcher."""

import math
import os
import re
from dataclasses import dataclass, replace

from medloom.core.errors import UserError, counted

ALONE_HINT = "For processes that work independently, give each --nodes 1 --devices 1."


@dataclass(frozen=True)
class Layout:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    devices: int = 1
    """The processes on one machine."""
    address: str | None = None
    """Where those of a launcher meet."""
    sees_one_gpu: bool = False
    """Whether the scheduler shows each process only its own."""

    @property
    def nodes(self) -> int:
        return math.ceil(self.world_size / self.devices)


def layouts_for(devices: int | None, nodes: int | None) -> list[Layout]:
    """The processes that this one stands for: itself, or several that it is to start."""
    for flag, count in {"--devices": devices, "--nodes": nodes}.items():
        if count is not None and count < 1:
            raise UserError(f"{flag} is {count}. Give 1 or more.")
    own = Layout() if devices == nodes == 1 else launcher_layout()
    if nodes not in (None, own.nodes):
        raise UserError(
            f"--nodes is {nodes}, but the command was started on {counted(own.nodes, 'node')}. "
            "Start it on each of them, with srun or torchrun."
        )
    if devices in (None, own.devices):
        return [own]
    if own.devices > 1:
        raise UserError(
            f"--devices is {devices}, but the launcher started {own.devices} processes on this "
            f"node. Give --devices {own.devices}. {ALONE_HINT}"
        )
    assert devices is not None
    grown = Layout(world_size=own.world_size * devices, devices=devices, address=own.address)
    return [replace(grown, rank=own.rank * devices + n, local_rank=n) for n in range(devices)]


def launcher_layout() -> Layout:
    """What `torchrun` or `srun` says. The first may run within the second."""
    by_torchrun = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    layout = _of_torchrun() if by_torchrun else _of_srun()
    return layout if layout.world_size > 1 else Layout()


def _of_torchrun() -> Layout:
    return Layout(
        rank=_number("RANK"),
        world_size=_number("WORLD_SIZE"),
        local_rank=_number("LOCAL_RANK"),
        devices=_number("LOCAL_WORLD_SIZE", 1),
        address=_address(os.environ["MASTER_ADDR"], _number("MASTER_PORT")),
    )


def _of_srun() -> Layout:
    # Not SLURM_NTASKS, which the job's script also has, where only one process runs.
    tasks = _number("SLURM_STEP_NUM_TASKS", 1)
    hosts = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
    port = 20000 + (16 * _number("SLURM_JOB_ID") + _number("SLURM_STEP_ID")) % 10000
    return Layout(
        rank=_number("SLURM_PROCID"),
        world_size=tasks,
        local_rank=_number("SLURM_LOCALID"),
        devices=math.ceil(tasks / _number("SLURM_STEP_NUM_NODES", 1)),
        address=_address(
            os.environ.get("MASTER_ADDR", hosts.split(",")[0]), _number("MASTER_PORT", port)
        ),
        sees_one_gpu="SLURM_GPUS_PER_TASK" in os.environ,
    )


def _number(variable: str, default: int = 0) -> int:
    return int(os.environ.get(variable) or default)


def _address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
