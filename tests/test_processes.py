"""The result does not depend on the number of devices. Every test starts real processes."""

import os
import shutil
from functools import partial

import numpy as np
import pytest
import torch

import medloom
from medloom.core import ranks

from support import ranked
from support.commands import metrics_of, weights_of
from support.phantoms import TINY, voxels_of
from support.ranked import in_processes

# Five samples never divide evenly, and the last axis is padded, so counts differ too.
FIVE = {"batch_size": 5, "steps": 4, "validate_every": 4, "precision": "fp64"}
UNEVEN = FIVE | {"crop": [16, 16, 12]}


def assert_same_run(run, expected):
    torch.testing.assert_close(weights_of(run), weights_of(expected), rtol=0, atol=1e-7)
    for line, expected_line in zip(metrics_of(run), metrics_of(expected), strict=True):
        assert line == pytest.approx(expected_line, rel=1e-6)


@pytest.mark.slow
def test_more_processes_than_validation_cases_match_a_single_process(phantoms, tmp_path):
    settings = TINY["hyspark-small"] | UNEVEN | {"steps": 10}
    one, four = (
        medloom.train("hyspark-small", phantoms, tmp_path / str(n), devices=n, set=settings).run
        for n in (1, 4)
    )
    assert_same_run(four, one)


def test_training_in_two_processes_matches_a_single_process(
    in_two_processes, phantoms, pictures, tmp_path
):
    # This backbone uses timm's batch norm with a fused activation; the heads use PyTorch's.
    byol = {"backbone.name": "test_efficientnet", "recompute": True, "optimizer.lr": 1e-3}
    sgd = {"precision": "fp32", "steps": 1, "optimizer.name": "sgd", "optimizer.weight_decay": 0}
    runs = [
        ("hyspark-small", phantoms, UNEVEN | sgd),
        ("hyspark-small", phantoms, UNEVEN | {"micro_batch_size": 3}),
        ("hyspark-small", phantoms, UNEVEN | {"validation_cases": 1}),  # none for rank 1
        ("segment-small", phantoms, UNEVEN),
        ("byol", pictures, FIVE | byol),
        ("classify-small", pictures, FIVE | {"multi_label": True}),
    ]

    def calls(name):
        return [partial(ranked.normalise, tmp_path / f"{name}.pt")] + [
            partial(
                medloom.train, recipe, data, tmp_path / f"{name}-{n}", set=TINY[recipe] | overrides
            )
            for n, (recipe, data, overrides) in enumerate(runs)
        ]

    def gradient(run):
        # After one step, SGD's momentum is the gradient.
        state = torch.load(next((run / "checkpoints").iterdir()))["optimizer"]["state"]
        return torch.cat([entry["momentum_buffer"].flatten() for entry in state.values()])

    _, first, *others = in_two_processes(calls("two"))
    _, expected, *references = in_processes(1, calls("one"))
    assert (gradient(first.run) - gradient(expected.run)).norm() < 1e-4 * gradient(first.run).norm()
    for result, reference in zip(others, references, strict=True):
        assert_same_run(result.run, reference.run)

    one, two = (torch.load(tmp_path / name) for name in ("one.pt", "two.pt"))
    torch.testing.assert_close(two["shared"], one["plain"], rtol=0, atol=1e-12)
    assert not torch.allclose(two["plain"]["layer.weight"], one["plain"]["layer.weight"], atol=1e-3)
    assert "unused.weight.grad" not in two["shared"]


def test_processes_split_the_cases_and_count_each_once(
    in_two_processes, phantoms, pictures, segmenter, tmp_path
):
    settings = TINY["classify-small"] | {"steps": 2}
    classifier = medloom.train("classify-small", pictures, tmp_path / "run", set=settings).run
    scans = sorted((phantoms / "imagesTr").iterdir())[:3]
    fp32 = {"precision": "fp32"}

    def calls(out):
        return [
            partial(medloom.evaluate, segmenter, phantoms, out=out / "scores", **fp32),
            partial(medloom.evaluate, classifier, pictures, **fp32),
            partial(medloom.predict, segmenter, scans[0], out / "masks", **fp32),
            partial(medloom.predict, segmenter, scans, out / "masks", **fp32),
            partial(medloom.predict, classifier, pictures, out / "labels", **fp32),
            partial(medloom.embed, classifier, pictures, out / "many.npz", **fp32),
            partial(medloom.embed, segmenter, scans[0], out / "one.npz", **fp32),
            partial(ranked.fill_caches, out / "caches"),
        ]

    one, two = in_processes(1, calls(tmp_path / "1")), in_two_processes(calls(tmp_path / "2"))
    assert two[0] == one[0]
    assert (two[1].cases, two[1].metrics) == (one[1].cases, pytest.approx(one[1].metrics))
    assert (two[3].kept, two[3].volumes_ml) == (1, one[3].volumes_ml)
    for name, path in one[3].masks.items():
        np.testing.assert_array_equal(voxels_of(two[3].masks[name]), voxels_of(path))
    for file in ("scores/cases.csv", "masks/volumes.csv"):
        assert (tmp_path / "2" / file).read_text() == (tmp_path / "1" / file).read_text()
    assert [*two[4].labels.items()] == [*one[4].labels.items()]
    for actual, expected in zip(two[5:7], one[5:7], strict=True):
        assert actual.paths == expected.paths
        np.testing.assert_allclose(actual.embeddings, expected.embeddings, atol=1e-5)
    assert two[7] == {"shared": [[0, 2], [1]], "own": [[0, 1, 2]] * 2}


@pytest.mark.slow
def test_a_broken_scan_in_one_process_does_not_stop_the_others(phantoms, segmenter, tmp_path):
    for scan in sorted((phantoms / "imagesTr").iterdir())[:2]:
        broken = shutil.copy(scan, tmp_path)
    os.truncate(broken, 500)
    with pytest.raises(medloom.UserError, match=r"case1.*\nThe rest is done. Wrote 1 mask"):
        medloom.predict(segmenter, tmp_path, tmp_path / "masks", devices=2)
    assert "case0" in (tmp_path / "masks" / "volumes.csv").read_text()


@pytest.mark.parametrize(
    ("fail", "wait", "message"),
    [
        (partial(divmod, 1, 0), ranks.wait_for_all, "process 1 failed with ZeroDivisionError"),
        pytest.param(
            partial(os._exit, 9),
            ranked.sleep,
            "process 1 ended with status 9",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_failure_in_one_process_stops_all_and_reports_its_error(monkeypatch, fail, wait, message):
    if wait is ranked.sleep:  # a sleeping process has nothing to clean up
        monkeypatch.setattr("medloom.engine.launch.GRACE_S", 0.1)
    with pytest.raises(medloom.RunStopped, match=message):
        in_processes(2, [partial(ranked.by_rank, wait, fail)])
    assert ranks.world_size() == 1
