"""The options of the published ACE-LoRA script: LoRA's position, top-k, one head, a fixed scale."""

import numpy as np
import pytest
import torch
from torch import nn

import medloom
from medloom.data.settings import ViewSettings
from medloom.engine.hardware import Hardware
from medloom.engine.trainer import Trainer
from medloom.io.model_folder import ModelFolder
from medloom.methods.ace_lora import published
from medloom.methods.base import load_network

import weights
from support import plain_ace
from support.commands import weights_of
from support.phantoms import TINY
from support.reports import (
    BASES,
    PARITY,
    base_weights,
    read_rows,
    write_adapter,
    write_reports,
    write_rows,
)
from support.runs import training_of

BASE_SCALE = 20
IMAGES = weights.sample_input("variants", (2, 3, 64, 64))
IDS = (torch.arange(64).view(2, 32) * 7 % 199 + 1) * (torch.arange(32) < torch.tensor([[9], [20]]))

pytestmark = pytest.mark.usefixtures("reports")


def imported(folder, change):
    """Imports the tiny adapter, after `change` has edited its weights and its metadata."""
    content = torch.load(path := write_adapter(folder / "adapter.pt"))
    change(content["weights"], content["metadata"])
    torch.save(content, path)
    model = medloom.import_checkpoint("ace-lora", [path, BASES / "clip"], folder / "model")
    return load_network(ModelFolder.open(model)).eval()


def assert_matches(network, adapter, plain_class=plain_ace.PlainAce):
    plain = plain_class(base_weights("tiny-manifest.json"), adapter, heads=4, masks_pads=False)
    torch.testing.assert_close(network(IMAGES), plain.image(IMAGES), atol=1e-4, rtol=0)
    torch.testing.assert_close(network.embed_texts(IDS), plain.text(IDS), atol=1e-4, rtol=0)


@pytest.fixture
def adapter():
    return weights.state_dict(PARITY / "tiny-adapter-manifest.json")


def test_topk_sets_both_counts_of_the_hypergraph(tmp_path, adapter, monkeypatch):
    def change(_, metadata):
        metadata["topk"] = 3
        del metadata["k_nearest"]

    monkeypatch.setattr(plain_ace, "K", 3)
    assert_matches(imported(tmp_path, change), adapter)


class AttendsByLogits(plain_ace.PlainAce):
    def attend(self, x, qkv, layer, real=None):
        return super().attend(x, qkv, layer, real)[0], super().attend(x, qkv, layer)[1]


@pytest.mark.parametrize(
    ("blocks", "plain_class"), [((1, 2), plain_ace.PlainAce), ((0, 1), AttendsByLogits)]
)
def test_lora_at_a_position_goes_to_those_blocks(
    tmp_path, adapter, monkeypatch, blocks, plain_class
):
    monkeypatch.setitem(published.POSITIONS, "mid", blocks)  # the tiny towers have three blocks
    kept = [f"layer_{first + block}" for first in (0, 3) for block in blocks]

    def change(tensors, metadata):
        layers = {f"layer_{n}": tensors.pop(f"layer_{n}") for n in range(6)}
        tensors |= {f"layer_{n}": layers[name] for n, name in enumerate(kept)}
        metadata["position"] = "mid"

    for key, weight in adapter.items():
        if key.startswith("layer_") and key.partition(".")[0] not in kept:
            weight.zero_()
    assert_matches(imported(tmp_path, change), adapter, plain_class)


@pytest.mark.parametrize(("updates", "towers"), [(0, "image"), (20, "both")])
def test_a_head_that_was_never_trained_is_left_out(tmp_path, updates, towers):
    def change(tensors, _):
        torch.manual_seed(0)
        for name in ("text_edge_adapter", "text_node_adapter"):
            head = nn.ModuleDict({"down": nn.Linear(32, 16), "up": nn.Linear(16, 32)})
            for layer in head.values():
                nn.init.kaiming_normal_(layer.weight)
            optimizer = torch.optim.AdamW(head.parameters(), 1e-3)
            for _ in range(updates):
                optimizer.zero_grad()
                head.up(head.down(torch.ones(32))).square().sum().backward()
                optimizer.step()
            tensors[name] = head.state_dict()

    imported(tmp_path, change)
    assert ModelFolder.open(tmp_path / "model").info.settings["hypergraph"]["towers"] == towers


