"""SAT and its knowledge stage, through the public functions."""

import csv
import json
import shutil
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

import medloom
from medloom.methods.sat.network import Sat
from medloom.methods.sat.published import NETWORK_RENAMES, TEXT_RENAMES
from medloom.methods.sat.text_encoder import TextTower
from medloom.networks.weights import rename_key
from medloom.tasks.segmentation.metrics import dice

from support.commands import metrics_of, model_bytes, run, weights_of
from support.phantoms import TINY, phantom, voxels_of, write_data_set
from support.pictures import save_picture
from support.runs import crashing_at
from support.terms import write_base

LEARNS = {"steps": 200, "optimizer.lr": 1e-2, "validate_every": 200, "batch_size": 3}
"""Overrides that let `sat-nano` learn the phantoms. Its published defaults must not change."""
LEARNS |= {"decoder.last_gelu": False, "decoder.dropout": 0, "text.standardise": True}
LEARNS |= {"unet.blocks": 1, "preparation.spacing_mm": [1.25, 1.25, 2], "variation.sharpen": 0}
LEARNS |= {"sampling.absent_prompts": 2, "sampling.foreground": 0.5}


def train(recipe, data, out, **settings):
    defaults = TINY[recipe] | ({"base": None} if "init" in settings else {})
    return medloom.train(recipe, data, out, set=defaults | settings).run


@pytest.fixture(scope="module")
def data_sets(tmp_path_factory):
    """Returns an MR data set with both boxes, and a CT one that labels only the left, as `L`."""
    folder = tmp_path_factory.mktemp("sets")
    ct = write_data_set(folder / "ct", 4, 2, labels={"left box": 1}, first_seed=20, modality="CT")
    description = ct / "dataset.json"
    description.write_text(description.read_text().replace("left box", "L"))
    return [write_data_set(folder / "mr", 4, 2), ct]


@pytest.fixture(scope="module")
def model(data_sets, term_base, tmp_path_factory):
    term_settings = {"terms.rename.ct/L": "left box", "terms.synonyms.right box": ["dark box"]}
    return train("sat-nano", data_sets, tmp_path_factory.mktemp("sat"), **LEARNS, **term_settings)


@pytest.fixture(scope="module")
def knowledge(terms, phantoms, tmp_path_factory):
    settings = {"steps": 120, "optimizer.lr": 5e-3, "text.dropout": 0, "batch_size": 16}
    settings |= {"unet.blocks": 1, "atlas.crops": 2, "preparation.spacing_mm": None}
    return train("sat-knowledge", [terms, phantoms], tmp_path_factory.mktemp("terms"), **settings)


@pytest.fixture
def scan(tmp_path):
    """Returns a new phantom, stored in another axis order, and its mask."""
    image, mask, affine = phantom(99)
    orientation = [[2, -1], [0, 1], [1, -1]]
    reoriented = [
        nib.Nifti1Image(voxels, affine).as_reoriented(orientation) for voxels in (image, mask)
    ]
    nib.save(reoriented[0], tmp_path / "scan.nii.gz")
    return tmp_path / "scan.nii.gz", np.asarray(reoriented[1].dataobj)


def test_prompts_select_the_masks_which_align_with_the_scan(model, scan, tmp_path, capsys):
    (path, truth), out = scan, tmp_path / "out"
    prompts = ["Right_Box", "a/b=left box", "dark box"]
    result = medloom.predict(
        model, path, out, prompt=prompts, modality="MRI", separate=True, probabilities=True
    )

    assert "warning" not in capsys.readouterr().err
    assert json.loads((out / "labels.json").read_text()) == {
        "1": "Right_Box",
        "2": "a/b",
        "3": "dark box",
    }
    assert np.array_equal(nib.load(result.masks["scan"]).affine, nib.load(path).affine)
    files = ["Right_Box", "a%2Fb", "dark box"]
    masks = [voxels_of(out / f"scan/{name}.nii.gz") > 0 for name in files]
    assert all(dice(mask, truth == n) > 0.8 for mask, n in zip(masks, (2, 1, 2), strict=True))
    assert [*result.volumes_ml["scan"].values()] == pytest.approx(
        [mask.sum() * 0.00375 for mask in masks]
    )
    probabilities = [voxels_of(out / f"scan/{name}.probability.nii.gz") for name in files]
    expected = np.argmax([np.full(truth.shape, 0.5), *probabilities], axis=0)
    assert np.array_equal(voxels_of(result.masks["scan"]), expected)

    loaded = medloom.load(model)
    assert np.array_equal(loaded.predict(path, prompt=prompts, modality="mr").dataobj, expected)
    assert np.array_equal(loaded.predict(path, prompt="left box", modality="mr").dataobj, masks[1])
    queries = torch.from_numpy(loaded.embed(text=prompts[::2], modality="mr"))
    assert loaded(torch.randn(1, 1, 8, 4, 12), queries[None]).shape == (1, 2, 8, 4, 12)


