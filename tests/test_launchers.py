"""How the flags and a launcher's environment variables determine the rank of each process."""

import pytest
import torch

from medloom import UserError
from medloom.core.ranks import Layout, layouts_for, using_layout
from medloom.engine import hardware
from medloom.engine.settings import HardwareSettings

SRUN = {"SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_NUM_NODES": 2, "SLURM_PROCID": 5, "SLURM_LOCALID": 1}
SRUN |= {"SLURM_STEP_NODELIST": "gpu[07-08]", "SLURM_JOB_ID": 1000, "SLURM_STEP_ID": 2}
TORCHRUN = {"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
TORCHRUN |= {"MASTER_ADDR": "::1", "MASTER_PORT": 29500}


@pytest.fixture
def under(monkeypatch):
    def under(variables, devices=None, nodes=None):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return layouts_for(devices, nodes)

    return under


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu[07-08]", "gpu07"), ("a-1,b[2-3]", "a-1"), ("r[1,3]n[04-05,9],z", "r1n04")],
)
def test_srun_tasks_rendezvous_on_the_first_host(under, hosts, first):
    layouts = under(SRUN | {"SLURM_STEP_NODELIST": hosts}, devices=4, nodes=2)
    assert layouts == [Layout(5, 8, 1, 4, f"tcp://{first}:26002")]


def test_torchrun_takes_precedence_over_srun(under):
    assert under(SRUN | TORCHRUN) == [Layout(3, 4, 1, 2, "tcp://[::1]:29500")]


def test_one_task_per_node_starts_a_process_per_device(under):
    layouts = under(SRUN | {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 1}, devices=3)
    assert layouts == [Layout(3 + n, 6, n, 3, "tcp://gpu07:26002") for n in range(3)]


def test_a_batch_script_and_an_independent_task_run_as_single_processes(under):
    assert under({"SLURM_NTASKS": 8, "SLURM_PROCID": 0}) == [Layout()]
    assert under(SRUN, devices=1, nodes=1) == [Layout()]


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ({}, {"nodes": 2}, "started on 1 node. Start it on each"),
        (SRUN, {"nodes": 4}, "started on 2 nodes"),
        (SRUN, {"devices": 8}, "started 4 processes"),
        ({}, {"devices": 0}, "1 or more"),
    ],
)
def test_flags_that_disagree_with_the_launcher_are_refused(under, variables, flags, message):
    with pytest.raises(UserError, match=message):
        under(variables, **flags)


@pytest.mark.parametrize("variables", [{}, {"SLURM_GPUS_PER_TASK": 1}])
@pytest.mark.parametrize(("visible", "index"), [(1, 0), (4, 1)])
def test_a_task_takes_the_gpu_that_it_sees(under, monkeypatch, variables, visible, index):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    with using_layout(*under(SRUN | variables), None):
        chosen = hardware.Hardware.choose(HardwareSettings(device="cuda", precision="fp32"))
        assert chosen.for_this_rank().device == torch.device("cuda", index)


def test_a_driver_that_pytorch_cannot_use_is_warned_of(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(hardware, "NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    hardware.Hardware.choose(HardwareSettings())
    assert "pip install" in capsys.readouterr().err
