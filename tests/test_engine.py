"""Checks schedules, optimisers and batching against PyTorch and hand calculations."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from medloom.engine.batches import cases_of_update, micro_batch_indices
from medloom.engine.hardware import Hardware
from medloom.engine.method import Method, Update
from medloom.engine.optimizers import build_optimizer, lr_factor, set_lr_and_decay, step_if
from medloom.engine.settings import (
    BatchSize,
    HardwareSettings,
    OptimizerSettings,
    ScheduleSettings,
    TrainSettings,
)
from medloom.engine.trainer import Trainer


def lr_factors(steps, **settings):
    schedule = ScheduleSettings(**{"start": 0, "end": 0, "warmup": 0} | settings)
    return [lr_factor(schedule, step, steps) for step in range(steps)]


@pytest.mark.parametrize(
    ("shape", "make_scheduler"),
    [
        ("cosine", lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)),
        ("polynomial", lambda optimizer: torch.optim.lr_scheduler.PolynomialLR(optimizer, 9, 0.9)),
        ("step", lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)),
    ],
)
def test_the_learning_rate_decays_as_in_pytorch(shape, make_scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, expected = make_scheduler(optimizer), []
    for _ in range(10):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert lr_factors(10, shape=shape) == pytest.approx(expected)


def test_each_stage_warms_up_and_decays_independently():
    stages = [{"length": 5, "warmup": 0.4}, {"length": 3, "peak": 0.1}]
    assert lr_factors(8, stages=stages) == pytest.approx([0, 0.5, 1, 0.5, 0, 0.1, 0.05, 0])


@given(st.integers(1, 12), st.floats(0, 1), st.lists(st.floats(0.1, 9), min_size=1, max_size=4))
def test_the_learning_rate_is_positive_and_at_most_the_peak_for_any_length(steps, warmup, lengths):
    stages = [{"length": length} for length in lengths]
    assert all(
        0 < factor <= 1
        for factor in lr_factors(steps, warmup=warmup, stages=stages, start=0.01, end=0.01)
    )


class Regression(Method):
    """The loss is a mean over the valid rows, whose number differs between samples."""

    train_size = 9

    def build_network(self):
        return nn.ModuleDict({"encoder": nn.Linear(3, 4), "head": nn.Linear(4, 1)})

    def sample(self, case, rng):
        raise NotImplementedError

    def losses(self, network, batch):
        return {
            "error": (
                network.head(network.encoder(batch["x"]))[..., 0] ** 2 * batch["counts"]
            ).sum()
        }

    def counts(self, batch):
        return {"error": batch["counts"].sum()}


@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_updates_match_a_plain_loop_on_the_whole_batch(name, chunks):
    groups = {"encoder": {"lr_scale": 0.1}, "vectors": {"decay_scale": 0}}
    settings = TrainSettings(
        steps=3,
        batch_size=6,
        micro_batch_size=6 // chunks,
        optimizer={
            "name": name,
            "lr": 0.1,
            "weight_decay": 0.2,
            "clip": 0.05,
            "nesterov": True,
            "groups": groups,
        },
        schedule={"shape": "constant", "warmup": 0},
    )
    trainer = Trainer(Regression(), settings, Hardware(torch.device("cpu"), "fp64"))
    plain = Regression().build_network().double()
    plain.load_state_dict(trainer.network.state_dict())
    param_groups = [
        {"params": plain.encoder.weight, "lr": 0.01, "weight_decay": 0.2},
        {"params": plain.encoder.bias, "lr": 0.01, "weight_decay": 0},
        {"params": plain.head.weight, "lr": 0.1, "weight_decay": 0.2},
        {"params": plain.head.bias, "lr": 0.1, "weight_decay": 0},
    ]
    optimizer = (
        torch.optim.AdamW(param_groups)
        if name == "adamw"
        else torch.optim.SGD(param_groups, momentum=0.9, nesterov=True)
    )
    x, counts = torch.randn(6, 5, 3, dtype=torch.float64), torch.ones(6, 5).tril() > 0

    for step in range(3):
        micro_batches = [
            {"x": a, "counts": b}
            for a, b in zip(x.chunk(chunks), counts.chunk(chunks), strict=True)
        ]
        metrics = trainer.update(micro_batches, step, 3)
        optimizer.zero_grad()
        loss = plain.head(plain.encoder(x))[counts].square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
        optimizer.step()
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), norm.item()))

    torch.testing.assert_close(trainer.network.state_dict(), plain.state_dict())


@pytest.mark.parametrize("size", [9, 3])
def test_every_epoch_covers_every_case_in_full_batches(size):
    method, settings = Regression(), TrainSettings(steps=1, batch_size=4)
    method.train_size, length = size, math.ceil(size / 4)
    epochs = [
        [
            case
            for step in range(length)
            for case in cases_of_update(Update(method, settings.batch), 0, epoch * length + step)
        ]
        for epoch in range(4)
    ]
    assert all(
        len(epoch) == 4 * length and sorted(epoch[:size]) == list(range(size)) for epoch in epochs
    )
    assert len(set(map(tuple, epochs))) > 1


@given(st.integers(1, 40), st.integers(1, 9))
def test_micro_batches_contain_each_index_once(batch_size, micro_batch_size):
    micro_batches = micro_batch_indices(BatchSize(batch_size, micro_batch_size))
    assert [index for indices in micro_batches for index in indices] == list(range(batch_size))
    assert all(1 <= len(indices) <= micro_batch_size for indices in micro_batches)


@pytest.mark.parametrize(
    ("capabilities", "precision"), [({"avx512_bf16": True}, "bf16"), ({"avx2": True}, "fp32")]
)
def test_auto_precision_follows_the_cpu_capabilities(monkeypatch, capabilities, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert Hardware.choose(HardwareSettings(device="cpu")).precision == precision


def test_restored_moments_take_the_memory_layout_of_their_parameters():
    class ConvRegression(Regression):
        def build_network(self):
            return nn.Conv3d(2, 3, 3)

        def losses(self, network, batch):
            return {"error": network(batch["x"]).square().sum()}

    torch.manual_seed(0)
    batch = [{"x": torch.randn(2, 2, 4, 4, 4), "counts": torch.ones(2)}]
    first, resumed = (
        Trainer(ConvRegression(), TrainSettings(steps=3), Hardware(torch.device("cpu"), "fp32"))
        for _ in range(2)
    )
    first.update(batch, 0, 3)
    state = copy.deepcopy(first.state())
    # MPS has no channels-last layout, so it saves contiguous moments.
    for moments in state["optimizer"]["state"].values():
        moments.update({name: value.contiguous() for name, value in moments.items()})

    resumed.restore(state)

    for trainer in (first, resumed):
        trainer.update(batch, 1, 3)
    assert torch.equal(resumed.network.weight, first.network.weight)


def test_adamw_with_channels_last_matches_pytorch():
    torch.manual_seed(0)
    plain = nn.ModuleList([nn.Conv3d(2, 4, (3, 2, 1)), nn.Conv2d(3, 5, 2), nn.Conv2d(3, 5, 1)])
    network = Hardware(torch.device("cpu"), "fp32").place(copy.deepcopy(plain))
    optimizer = build_optimizer(network, OptimizerSettings(eps=0.1))
    set_lr_and_decay(optimizer, lr=0.01, weight_decay=0.1)
    reference = torch.optim.AdamW(plain.parameters(), lr=0.01, eps=0.1, weight_decay=0.1)

    for _ in range(3):
        for weight, plain_weight in zip(network.parameters(), plain.parameters(), strict=True):
            plain_weight.grad = torch.randn_like(plain_weight)
            weight.grad = torch.empty_like(weight).copy_(plain_weight.grad)
        optimizer.step()
        reference.step()

    torch.testing.assert_close(network.state_dict(), plain.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])


def test_muon_matches_pytorch_on_kernels_and_adamw_on_the_rest():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv3d(1, 4, 3), nn.Conv3d(4, 6, (3, 2, 1)))
    Hardware(torch.device("cpu"), "fp32").place(network)
    muon = build_optimizer(network, OptimizerSettings(name="muon"))
    set_lr_and_decay(muon, lr=0.01, weight_decay=0.1)
    plain = [
        nn.Parameter(weight.detach().flatten(min(1, weight.ndim - 1)).clone())
        for weight in network.parameters()
    ]
    initial, kernel = plain[2].detach().clone(), plain[2]
    references = [
        torch.optim.Muon([kernel], lr=0.06, weight_decay=0.4, momentum=0.9, ns_steps=3),
        torch.optim.AdamW([*plain[:2], plain[3]], lr=0.01, weight_decay=0.1),
    ]

    for is_finite in (True, False, True, True):
        for weight, plain_weight in zip(network.parameters(), plain, strict=True):
            plain_weight.grad = torch.randn_like(plain_weight) * (1 if is_finite else torch.nan)
            weight.grad = torch.empty_like(weight).copy_(plain_weight.grad.view(weight.shape))
        step_if(torch.tensor(is_finite), muon)
        for optimizer in references * is_finite:
            optimizer.step()

    for weight, plain_weight in zip(network.parameters(), plain, strict=True):
        # PyTorch's Muon orthogonalises in bf16.
        tolerance = 0.02 * (kernel - initial).norm() if plain_weight is kernel else 1e-6
        assert (weight.reshape(plain_weight.shape) - plain_weight).norm() < tolerance