def test_each_window_and_prompt_is_encoded_once(model, scan, tmp_path, monkeypatch):
    def count_encoded(prompts, scans):
        counts = {Sat: 0, TextTower: 0}
        with monkeypatch.context() as patch:
            for kind, name in ((Sat, "vectors_and_features"), (TextTower, "forward")):
                original = getattr(kind, name)

                def counting(self, rows, *rest, original=original, kind=kind):
                    counts[kind] += len(rows)
                    return original(self, rows, *rest)

                patch.setattr(kind, name, counting)
            medloom.predict(
                model, scans, tmp_path / f"{len(prompts)}", prompt=prompts, modality="mr"
            )
        return counts[Sat], counts[TextTower]

    windows, _ = count_encoded(["left box"], scan[0])
    duplicate = shutil.copy(scan[0], tmp_path / "twin.nii.gz")
    assert count_encoded(["left box", "right box", "dark box"], [scan[0], duplicate]) == (
        2 * windows,
        3,
    )


def test_default_prompts_are_the_labels_trained_for_the_modality(model, data_sets, scan, tmp_path):
    assert {*medloom.predict(model, data_sets[1], tmp_path / "ct").volumes_ml["case0"]} == {
        "left box"
    }
    scan[0].with_name("scan.json").write_text('{"Modality": "MR"}')
    predicted = voxels_of(medloom.predict(model, scan[0], tmp_path / "mr").masks["scan"])
    assert min(dice(predicted == n, scan[1] == n) for n in (1, 2)) > 0.8

    line = {"image": "scan.nii.gz", "label": ["right box"], "modality": "MRI", "dataset": "new"}
    (tmp_path / "asked.jsonl").write_text(json.dumps(line))
    result = medloom.predict(model, tmp_path / "asked.jsonl", tmp_path / "lines")
    assert dice(voxels_of(result.masks["scan"]) == 1, scan[1] == 2) > 0.8
    (tmp_path / "asked.jsonl").write_text(json.dumps(line | {"label": ["L"], "dataset": "ct"}))
    result = medloom.predict(model, tmp_path / "asked.jsonl", tmp_path / "renamed")
    assert [*result.volumes_ml["scan"]] == ["left box"]


def test_an_unfamiliar_prompt_gets_a_warning(model, scan, capsys):
    medloom.load(model).predict(scan[0], prompt=["the vein of a gland", "right box"], modality="ct")
    message = capsys.readouterr().err
    assert "the vein of a gland: the nearest are" in message
    assert "is taken as ct, but has no air" in message
    assert "never saw these in ct; do not trust their masks\n  right box" in message


