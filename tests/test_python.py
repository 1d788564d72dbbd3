"""The Python API, models on the Hugging Face Hub, and extensions from other packages."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import huggingface_hub
import nibabel as nib
import numpy as np
import pytest
import SimpleITK
import timm
import torch

import medloom
from medloom.io.torch_files import write_safetensors
from medloom.methods import registry

from support.commands import metrics_of, model_bytes, weights_of
from support.phantoms import TINY, phantom, save
from support.ranked import with_packages

EXAMPLE = Path(__file__).parents[1] / "examples" / "simclr"
STORED = Path(__file__).parent / "stored" / "v1"


def test_an_in_memory_volume_gets_a_mask_of_the_same_type(segmenter, tmp_path):
    image, _, affine = phantom(31)
    scan = nib.Nifti1Image(image, affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    path, model = save(tmp_path / "a.nii", scan.get_fdata(), scan.affine), medloom.load(segmenter)
    expected, itk_image = np.asarray(model.predict(path).dataobj), SimpleITK.ReadImage(path)
    assert {*expected.flat} == {0, 1, 2}
    np.testing.assert_array_equal(model.predict(scan.get_fdata(), affine=scan.affine), expected)
    np.testing.assert_array_equal(model.predict(nib.MGHImage.from_image(scan)).dataobj, expected)
    mask = model.predict(itk_image)
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(mask).T, expected)
    assert mask.IsSameImageGeometryAs(itk_image)
    with pytest.raises(medloom.UserError, match="need a 4 × 4 `affine`"):
        model.predict(image)


def test_a_2d_simpleitk_image_gets_the_same_mask_as_its_file(image_segmenter, outlined):
    model, path = medloom.load(image_segmenter), next((outlined / "val" / "images").iterdir())
    mask = SimpleITK.GetArrayFromImage(model.predict(SimpleITK.ReadImage(path)))
    np.testing.assert_array_equal(mask, model.predict(path))


def test_a_notebook_shows_what_the_command_prints(phantoms):
    assert "11" in medloom.inspect(phantoms)._repr_mimebundle_(include=None)["text/plain"]
    assert "\nsegment-small " in medloom.recipes()._repr_mimebundle_()["text/plain"]


def test_a_hub_model_behaves_like_its_local_folder(segmenter, phantoms, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--lab--boxes", "a" * 40
    shutil.copytree(segmenter / "model", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    assert medloom.evaluate("hf:lab/boxes", phantoms) == medloom.evaluate(segmenter, phantoms)
    arguments = {"init": f"hf:lab/boxes@{commit}", "steps": 1, "set": TINY["segment-small"]}
    run = medloom.train("segment-small", phantoms, tmp_path / "run", **arguments).run
    assert medloom.train(run / "config.yaml").steps == 1
    with pytest.raises(medloom.UserError, match="lab/other cannot be fetched"):
        medloom.load("hf:lab/other")


def test_the_model_card_describes_the_run_and_names_no_patient(segmenter):
    card = huggingface_hub.ModelCard.load(segmenter / "model" / "README.md")
    inputs = json.loads((segmenter / "inputs.json").read_text())
    assert (card.data.library_name, card.data.license) == ("medloom", "unknown")
    for text in ("segment-small", '"training patients": 8', "left box", "Isensee", inputs["data"]):
        assert text in card.text
    assert f"{metrics_of(segmenter)[-1]['val_dice']:.3f} (" in card.text
    assert "person" not in card.text and "case0" not in card.text
    assert inputs["versions"]["timm"] == timm.__version__


@pytest.fixture
def other_packages(tmp_path, monkeypatch):
    """Returns a folder that is on `sys.path` for this test only."""
    (folder := tmp_path / "packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    yield folder
    registry._methods.cache_clear()


def test_a_backbone_from_another_package_is_found_by_name(other_packages, pictures, tmp_path):
    (other_packages / "own_nets.py").write_text(
        "import timm\n@timm.models.register_model\n"
        "def own_net(pretrained=False, **given):\n"
        "    return timm.create_model('test_resnet', channels=(8, 8, 8, 20), **given)\n"
    )
    (dist_info := other_packages / "own_nets-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: own-nets\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text("[medloom.backbones]\nown = own_nets\n")
    settings = TINY["classify-small"] | {"backbone.name": "own_net"}
    run = medloom.train("classify-small", pictures, tmp_path / "run", steps=2, set=settings).run
    assert medloom.load(run).embed(np.eye(32)).shape == (20,)


@pytest.mark.parametrize("processes", ["running", pytest.param("new", marks=pytest.mark.slow)])
def test_the_example_installs_resumes_and_runs_in_two_processes(
    in_two_processes, other_packages, pictures, tmp_path, processes
):
    files = (path for path in EXAMPLE.rglob("*") if path.suffix in (".py", ".yaml", ".toml"))
    assert sum(len(path.read_text().splitlines()) for path in files) < 80
    install = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index"]
    subprocess.run([*install, "--target", other_packages, EXAMPLE], check=True)
    registry._methods.cache_clear()
    settings = {"steps": 4, "save_every": 2, "batch_size": 6, "images.size": 32}
    settings |= {"device": "cpu", "precision": "fp64"}
    reference = medloom.train("simclr", pictures, tmp_path / "whole", set=settings).run

    for devices in (1, 2):
        run = shutil.copytree(reference, tmp_path / str(devices))
        (run / "report.html").unlink()
        max((run / "checkpoints").iterdir()).unlink()
        shutil.rmtree(run / "model")
        train = partial(medloom.train, "simclr", pictures, run, set=settings)
        if devices == 2 and processes == "running":
            in_two_processes([partial(with_packages, other_packages, train)])
        else:
            train(devices=devices)
        torch.testing.assert_close(weights_of(run), weights_of(reference), rtol=0, atol=1e-6)
    assert model_bytes(tmp_path / "1") == model_bytes(reference)
    assert medloom.load(run).embed(np.eye(32)).ndim == 1


def test_predict_and_embed_use_eval_mode_and_restore_each_module_s_mode():
    model, image = medloom.load(STORED / "classify"), STORED / "pictures/images/case7.png"
    expected = model.predict(image), model.embed(image)
    state = {key: value.clone() for key, value in model.state_dict().items()}
    model.train()
    next(module for module in model.modules() if hasattr(module, "running_mean")).eval()
    modes = [module.training for module in model.modules()]

    assert model.predict(image) == expected[0]
    np.testing.assert_array_equal(model.embed(image), expected[1])
    with pytest.raises(medloom.UserError):
        model.predict(STORED / "missing.png")

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes


def test_a_model_whose_weights_hold_nan_is_refused(tmp_path):
    model = shutil.copytree(STORED / "classify" / "model", tmp_path / "classify" / "model")
    weights = weights_of(model.parent)
    key = next(key for key, weight in weights.items() if weight.ndim == 4)
    weights[key][0, 0, 0, 0] = torch.nan
    write_safetensors(model / "model.safetensors", weights)
    with pytest.raises(medloom.UserError, match=f"holds NaN in 1 tensor, such as {key}"):
        medloom.load(model)
