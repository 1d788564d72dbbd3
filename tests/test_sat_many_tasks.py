"""One SAT model for scans of different spacings and sizes, and its encoder under other heads."""

from copy import deepcopy
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import zoom

import medloom
from medloom.data.discover import discover
from medloom.data.preprocessing.protocols import protocol_index
from medloom.data.settings import Protocol, data_settings
from medloom.methods.sat.loss import batch_losses, loss_terms
from medloom.networks.ops.convolutions import Conv, ConvTranspose, repeat_single_slices
from medloom.tasks.prompted_segmentation.model import fused_logits
from medloom.training.cases import build_training, fit_preprocessor, select_training_cases
from medloom.training.config import configure
from medloom.training.request import Request

from support.commands import weights_of
from support.phantoms import TINY, phantom, save
from support.reports import write_rows
from support.terms import write_terms

PLANNED = {key: value for key, value in TINY["sat-small"].items() if key != "crop"}
PLANNED |= {"crop_voxels": 2000, "batch_size": 6, "validation_cases": 4}


@pytest.fixture(scope="module")
def thick(tmp_path_factory):
    """Returns a table of MR scans that are far larger than the phantoms, with slices of 20 mm."""
    folder, rows = tmp_path_factory.mktemp("thick"), []
    for seed in range(6):
        image, mask, _ = phantom(50 + seed)
        for name, voxels in (("image", image), ("mask", mask)):
            save(folder / f"{name}{seed}.nii.gz", voxels, np.diag([4, 4, 20, 1]))
        rows.append({"image": f"image{seed}.nii.gz", "mask": f"mask{seed}.nii.gz"})
        rows[-1] |= {"modality": "mr", "split": "val" if seed > 3 else "train"}
        rows[-1] |= {"label": ("cyst", "scar")[seed % 2]}
    (folder / "labels.json").write_text('{"1": "left kidney", "2": "right kidney"}')
    return write_rows(folder / "thick.csv", rows)


@pytest.fixture(scope="module")
def model(phantoms, thick, term_base, tmp_path_factory):
    out, settings = tmp_path_factory.mktemp("many"), PLANNED | {"decoder.fusion": True}
    settings["data_sets.thick.absent"] = ["left box"]
    return medloom.train("sat-small", [phantoms, thick], out, steps=80, set=settings).run


def training_for(sources, settings):
    request = Request.read("sat-small", settings | {"data.sources": [*map(str, sources)]})
    config, base = configure(request)
    cases = select_training_cases(config, base)
    return build_training(*fit_preprocessor(config, cases, base), base)


def test_each_protocol_keeps_its_spacing_and_a_scan_gets_the_nearest(model, tmp_path):
    loaded = medloom.load(model)._model
    for spacing, target, is_slice in [
        ((1.2, 1.2, 3), (1, 1.5, 2.5), False),
        ((3.5, 3.5, 16), (4, 4, 20), True),
    ]:
        path = save(tmp_path / "scan.nii", phantom(0)[0], np.diag([*spacing, 1]))
        case = discover(data_settings(path, {"data.modality": "mr"})).cases[0]
        scan = loaded.preprocessor(case, loaded.preprocessor.load(case))
        assert scan.volume.grid.spacing_mm == pytest.approx(target)
        assert (loaded.window_for(scan)[2] == 1) == is_slice


def test_one_model_learns_volumes_and_single_slices(model, phantoms, thick):
    scores = medloom.evaluate(model, [phantoms, thick]).data_sets
    assert len(scores) == 2 and min(part["metrics"]["dice"] for part in scores.values()) > 0.7
    scan = thick.with_name("image5.nii.gz")
    mask = medloom.load(model).predict(scan, prompt="right kidney", modality="mr")
    truth = np.asarray(nib.load(thick.with_name("mask5.nii.gz")).dataobj) == 2
    assert np.mean(np.asarray(mask.dataobj) == truth) > 0.95


def test_given_protocols_that_lack_a_modality_are_refused():
    mm = (1, 1, 3)
    protocol = Protocol(modality="ct", scan_spacing_mm=mm, scan_size_mm=mm, spacing_mm=mm)
    with pytest.raises(medloom.UserError, match="has none for mr"):
        protocol_index([protocol], "mr", mm)


def test_a_scan_is_asked_only_for_the_terms_of_its_protocol(model, thick, tmp_path, capsys):
    scan = thick.with_name("image5.nii.gz")
    [volumes] = medloom.predict(model, scan, tmp_path / "a", modality="mr").volumes_ml.values()
    assert [*volumes] == ["left kidney", "right kidney"]
    asked = medloom.predict(model, scan, tmp_path / "b", modality="mr", prompt="left box")
    assert [*asked.volumes_ml.values()] == [{"left box": 0}]  # it was listed as absent there
    assert "do not trust their masks\n  left box" in capsys.readouterr().err


def test_protocols_of_one_target_spacing_keep_their_terms(phantoms, thick, term_base):
    training = training_for([phantoms, thick], PLANNED | {"preparation.spacing_mm": [3, 3, 3]})
    assert training.info.label_protocols == {1: (0,), 2: (0,), 3: (1,), 4: (1,)}