def test_user_errors_exit_with_status_2_and_their_cause(
    model, knowledge, scan, data_sets, terms, tmp_path, capsys
):
    image_2d = save_picture(tmp_path / "flat.png", np.zeros((8, 8), np.uint8))
    predict, fit = ("predict", model, scan[0]), ("train", "sat-small", "--init", model, "--data")
    for arguments, cause in [
        ((*predict, "--modality=mr", "--prompt", " "), "is empty"),
        ((*predict, "--modality=xray"), "not trained on the modality xray"),
        ((*predict, "--modality=PET/CT"), "not trained on the modality PET/CT"),
        (predict, "does not say whether it is ct or mr"),
        (("predict", model, image_2d, "--modality=ct"), "is a 2D image"),
        (("predict", knowledge, scan[0]), "is a text encoder"),
        (
            ("evaluate", model, "--data", data_sets[0], "--prompt=lung"),
            "no scored case has the label",
        ),
        ((*fit, data_sets[0], "--set=terms.rename.lft box=a"), "Did you mean left box?"),
        ((*fit, data_sets[0], "--set=terms.synonyms.lung=[a]"), "which no training mask holds"),
        ((*fit, data_sets[0], "--set=crop=[16,16,6]"), "multiples of [4, 4, 4]"),
        ((*fit, data_sets[0], "--set=augment.flip=[0,1,0]"), "prompts say left"),
        ((*fit, write_data_set(tmp_path / "a", 1, 0, modality="SPECT")), "modality spect"),
        (("train", "hyspark-small", "--init", model, "--data", data_sets[0]), "cannot start from"),
        (("train", "sat-knowledge", "--init", knowledge, "--data", data_sets[0]), "holds terms"),
    ]:
        outcome = run(capsys, *arguments, "--out", tmp_path / "out")
        assert outcome.status == 2
        assert cause in outcome.err
    assert not list((tmp_path / "out").rglob("*.nii.gz"))


def test_evaluate_scores_each_data_set_on_its_own_labels(model, data_sets, tmp_path):
    result = medloom.evaluate(model, data_sets, out=tmp_path / "scores")
    per_data_set = result.as_dict()["data_sets"]
    assert {name: [*scores["labels"]] for name, scores in per_data_set.items()} == {
        "mr": ["left box", "right box"],
        "ct": ["left box"],
    }
    assert result.metrics["dice"] > 0.8
    medloom.predict(model, data_sets[1], tmp_path / "masks", prompt="left box")
    pair = (
        voxels_of(folder / "case4.nii.gz") > 0
        for folder in (tmp_path / "masks", data_sets[1] / "labelsTr")
    )
    [row, _] = (
        row
        for row in csv.DictReader((tmp_path / "scores/cases.csv").read_text().splitlines())
        if row["data_set"] == "ct"
    )
    assert float(row["dice"]) == pytest.approx(dice(*pair), abs=1e-5)

    swapped = medloom.evaluate(model, data_sets[0], prompt="left box=right box")
    assert [*swapped.labels] == ["left box"]
    assert swapped.metrics["dice"] < 0.05


def test_evaluate_infers_the_modality_as_training_does(model, data_sets, tmp_path, capsys):
    for part in ("imagesTr", "labelsTr"):
        shutil.copytree(data_sets[0] / part, tmp_path / part)
    (tmp_path / "labels.json").write_text('{"1": "left box", "2": "right box"}')
    named, inferred = (
        medloom.evaluate(model, source, split="all") for source in (data_sets[0], tmp_path)
    )
    assert inferred.metrics == named.metrics
    assert "names no modality are taken as 6 mr" in capsys.readouterr().err


def test_each_channel_is_predicted_separately_and_averaged(data_sets, term_base, tmp_path):
    two_channels = write_data_set(tmp_path / "two", 2, 1, channels=2, first_seed=50)
    model = train("sat-small", [two_channels, data_sets[0]], tmp_path / "run", steps=2)

    def probabilities(scans, name):
        medloom.predict(model, scans, tmp_path / name, probabilities=True, precision="fp32")
        return voxels_of(next((tmp_path / name).glob("case2*/left box.probability.nii.gz")))

    per_channel = [
        probabilities(two_channels / f"imagesTr/case2_000{n}.nii.gz", str(n)) for n in (0, 1)
    ]
    assert np.allclose(probabilities(two_channels, "both"), np.mean(per_channel, axis=0), atol=1e-5)


def test_the_knowledge_encoder_is_scored_on_held_out_terms_and_masks(
    knowledge, terms, phantoms, tmp_path, capsys
):
    result = medloom.evaluate(knowledge, [terms, phantoms], out=tmp_path, precision="fp32")
    assert "warning" not in capsys.readouterr().err
    held_out = [row["term"] for row in result.per_case if row["search"] == "recall"]
    entries, loaded = json.loads((terms / "anatomy.json").read_text()), medloom.load(knowledge)
    cosines = (
        loaded.embed(text=held_out)
        @ loaded.embed(text=[entries[term]["cleaned_definition"] for term in held_out]).T
    )
    assert result.metrics["recall_at_1"] == np.mean(cosines.argmax(1) == range(len(held_out))) > 0.6
    assert result.metrics["mask_to_term_recall_at_1"] == 1
    assert metrics_of(knowledge)[-1]["val_recall_at_1"] == result.metrics["recall_at_1"]
    assert "before training" in (knowledge / "report.html").read_text()


