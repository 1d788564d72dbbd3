"""ACE-LoRA training: the trainable parameters, the choice of negatives and the base model."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import medloom
from medloom.engine.hardware import Hardware
from medloom.engine.method import ContrastiveObjective, Method
from medloom.engine.settings import TrainSettings
from medloom.engine.trainer import Trainer
from medloom.io.model_folder import ModelFolder

from support.commands import metrics_of, model_bytes, run, weights_of
from support.encoders import serve_as_hub
from support.phantoms import TINY, flags
from support.reports import (
    BASES,
    base_weights,
    read_rows,
    write_adapter,
    write_open_clip,
    write_rows,
)


def train(data, out, recipe="ace-lora", **settings):
    return medloom.train(recipe, data, out, set=TINY[recipe] | {"steps": 2} | settings).run


def checkpoint_of(folder):
    return torch.load(max((folder / "checkpoints").iterdir()))


@pytest.fixture(scope="module")
def adapted(reports, tmp_path_factory):
    return train(reports, tmp_path_factory.mktemp("adapted"), steps=3)


def test_training_updates_every_adapter_tensor_and_no_base_weight(reports, adapted, tmp_path):
    no_update = {"optimizer.lr": 1e-30, "optimizer.weight_decay": 0}
    before, after = weights_of(train(reports, tmp_path / "still", **no_update)), weights_of(adapted)
    base = ModelFolder.open(
        medloom.import_checkpoint("open-clip", BASES / "clip", tmp_path / "base")
    )
    frozen = {key: weight for key, weight in base.weights().items() if key != "scale"}

    torch.testing.assert_close({key: after[key] for key in frozen}, frozen, rtol=0, atol=0)
    updated = {key for key in after if not torch.allclose(after[key], before[key], 0, 1e-5)}
    assert updated == after.keys() - frozen.keys() == checkpoint_of(adapted)["network"].keys()
    first_down_values = [
        weight.flatten()[0].item() for key, weight in before.items() if key.endswith(".down")
    ]
    assert len(set(first_down_values)) == 18


def test_the_model_folder_contains_no_report_text(adapted):
    model_content = b"".join(path.read_bytes() for path in (adapted / "model").iterdir()).lower()
    assert not any(
        text in model_content for text in (b"zebedee", b"lung is clear", bytes(BASES).lower())
    )


@pytest.mark.parametrize("settings", [{}, {"data.columns.text": "diagnosis"}])
def test_free_text_in_a_label_column_stays_out_of_the_model(reports, tmp_path, settings):
    rows = [row | {"diagnosis": f"cyst of Zebedee{n}"} for n, row in enumerate(read_rows(reports))]
    folder = train(write_rows(tmp_path / "table.csv", rows), tmp_path / "run", steps=1, **settings)
    assert not any(b"Zebedee" in path.read_bytes() for path in (folder / "model").iterdir())


@pytest.mark.parametrize(
    ("settings", "absent", "present"),
    [
        ({"lora.towers": "none"}, "updates", "text_head"),
        ({"lora.towers": "image"}, "self.query.updates", "qkv.updates"),
        ({"hypergraph.towers": "none"}, "_head", "updates"),
        ({"lora.projections": ["v", "o"], "lora.image_blocks": 1}, "1.attn.proj", "2.attn.proj"),
    ],
)
def test_each_component_can_be_disabled(reports, tmp_path, settings, absent, present):
    trained = " ".join(checkpoint_of(train(reports, tmp_path, steps=1, **settings))["network"])
    assert absent not in trained
    assert present in trained


def test_the_printed_small_recipe_accepts_all_three_ablations(reports, tmp_path):
    printed = tmp_path / "printed.yaml"
    printed.write_text(medloom.recipes("ace-lora-small"))
    ablations = {"lora.towers": "none", "hypergraph.towers": "none", "label_guided": False}
    trained = checkpoint_of(
        medloom.train(
            printed, reports, tmp_path / "run", steps=1, set=TINY["ace-lora-small"] | ablations
        ).run
    )["network"]
    assert {key.partition(".")[0] for key in trained} == {
        "image_projection",
        "text_projection",
        "scale",
    }


def test_without_labels_the_loss_is_plain_infonce(reports, adapted, tmp_path, capsys):
    rows = [{key: row[key] for key in ("image", "text", "split")} for row in read_rows(reports)]
    plain = train(write_rows(tmp_path / "plain.csv", rows), tmp_path / "plain", steps=1)
    assert "plain InfoNCE" in capsys.readouterr().err
    unguided = train(reports, tmp_path / "off", steps=1, label_guided=False)

    losses = [metrics_of(folder)[0]["loss"] for folder in (plain, unguided, adapted)]
    assert losses[0] == losses[1] > losses[2]
    result = medloom.evaluate(plain, tmp_path / "plain.csv", out=tmp_path / "scores")
    assert result.task == "retrieval"
    assert result.metrics["recall_at_1"] == pytest.approx(metrics_of(plain)[0]["val_recall_at_1"])
    with pytest.raises(medloom.UserError, match="--prompt"):
        medloom.predict(plain, rows[0]["image"], tmp_path / "labels")


@pytest.mark.parametrize(
    ("recipe", "variants"),
    [
        ("ace-lora", [{"micro_batch_size": 3}, {"devices": 2, "micro_batch_size": 3}]),
        ("ace-lora-small", [{"micro_batch_size": 3}, {"devices": 2}]),
    ],
)
def test_multiple_processes_and_gradient_accumulation_give_the_same_gradient(
    in_two_processes, reports, tmp_path, recipe, variants
):
    def gradient(name, devices=1, **settings):
        one_sgd_step = {
            "optimizer.name": "sgd",
            "optimizer.weight_decay": 0,
            "dropout": 0,
            "steps": 1,
        }
        call = partial(
            medloom.train, recipe, reports, tmp_path / name, set=common | one_sgd_step | settings
        )
        folder = (in_two_processes([call])[0] if devices == 2 else call()).run
        # After one step, SGD's momentum is the gradient.
        state = checkpoint_of(folder)["optimizer"]["state"].values()
        return metrics_of(folder)[0], [entry["momentum_buffer"] for entry in state]

    common = {"device": "cpu", "precision": "fp32", "batch_size": 12}
    if recipe == "ace-lora":  # start from a nonzero LoRA B, so that A has a gradient too
        files = [write_adapter(tmp_path / "adapter.pt"), BASES / "clip"]
        common["init"] = str(medloom.import_checkpoint("ace-lora", files, tmp_path / "start"))
    else:
        common = TINY[recipe] | common
    expected_metrics, expected_gradients = gradient("one")
    for number, settings in enumerate(variants):
        metrics, gradients = gradient(str(number), **settings)
        assert metrics == pytest.approx(expected_metrics, rel=1e-4)
        for actual, expected in zip(gradients, expected_gradients, strict=True):
            assert (actual - expected).norm() <= 1e-4 * expected.norm()


class DropoutMethod(Method, ContrastiveObjective):
    """The loss is linear in a single weight of 1, so that weight's gradient equals the loss."""

    def build_network(self):
        return nn.Sequential(nn.PReLU(init=1), nn.Dropout(0.5))

    def sample(self, case, rng):
        raise NotImplementedError

    def embed(self, network, batch):
        return {"x": network(batch["x"])}

    def losses(self, network, batch):
        return {"loss": -batch["x"].sum()}


