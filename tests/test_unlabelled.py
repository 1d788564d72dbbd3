"""Semi-supervised segmentation: which scans are used, what is learnt from them, and exactness."""

import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

import medloom
from medloom.core.errors import UserError
from medloom.engine.optimizers import lr_factor
from medloom.methods.segment.pseudo_labels import PseudoLabelled, most_reliable

from support import pictures
from support.commands import metrics_of, weights_of
from support.phantoms import TINY, phantom, save
from support.ranked import in_processes
from support.reports import read_rows, write_rows
from support.runs import crashing_at, training_of

SETTINGS = TINY["segment-small"]
TWO_STAGES = {"self_training.fractions": [0.5, 0.8]}
USE = SETTINGS | TWO_STAGES | {"unlabelled": "use", "self_training.max_scans": None}
CHECKED = USE | {"self_training.min_teacher_dice": 0.1}
FIRST_SEED = 100
"""These phantoms are not those that the shared segmenter has learnt."""


def write_study(folder, labelled=2, unlabelled=4, val=2):
    rows = []
    for index in range(labelled + unlabelled + val):
        image, mask, affine = phantom(FIRST_SEED + index)
        has_mask, is_val = not 0 <= index - labelled < unlabelled, index >= labelled + unlabelled
        rows.append(
            {"image": save(folder / f"scan{index}.nii.gz", image, affine)}
            | {"mask": save(folder / f"mask{index}.nii.gz", mask, affine) if has_mask else ""}
            | {"patient": f"person{FIRST_SEED + index}", "split": "val" if is_val else "train"}
        )
    (folder / "labels.json").write_text('{"1": "left box", "2": "right box"}')
    return write_rows(folder / "cases.csv", rows)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"))


def test_a_stage_learns_from_the_teachers_most_confident_masks(study, segmenter, capsys):
    settings = USE | {"init": str(segmenter), "self_training.labelled_share": 0.6}
    training = training_of("segment-small", study, settings)
    network = training.build_network().eval()
    with torch.no_grad():
        network.teacher.heads[0].weight.zero_()  # it must be replaced by the network
        training.begin_stage(network, 1, is_resumed=False)
    _, _, *added = training.sampler.scans
    assert len(added) == 2
    np.testing.assert_allclose(training.summed_weights, [0.3, 0.6, 0.8, 1])
    for scan in added:
        _, truth, affine = phantom(FIRST_SEED + int(scan.checked.case.name[4:]))
        true_ml = np.bincount(truth.ravel())[1:] * np.linalg.det(affine)
        sizes = np.array([*scan.sizes().values()]) * np.prod(scan.spacing_mm)
        np.testing.assert_allclose(sizes, true_ml, rtol=0.25)
        assert scan.image()[0][scan.mask() == 1].min() > scan.image()[0][scan.mask() == 2].max()
    assert "far from" not in capsys.readouterr().err


def test_a_label_that_the_teacher_never_predicts_is_named(study, segmenter, capsys):
    training = training_of("segment-small", study, USE | {"init": str(segmenter)})
    network = training.build_network().eval()
    with torch.no_grad():
        network.heads[0].bias[2] = -1e3
        training.begin_stage(network, 1, is_resumed=False)
    assert "right box are far from the training masks' size" in capsys.readouterr().err


@pytest.mark.parametrize(("is_trained", "count"), [(True, 2), (False, 0)])
def test_auto_takes_pseudo_labels_only_from_a_teacher_that_fits_its_masks(
    study, segmenter, capsys, is_trained, count
):
    settings = SETTINGS | TWO_STAGES | {"init": str(segmenter), "steps": 4000}
    training = training_of("segment-small", study, settings)
    network = training.build_network().eval()
    with torch.no_grad():
        network.heads[0].weight.mul_(is_trained)
        training.begin_stage(network, 1, is_resumed=False)
    assert len(training.sampler.scans) == len(training.summed_weights) == 2 + count
    assert ("learns from those alone" in capsys.readouterr().err) != is_trained
    assert network.teacher.is_accepted == is_trained
    with torch.no_grad():
        training.begin_stage(network, 2, is_resumed=False)
    assert ("on its training masks" in capsys.readouterr().err) != is_trained