def test_each_stage_updates_only_its_own_parameters(terms, phantoms, tmp_path):
    def updates_by_part(data, name):
        folder = train("sat-knowledge", data, tmp_path / name, steps=6, save_every=3)
        stages = []
        for path in sorted((folder / "checkpoints").iterdir()):
            saved = torch.load(path)
            names = [key for key in saved["network"] if not key.endswith(("mean", "std"))]
            state = saved["optimizer"]["state"]
            stages.append(
                {names[n].split(".")[0]: int(entry["step"]) for n, entry in state.items()}
            )
        return stages

    text = ("log_scale", "text_encoder", "text_projection")
    first, second = updates_by_part([terms, phantoms], "both")
    assert first == dict.fromkeys(text[:2], 3)
    assert second == dict.fromkeys(text, 6) | dict.fromkeys(
        ("modalities", "encoder", "token_projection"), 3
    )
    assert updates_by_part(terms, "alone")[-1] == dict.fromkeys(text, 6)
    assert medloom.evaluate(tmp_path / "alone", terms).cases > 1


@pytest.mark.parametrize(
    ("overrides", "frozen"),
    [
        ({}, {"text_encoder", "text_projection"}),
        ({"text.trained_layers": 1}, {"text_projection"}),
        (
            {"inherit_encoder": True, "freeze": "encoder", "text.train_projection": True},
            {"text_encoder", "encoder"},
        ),
    ],
)
def test_inherited_weights_that_are_frozen_do_not_change(
    knowledge, phantoms, tmp_path, overrides, frozen
):
    folder = train(
        "sat-nano",
        phantoms,
        tmp_path,
        init=str(knowledge),
        steps=2,
        **{"unet.blocks": 1},
        **overrides,
    )
    before, after = weights_of(knowledge), weights_of(folder)
    changed = {
        key.split(".")[0]
        for key in before.keys() & after.keys()
        if not after[key].equal(before[key])
    }
    assert {key.split(".")[0] for key in before.keys() & after.keys()} - changed == frozen


@pytest.mark.parametrize("recipe", ["sat-nano", "sat-knowledge"])
def test_a_stopped_run_resumes_bit_for_bit(data_for, tmp_path, recipe):
    settings = {"steps": 8, "save_every": 1, "validate_every": 8}
    reference = train(recipe, data_for(recipe), tmp_path / "twin", **settings)
    for stop in (2, 4, 6):  # the second knowledge stage starts at 4
        with crashing_at(stop):
            train(recipe, data_for(recipe), tmp_path / "run", **settings)
    resumed = medloom.train(tmp_path / "run/config.yaml").run
    assert model_bytes(resumed) == model_bytes(reference)
    assert metrics_of(resumed) == metrics_of(reference)


@pytest.mark.parametrize("recipe", ["sat-small", "sat-knowledge-small"])
def test_two_processes_with_gradient_accumulation_match_a_single_process(
    in_two_processes, data_sets, terms, tmp_path, recipe
):
    settings = {"steps": 6, "precision": "fp64", "batch_size": 5, "validate_every": 6}
    data, accumulation = data_sets, {"micro_batch_size": 3}
    if "knowledge" in recipe:
        data, accumulation = [terms, *data_sets], accumulation | {"atlas.micro_batch_size": 3}
        settings["atlas.crops"] = 5
    one = train(recipe, data, tmp_path / "one", **settings)
    call = partial(
        medloom.train, recipe, data, tmp_path / "two", set=TINY[recipe] | settings | accumulation
    )
    two = in_two_processes([call])[0].run
    torch.testing.assert_close(weights_of(two), weights_of(one), rtol=0, atol=1e-7)
    for line, expected in zip(metrics_of(two), metrics_of(one), strict=True):
        assert line == pytest.approx(expected, rel=1e-6)