def test_both_passes_over_a_micro_batch_use_the_same_dropout_mask():
    settings = TrainSettings(steps=1, batch_size=30)
    trainer = Trainer(DropoutMethod(), settings, Hardware(torch.device("cpu"), "fp64"))
    metrics = trainer.update([{"x": x} for x in (-torch.rand(30, 4)).chunk(3)], 0, 1)
    assert metrics["grad_norm"] == pytest.approx(metrics["loss"])


@pytest.mark.parametrize("recipe", ["ace-lora", "ace-lora-small"])
def test_an_interrupted_run_resumes_bit_for_bit(reports, tmp_path, monkeypatch, recipe):
    settings = {"steps": 7, "save_every": 2, "micro_batch_size": 4, "dropout": 0.1}
    uninterrupted, take_step = (
        train(reports, tmp_path / "twin", recipe, **settings),
        Trainer.take_step,
    )

    def crashing(trainer, batches, step, steps):
        if step == 5:
            raise MemoryError
        return take_step(trainer, batches, step, steps)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Trainer, "take_step", crashing)
        train(reports, tmp_path / "run", recipe, **settings)
    resumed = medloom.train(tmp_path / "run" / "config.yaml").run
    assert model_bytes(resumed) == model_bytes(uninterrupted)
    assert metrics_of(resumed) == metrics_of(uninterrupted)


def test_a_run_resumes_only_with_the_same_base_and_reports(reports, adapted, tmp_path):
    folder = shutil.copytree(adapted, tmp_path / "run")
    (folder / "report.html").unlink()
    rows = read_rows(reports)
    rows[0]["text"] += " There is a scar."
    with pytest.raises(medloom.UserError, match="other training data"):
        train(write_rows(tmp_path / "other.csv", rows), folder, steps=3)

    other = write_open_clip(tmp_path / "other", state=base_weights("tiny-manifest.json"))
    with pytest.raises(medloom.UserError, match="another base"):
        train(reports, folder, steps=3, base=str(other))
    inputs = (folder / "inputs.json").rename(tmp_path / "inputs.json")
    with pytest.raises(medloom.UserError, match="different frozen weights"):
        train(reports, folder, steps=3, base=str(other))

    inputs.replace(folder / "inputs.json")
    moved = shutil.copytree(BASES / "clip", tmp_path / "moved")
    assert model_bytes(train(reports, folder, steps=3, base=str(moved))) == model_bytes(adapted)


