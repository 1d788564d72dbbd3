"""What `train` writes, and how it starts from another model."""

import csv
import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import medloom
from medloom.data.settings import DataSettings
from medloom.data.terms import split_statements, take_terms
from medloom.methods import registry

from support.commands import metrics_of, model_bytes, weights_of
from support.phantoms import INPUTS, TINY, save, voxels_of, write_data_set

NO_UPDATE = {"optimizer.lr": 1e-30, "steps": 1}
"""Settings for a run that leaves the initial weights unchanged."""

MIXED_PRECISION_RECIPES = [
    "hyspark-small",
    "segment",
    "segment-small",
    "byol",
    "classify-small",
    "ace-lora",
]
MIXED_PRECISION_RECIPES += ["sat-nano", "sat-knowledge"]

DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
    ),
    pytest.param(
        "mps",
        marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device"),
    ),
]


def config_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def encoder_of(run):
    return {key: value for key, value in weights_of(run).items() if key.startswith("encoder.")}


@pytest.mark.usefixtures("plots")
@pytest.mark.parametrize(
    "recipe",
    [
        name if name.endswith("-small") else pytest.param(name, marks=pytest.mark.slow)
        for name in registry.recipe_files()
    ],
)
def test_every_recipe_writes_a_complete_reproducible_run(data_for, tmp_path, recipe):
    data, sizes = data_for(recipe), (8, 3) if "crop" in TINY[recipe] else (24, 12)
    run = medloom.train(recipe, data, tmp_path / "run", epochs=1, set=TINY[recipe]).run

    config, metrics = config_of(run), metrics_of(run)
    samples = sizes[0] * config.get("crops_per_scan", 1)
    if "knowledge" in recipe:  # its epoch is a pass over the text pairs
        samples, data = (
            len(split_statements(take_terms(DataSettings(sources=[str(data[0])]))[0], ())[0]),
            data[1],
        )
    assert len(metrics) == config["steps"] == math.ceil(samples / config["batch_size"])
    splits = [row["split"] for row in csv.DictReader((run / "splits.csv").read_text().splitlines())]
    assert (splits.count("train"), splits.count("val")) == sizes
    logged = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([line["loss"] for line in metrics])
    assert (run / "report.html").read_text().count("data:image/png") >= 5
    model_files = b"".join(path.read_bytes() for path in (run / "model").iterdir())
    assert not any(
        private.encode() in model_files for private in (str(data.parent), "case0", "person0")
    )
    assert model_bytes(
        medloom.train(run / "config.yaml", out=tmp_path / "again").run
    ) == model_bytes(run)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("recipe", "precision"),
    [
        *((recipe, "bf16") for recipe in MIXED_PRECISION_RECIPES),
        ("hyspark-small", "fp16"),
        ("classify-small", "fp16"),
        ("ace-lora", "fp16"),
        # Most processors emulate float16, slowly.
        *(
            pytest.param(recipe, "fp16", marks=pytest.mark.slow)
            for recipe in ("segment", "segment-small", "byol", "sat-nano", "sat-knowledge")
        ),
    ],
)
def test_mixed_precision_stays_close_to_float32(data_for, tmp_path, recipe, precision, device):
    # Rounding decides which tokens a random hypergraph head selects, unless it takes them all.
    every_token = {"hypergraph": {"attended": 99, "neighbours": 99}} if recipe == "ace-lora" else {}

    def losses(name, **hardware):
        run = medloom.train(
            recipe,
            data_for(recipe),
            tmp_path / name,
            steps=2,
            set=TINY[recipe] | {"validation_cases": 1, "validate_every": 2} | every_token,
            **hardware,
        ).run
        return metrics_of(run)[-1]["loss"]

    mixed, full = losses("mixed", precision=precision, device=device), losses("plain")
    assert mixed == pytest.approx(full, rel=0.02)
    assert mixed != full


def test_pre_training_lowers_the_loss(phantoms, tmp_path):
    settings = TINY["hyspark-small"] | {"validate_every": 120}
    run = medloom.train("hyspark-small", phantoms, tmp_path, steps=120, set=settings).run
    losses = [line["loss"] for line in metrics_of(run)]
    assert np.mean(losses[-20:]) < 0.97 < losses[0]  # always predicting 0 scores 63/64


def test_pre_training_ignores_the_validation_split(phantoms, encoder, tmp_path):
    other = shutil.copytree(phantoms, tmp_path / "data")
    shutil.rmtree(other / "labelsTr")
    save(other / "imagesTr" / "case9_0000.nii.gz", np.random.default_rng(0).random((30, 30, 30)))
    run = medloom.train(
        "hyspark-small", other, tmp_path / "run", steps=4, set=TINY["hyspark-small"]
    ).run
    assert model_bytes(run) == model_bytes(encoder)


