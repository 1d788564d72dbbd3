"""What only the Python API, the Hub and other packages do with medloom."""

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
from medloom.methods import registry

from support.commands import metrics_of, model_bytes, weights_of
from support.phantoms import TINY, phantom, save
from support.ranked import with_packages

pytestmark = pytest.mark.usefixtures("no_plots")
EXAMPLE = Path(__file__).parents[1] / "examples" / "simclr"


def test_a_volume_in_memory_comes_back_in_its_own_kind(segmenter, tmp_path):
    image, _, affine = phantom(31)
    scan = nib.Nifti1Image(image, affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    path, model = save(tmp_path / "a.nii", scan.get_fdata(), scan.affine), medloom.load(segmenter)
    expected, given = np.asarray(model.predict(path).dataobj), SimpleITK.ReadImage(path)
    assert {*expected.flat} == {0, 1, 2}
    np.testing.assert_array_equal(model.predict(scan.get_fdata(), affine=scan.affine), expected)
    np.testing.assert_array_equal(model.predict(nib.MGHImage.from_image(scan)).dataobj, expected)
    mask = model.predict(given)
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(mask).T, expected)
    assert mask.IsSameImageGeometryAs(given)
    with pytest.raises(medloom.UserError, match="need a 4 × 4 `affine`"):
        model.predict(image)


def test_a_picture_of_simpleitk_gives_its_file_s_mask(image_segmenter, outlined):
    model, path = medloom.load(image_segmenter), next((outlined / "val" / "images").iterdir())
    mask = SimpleITK.GetArrayFromImage(model.predict(SimpleITK.ReadImage(path)))
    np.testing.assert_array_equal(mask, model.predict(path))


def test_a_notebook_shows_what_the_command_prints(phantoms):
    assert "11" in medloom.inspect(phantoms)._repr_mimebundle_(include=None)["text/plain"]
    assert "\nsegment-small " in medloom.recipes()._repr_mimebundle_()["text/plain"]


def test_a_model_on_the_hub_is_its_folder(segmenter, phantoms, tmp_path, monkeypatch):
    stored, commit = tmp_path / "hub" / "models--lab--boxes", "a" * 40
    shutil.copytree(segmenter / "model", stored / "snapshots" / commit)
    (stored / "refs").mkdir()
    (stored / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(stored.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    assert medloom.evaluate("hf:lab/boxes", phantoms) == medloom.evaluate(segmenter, phantoms)
    start = {"init": f"hf:lab/boxes@{commit}", "steps": 1, "set": TINY["segment-small"]}
    run = medloom.train("segment-small", phantoms, tmp_path / "run", **start).run
    assert medloom.train(run / "config.yaml").steps == 1
    with pytest.raises(medloom.UserError, match="lab/other cannot be fetched"):
        medloom.load("hf:lab/other")


def test_a_card_has_what_a_reader_asks_and_names_no_patient(segmenter):
    card = huggingface_hub.ModelCard.load(segmenter / "model" / "README.md")
    inputs = json.loads((segmenter / "inputs.json").read_text())
    assert (card.data.library_name, card.data.license) == ("medloom", "unknown")
    for words in ("segment-small", '"training patients": 8', "left box", "Isensee", inputs["data"]):
        assert words in card.text
    assert f"{metrics_of(segmenter)[-1]['val_dice']:.3f} (" in card.text
    assert "person" not in card.text and "case0" not in card.text
    assert inputs["versions"]["timm"] == timm.__version__


@pytest.fixture
def other_packages(tmp_path, monkeypatch):
    """A folder that Python searches, for this test alone."""
    (folder := tmp_path / "packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    yield folder
    registry._methods.cache_clear()


def test_another_package_s_backbone_is_found_by_name(other_packages, pictures, tmp_path):
    (other_packages / "own_nets.py").write_text(
        "import timm\n@timm.models.register_model\n"
        "def own_net(pretrained=False, **given):\n"
        "    return timm.create_model('test_resnet', channels=(8, 8, 8, 20), **given)\n"
    )
    (about := other_packages / "own_nets-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: own-nets\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[medloom.backbones]\nown = own_nets\n")
    settings = TINY["classify-small"] | {"backbone.name": "own_net"}
    run = medloom.train("classify-small", pictures, tmp_path / "run", steps=2, set=settings).run
    assert medloom.load(run).embed(np.eye(32)).shape == (20,)


@pytest.mark.parametrize("processes", ["running", pytest.param("new", marks=pytest.mark.slow)])
def test_the_example_installs_resumes_and_runs_in_two_processes(
    in_two_processes, other_packages, pictures, tmp_path, processes
):
    files = (own for own in EXAMPLE.rglob("*") if own.suffix in (".py", ".yaml", ".toml"))
    assert sum(len(own.read_text().splitlines()) for own in files) < 80
    install = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index"]
    subprocess.run([*install, "--target", other_packages, EXAMPLE], check=True)
    registry._methods.cache_clear()
    settings = {"steps": 4, "save_every": 2, "batch_size": 6, "images.size": 32}
    settings |= {"device": "cpu", "precision": "fp64"}
    whole = medloom.train("simclr", pictures, tmp_path / "whole", set=settings).run

    for devices in (1, 2):
        run = shutil.copytree(whole, tmp_path / str(devices))
        (run / "report.html").unlink()
        max((run / "checkpoints").iterdir()).unlink()
        shutil.rmtree(run / "model")
        train = partial(medloom.train, "simclr", pictures, run, set=settings)
        if devices == 2 and processes == "running":
            in_two_processes([partial(with_packages, other_packages, train)])
        else:
            train(devices=devices)
        torch.testing.assert_close(weights_of(run), weights_of(whole), rtol=0, atol=1e-6)
    assert model_bytes(tmp_path / "1") == model_bytes(whole)
    assert medloom.load(run).embed(np.eye(32)).ndim == 1
