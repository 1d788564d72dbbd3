"""The plan of `segment`, its memory, and `train --dry-run` for every recipe."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import medloom
from medloom.engine.batches import cases_of_update
from medloom.engine.memory import META, step_memory_gb
from medloom.engine.settings import BatchSize, OptimizerSettings
from medloom.methods.planning.planner import Fingerprint, plan_training
from medloom.methods.planning.resources import Resources
from medloom.training.request import Request

from support.commands import run, weights_of
from support.phantoms import TINY, flags, phantom, save, write_data_set
from support.runs import training_of

ROOT = Path(__file__).parents[1]
CT = Fingerprint(100, [512, 512, 300], (0.8, 0.8, 1.5))


def bytes_per_voxel(config, samples):
    return 2 + samples * math.prod(config.crop) * 1e-6


def planned(recipe, scans=CT, memory_gb=bytes_per_voxel, **settings):
    config = Request.read(recipe, {"device": "cuda", "precision": "bf16"} | settings).config()
    return plan_training(config, scans, Resources.of(config), memory_gb)[0]


@given(
    st.tuples(*[st.integers(1, 700)] * 3),
    st.tuples(*[st.floats(0.3, 8)] * 3),
    st.floats(6, 150),
    st.sampled_from([None, 1, 600]),
)
@example((200, 200, 5), (1, 1, 8), 24, None)
def test_a_plan_fits_its_card_and_its_network_and_resolves_to_itself(shape, spacing, card, minutes):
    scans = Fingerprint(40, [*shape], spacing)
    config = planned(
        "segment", scans, device_memory_gb=card, **({"minutes": minutes} if minutes else {})
    )
    assert bytes_per_voxel(config, config.batch_size) < card and config.batch_size >= 2
    assert not np.mod(config.crop, config.patch_size_multiple).any()
    assert plan_training(config, scans, Resources.of(config), None)[0] == config


def test_a_larger_card_gets_a_larger_patch_and_more_time_a_larger_network():
    patches = [math.prod(planned("segment", device_memory_gb=gb).crop) for gb in (8, 24, 80)]
    assert 2 * patches[0] < patches[1] < patches[2]
    cpu = {"device": "cpu", "threads": 2}
    short, long = (planned("segment", minutes=minutes, **cpu) for minutes in (2, 600))
    assert short.unet.widths[0] < long.unet.widths[0] and short.crop_voxels < long.crop_voxels
    assert planned("segment-small", minutes=2, **cpu).unet == short.unet


def test_given_settings_are_kept_and_a_batch_that_is_too_large_is_accumulated():
    given = {"batch_size": 16, "crop": [128] * 3, "unet.widths": [8, 16, 32], "optimizer.lr": 0.5}
    config = planned("segment", device_memory_gb=12, **given)
    assert (config.batch_size, config.crop, config.optimizer.lr) == (16, (128,) * 3, 0.5)
    assert config.unet.widths == (8, 16, 32)
    assert config.micro_batch_size == 3  # 2 GB, and 2.1 GB for each sample, within 9.2 GB


def test_given_limits_and_flips_are_not_planned_over(outlined):
    given = {"preparation.max_excess": 2, "augment.flip": [0, 0, 0], "any_orientation": True}
    config = training_of("segment-small", outlined, given).config
    assert (config.preparation.max_excess, config.augment.flip) == (2, (0, 0, 0))


def test_a_card_that_is_too_small_is_refused():
    with pytest.raises(medloom.UserError, match="too much for a device with 1 GB"):
        planned("segment", device_memory_gb=1)


def test_a_recipe_without_a_planner_refuses_its_auto_settings():
    with pytest.raises(medloom.UserError, match=r"does not plan augment\.elastic"):
        Request.read("hyspark", {"augment.elastic": "auto"}).config()


@pytest.mark.parametrize(("name", "moments"), [("adamw", 2), ("sgd", 1)])
def test_the_memory_of_a_step_by_hand(name, moments):
    network = torch.nn.Linear(1000, 500, bias=False, device=META)

    def backward():
        network(torch.empty(8000, 1000, device=META)).sum().backward()

    # The input and the output, beside the weights and their moments. The gradient comes later.
    floats = 8000 * (1000 + 500) + (1 + moments) * 500_000
    actual = step_memory_gb(network, OptimizerSettings(name=name), backward)
    assert actual == pytest.approx(4 * floats / 1e9, rel=1e-4)


@pytest.mark.slow
def test_planned_memory_matches_a_simulated_gpu(tmp_path):
    if not (tools := ROOT.parent / "shared" / "tools").is_dir() or not torch.version.cuda:
        pytest.skip("the simulated GPU is not beside the project, or torch has no CUDA build")
    script = ROOT / "benchmarks" / "plans.py"
    options = ["--simulator", tools, "--only", "cardiac MR", "--cards", "8", "--json"]
    [row] = json.loads(subprocess.check_output([sys.executable, script, *options]))
    assert row["memory_gb"] == pytest.approx(row["simulated_gb"], rel=0.15)
    assert 4 < row["simulated_gb"] < 8


@pytest.mark.parametrize(
    "recipe",
    [
        name if name.endswith("-small") else pytest.param(name, marks=pytest.mark.slow)
        for name in TINY
    ],
)
def test_a_dry_run_of_any_recipe_gives_its_memory_in_half_precision(data_for, recipe):
    settings = TINY[recipe] | {"precision": "bf16", "steps": 4}
    plan = medloom.train(recipe, data_for(recipe), set=settings, dry_run=True)
    assert plan.memory_gb * 1e9 > 4 * plan.parameters > 0


def test_a_dry_run_writes_nothing_and_gives_the_settings_of_the_run(phantoms, tmp_path, capsys):
    command = "train", "segment-small", "--data", phantoms, "--out", tmp_path / "run", "--steps", 1
    plan = json.loads(run(capsys, *command, "--dry-run", "--json").out)
    assert [*plan] == ["settings", "parameters", "memory_gb"] and not [*tmp_path.iterdir()]

    trained = json.loads(run(capsys, *command, "--json").out)

    assert plan["settings"] == yaml.safe_load((Path(trained["run"]) / "config.yaml").read_text())
    assert plan["parameters"] == sum(map(torch.numel, weights_of(tmp_path / "run").values()))


def test_a_dry_run_plans_for_another_card_and_warns_if_a_step_does_not_fit(phantoms, capsys):
    settings = {"device_memory_gb": 0.1, "crop": [64] * 3, "encoder": TINY["hyspark"]["encoder"]}
    outcome = run(capsys, "train", "hyspark", "--data", phantoms, "--dry-run", *flags(settings))
    assert "GB, in bf16" in outcome.out and "too much for a device" in outcome.err


def test_small_lesions_keep_a_finer_spacing(tmp_path):
    def spacing(side):
        mask = np.zeros((64, 64, 64), np.uint8)
        mask[:side, :side, :side] = 1
        save(tmp_path / f"{side}/images/a.nii", np.random.default_rng(0).random(mask.shape, "f"))
        save(tmp_path / f"{side}/labels/a.nii", mask)
        config = training_of(
            "segment-small",
            tmp_path / str(side),
            {"preparation": {"max_voxels": 16**3, "max_excess": 8}},
        ).config
        return config.preparation.modalities["mr"].spacing_mm[0]

    # The budget's own spacing; 64 voxels in the lesion; and at most 8 times the budget's voxels.
    assert [spacing(30), spacing(12), spacing(3)] == pytest.approx([4, 3, 2], rel=0.015)


def test_scans_with_lesions_are_drawn_more_often_if_most_masks_are_empty(tmp_path):
    write_data_set(tmp_path, train=10, val=0)
    for n in range(1, 10):
        save(tmp_path / f"labelsTr/case{n}.nii.gz", 0 * phantom(n)[1], phantom(n)[2])
    [update] = training_of("segment-small", tmp_path).updates(0, BatchSize(3000))
    counts = np.bincount(cases_of_update(update, seed=0, step=0))
    assert counts[0] == pytest.approx(2000, rel=0.05) and counts[1:].min() > 50


def test_a_model_that_grows_by_a_label_first_predicts_as_before(segmenter, tmp_path):
    labels = {"background": 0, "new": 1, "Right_Box": 2, "left box": 3}
    data = write_data_set(tmp_path / "data", 2, 0, labels=labels | {"right box": 2})
    (data / "dataset.json").write_text(
        json.dumps({"channel_names": {"0": "MRI"}, "labels": labels})
    )
    settings = {"optimizer.lr": 1e-30, "steps": 1, "precision": "fp32", "crop": [16, 16, 8]}

    grown = medloom.train("segment-small", data, tmp_path / "run", init=segmenter, set=settings).run

    before, after = weights_of(segmenter), weights_of(grown)
    assert after["heads.0.weight"][[0, 3, 2]].equal(before["heads.0.weight"])
    scan = data / "imagesTr/case0_0000.nii.gz"
    old, new = (
        np.asarray(medloom.load(m, precision="fp32").predict(scan).dataobj)
        for m in (segmenter, grown)
    )
    assert np.mean(np.array([0, 3, 2])[old] != new) < 0.002 < np.mean(new == 3)


def test_thin_structures_keep_a_2d_image_larger(tmp_path):
    def pixels(width):
        mask = np.zeros((200, 200), np.uint8)
        mask[:, 50 : 50 + width] = 255
        for kind, values in {
            "images": mask // 2 + np.arange(200, dtype="u1") // 2,
            "labels": mask,
        }.items():
            (folder := tmp_path / str(width) / kind).mkdir(parents=True)
            Image.fromarray(values).save(folder / "a.png")
        config = training_of(
            "segment-small", folder.parent, {"preparation": {"max_voxels": 4000, "max_excess": 8}}
        ).config
        return config.preparation.image_pixels

    # Of the 3,200 pixels of the second stripe, 428 are boundary. That may grow to a quarter.
    assert [pixels(100), pixels(16), pixels(2)] == [
        4000,
        round(40_000 * (4 * 428 / 3200) ** 2),
        32_000,
    ]