@pytest.mark.parametrize(
    ("unlabelled", "patches_per_scan", "peaks"),
    [("use", 9_000, [1, 0.4]), ("use", 11_000, [1, 1, 1]), ("ignore", 11_000, [1])],
)
def test_each_student_restarts_the_schedule_and_a_long_run_has_two(
    study, unlabelled, patches_per_scan, peaks
):
    changes = {"unlabelled": unlabelled, "steps": patches_per_scan, "batch_size": 2}  # for 2 scans
    training = training_of("segment-small", study, SETTINGS | changes)
    schedule = training.schedule(training.config.schedule)
    factors = np.reshape([lr_factor(schedule, step, 300) for step in range(300)], (len(peaks), -1))
    np.testing.assert_allclose(factors.max(1), peaks)
    assert factors[:, -1].max() < 0.01


def test_empty_masks_are_ranked_apart_and_a_mask_without_confidence_is_never_used():
    def candidate(confidence, values):
        stats = SimpleNamespace(mask_values=values)
        return PseudoLabelled(confidence, SimpleNamespace(checked=SimpleNamespace(stats=stats)))

    masks = [candidate(confidence, (1,)) for confidence in (0.7, 0.9, 0.6, 0.8)]
    empty = [candidate(confidence, ()) for confidence in (0.99, 0.98)]
    assert [c.confidence for c in most_reliable(masks + empty, 0.5)] == [0.9, 0.8, 0.99]
    assert most_reliable([candidate(0, ())], 1) == []


def test_augmentation_widens_only_for_few_patients_in_a_long_run(phantoms):
    def zoom(patients, steps):
        settings = SETTINGS | {"data.labelled_patients": patients, "steps": steps}
        return training_of("segment-small", phantoms, settings).config.augment.zoom

    assert zoom(2, steps=50) == 0.15 < zoom(8, steps=9000) < zoom(2, steps=9000) == 0.4


@pytest.mark.parametrize(
    ("changes", "expected", "message"),
    [
        ({"steps": 4000}, "use", ""),
        ({"steps": 20}, "ignore", "too short"),
        ({"steps": 20, "unlabelled": "use"}, "use", "auto would leave those scans out"),
        ({"steps": 400, "crop": [8, 4, 4]}, "ignore", "too short"),
        ({"steps": 4000, "unlabelled": "ignore"}, "ignore", "Leaving out 4 scans without a mask"),
        ({"steps": 4000, "freeze": "encoder"}, "ignore", "untested"),
    ],
)
def test_auto_uses_the_scans_where_they_pay_and_says_why_not(
    study, capsys, changes, expected, message
):
    training = training_of("segment-small", study, SETTINGS | changes)
    assert training.config.unlabelled == expected
    assert len(training.unlabelled) == 4 * (expected == "use")
    assert message in capsys.readouterr().err


def test_a_run_records_and_reports_the_unlabelled_scans_and_resumes_exactly(
    study, segmenter, tmp_path, monkeypatch
):
    train = partial(
        medloom.train, "segment-small", study, steps=9, save_every=1, set=CHECKED, init=segmenter
    )
    whole = train(tmp_path / "whole").run
    for step in (1, 3, 5, 7):  # within each stage, and at the start of one
        with crashing_at(step):
            train(tmp_path / "resumed")
    monkeypatch.setenv("MEDLOOM_CACHE", str(tmp_path / "empty"))  # the checkpoint is enough
    resumed = train(tmp_path / "resumed").run
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)
    assert metrics_of(resumed) == metrics_of(whole)

    assert [row["split"] for row in read_rows(whole / "splits.csv")] == ["train"] * 6 + ["val"] * 2
    assert "Pseudo-labels (mL)" in (whole / "report.html").read_text()
    assert not any(key.startswith("teacher") for key in weights_of(whole))

    # Once a scan has a mask and is scored, the model must still know that it learnt from it.
    _, mask, affine = phantom(FIRST_SEED + 3)
    row = {"image": study.with_name("scan3.nii.gz"), "split": "test"}
    row["mask"] = save(tmp_path / "mask.nii.gz", mask, affine)
    scored = medloom.evaluate(whole, write_rows(tmp_path / "later.csv", [row]))
    assert any("the model was trained on" in warning for warning in scored.warnings)


def test_a_run_does_not_resume_on_other_unlabelled_scans(study, tmp_path):
    table = write_study(tmp_path / "data")
    train = partial(medloom.train, "segment-small", table, tmp_path / "run", steps=6, save_every=1)
    with crashing_at(3):
        train(set=USE)
    image, _, affine = phantom(99)
    save(table.with_name("scan4.nii.gz"), image, affine)
    with pytest.raises(UserError, match=r"other unlabelled scans(.|\n)*scan4 has changed"):
        train(set=USE)
    write_study(table.parent, labelled=3, unlabelled=3)
    with pytest.raises(UserError, match=r"other training data.*\n  scan2 has been added\n"):
        train(set=USE)


