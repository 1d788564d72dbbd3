"""Promise 3: any number of devices, one result. Every test starts real processes."""

import os
from functools import partial

import pytest
import torch

import medloom
from medloom.core import ranks
from medloom.engine.launch import launch

from support import ranked
from support.commands import metrics_of, weights_of
from support.phantoms import TINY

CPU = torch.device("cpu")
# Five samples never divide evenly, and the last axis is padded, so counts differ too.
UNEVEN = {
    "batch_size": 5,
    "crop": [16, 16, 12],
    "steps": 10,
    "precision": "fp64",
    "validate_every": 5,
}


@pytest.mark.parametrize(("recipe", "count"), [("hyspark-small", 4), ("segment-small", 2)])
def test_processes_end_with_the_weights_of_one(phantoms, tmp_path, recipe, count):
    def train(devices):
        return medloom.train(
            recipe, phantoms, tmp_path / str(devices), devices=devices, set=TINY[recipe] | UNEVEN
        ).run

    one, several = train(1), train(count)
    torch.testing.assert_close(weights_of(several), weights_of(one), rtol=0, atol=1e-8)
    # With 4 processes, one has none of the 3 validation cases.
    for line, expected in zip(metrics_of(several), metrics_of(one), strict=True):
        assert line == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    ("recipe", "own"),
    [
        # timm's batch norm with an activation in it; the heads have PyTorch's.
        ("byol", {"backbone.name": "test_efficientnet", "recompute": True, "optimizer.lr": 1e-3}),
        ("classify-small", {"multi_label": True}),
    ],
)
def test_processes_end_with_the_2d_weights_of_one(pictures, tmp_path, recipe, own):
    settings = (
        TINY[recipe] | own | {"batch_size": 5, "steps": 4, "validate_every": 4, "precision": "fp64"}
    )
    one, two = (
        medloom.train(recipe, pictures, tmp_path / str(n), devices=n, set=settings).run
        for n in (1, 2)
    )
    torch.testing.assert_close(weights_of(two), weights_of(one), rtol=0, atol=1e-7)
    for line, expected in zip(metrics_of(two), metrics_of(one), strict=True):
        assert line == pytest.approx(expected, rel=1e-6)


def test_processes_give_the_first_gradient_of_one(phantoms, tmp_path):
    def gradient(devices):
        settings = (
            TINY["hyspark-small"]
            | UNEVEN
            | {"precision": "fp32", "steps": 1, "optimizer.name": "sgd"}
        )
        run = medloom.train(
            "hyspark-small",
            phantoms,
            tmp_path / str(devices),
            devices=devices,
            set=settings | {"optimizer.weight_decay": 0},
        ).run
        # After one step, SGD's momentum is the gradient.
        state = torch.load(next((run / "checkpoints").iterdir()))["optimizer"]["state"]
        return torch.cat([entry["momentum_buffer"].flatten() for entry in state.values()])

    one = gradient(1)
    assert (gradient(2) - one).norm() < 1e-4 * one.norm()


def test_processes_share_each_micro_batch(phantoms, tmp_path):
    settings = TINY["hyspark-small"] | UNEVEN | {"micro_batch_size": 3, "steps": 4}
    one, two = (
        medloom.train("hyspark-small", phantoms, tmp_path / str(n), devices=n, set=settings).run
        for n in (1, 2)
    )
    torch.testing.assert_close(weights_of(two), weights_of(one), rtol=0, atol=1e-8)


def test_only_shared_batch_norm_gives_the_result_of_one_process(tmp_path):
    ranked.normalise(tmp_path / "one")
    launch(partial(ranked.normalise, tmp_path / "two"), 2, CPU)

    one, two = (torch.load(tmp_path / name) for name in ("one", "two"))
    torch.testing.assert_close(two["shared"], one["plain"], rtol=0, atol=1e-12)
    assert not torch.allclose(two["plain"]["layer.weight"], one["plain"]["layer.weight"], atol=1e-3)
    assert "unused.weight.grad" not in two["shared"]


@pytest.mark.parametrize(
    ("fail", "error", "words"),
    [
        (ranked.refuse, medloom.UserError, "the second says no"),
        (partial(os._exit, 9), medloom.RunStopped, "ended with status"),
    ],
)
def test_one_process_s_failure_ends_them_all(fail, error, words):
    with pytest.raises(error, match=words):
        launch(partial(ranked.fail_on_second, fail), 2, CPU)
    assert ranks.world_size() == 1