class RunsCode:
    def __reduce__(self):
        return print, ("this must not run",)


def test_released_files_import_strictly_and_run_no_code(phantoms, tmp_path, capsys):
    write_base(tmp_path / "mpnet", "mpnet")
    sizes = {"unet.widths": [4] * 6, "crop": [64, 32, 32], "base": str(tmp_path / "mpnet")}
    source = train("sat-nano", phantoms, tmp_path / "run", steps=1, validation_cases=1, **sizes)
    trained, files = weights_of(source), {}
    parity = Path(__file__).parent / "parity/sat"
    for name, renames in {"manifest": NETWORK_RENAMES, "manifest_text": TEXT_RENAMES}.items():
        published = json.loads((parity / f"{name}.json").read_text())
        state = {
            key: trained[our_key]
            for key in published
            if (our_key := rename_key(key, renames)) in trained
        }
        optimizer_state = {"param_groups": [{"lr": np.float64(1e-4)}]}
        files[name] = {
            "step": 9,
            "model_state_dict": state,
            "optimizer_state_dict": optimizer_state,
        }
    files["cut"] = {"model_state_dict": dict([*files["manifest"]["model_state_dict"].items()][:-1])}
    for name, content in (files | {"code": {"step": RunsCode()}}).items():
        torch.save(content, tmp_path / name)
    (tmp_path / "terms.json").write_text('{"terms": {"Left box": {"modalities": ["mri"]}}}')

    def convert(*names):
        paths = [tmp_path / name for name in (*names, "mpnet")]
        return medloom.import_checkpoint(
            "sat", paths, tmp_path / "model", set={"crop": [64, 32, 32], "text.length": 12}
        )

    for names, cause in [
        (["manifest"], "text encoder's file is missing"),
        (["manifest_text"], "network's file is missing"),
        (["cut", "manifest_text"], "is missing"),
        (["code", "manifest_text"], "could run code"),
    ]:
        with pytest.raises(medloom.UserError, match=cause):
            convert(*names)
    assert "must not run" not in capsys.readouterr().out

    imported = medloom.load(convert("manifest_text", "terms.json", "manifest"))
    assert imported.labels == {1: "left box"}
    scan = phantoms / "imagesTr/case0_0000.nii.gz"
    expected = medloom.load(source).predict(scan, prompt="left box")
    assert np.array_equal(imported.predict(scan, modality="mr").dataobj, expected.dataobj)
    assert 0 < np.mean(expected.dataobj) < 1


def test_a_model_keeps_its_orientation_and_sources_keep_their_channels(term_base, tmp_path):
    sources = [write_data_set(tmp_path / str(n), 1, 0, channels=2, first_seed=n) for n in (0, 1)]
    for folder, names in zip(sources, (["T2", "ADC"], ["LGE", "T2"]), strict=True):
        content = json.loads((folder / "dataset.json").read_text())
        content["channel_names"] = dict(enumerate(names))
        (folder / "dataset.json").write_text(json.dumps(content))
    modalities = {"data.modalities.LGE": "MRI"}
    model = train(
        "sat-nano", sources, tmp_path / "run", steps=1, **modalities, **{"data.orientation": "LSA"}
    )
    scan = sources[0] / "imagesTr/case0_0000.nii.gz"

    def mask(name, **settings):
        [path] = medloom.predict(model, scan, tmp_path / name, set=settings).masks.values()
        return voxels_of(path)

    reoriented = mask("turned", **{"data.orientation": "LSA"})
    assert np.array_equal(mask("plain"), reoriented)
    assert np.array_equal(medloom.load(model).predict(scan).dataobj, reoriented)
    assert not np.array_equal(mask("upright", **{"data.orientation": "RAS"}), reoriented)


def test_a_label_that_is_listed_but_never_annotated_is_not_scored(model, tmp_path, capsys):
    data = write_data_set(tmp_path, 0, 1, labels={"left box": 1})
    description = data / "dataset.json"
    description.write_text(description.read_text().replace('box": 1', 'box": 1, "right box": 2'))
    assert [*medloom.evaluate(model, data).labels] == ["left box"]
    assert "holds right box. There that is taken as not annotated" in capsys.readouterr().err