def test_an_adapter_without_a_logit_scale_gets_that_of_its_base(tmp_path):
    network = imported(tmp_path, lambda tensors, _: tensors.pop("logit_scale"))
    assert network.scale.item() == pytest.approx(BASE_SCALE)


def test_training_with_chosen_blocks_and_a_fixed_scale(reports, tmp_path):
    settings = TINY["ace-lora"] | {"steps": 2, "train_scale": False, "schedule.warmup": 0}
    settings |= {"lora.image_blocks": [0, 2], "lora.text_blocks": [1]}
    trained = weights_of(medloom.train("ace-lora", reports, tmp_path / "a", set=settings).run)

    adapted = {".".join(key.split(".")[:3]) for key in trained if ".updates." in key}
    assert adapted == {"encoder.blocks.0", "encoder.blocks.2", "text_encoder.blocks.1"}
    assert trained["scale"].item() == pytest.approx(BASE_SCALE)
    with pytest.raises(medloom.UserError, match="only the blocks 0 to 2"):
        medloom.train("ace-lora", reports, tmp_path / "b", set=settings | {"lora.text_blocks": [3]})


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("ace-lora-small", {"lora.image_blocks": 1}),
        ("ace-lora", {"lora.image_blocks": 2, "freeze": "encoder"}),
    ],
)
def test_cached_tokens_give_the_embeddings_of_their_images(reports, recipe, options):
    settings = TINY[recipe] | options | {"cached_views": 1, "views": ViewSettings().tree()}
    training = training_of(recipe, reports, settings)
    hardware = Hardware(torch.device("cpu"), "fp32")
    network = Trainer(training, training.config, hardware).network.eval()

    def embedded():
        samples = [training.sample(case, np.random.default_rng(0)) for case in range(4)]
        batch = training.batch_of(samples, hardware)
        return "image" in batch, training.embed(network, batch)["image"]

    has_images, expected = embedded()
    training.prepare(hardware, None)
    training.fill_cache()
    still_has_images, actual = embedded()
    assert has_images and not still_has_images
    torch.testing.assert_close(actual, expected)


def test_a_dry_run_checks_the_outside_sets(reports, tmp_path):
    settings = TINY["ace-lora-small"] | {"outside_sets.other": str(tmp_path / "absent.csv")}
    with pytest.raises(medloom.UserError, match=r"absent\.csv"):
        medloom.train("ace-lora-small", reports, steps=2, set=settings, dry_run=True)


def test_an_outside_set_gets_the_score_that_evaluate_gives_it(reports, tmp_path):
    other = write_reports(tmp_path / "other")
    rows = read_rows(other)
    write_rows(other, [{k: row[k] for k in row if k not in ("text", "split")} for row in rows])
    settings = TINY["ace-lora-small"] | {"outside_sets.other": str(other), "postprocessing": "none"}
    result = medloom.train("ace-lora-small", reports, tmp_path / "run", steps=2, set=settings)

    scores = medloom.evaluate(result.run, other, split="all", device="cpu", precision="fp32")
    [(metric, expected), *_] = scores.metrics.items()
    assert result.metrics[f"val_other/{metric}"] == pytest.approx(expected)
    # The second table shows the same images, which is a leak.
    assert any("scans of other" in warning for warning in result.warnings)


def test_a_finding_that_no_scored_case_has_is_named(reports, tmp_path):
    rows = [
        {"image": reports.parent / row["image"], "text": row["text"], "split": row["split"]}
        | {"cyst": n % 2, "scar": int(row["split"] == "train" and n % 3 == 0)}
        for n, row in enumerate(read_rows(reports))
    ]
    table = write_rows(tmp_path / "table.csv", rows)
    run = medloom.train(
        "ace-lora-small", table, tmp_path / "a", steps=1, set=TINY["ace-lora-small"]
    )
    result = medloom.evaluate(run.run, table)
    assert [*result.labels] == ["cyst"]
    assert "no scored case has scar, so the scores leave that out." in result.warnings