def test_gradient_accumulation_changes_nothing_but_batch_norm(phantoms, tmp_path, capsys):
    def train(recipe, micro):
        settings = TINY[recipe] | {"batch_size": 5, "micro_batch_size": micro, "precision": "fp64"}
        settings |= {"validate_every": 3, "validation_cases": 1}
        return weights_of(
            medloom.train(
                recipe, phantoms, tmp_path / f"{recipe}{micro}", steps=3, set=settings
            ).run
        )

    torch.testing.assert_close(train("segment-small", 2), train("segment-small", None))
    assert "batch norm" not in capsys.readouterr().err
    train("hyspark-small", 2)
    assert "batch norm sees only a micro-batch" in capsys.readouterr().err


def test_init_supplies_the_network_weights_and_spacing(encoder, tmp_path, capsys):
    data = write_data_set(tmp_path / "data", train=1, val=0)
    for path in data.rglob("*.nii.gz"):
        save(path, voxels_of(path), np.diag([2, 2, 2, 1]))

    run = medloom.train("segment-small", data, tmp_path / "run", init=encoder, set=NO_UPDATE).run

    config = config_of(run)
    assert (config["network"], config["encoder"]["widths"]) == ("hybrid", [4, 8, 12])
    assert config["preparation"]["modalities"]["mr"]["spacing_mm"] == [1, 1.5, 2.5]
    torch.testing.assert_close(encoder_of(run), encoder_of(encoder))
    assert "Loaded 100% of the encoder" in capsys.readouterr().err


def test_a_modality_that_init_never_saw_is_fitted_to_the_data(encoder, tmp_path):
    data = write_data_set(tmp_path / "data", train=2, val=0, modality="CT")
    run = medloom.train("segment-small", data, tmp_path / "run", init=encoder, set=NO_UPDATE).run
    [(modality, fitted)] = config_of(run)["preparation"]["modalities"].items()
    assert modality == "ct"
    assert fitted["intensity"]["mean"] == pytest.approx(300, abs=5)  # between the two boxes


def test_init_adapts_to_more_channels(encoder, tmp_path):
    data = write_data_set(tmp_path / "data", train=2, val=1, channels=2)
    run = medloom.train(
        "segment-small", data, tmp_path / "run", init=encoder, precision="fp32", set=NO_UPDATE
    ).run

    volume = torch.randn(1, 1, 8, 8, 8)
    adapted, before = medloom.load(run, device="cpu"), medloom.load(encoder, device="cpu")
    torch.testing.assert_close(
        adapted.network.encoder(volume.repeat(1, 2, 1, 1, 1)), before(volume), atol=1e-4, rtol=0
    )
    assert set(
        medloom.predict(run, data / "imagesTr" / "case1_0000.nii.gz", tmp_path / "masks").masks
    ) == {"case1"}
    with pytest.raises(medloom.UserError, match="1 channel, but 2 are needed"):
        medloom.predict(run, INPUTS / "nifti-skewed", tmp_path / "masks")


def test_a_frozen_encoder_is_unchanged_while_the_rest_trains(encoder, phantoms, tmp_path):
    def probe(steps):
        return medloom.train(
            "segment-small",
            phantoms,
            tmp_path / str(steps),
            init=encoder,
            steps=steps,
            set={"freeze": "encoder"},
        ).run

    short, long = probe(1), probe(3)
    torch.testing.assert_close(encoder_of(long), encoder_of(encoder), rtol=0, atol=0)
    assert model_bytes(short) != model_bytes(long)


def test_a_head_is_kept_only_for_the_same_labels(segmenter, phantoms, tmp_path):
    swapped = write_data_set(
        tmp_path / "data", train=2, val=0, labels={"right box": 1, "left box": 2}
    )
    for data, kept in ((phantoms, True), (swapped, False)):
        run = medloom.train(
            "segment-small", data, tmp_path / str(kept), init=segmenter, set=NO_UPDATE
        ).run
        same = {
            key: torch.allclose(value, weights_of(segmenter)[key])
            for key, value in weights_of(run).items()
        }
        assert all(
            is_same == (kept or not key.startswith("heads")) for key, is_same in same.items()
        )


def test_an_incompatible_init_is_refused(encoder, segmenter, phantoms, tmp_path):
    for recipe, init, settings, cause in [
        ("hyspark-small", segmenter, {"network": "hybrid"}, "network is hybrid, but unet there"),
        ("segment-small", encoder, {"network": "unet"}, "network is unet, but hybrid there"),
        ("segment-small", encoder, {"encoder.heads": 3}, "encoder.heads is 3, but 2 there"),
        ("segment-small", phantoms, {}, "holds no model"),
    ]:
        with pytest.raises(medloom.UserError, match=cause):
            medloom.train(recipe, phantoms, tmp_path / "run", init=init, set=settings)
    assert not (tmp_path / "run").exists()


