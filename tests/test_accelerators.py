"""Checks, without a GPU, that a training step is fit to run on one."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import medloom
from medloom.core.errors import RunStopped
from medloom.engine import loop, workers
from medloom.engine.batches import load_steps
from medloom.engine.hardware import Hardware
from medloom.engine.method import Method
from medloom.engine.settings import TrainSettings
from medloom.engine.trainer import Trainer
from medloom.io.files import read_yaml
from medloom.io.run_folder import RunFolder

from support.commands import metrics_of, model_bytes, run, weights_of
from support.phantoms import TINY, flags
from support.runs import training_of

META = torch.device("meta")
"""Meta tensors have no values, so reading one fails. They also take the GPU code paths."""


class NoBlockingCopies(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = [
            tensor for tensor in tree_leaves((args, kwargs, result)) if torch.is_tensor(tensor)
        ]
        is_copy = func is torch.ops.aten._to_copy.default
        # A host scalar is passed as a kernel argument, so it needs no copy.
        mixed = {tensor.device.type for tensor in tensors if tensor.ndim or is_copy} == {
            "cpu",
            "meta",
        }
        assert not mixed or kwargs.get("non_blocking"), f"{func} waits for the device"
        return result


class NoTensorsFromLists(TorchFunctionMode):
    """Catches tensors built from lists, whose host-to-device copy bypasses the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        from_list = func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        if func is torch.Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            from_list = any(isinstance(index, list) for index in indices)
        assert not (from_list and result.is_meta and result is not args[0]), f"{func} waits"
        return result


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x + torch.ones(2).to(x),
        lambda x: x.new_tensor([1, 2]),
    ],
)
def test_the_guards_detect_a_device_sync(operation):
    with pytest.raises((AssertionError, RuntimeError)), NoBlockingCopies(), NoTensorsFromLists():
        operation(torch.ones(2, device=META))


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(name, marks=pytest.mark.slow)
        if f"{name}-small" in TINY and name != "segment"
        else name
        for name in TINY
    ],
)
def test_no_training_step_syncs_with_the_device(data_for, monkeypatch, recipe):
    settings = TINY[recipe] | {"steps": 3}
    if recipe in ("segment", "sat-nano"):
        settings |= {"augment": {"warp": 1, "intensity": 1, "gamma": 0.3, "noise": 0.1}}
        settings["augment"] |= {"elastic": 1, "bias_field": 1, "blur": 1, "low_resolution": 1}
    if recipe == "sat-nano":
        settings |= {"variation": {"zoom": 1, "noise": 1, "sharpen": 1, "scale": 1, "gamma": [1]}}
    training = training_of(recipe, data_for(recipe), settings)
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", id)
    trainer = Trainer(training, training.config, Hardware(META, "fp32"))

    with NoBlockingCopies(), NoTensorsFromLists():
        steps = enumerate(load_steps(training, training.config, range(3)))
        results = [trainer.take_step(batches, step, 3) for step, batches in steps]

    assert all(update.is_finite.is_meta for step in results for update in step.updates)


def test_reading_metrics_in_batches_changes_no_metric_or_weight(pictures, tmp_path, monkeypatch):
    def metrics_and_model(name):
        settings = TINY["byol-small"] | {"validate_every": 6, "save_every": 7}
        folder = medloom.train("byol-small", pictures, tmp_path / name, steps=11, set=settings).run
        return metrics_of(folder), model_bytes(folder)

    one_by_one = metrics_and_model("each")
    monkeypatch.setattr(Hardware, "metrics_read_interval", 4)
    assert metrics_and_model("together") == one_by_one


@pytest.mark.parametrize("recipe", ["hyspark", "hyspark-finetune", "segment", "sat-nano"])
def test_gradient_checkpointing_saves_memory_and_changes_no_weight(data_for, recipe):
    def step(recompute):
        settings = TINY[recipe] | {"steps": 1, "recompute": recompute, "schedule.warmup": 0}
        training = training_of(recipe, data_for(recipe), settings)
        trainer = Trainer(training, training.config, Hardware(torch.device("cpu"), "fp32"))
        saved_sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved_sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            trainer.update(next(load_steps(training, training.config, [0])), 0, 1)
        return sum(saved_sizes), trainer.network.state_dict()

    (plain_size, expected), (checkpointed_size, actual) = step(False), step(True)
    assert checkpointed_size < 0.9 * plain_size
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"batch_size": 6}, "with 6 samples at a time. Add --set micro_batch_size=3 "),
        ({"batch_size": 6, "micro_batch_size": 3}, "Add --set micro_batch_size=1 "),
        ({"batch_size": 1}, "with 1 sample at a time. Add --set recompute=true"),
    ],
)
def test_an_out_of_memory_error_suggests_a_remedy(
    phantoms, tmp_path, monkeypatch, capsys, settings, remedy
):
    def too_large(*_):
        return torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr("medloom.methods.segment.supervision.loss_terms", too_large)
    args = flags(TINY["segment-small"] | settings)
    outcome = run(capsys, "train", "segment-small", "--data", phantoms, "--out", tmp_path, *args)
    assert (outcome.status, remedy in outcome.err) == (2, True), outcome.err


