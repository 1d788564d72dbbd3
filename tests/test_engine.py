"""Schedules, optimisers and batches, against PyTorch's own and hand calculations."""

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


def factors(steps, **settings):
    schedule = ScheduleSettings(**{"start": 0, "end": 0, "warmup": 0} | settings)
    return [lr_factor(schedule, step, steps) for step in range(steps)]


@pytest.mark.parametrize(
    ("shape", "theirs"),
    [
        ("cosine", lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)),
        ("polynomial", lambda optimizer: torch.optim.lr_scheduler.PolynomialLR(optimizer, 9, 0.9)),
    ],
)
def test_the_rate_falls_as_in_pytorch(shape, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, expected = theirs(optimizer), []
    for _ in range(10):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert factors(10, shape=shape) == pytest.approx(expected)


def test_each_stage_warms_up_and_falls_by_itself():
    stages = [{"length": 5, "warmup": 0.4}, {"length": 3, "peak": 0.1}]
    assert factors(8, stages=stages) == pytest.approx([0, 0.5, 1, 0.5, 0, 0.1, 0.05, 0])


@given(st.integers(1, 12), st.floats(0, 1), st.lists(st.floats(0.1, 9), min_size=1, max_size=4))
def test_any_length_gives_rates_up_to_the_peak(steps, warmup, lengths):
    stages = [{"length": length} for length in lengths]
    assert all(
        0 < factor <= 1
        for factor in factors(steps, warmup=warmup, stages=stages, start=0.01, end=0.01)
    )


class Regression(Method):
    """The loss is a mean over the rows that count, of which each sample has its own number."""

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


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_updates_equal_a_plain_loop_on_the_whole_batch(name, parts):
    groups = {"encoder": {"lr_scale": 0.1}, "vectors": {"decay_scale": 0}}
    settings = TrainSettings(
        steps=3,
        batch_size=6,
        micro_batch_size=6 // parts,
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
    by_hand = [
        {"params": plain.encoder.weight, "lr": 0.01, "weight_decay": 0.2},
        {"params": plain.encoder.bias, "lr": 0.01, "weight_decay": 0},
        {"params": plain.head.weight, "lr": 0.1, "weight_decay": 0.2},
        {"params": plain.head.bias, "lr": 0.1, "weight_decay": 0},
    ]
    optimizer = (
        torch.optim.AdamW(by_hand)
        if name == "adamw"
        else torch.optim.SGD(by_hand, momentum=0.9, nesterov=True)
    )
    x, counts = torch.randn(6, 5, 3, dtype=torch.float64), torch.ones(6, 5).tril() > 0

    for step in range(3):
        pieces = [
            {"x": a, "counts": b} for a, b in zip(x.chunk(parts), counts.chunk(parts), strict=True)
        ]
        figures = trainer.update(pieces, step, 3)
        optimizer.zero_grad()
        loss = plain.head(plain.encoder(x))[counts].square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
        optimizer.step()
        assert (figures["loss"], figures["grad_norm"]) == pytest.approx((loss.item(), norm.item()))

    torch.testing.assert_close(trainer.network.state_dict(), plain.state_dict())


@pytest.mark.parametrize("size", [9, 3])
def test_every_epoch_shows_every_case_in_full_batches(size):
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
def test_micro_batches_hold_each_place_once(batch_size, micro_batch_size):
    shares = micro_batch_indices(BatchSize(batch_size, micro_batch_size))
    assert [place for share in shares for place in share] == list(range(batch_size))
    assert all(1 <= len(share) <= micro_batch_size for share in shares)


@pytest.mark.parametrize(
    ("has", "precision"), [({"avx512_bf16": True}, "bf16"), ({"avx2": True}, "fp32")]
)
def test_auto_precision_asks_the_cpu(monkeypatch, has, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has)
    assert Hardware.choose(HardwareSettings(device="cpu")).precision == precision


def test_saved_moments_take_the_memory_layout_of_their_weights():
    class Convolving(Regression):
        def build_network(self):
            return nn.Conv3d(2, 3, 3)

        def losses(self, network, batch):
            return {"error": network(batch["x"]).square().sum()}

    torch.manual_seed(0)
    batch = [{"x": torch.randn(2, 2, 4, 4, 4), "counts": torch.ones(2)}]
    first, resumed = (
        Trainer(Convolving(), TrainSettings(steps=3), Hardware(torch.device("cpu"), "fp32"))
        for _ in range(2)
    )
    first.update(batch, 0, 3)
    state = copy.deepcopy(first.state())
    for moments in state["optimizer"][
        "state"
    ].values():  # as MPS, without channels last, saves them
        moments.update({name: value.contiguous() for name, value in moments.items()})

    resumed.restore(state)

    for trainer in (first, resumed):
        trainer.update(batch, 1, 3)
    assert torch.equal(resumed.network.weight, first.network.weight)


def test_adamw_moves_kernels_with_channels_last_as_pytorch_s_plain_one_does():
    torch.manual_seed(0)
    plain = nn.ModuleList([nn.Conv3d(2, 4, (3, 2, 1)), nn.Conv2d(3, 5, 2), nn.Conv2d(3, 5, 1)])
    network = Hardware(torch.device("cpu"), "fp32").place(copy.deepcopy(plain))
    own = build_optimizer(network, OptimizerSettings())
    set_lr_and_decay(own, lr=0.01, weight_decay=0.1)
    theirs = torch.optim.AdamW(plain.parameters(), lr=0.01, weight_decay=0.1)

    for _ in range(3):
        for weight, twin in zip(network.parameters(), plain.parameters(), strict=True):
            twin.grad = torch.randn_like(twin)
            weight.grad = torch.empty_like(weight).copy_(twin.grad)
        own.step()
        theirs.step()

    torch.testing.assert_close(network.state_dict(), plain.state_dict())
    torch.testing.assert_close(own.state_dict()["state"], theirs.state_dict()["state"])


def test_muon_moves_kernels_as_pytorch_s_does_and_the_rest_as_adamw():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv3d(1, 4, 3), nn.Conv3d(4, 6, (3, 2, 1)))
    Hardware(torch.device("cpu"), "fp32").place(network)
    own = build_optimizer(network, OptimizerSettings(name="muon"))
    set_lr_and_decay(own, lr=0.01, weight_decay=0.1)
    plain = [
        nn.Parameter(weight.detach().flatten(min(1, weight.ndim - 1)).clone())
        for weight in network.parameters()
    ]
    first, kernel = plain[2].detach().clone(), plain[2]
    theirs = [
        torch.optim.Muon([kernel], lr=0.06, weight_decay=0.4, momentum=0.9, ns_steps=3),
        torch.optim.AdamW([*plain[:2], plain[3]], lr=0.01, weight_decay=0.1),
    ]

    for is_finite in (True, False, True, True):
        for weight, twin in zip(network.parameters(), plain, strict=True):
            twin.grad = torch.randn_like(twin) * (1 if is_finite else torch.nan)
            weight.grad = torch.empty_like(weight).copy_(twin.grad.view(weight.shape))
        step_if(torch.tensor(is_finite), own)
        for optimizer in theirs * is_finite:
            optimizer.step()

    for weight, twin in zip(network.parameters(), plain, strict=True):
        # Theirs is in bf16.
        allowed = 0.02 * (kernel - first).norm() if twin is kernel else 1e-6
        assert (weight.reshape(twin.shape) - twin).norm() < allowed