def test_a_data_set_has_its_own_patch_size_and_augmentation(phantoms, thick, term_base):
    own = {"data_sets.thick.crop": [8, 12, 4], "data_sets.thick.augment.warp": 0}
    shared = {"crop": [16, 8, 8], "augment.warp": 1, "augment.zoom": 0.3}
    training = training_for([phantoms, thick], PLANNED | own | shared)
    assert training.config.data_sets["thick"].augment.zoom == 0.3
    for case, scan in enumerate(training.data.train):
        sample = training.sample(case, np.random.default_rng(case))
        [(_, size, part)] = training.groups.split(sample)
        is_thick = scan.checked.case.source.name == "thick"
        assert size == part["codes"].shape == ((8, 12, 4) if is_thick else (16, 8, 8))
        assert bool(part["steps"].any()) != is_thick
    with pytest.raises(medloom.UserError, match=r"data_sets names thik.*Did you mean thick"):
        training_for([phantoms, thick], PLANNED | {"data_sets.thik.crop": [8, 8, 8]})


def test_mixed_patch_sizes_give_one_result_however_the_batch_is_split(
    phantoms, thick, term_base, tmp_path, in_two_processes
):
    settings = PLANNED | {"optimizer.name": "sgd", "optimizer.lr": 0.1, "schedule.warmup": 0}
    train = partial(medloom.train, "sat-small", [phantoms, thick], steps=3)
    one = train(tmp_path / "one", set=settings)
    [two] = in_two_processes(
        [partial(train, tmp_path / "two", set=settings | {"micro_batch_size": 4})]
    )
    torch.testing.assert_close(weights_of(two.run), weights_of(one.run), atol=1e-4, rtol=1e-3)


@given(st.integers(0, 2), st.sampled_from([1, 2]))
def test_a_single_slice_gives_what_a_stack_of_its_copies_gives(axis, stride):
    torch.manual_seed(axis)
    conv, up = Conv(3, 5, stride=(stride,) * 3), ConvTranspose(3, 5, 2, 2)
    repeat_single_slices(planar := deepcopy(conv))
    single = torch.randn(2, 3, 6, 8).unsqueeze(2 + axis)
    stack = single.repeat_interleave(5, 2 + axis)
    torch.testing.assert_close(planar(single), conv(stack).narrow(2 + axis, 1, 1))
    torch.testing.assert_close(up.onto(single, single), up(single).mean(2 + axis, keepdim=True))


def test_fusion_adds_the_interpolated_logits_of_the_coarser_levels():
    torch.manual_seed(0)
    shapes = [(3, 8, 12, 4), (5, 4, 6, 2), (6, 2, 3, 1)]
    levels = [(torch.randn(1, 2, shape[0]), torch.randn(1, *shape)) for shape in shapes]
    expected = 0
    for vectors, features in reversed(levels):
        if np.ndim(expected):
            expected = zoom(expected, (1, 2, 2, 2), order=1, mode="nearest", grid_mode=True)
        expected = expected + np.einsum("nc,cxyz->nxyz", vectors[0], features[0])
    np.testing.assert_allclose(fused_logits(levels)[0], expected, atol=1e-5)


@given(st.lists(st.integers(-1, 3), min_size=1, max_size=9).filter(lambda ids: max(ids) >= 0))
def test_batch_dice_is_that_of_each_structure_s_patches_laid_end_to_end(structures):
    torch.manual_seed(len(structures))
    ids, logits = torch.tensor(structures), torch.randn(len(structures), 20)
    targets = (torch.rand(logits.shape) < 0.5).float()
    expected = []
    for structure in {*structures} - {-1}:
        x, y = logits[ids == structure].flatten(), targets[ids == structure].flatten()
        dice = 2 * x.sigmoid() @ y / (x.sigmoid().square().sum() + y.sum())
        expected.append(1 - dice + 5 * F.binary_cross_entropy_with_logits(x, y))
    losses = batch_losses(loss_terms(logits, targets)[None], ids, bce_weight=5)
    torch.testing.assert_close(sum(losses.values()), torch.stack(expected).mean())


def test_an_image_encoder_that_has_seen_no_scan_is_refused(thick, term_base, tmp_path):
    terms, settings = write_terms(tmp_path / "terms"), TINY["sat-knowledge-small"]
    run = medloom.train("sat-knowledge-small", terms, tmp_path / "run", steps=1, set=settings).run
    with pytest.raises(medloom.UserError, match="has no trained image encoder"):
        medloom.train("segment-small", thick, init=run, dry_run=True)


@pytest.mark.parametrize("recipe", ["segment-small", "classify-small"])
@pytest.mark.parametrize("residual", [True, False])
def test_its_encoder_starts_a_segmenter_or_a_classifier(model, thick, tmp_path, recipe, residual):
    if not residual:
        plain = TINY["sat-nano"] | {"validation_cases": 1, "preparation.spacing_mm": [4, 4, 20]}
        model = medloom.train("sat-nano", thick, tmp_path / "sat", steps=1, set=plain).run
    settings = {"device": "cpu", "precision": "fp32", "batch_size": 2}
    run = medloom.train(
        recipe, thick, tmp_path / "run", init=model, adapt="probe", steps=2, set=settings
    ).run
    before, after = weights_of(model), weights_of(run)
    encoder = [key for key in before if key.startswith("encoder.")]
    assert encoder and all(torch.equal(before[key], after[key]) for key in encoder)
    assert medloom.evaluate(run, thick).cases == 2
