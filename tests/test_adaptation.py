"""Any encoder trains under any head, in every way of `--adapt`."""

import shutil
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

import medloom
from medloom.core.seeds import generator
from medloom.data.cache import cache_folder
from medloom.engine.hardware import Hardware
from medloom.engine.trainer import Trainer
from medloom.io.files import read_yaml
from medloom.methods.budget import Budget
from medloom.networks.library_models import open_model_folder

from support.commands import metrics_of, model_bytes, weights_of
from support.encoders import FAMILIES, write_encoder
from support.phantoms import TINY
from support.pictures import outline, save_picture
from support.reports import write_rows
from support.runs import crashing_at, training_of

HEADS = ("classify-small", "regress-small", "segment-small")
ADAPTATIONS = ("probe", "last-blocks", "lora", "fine-tune")
VOLUME_FAMILIES = ("unet", "hybrid")
SETTINGS = {"device": "cpu", "precision": "fp32", "batch_size": 2, "validate_every": 99}
IMAGES = SETTINGS | {"images.size": 32}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Each case has a mask, and a label that is both a class and a number."""
    folder, rows = tmp_path_factory.mktemp("images"), []
    for n in range(8):
        for name, pixels in zip(("image", "mask"), outline(n), strict=True):
            save_picture(folder / f"{name}{n}.png", pixels)
        split = "train" if n < 6 else "val"
        rows.append(
            {"image": f"image{n}.png", "mask": f"mask{n}.png", "label": n % 2, "split": split}
        )
    return write_rows(folder / "table.csv", rows)


@pytest.fixture(scope="module")
def volumes(phantoms, tmp_path_factory):
    rows = [
        {
            "image": phantoms / f"imagesTr/case{n}_0000.nii.gz",
            "mask": phantoms / f"labelsTr/case{n}.nii.gz",
        }
        | {"label": n % 2, "split": "train" if n < 4 else "val"}
        for n in range(6)
    ]
    return write_rows(tmp_path_factory.mktemp("volumes") / "table.csv", rows)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    for family in FAMILIES:
        write_encoder(folder / family, family)
    return {family: folder / family for family in FAMILIES}


def combinations():
    """The fast ones take each head in each way once, and with them every family."""
    families = [*FAMILIES, *VOLUME_FAMILIES]
    for n, (adapt, head) in enumerate(product(ADAPTATIONS, HEADS)):
        for index, family in enumerate(families):
            marks = () if index == n % len(families) else pytest.mark.slow
            yield pytest.param(family, head, adapt, marks=marks)


@pytest.mark.parametrize(("family", "head", "adapt"), [*combinations()])
def test_every_encoder_trains_resumes_predicts_and_exports(family, head, adapt, request, tmp_path):
    if family in VOLUME_FAMILIES:
        init = request.getfixturevalue("segmenter" if family == "unet" else "encoder")
        data, settings = request.getfixturevalue("volumes"), SETTINGS | {"crop": [16, 16, 8]}
    else:
        init = request.getfixturevalue("models")[family]
        data, settings = request.getfixturevalue("images"), IMAGES
    settings = settings | {"adaptation.cached_views": 2, "adaptation.blocks": 1, "save_every": 2}
    options = {"init": init, "adapt": adapt, "steps": 4, "set": settings | {"schedule.end": 1}}

    whole = medloom.train(head, data, tmp_path / "whole", **options).run
    with crashing_at(2):
        medloom.train(head, data, tmp_path / "resumed", **options)
    shutil.rmtree(cache_folder() / "medloom-features", ignore_errors=True)
    resumed = medloom.train(head, data, tmp_path / "resumed", **options).run
    assert model_bytes(resumed) == model_bytes(whole)

    model, before = medloom.load(whole, precision="fp32"), open_model_folder(init).weights()
    stages = model._model.encoder.stages()
    names = {id(weight): key for key, weight in model._model.network.named_parameters()}
    changed = [any(not w.equal(before[names[id(w)]]) for w in stage) for stage in stages]
    trained = {"probe": 0, "last-blocks": 1, "lora": len(stages) - 1, "fine-tune": len(stages)}[
        adapt
    ]
    if family in ("timm-resnet", "timm-convnext") and adapt == "fine-tune" and head != HEADS[2]:
        trained -= int(read_yaml(whole / "config.yaml")["kept_stages"])
    if (
        family in VOLUME_FAMILIES and adapt == "lora"
    ):  # their first levels are narrower than the rank
        assert changed[-1] and not changed[0]
    else:
        assert changed == [False] * (len(stages) - trained) + [True] * trained

    # The model folder, with any LoRA merged, scores as the network did at the end of training.
    logged = {key[4:]: value for key, value in metrics_of(whole)[-1].items() if key[:4] == "val_"}
    if head == "regress-small":
        scores = medloom.evaluate(whole, data, precision="fp32").metrics
        assert scores["rmse"] == pytest.approx(logged["rmse"], rel=1e-4)
    predicted = medloom.predict(whole, data, tmp_path / "out", precision="fp32")
    assert len(predicted.labels or predicted.values or predicted.masks) in (6, 8)
    assert np.isfinite(medloom.embed(whole, data, tmp_path / "features.npz").embeddings).all()
    if adapt == "lora":  # the others export the same graph
        assert medloom.export(whole, "onnx", tmp_path / "model.onnx").path.is_file()


def trainer_of(recipe, data, init, **settings):
    training = training_of(recipe, data, IMAGES | {"init": str(init), "steps": 4} | settings)
    hardware = Hardware(torch.device("cpu"), "fp32")
    training.prepare(hardware, None)
    training.fill_cache()
    return training, Trainer(training, training.config, hardware)


@pytest.mark.parametrize(
    ("family", "head", "adapt"),
    [
        ("clip", HEADS[0], "last-blocks"),
        ("timm-vit", HEADS[2], "last-blocks"),
        ("timm-resnet", HEADS[1], "probe"),
    ],
)
def test_cached_features_give_the_loss_of_the_whole_network(family, head, adapt, images, models):
    settings = {"adapt": adapt, "adaptation.cached_views": 2}
    training, trainer = trainer_of(head, images, models[family], **settings)
    for weight in trainer.network.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    scan = training.data.train[3].checked.stats.digest
    fresh = training.draw_sample(3, generator(0, f"view of {scan}", 1))
    cached = training.sample(3, np.random.default_rng(0))  # which draws the second view
    assert "state0" in cached
    expected, actual = (
        training.losses(trainer.network, training.batch_of([sample], trainer.hardware))
        for sample in (fresh, cached)
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_the_learning_rate_decays_from_the_last_block_to_the_first(images, models):
    _, trainer = trainer_of(HEADS[0], images, models["vit"], adapt="fine-tune")
    scales = {
        w: group["lr_scale"] for group in trainer.optimizer.param_groups for w in group["params"]
    }
    vit = trainer.network.encoder.model
    parts = [vit.embeddings, *vit.layers, trainer.network.head]
    by_part = [{round(scales[weight], 6) for weight in part.parameters()} for part in parts]
    assert by_part == [{0.512}, {0.64}, {0.8}, {1}, {2}]


def test_auto_follows_the_encoder_the_labels_and_the_budget(images, models, capsys):
    assert trainer_of(HEADS[0], images, models["timm-resnet"])[0].config.adapt == "fine-tune"
    training, _ = trainer_of(HEADS[0], images, models["dinov2"])
    assert (training.config.adapt, training.config.freeze) == ("probe", "encoder")
    assert "adaptation: probe, the encoder is frozen (chosen by auto)" in capsys.readouterr().err

    budgets = (Budget(forward_passes=passes) for passes in (2, 25, 200))
    chosen = [budget.adaptation(2 / 12, is_cpu=True) for budget in budgets]
    assert chosen == ["probe", "last-blocks", "fine-tune"]


def test_a_timed_run_keeps_its_choice_when_it_resumes(images, models, tmp_path):
    options = {"init": models["dinov2"], "minutes": 0.01, "adapt": "auto", "set": IMAGES}
    with crashing_at(0), pytest.MonkeyPatch.context() as patch:
        patch.setattr("medloom.training.run.timed_length", lambda *_: (LENGTH, None))
        medloom.train(HEADS[0], images, tmp_path, **options)
    chosen = read_yaml(tmp_path / "config.yaml")
    assert medloom.train(HEADS[0], images, tmp_path, **options).steps == 2
    assert chosen["adapt"] == "probe" and chosen["adaptation"]["cached_views"] != "auto"


LENGTH = {"steps": 2, "validate_every": 2, "validation_cases": 2}


def test_two_processes_fill_the_cache_and_equal_one(images, models, in_two_processes, tmp_path):
    settings = IMAGES | {"precision": "fp64", "adaptation.cached_views": 2, "batch_size": 4}
    options = {"init": models["siglip"], "adapt": "last-blocks", "steps": 3, "set": settings}
    in_two_processes([partial(medloom.train, HEADS[1], images, tmp_path / "two", **options)])
    one = medloom.train(HEADS[1], images, tmp_path / "one", **options).run
    torch.testing.assert_close(weights_of(tmp_path / "two"), weights_of(one), atol=1e-8, rtol=1e-6)


def test_adapting_needs_pretrained_weights(images, tmp_path):
    with pytest.raises(medloom.UserError, match="there is no --init"):
        medloom.train(HEADS[0], images, tmp_path, adapt="lora", steps=1, set=TINY[HEADS[0]])


def test_an_encoder_passes_from_pretraining_to_masks_and_on_to_classes(images, models, tmp_path):
    init = models["registers"]
    for recipe, size in (("byol-small", 32), (HEADS[2], 48), (HEADS[0], 40)):
        settings = SETTINGS | {"images.size": size, "recompute": True}
        adapt = None if recipe == "byol-small" else "fine-tune"
        init = medloom.train(
            recipe, images, tmp_path / recipe, init=init, adapt=adapt, steps=1, set=settings
        ).run
    assert open_model_folder(init).info.settings["images"]["mean"] == [0.5, 0.4, 0.3]
    segmenter = open_model_folder(tmp_path / HEADS[2]).info.settings["preparation"]
    assert segmenter["modalities"]["green"]["intensity"] == {
        "low": 0,
        "high": 1,
        "mean": 0.4,
        "std": 0.25,
    }


def test_a_run_whose_knn_score_falls_says_so(pictures, image_encoder, tmp_path, monkeypatch):
    def take_step(self, *arguments):
        result = original(self, *arguments)
        self.network.encoder.conv1[0].weight.data.zero_()
        return result

    original, settings = Trainer.take_step, SETTINGS | {"batch_size": 4}
    monkeypatch.setattr(Trainer, "take_step", take_step)
    result = medloom.train(
        "byol-small", pictures, tmp_path, init=image_encoder, steps=1, set=settings
    )
    assert any("kNN AUROC ended below its start" in warning for warning in result.warnings)


@pytest.mark.parametrize(("recipe", "adapt"), [(HEADS[0], "probe"), (HEADS[2], "lora")])
def test_compare_gives_all_encoders_one_size_and_says_what_each_costs(
    recipe, adapt, images, models, tmp_path
):
    names = [shutil.copytree(models[name], tmp_path / name) for name in ("vit", "timm-resnet")]
    options = {"recipe": recipe, "adapt": adapt, "fractions": 1, "seeds": 1, "steps": 1}
    result = medloom.compare(names, images, tmp_path / "out", precision="fp32", **options)
    side = 168 if recipe == HEADS[0] else 224
    assert {row["input_size"] for row in result.rows} == {f"{side} × {side}"}
    assert [row["adapt"] for row in result.rows] == [
        "probe" if adapt == "probe" else "fine-tune",
        adapt,
    ] * 2
    loaded = medloom.load(names[1])
    assert result.rows[3]["parameters"] == sum(weight.numel() for weight in loaded.parameters())
    assert (
        f"{side} × {side}" in str(result)
        and f"{side} × {side}" in (tmp_path / "out/comparison.csv").read_text()
    )
    if adapt == "probe":
        own = medloom.compare(
            names, images, tmp_path / "out", set={"images.size": "auto"}, **options
        )
        assert [row["input_size"] for row in own.rows[1::2]] == ["168 × 168", "96 × 96"]
        assert "The input sizes differ" in own.sentence