def test_empty_and_long_reports_are_counted(reports, tmp_path, capsys):
    rows = read_rows(reports)
    for row, text in zip(rows, ["", " ", "N/A", ".", "cyst " * 40, "mole " * 40_000], strict=False):
        row["text"] = text
    train(write_rows(tmp_path / "table.csv", rows), tmp_path / "run", steps=1)
    message = capsys.readouterr().err
    assert "Leaving out 4 scans without a report" in message
    assert message.count("are truncated") == 1
    assert "2 of 32 reports are longer than 32 tokens" in message


def test_a_classifier_starts_from_the_adapted_tower(reports, adapted, tmp_path):
    settings = {"device": "cpu", "precision": "fp32", "freeze": "encoder", "batch_size": 4}
    probe = medloom.train("classify-small", reports, tmp_path, init=adapted, steps=1, set=settings)
    images = torch.randn(2, 3, 64, 64)
    actual, expected = (
        medloom.load(folder, precision="fp32").network.encoder(images)
        for folder in (probe.run, adapted)
    )
    np.testing.assert_allclose(actual.detach(), expected.detach(), atol=1e-6)


def narrow_projection(state):
    return {
        key: weight[:16] if key == "visual.head.proj.weight" else weight
        for key, weight in state.items()
    }


@pytest.mark.parametrize(
    ("adapter", "base", "message"),
    [
        ({"manifest": "adapter-manifest.json"}, {}, "24 layers, but the base has 3 text blocks"),
        ({"r": 8}, {}, "updates.q.down is [4, 64], not [8, 64]"),
        ({"position": "odd"}, {}, "position 'odd'"),
        ({"position": "up"}, {}, "has only the blocks 0 to 2"),
        (
            {},
            {"state": narrow_projection},
            "image_projection.layers.0.weight is [16, 64], not [32, 64]",
        ),
        ({}, {"image": {"timm_pool": "avg"}}, "timm_pool 'avg'"),
        ({}, {"image": {"timm_model_name": None}}, "no timm_model_name"),
        ({}, {"image": {"timm_model_name": "resnet18", "timm_model_kwargs": {}}}, "class token"),
        ({}, {"text": {"hf_pooler_type": "mean_pooler"}}, "hf_pooler_type 'mean_pooler'"),
    ],
)
def test_an_incompatible_base_is_refused_with_the_cause(tmp_path, capsys, adapter, base, message):
    if "state" in base:
        base = {"state": base["state"](base_weights("tiny-manifest.json"))}
    files = write_adapter(tmp_path / "a.pt", **adapter), write_open_clip(tmp_path / "b", **base)
    outcome = run(capsys, "import", "ace-lora", *files, "--out", tmp_path / "model")
    assert outcome.status == 2
    assert message in outcome.err
    assert not (tmp_path / "model").exists()


def test_every_way_to_specify_a_base_gives_the_same_model(reports, tmp_path, monkeypatch):
    folder, adapter = BASES / "clip", write_adapter(tmp_path / "adapter.pt")
    serve_as_hub(monkeypatch, {"a/b": folder})
    bare = medloom.import_checkpoint("open-clip", "a/b", tmp_path / "bare")
    base_specs = [[folder], [bare], ["a/b"], sorted(folder.glob("open_clip*"))]
    models = [
        medloom.import_checkpoint("ace-lora", [adapter, *spec], tmp_path / str(number))
        for number, spec in enumerate(base_specs)
    ]
    assert [ModelFolder.open(model).info.bases for model in models] == [(), ("a/b",), ("a/b",), ()]
    assert len({ModelFolder.open(model).digest() for model in models}) == 1
    assert (
        json.loads((models[0] / "config.json").read_text())["settings"]["images"]["fit"] == "crop"
    )
    assert (models[0] / "tokenizer.json").read_text() == (models[1] / "tokenizer.json").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base": "./no/such/folder"}, "is not a folder"),
        ({"base": str(BASES / "bert")}, "has no open_clip_config.json. Give a medloom model"),
        ({"images.size": 30}, "multiple of the 8-pixel patch"),
        ({"text.length": 100}, "at most 64"),
        ({"text.templates": "[no place]"}, "text.templates"),
        ({"batch_size": 1}, "--batch-size 2"),
        ({"data.findings": "[cyst]", "data.train_cases": 1}, "no case has a negative"),
        ({"data.columns.text": "txt"}, "Did you mean text?"),
    ],
)
def test_invalid_settings_exit_2_with_the_cause(reports, tmp_path, capsys, settings, message):
    args = flags(TINY["ace-lora"] | settings)
    outcome = run(capsys, "train", "ace-lora", "--data", reports, "--out", tmp_path, *args)
    assert outcome.status == 2
    assert message in outcome.err


def test_images_without_reports_and_models_without_text_are_refused(
    reports, pictures, image_encoder, tmp_path
):
    with pytest.raises(medloom.UserError, match="no image has a report"):
        train(pictures, tmp_path / "a")
    with pytest.raises(medloom.UserError, match="needs a text tower"):
        medloom.train("ace-lora", reports, tmp_path / "b", init=image_encoder)
    with pytest.raises(medloom.UserError, match="has no text encoder"):
        medloom.load(image_encoder).embed(text="cyst")