def test_unusable_unlabelled_scans_are_named_and_left_out(tmp_path, capsys):
    table = write_study(tmp_path)
    table.with_name("scan2.nii.gz").write_bytes(b"broken")
    image, _, affine = phantom(3)
    save(table.with_name("scan3.nii.gz"), np.where(image < 200, -1000, image), affine)
    training = training_of("segment-small", table, USE)
    assert [scan.checked.case.name for scan in training.unlabelled] == ["scan4", "scan5"]
    message = capsys.readouterr().err
    assert "scan2.nii.gz" in message and "scan3.nii.gz is ct, which no labelled scan is" in message


def test_labelled_patients_hides_the_other_masks_and_a_new_mask_is_used(phantoms, tmp_path):
    training = training_of("segment-small", phantoms, USE | {"data.labelled_patients": 3})
    assert (len(training.data.train), len(training.unlabelled)) == (3, 5)
    assert not any(scan.checked.stats.mask_digest for scan in training.unlabelled)
    with pytest.raises(UserError, match="has only 8"):
        training_of("segment-small", phantoms, USE | {"data.labelled_patients": 9})

    folder = pictures.write_outlined(tmp_path / "images")
    [mask, *_] = sorted(path for path in folder.rglob("*.png") if "mask" in str(path.parent))
    shutil.move(mask, tmp_path / "aside.png")
    settings = pictures.FLAT | {"unlabelled": "use"}
    without = training_of("segment-small", folder, settings)
    shutil.move(tmp_path / "aside.png", mask)
    corrected = training_of("segment-small", folder, settings)
    assert (len(without.unlabelled), len(corrected.unlabelled)) == (1, 0)
    assert len(corrected.data.train) == len(without.data.train) + 1


def test_two_processes_and_gradient_accumulation_match_one_pass(
    in_two_processes, study, segmenter, tmp_path
):
    settings = CHECKED | {"batch_size": 5, "steps": 5, "validate_every": 5, "precision": "fp64"}
    train = partial(medloom.train, "segment-small", study, init=segmenter)
    [two] = in_two_processes(
        [partial(train, tmp_path / "2", set=settings | {"micro_batch_size": 3})]
    )
    [one] = in_processes(1, [partial(train, tmp_path / "1", set=settings)])
    assert "Pseudo-labels" in (two.run / "report.html").read_text()
    torch.testing.assert_close(weights_of(two.run), weights_of(one.run), rtol=0, atol=1e-7)
    for line, expected in zip(metrics_of(two.run), metrics_of(one.run), strict=True):
        assert line == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_compare_sets_unlabelled_scans_and_pre_training_against_the_plain_recipe(
    phantoms, encoder, tmp_path
):
    options = {"patients": "2", "steps": 3, "set": SETTINGS}
    result = medloom.compare(encoder, phantoms, tmp_path, seeds=1, **options)
    names = ["scratch", "scratch + unlabelled", str(encoder), f"{encoder} + unlabelled"]
    assert [(row["model"], row["patients"], row["baseline"]) for row in result.rows] == [
        (name, 2, "scratch") for name in names
    ]
    assert [(row["model"], row["baseline"]) for row in result.pairs] == [(names[3], names[2])]
    runs = sorted(tmp_path.glob("trials/*/run"))
    configs = [yaml.safe_load((run / "config.yaml").read_text()) for run in runs]
    assert sorted((config["network"], config["unlabelled"]) for config in configs) == [
        (network, use) for network in ("hybrid", "unet") for use in ("ignore", "use")
    ]
    with_masks = {
        tuple(
            r["case"] for r in read_rows(run / "splits.csv") if r["split"] == "train" and r["mask"]
        )
        for run in runs
    }
    assert [*map(len, with_masks)] == [2]
    assert "With 2 labelled patients" in result.sentence


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patients": "1.5"}, "whole numbers"),
        ({"patients": 9}, "has only 8"),
        ({"patients": 1, "fractions": 0.5}, "Give one"),
        ({"patients": 1, "steps": 2, "minutes": 1}, "Give one"),
        ({}, "no model to compare"),
    ],
)
def test_compare_refuses_impossible_numbers_before_any_trial(phantoms, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        medloom.compare([], phantoms, tmp_path, **options)
    assert not [*tmp_path.glob("trials/*")]
