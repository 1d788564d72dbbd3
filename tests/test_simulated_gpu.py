"""On a simulated CUDA device, every command takes its GPU path and gives the CPU's result."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from multiprocessing import get_context

import numpy as np
import pytest
import torch

import medloom
from medloom.io.files import read_yaml

from support.commands import metrics_of, weights_of
from support.gpu_calls import outputs_of, predict_with_little_memory, train_with_a_crash, two_steps
from support.phantoms import TINY, voxels_of
from support.ranked import ProcessPair
from support.simulated_gpu import TOOLS, simulated

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not TOOLS.is_dir(), reason="the CUDA simulator is not beside the project"),
]
# Adam would turn the rounding error of a gradient near zero into a whole step.
SHORT = {"steps": 3, "save_every": 1, "validate_every": 3, "validation_cases": 4, "workers": 0}
SHORT |= {"optimizer.name": "sgd", "optimizer.lr": 1e-4}
TOLERANCE = {"fp32": 2e-3, "fp16": 0.05, "bf16": 0.15}


@pytest.fixture(scope="module")
def in_own_processes(tmp_path_factory):
    """Returns a function that makes a call on one or two ranks, and gives rank 0's result."""
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as one,
        closing(ProcessPair(tmp_path_factory.mktemp("gpus"))) as two,
    ):
        yield lambda ranks, call: one.submit(call).result() if ranks == 1 else two([call])[0]


def without_dropout(recipe):
    """Each rank draws its own dropout."""
    keys = {"ace": "dropout", "sat-knowledge": "text.dropout", "sat": "decoder.dropout"}
    return next(({key: 0} for start, key in keys.items() if recipe.startswith(start)), {})


@pytest.mark.parametrize(
    ("recipe", "ranks", "precision"),
    [(recipe, *hardware) for recipe in TINY for hardware in [(1, "bf16"), (2, "fp32")]]
    + [(recipe, 2, "fp16") for recipe in ("segment", "byol", "ace-lora", "sat-nano")],
)
def test_training_resuming_and_inference_agree_with_the_cpu(
    in_own_processes, data_for, tmp_path, recipe, ranks, precision
):
    data, settings = data_for(recipe), TINY[recipe] | SHORT | without_dropout(recipe)
    settings["device_memory_gb"] = 24  # for the same plan
    hardware, tolerance = {"device": "cuda", "precision": precision}, TOLERANCE[precision]
    train = partial(train_with_a_crash, recipe, data, tmp_path / "gpu", settings | hardware)
    run = in_own_processes(ranks, partial(simulated, train))
    reference = medloom.train(recipe, data, tmp_path / "cpu", set=settings).run

    assert read_yaml(run / "config.yaml")["device"] == "cuda"
    losses, expected = ([line["loss"] for line in metrics_of(own)] for own in (run, reference))
    assert losses == pytest.approx(expected, rel=tolerance, abs=tolerance / 2)
    if precision == "fp32":
        torch.testing.assert_close(weights_of(run), weights_of(reference), rtol=1e-2, atol=1e-3)

    infer = partial(outputs_of, recipe, run, data, tmp_path / "on-gpu", **hardware)
    found = in_own_processes(ranks, partial(simulated, infer))
    expected = outputs_of(recipe, run, data, tmp_path / "on-cpu", device="cpu", precision="fp32")
    for key in {"embeddings", "numbers"} & {*expected}:
        error = np.linalg.norm(found[key] - expected[key])
        assert error <= tolerance * np.linalg.norm(expected[key])
    if "masks" in expected:
        assert np.mean(found["masks"] != expected["masks"]) <= tolerance
    if precision == "fp32" and "metrics" in expected:
        assert found["metrics"] == pytest.approx(expected["metrics"], 0.02, 0.02, nan_ok=True)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [("byol", {}), ("hyspark", {"recompute": True}), ("ace-lora", {"micro_batch_size": 4})],
)
def test_gradients_that_are_sent_during_the_backward_pass_equal_one_ranks(
    in_own_processes, data_for, recipe, settings
):
    settings = TINY[recipe] | SHORT | without_dropout(recipe) | settings | {"precision": "fp64"}
    call = partial(two_steps, recipe, data_for(recipe), settings)
    (expected, *_), (gradients, _, buckets) = (in_own_processes(n, call) for n in (1, 2))
    assert buckets > 0
    torch.testing.assert_close(gradients, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("recipe", ["segment-small", "sat-small"])
def test_prediction_falls_back_to_smaller_batches_or_explains_the_lack_of_memory(
    in_own_processes, data_for, tmp_path, recipe
):
    data, settings = data_for(recipe), TINY[recipe] | {"steps": 20, "window.batch": 8}
    run = medloom.train(recipe, data, tmp_path / "run", set=settings).run
    call = partial(predict_with_little_memory, recipe, run, data)
    assert in_own_processes(1, partial(call, tmp_path, 0.7)) > 0
    ample, little = (sorted((tmp_path / name).glob("*.gz")) for name in ("ample", "little"))
    assert len(little) == 11
    for expected, mask in zip(ample, little, strict=True):
        assert np.mean(voxels_of(mask) != voxels_of(expected)) < 1e-3
    with pytest.raises(medloom.UserError, match="out of memory"):
        in_own_processes(1, partial(call, tmp_path / "none", 0.001))