@pytest.mark.parametrize(
    ("precision", "allowed", "expected"),
    [("fp32", True, "tf32"), ("fp32", False, "ieee"), ("bf16", True, "ieee")],
)
def test_tf32_applies_only_to_fp32_runs_and_is_restored_afterwards(precision, allowed, expected):
    def state():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    before = state()
    with Hardware(torch.device("cpu"), precision).configured(1, allowed):
        assert state() == (expected, expected)
    assert state() == before and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("steps", [6, 200])
def test_a_gradient_that_is_never_finite_in_fp16_is_a_failure(tmp_path, steps):
    class Overflowing(Method):
        train_size = 2

        def build_network(self):
            return torch.nn.Linear(1, 1)

        def sample(self, case, rng):
            return {"x": torch.ones(1)}

        def case_name(self, case):
            return str(case)

        def losses(self, network, batch):
            return {"loss": (network(batch["x"]) * 0).sqrt().sum()}  # 0, with an infinite slope

    settings = TrainSettings(steps=steps, workers=0, validate_every=steps, validation_cases=1)
    trainer = Trainer(Overflowing(), settings, Hardware(torch.device("cpu"), "fp16"))
    with pytest.raises(RunStopped, match="finite"):
        loop.train(trainer, RunFolder(tmp_path), lambda step: None)
    assert len(metrics_of(tmp_path)) < 30


@pytest.mark.skipif(not workers.SHARED_MEMORY.is_dir(), reason="there is no /dev/shm")
@pytest.mark.parametrize(
    ("free_mb", "step_mb", "expected"),
    [(50, 10, (0, 0)), (120, 10, (4, 1)), (9000, 10, (8, 2)), (90_000, 500, (4, 1))],
)
def test_only_as_many_workers_start_as_memory_holds(monkeypatch, free_mb, step_mb, expected):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_mb * 10**6))
    step = [{"image": torch.empty(step_mb * 10**6, dtype=torch.uint8)}]
    assert workers.affordable_workers(8, lambda: step) == expected


def test_a_run_accumulates_gradients_to_fit_the_device_and_keeps_its_batch(phantoms, tmp_path):
    settings = TINY["segment-small"] | {"steps": 2, "batch_size": 8, "precision": "fp64"}
    settings |= {"recompute": False}
    whole = medloom.train("segment-small", phantoms, set=settings, dry_run=True)
    # Half of so small a device counts as usable.
    fitted = settings | {"device_memory_gb": whole.memory_gb}
    plan = medloom.train("segment-small", phantoms, set=fitted, dry_run=True)
    assert plan.memory_gb <= whole.memory_gb / 2

    runs = [
        medloom.train("segment-small", phantoms, tmp_path / name, set=own).run
        for name, own in {"whole": settings, "fitted": fitted}.items()
    ]
    saved = read_yaml(runs[1] / "config.yaml")
    assert saved["batch_size"] == "8"
    assert 8 > int(saved["micro_batch_size"]) == plan.settings["micro_batch_size"]
    torch.testing.assert_close(*map(weights_of, runs), rtol=0, atol=1e-6)


@pytest.mark.parametrize("recipe", ["hyspark", "sat-nano", "byol"])
def test_a_dry_run_measures_gradient_checkpointing_in_mixed_precision(data_for, recipe):
    settings = TINY[recipe] | {"steps": 1, "precision": "bf16"}
    plain, checkpointed = (
        medloom.train(recipe, data_for(recipe), set=settings | {"recompute": on}, dry_run=True)
        for on in (False, True)
    )
    assert 0 < checkpointed.memory_gb < plain.memory_gb