def test_sources_merge_their_labels_by_name(tmp_path):
    left = write_data_set(tmp_path / "left", train=4, val=0, labels={"left box": 1})
    right = write_data_set(
        tmp_path / "right", train=4, val=0, labels={"right box": 1}, first_seed=20
    )
    both = write_data_set(tmp_path / "both", train=0, val=2, first_seed=40)

    settings = TINY["segment-small"] | {"validate_every": 150}
    run = medloom.train(
        "segment-small", [left, right], tmp_path / "run", steps=150, set=settings
    ).run

    assert json.loads((run / "model" / "config.json").read_text())["labels"] == {
        "1": "left box",
        "2": "right box",
    }
    # Each box is unlabelled in half the scans. Trained as background, it would be missed as often.
    assert medloom.evaluate(run, both).metrics["dice"] > 0.85


@pytest.mark.usefixtures("plots")
@pytest.mark.parametrize("recipe", ["hyspark-small", "segment-small"])
def test_a_single_slice_scan_trains(tmp_path, recipe):
    image = np.random.default_rng(0).random((24, 20, 1))
    save(tmp_path / "data/images/a.nii", image)
    save(tmp_path / "data/labels/a.nii", (image > 0.5).astype(np.uint8))
    assert (
        0 < medloom.train(recipe, tmp_path / "data", tmp_path / "run", steps=2).metrics["loss"] < 3
    )


def test_a_diverging_run_stops_with_finite_weights(phantoms, tmp_path):
    settings = TINY["hyspark-small"] | {"optimizer.lr": 1e12, "save_every": 1}
    with pytest.raises(medloom.RunStopped, match="not finite"):
        medloom.train("hyspark-small", phantoms, tmp_path, steps=20, set=settings)
    assert all(weight.isfinite().all() for weight in weights_of(tmp_path).values())


@pytest.mark.parametrize(
    "recipe", [pytest.param("hyspark-small", marks=pytest.mark.slow), "byol-small"]
)
def test_one_nan_loss_skips_its_update_and_many_stop_the_run(
    data_for, tmp_path, monkeypatch, capsys, recipe
):
    from medloom.engine.trainer import Trainer

    take_step, states = Trainer.take_step, []

    def step_with_nan(trainer, batches, step, steps):
        first = next(
            module for module in trainer.network.modules() if getattr(module, "in_channels", 0)
        )
        factor = torch.nan if step == 2 or step > 60 else 1
        with first.register_forward_hook(lambda _, __, output: output * factor):
            metrics = take_step(trainer, batches, step, steps)
        state = trainer.network.state_dict().items()
        # A target network still follows the online weights, which have not changed.
        weights = (
            tensor for key, tensor in state if not re.match(r"target\..*\.(weight|bias)", key)
        )
        states.append(
            torch.cat([tensor.flatten() for tensor in weights if tensor.is_floating_point()])
        )
        return metrics

    monkeypatch.setattr(Trainer, "take_step", step_with_nan)
    settings = TINY[recipe] | {"save_every": 31, "validate_every": 99}
    with pytest.raises(medloom.RunStopped, match=r"(?s)not finite at step 66.*case\d+"):
        medloom.train(recipe, data_for(recipe), tmp_path, steps=99, set=settings)

    assert "not finite at step 3, so that update is skipped" in capsys.readouterr().err
    assert states[1].equal(states[2]) and not states[2].equal(states[3])
    assert all(weight.isfinite().all() for weight in (states[-1], *weights_of(tmp_path).values()))


def test_the_report_distinguishes_scans_with_the_same_name(phantoms, tmp_path):
    for number, split in enumerate(("train", "val", "val")):
        for part, name in (("imagesTr", "t1"), ("labelsTr", "seg")):
            [source] = (phantoms / part).glob(f"case{number}[._]*")
            (folder := tmp_path / "data" / split / f"P{number}").mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.nii.gz").write_bytes(source.read_bytes())
    trained = medloom.train(
        "segment-small", tmp_path / "data", tmp_path / "run", steps=1, set=TINY["segment-small"]
    )
    assert all(f"P{number}/t1" in trained.report.read_text() for number in (1, 2))


def test_a_note_about_the_data_is_printed_once(phantoms, tmp_path, capsys):
    data = shutil.copytree(phantoms, tmp_path / "data")
    (data / "imagesTs").mkdir()
    shutil.copy(data / "imagesTr" / "case0_0000.nii.gz", data / "imagesTs" / "new_0000.nii.gz")
    medloom.train("segment-small", data, tmp_path / "run", set=TINY["segment-small"], dry_run=True)
    assert capsys.readouterr().err.count("Leaving out imagesTs") == 1
