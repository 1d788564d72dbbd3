"""Self-supervised pre-training on 2D images, through `train`."""

import shutil

import numpy as np
import pytest
import timm
import torch
import yaml

import medloom
from medloom.methods.byol.hidden_layer import HiddenLayer
from medloom.methods.byol.method import Byol, CollapseMonitor, collapse_metrics
from medloom.training.config import configure
from medloom.training.request import Request

from support.commands import metrics_of, model_bytes, run, weights_of
from support.pictures import TINY, picture, save_picture, write_pictures


def train(recipe, data, out, **settings):
    return medloom.train(
        recipe, data, out, set=TINY[recipe] | {"validate_every": 999} | settings
    ).run


def test_the_saved_model_is_the_encoder_and_the_report_has_an_untrained_baseline(image_encoder):
    assert all(key.startswith("encoder.") for key in weights_of(image_encoder))
    lines = metrics_of(image_encoder)
    assert lines[0]["loss"] == pytest.approx(4, abs=0.5) and lines[-1]["loss"] < 2.5
    assert 0.3 < lines[-1]["spread"] < 1.1 and 1 < lines[-1]["rank"] <= 7
    assert lines[-1]["val_knn_auroc"] > 0.9
    assert "before pre-training" in (image_encoder / "report.html").read_text()


def test_the_target_network_is_a_moving_average_of_the_online_network(pictures, tmp_path):
    def state(name, lr):
        out = train(
            "byol-small",
            pictures,
            tmp_path / name,
            steps=1,
            target_momentum=0.75,
            optimizer={"lr": lr},
        )
        return torch.load(next((out / "checkpoints").iterdir()))["network"]

    initial, updated = state("still", 1e-30), state("moved", 1e-2)
    for key in ("encoder.conv1.0.weight", "projector.3.weight"):
        assert not torch.allclose(updated[key], initial[key], rtol=0, atol=1e-3)
        torch.testing.assert_close(
            updated[f"target.{key}"], 0.75 * initial[key] + 0.25 * updated[key]
        )


@pytest.mark.parametrize(
    ("name", "layer", "expected"),
    [
        ("resnet10t", "layer3", lambda model, x: model.forward_intermediates(x)[1][3].mean((2, 3))),
        ("test_vit", "norm", lambda model, x: model.forward_features(x).mean(1)),
    ],
)
def test_a_hidden_layer_gives_the_mean_of_its_output(name, layer, expected):
    model, images = timm.create_model(name).eval(), torch.randn(2, 3, 160, 160)
    torch.testing.assert_close(HiddenLayer(layer, ())(model, images), expected(model, images))


def test_only_the_layers_up_to_the_hidden_one_train(pictures, tmp_path):
    settings = {"steps": 1, "hidden_layer": "layer3"}
    initial, trained = (
        weights_of(train("byol", pictures, tmp_path / str(lr), optimizer={"lr": lr}, **settings))
        for lr in (1e-30, 1e-2)
    )
    weights = (key for key in trained if key.endswith("weight"))
    changed = {key.split(".")[1] for key in weights if not trained[key].allclose(initial[key])}
    assert "layer3" in changed and "layer4" not in changed
    with pytest.raises(medloom.UserError, match="layer3"):
        train("byol", pictures, tmp_path / "typo", steps=1, hidden_layer="layer33")


def test_neither_labels_nor_validation_images_affect_the_weights(pictures, tmp_path):
    other = shutil.copytree(pictures.parent, tmp_path / "data") / pictures.name
    other.write_text(other.read_text().replace(",dx,", ",remark,"))
    save_picture(other.parent / "images" / "case30.png", picture(99))
    with_labels, without = (
        train("simsiam-small", data, tmp_path / name, steps=2)
        for name, data in [("a", pictures), ("b", other)]
    )
    assert model_bytes(with_labels) == model_bytes(without)
    assert "val_knn_auroc" not in metrics_of(without)[-1]


@pytest.mark.parametrize(("images", "steps"), [(9, 3), (3, 1)])
@pytest.mark.parametrize("recipe", ["byol", "classify-small"])
def test_a_last_batch_of_one_sample_is_filled(tmp_path, recipe, images, steps):
    def sixteen_bits(index, _):
        return picture(index)[..., 0].astype(np.uint16) * 16

    data = write_pictures(tmp_path, images, 0, sixteen_bits)
    out = train(recipe, data, tmp_path / "run", epochs=1, batch_size=4)
    assert len(metrics_of(out)) == steps
    image_settings = yaml.safe_load((out / "config.yaml").read_text())["images"]
    assert (image_settings["channels"], image_settings["white"]) == (1, 4095)


def test_init_from_a_model_warms_up_even_with_a_constant_learning_rate(image_encoder, pictures):
    def warmup(**overrides):
        return configure(Request.read("byol", {"data.sources": [str(pictures)], **overrides}))[
            0
        ].schedule.warmup

    init = str(image_encoder)
    assert [warmup(), warmup(init=init), warmup(init=init, schedule={"warmup": 0})] == [0, 0.05, 0]


def test_spread_and_rank_match_a_hand_calculation():
    corners = torch.cat([torch.eye(4), -3 * torch.eye(4)])
    assert collapse_metrics(corners) == pytest.approx({"spread": (8 / 7) ** 0.5, "rank": 4})
    assert collapse_metrics(torch.ones(8, 4))["spread"] == 0
    assert collapse_metrics(corners[[0, 4, 0, 4]])["rank"] == pytest.approx(1)


def test_a_low_spread_warns_once_and_only_if_it_persists(capsys):
    monitor = CollapseMonitor()
    for spreads, warnings in [
        ([0.05] * 49 + [0.2] + [0.05] * 49, 0),
        ([0.05] * 200 + [1] + [0] * 60, 1),
    ]:
        for spread in spreads:
            monitor.record_spread(spread)
        assert capsys.readouterr().err.count("collapsed") == warnings


def test_a_constant_encoder_is_reported_at_the_first_validation(
    pictures, tmp_path, capsys, monkeypatch
):
    # With its initial running statistics, this healthy network also gives constant features.
    train("byol-small", pictures, tmp_path / "random", steps=1, **{"backbone.name": "lcnet_035"})
    assert "collapsed" not in capsys.readouterr().err

    def init_with_zero_stem(self, encoder, *settings, build=Byol.__init__):
        encoder.conv1[0].weight.requires_grad_(False).zero_()
        build(self, encoder, *settings)

    monkeypatch.setattr(Byol, "__init__", init_with_zero_stem)
    out = train("byol-small", pictures, tmp_path / "constant", steps=1)
    assert "features have collapsed" in capsys.readouterr().err
    assert metrics_of(out)[0]["spread"] < 0.1
    medloom.embed(out, pictures, tmp_path / "e.npz")
    assert "collapsed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--batch-size", 1], "batch_size must be 2 or more"),
        (["--batch-size", 5, "--set", "micro_batch_size=2"], "a micro-batch would hold one"),
        (
            ["--set", "backbone.name=densenet121", "--set", "images.size=8"],
            "cannot take images of 8",
        ),
        (["--init", "timm:resnet14t_narrow"], "no pretrained weights"),
    ],
)
def test_invalid_settings_exit_2(pictures, tmp_path, capsys, args, cause):
    outcome = run(
        capsys, "train", "byol-small", "--data", pictures, "--out", tmp_path / "run", *args
    )
    assert (outcome.status, cause in outcome.err) == (2, True), outcome.err


def test_mixing_2d_and_3d_data_or_models_is_refused(
    pictures, phantoms, encoder, image_encoder, tmp_path
):
    for recipe, data, init, cause in [
        ("byol-small", phantoms, None, "takes 2D images"),
        ("hyspark-small", pictures, None, "takes 3D volumes"),
        ("segment-small", phantoms, image_encoder, "--init takes 2D images"),
        ("classify-small", pictures, encoder, "--init takes 3D volumes"),
    ]:
        with pytest.raises(medloom.UserError, match=cause):
            medloom.train(recipe, data, tmp_path / "run", init=init)
