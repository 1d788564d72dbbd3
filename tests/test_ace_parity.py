"""ACE-LoRA parity with the published code, open_clip, transformers and a plain implementation."""

import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import medloom
from medloom.data.cases import Case, Source
from medloom.engine.optimizers import lr_factor
from medloom.io.model_folder import ModelFolder
from medloom.methods.ace_lora import heads as hypergraph
from medloom.methods.ace_lora.method import AceTraining, label_groups, load_base
from medloom.methods.ace_lora.network import label_guided_loss, shared_findings_loss
from medloom.methods.ace_lora.paired_base import paired_base
from medloom.methods.ace_lora.published import adapter_key
from medloom.methods.ace_lora.settings import PairedBase
from medloom.training.request import Request

import weights
from support import distances
from support.pictures import picture, save_picture
from support.plain_ace import PlainAce
from support.reports import (
    PARITY,
    TINY_VIT,
    base_weights,
    write_adapter,
    write_open_clip,
    write_transformer,
)

RELEASED = Path(__file__).parents[2] / "shared" / "parity" / "ace-lora" / "ACE_LoRA.pt"


def network_of(model, device="cpu"):
    """Loads the network without merging its LoRA weights."""
    folder = ModelFolder.open(model)
    with torch.device("meta"):
        network = AceTraining.network_for(folder.info)
    state = {key: weight.to(device) for key, weight in folder.weights().items()}
    network.load_state_dict(state, assign=True)
    return network.eval()


def imported(folder, without=(), **settings):
    files = [
        write_adapter(folder / "adapter.pt", without=without),
        write_open_clip(folder / "base"),
    ]
    return medloom.import_checkpoint("ace-lora", files, folder / "model", set=settings)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def unpadded(tmp_path_factory):
    return network_of(imported(tmp_path_factory.mktemp("unpadded"), published_faults=False))


def inputs_of(vector, size):
    images = [weights.sample_input(str(name), (1, 3, size, size)) for name in vector["image_names"]]
    return torch.cat(images), torch.from_numpy(vector["input_ids"]).long()


def groups_of(labels):
    source = Source(Path(), classes=tuple(map(str, range(labels.shape[1]))), multi_label=True)
    rows = [
        {str(n): int(value) for n, value in enumerate(np.nan_to_num(row)) if value}
        for row in labels
    ]
    return torch.tensor(
        label_groups([Case(source, (), (), "", "", class_labels=row) for row in rows])
    )


def loss_of(network, vector, size):
    images, ids = inputs_of(vector, size)
    images, groups = (
        tensor.to(network.scale.device) for tensor in (images, groups_of(vector["labels"]))
    )
    logits = network.scale * network(images) @ network.embed_texts(ids).T
    return label_guided_loss(logits, groups) / len(ids), logits


def check_vector(network, name, size):
    vector, outputs, top_k = np.load(PARITY / f"{name}.npz"), {}, []
    stages = {
        "image.block0": network.encoder.blocks[0],
        "image.hidden": network.encoder.norm,
        "text.embeddings": network.text_encoder.embeddings,
        "text.block0": network.text_encoder.blocks[0].output,
        "text.hidden": network.text_encoder.blocks[-1].output,
    }
    for stage, layer in stages.items():
        layer.register_forward_hook(lambda _, __, out, key=stage: outputs.update({key: out}))
    for tower in ("image", "text"):

        def record(_, inputs, output, tower=tower):
            head_outputs = {"tokens": inputs[0], "scores": inputs[1][:, 1:], "output": output}
            head_outputs["embedding"] = F.normalize(output)
            outputs.update({f"{tower}.{key}": value for key, value in head_outputs.items()})

        network.get_submodule(f"{tower}_head").register_forward_hook(record)
    softmax_top_k = hypergraph.softmax_top_k
    with pytest.MonkeyPatch.context() as patch, torch.set_grad_enabled("grad.keys" in vector):
        patch.setattr(
            hypergraph,
            "softmax_top_k",
            lambda *args: top_k.append(softmax_top_k(*args)) or top_k[-1],
        )
        outputs["loss"], outputs["logits"] = loss_of(network, vector, size)

    for stage, value in outputs.items():
        assert (
            distances.error(vector, stage, value.reshape(tuple(vector[f"{stage}.shape"]))) < 1e-4
        ), stage
    selection_keys = ("image.chosen", "image.neighbours", "text.chosen", "text.neighbours")
    for key, (_, indices) in zip(selection_keys, top_k, strict=True):
        np.testing.assert_array_equal(np.sort(indices.cpu()), np.sort(vector[key]))
    if "grad.keys" in vector:
        outputs["loss"].backward()
        gradients_by_name = {
            key: weight.grad for key, weight in network.named_parameters() if weight.requires_grad
        }
        blocks = range(len(network.text_encoder.blocks))
        gradients = {
            str(key): gradients_by_name.pop(adapter_key(str(key), blocks, blocks))
            for key in vector["grad.keys"]
        }
        assert not gradients_by_name
        assert max(distances.gradient_errors(vector, gradients).values()) < 1e-3
    if "prompt_ids" in vector:
        with torch.no_grad():
            prompts = torch.from_numpy(vector["prompt_ids"]).long()
            classes = torch.stack([network.embed_class(ids) for ids in prompts])
            probabilities = (network.scale * outputs["image.embedding"] @ classes.T).softmax(1)
        assert distances.error(vector, "class_embeddings", classes) < 1e-4
        assert distances.error(vector, "probabilities", probabilities) < 1e-4


@pytest.mark.on_device
def test_the_tiny_model_matches_the_reference_vector(tiny, device):
    check_vector(network_of(tiny, device), "tiny", 64)


@pytest.mark.parametrize(
    ("variant", "without"),
    [("vision_only", "text_"), ("text_only", "img_"), ("lora_only", ("text_", "img_"))],
)
def test_a_tower_without_a_head_gives_the_published_loss(tmp_path, variant, without):
    vector = np.load(PARITY / "tiny.npz")
    loss, _ = loss_of(network_of(imported(tmp_path, without)), vector, 64)
    assert distances.error(vector, f"loss.{variant}", loss) < 1e-4


def test_masked_padding_gives_the_embedding_of_the_unpadded_text(unpadded):
    vector = np.load(PARITY / "tiny.npz")
    actual = unpadded.embed_texts(inputs_of(vector, 64)[1])
    assert distances.error(vector, "text.embedding_unpadded", actual) < 1e-4


@given(st.lists(st.integers(2, 32), min_size=1, max_size=4), st.integers(0, 99))
def test_texts_of_any_length_match_the_plain_implementation(unpadded, lengths, seed):
    adapter = weights.state_dict(PARITY / "tiny-adapter-manifest.json")
    plain = PlainAce(base_weights("tiny-manifest.json"), adapter, heads=4, masks_pads=True)
    ids = torch.randint(1, 200, (len(lengths), 32), generator=torch.Generator().manual_seed(seed))
    ids *= torch.arange(32) < torch.tensor(lengths)[:, None]
    torch.testing.assert_close(unpadded.embed_texts(ids), plain.text(ids), atol=1e-4, rtol=0)


def test_the_plain_implementation_gives_the_published_loss():
    vector, adapter = (
        np.load(PARITY / "tiny.npz"),
        weights.state_dict(PARITY / "tiny-adapter-manifest.json"),
    )
    plain = PlainAce(base_weights("tiny-manifest.json"), adapter | {"logit_scale": 20}, 4, False)
    loss = plain.loss(*inputs_of(vector, 64), torch.from_numpy(vector["labels"]))
    assert distances.error(vector, "loss", loss) < 1e-4


def test_merging_lora_weights_changes_no_output(tiny):
    unmerged, merged = network_of(tiny), medloom.load(tiny, device="cpu", precision="fp32").network
    images, ids = inputs_of(np.load(PARITY / "tiny.npz"), 64)
    assert not any("updates" in key for key in merged.state_dict())
    torch.testing.assert_close(merged(images), unmerged(images), atol=1e-5, rtol=0)
    torch.testing.assert_close(
        merged.embed_texts(ids), unmerged.embed_texts(ids), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("case", ["none", "distinct", "groups", "overlap", "uncertain", "same"])
def test_the_loss_and_its_gradients_match_the_reference(case):
    vector = np.load(PARITY / "loss.npz")
    image, text, scale = (
        torch.tensor(vector[key], requires_grad=True) for key in ("image", "text", "logit_scale")
    )
    groups = torch.arange(8) if case == "none" else groups_of(vector[f"{case}.labels"])
    loss = label_guided_loss(scale * image @ text.T, groups) / 8
    loss.backward()
    actual = {
        "loss": loss,
        "grad_image": image.grad,
        "grad_text": text.grad,
        "grad_scale": scale.grad,
    }
    for key, value in actual.items():
        np.testing.assert_allclose(value.detach(), vector[f"{case}.{key}"], atol=1e-5, rtol=0)


def test_the_shared_findings_loss_matches_a_hand_calculation():
    # The first two share a label, so their targets are 2/3 and 1/3; the third has no labels.
    logits = torch.tensor([[4.0, 2, 2], [2, 4, 2], [2, 2, 4]]).log()
    loss = shared_findings_loss(logits, torch.tensor([[1.0], [1], [0]]), weight=1)
    assert loss.item() == pytest.approx(2 * (2 / 3 * np.log(2) + 1 / 3 * np.log(4)) + np.log(2))


def test_the_lr_schedule_matches_the_published_one():
    schedule, epoch = Request.read("ace-lora", {}).config().schedule, 7
    steps = np.arange(40 * epoch)
    cosine_decay = (1 + np.cos(np.pi * (steps - epoch) / (39 * epoch))) / 2
    actual = [lr_factor(schedule, step, len(steps)) for step in steps.tolist()]
    assert actual == pytest.approx(np.where(steps < epoch, steps / epoch, cosine_decay))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_open_clip(tmp_path_factory.mktemp("full") / "base", tiny=False)


@pytest.mark.slow
@pytest.mark.on_device
def test_the_full_size_model_matches_the_reference_vector(base, tmp_path, device):
    adapter = write_adapter(tmp_path / "adapter.pt", "adapter-manifest.json")
    model = medloom.import_checkpoint("ace-lora", [base, adapter], tmp_path / "model")
    network = network_of(model, device)
    assert sum(weight.numel() for weight in network.parameters() if weight.requires_grad) == 969_217
    check_vector(network, "train", 224)


@pytest.mark.parametrize("size", ["narrow", pytest.param("full", marks=pytest.mark.slow)])
def test_the_imported_base_matches_open_clip(request, monkeypatch, tmp_path, size):
    import open_clip

    if size == "full":
        base = shutil.copytree(request.getfixturevalue("base"), tmp_path / "base")
    else:
        base = write_open_clip(tmp_path / "base")
    config = json.loads((base / "open_clip_config.json").read_text())
    model = medloom.import_checkpoint("open-clip", base, tmp_path / "bare")
    if size == "full":
        (base / "config.json").write_text('{"model_type": "bert"}')
    else:  # open_clip's config cannot change a ViT's sizes
        del config["model_cfg"]["vision_cfg"]["timm_model_kwargs"]
        narrow = partial(timm.create_model, img_size=64, **TINY_VIT)
        monkeypatch.setattr("open_clip.timm_model.timm", SimpleNamespace(create_model=narrow))
    # open_clip would fetch BERT's config by name, so point it at a local copy.
    config["model_cfg"]["text_cfg"] |= {"hf_model_name": str(base), "hf_tokenizer_name": str(base)}
    (base / "open_clip_config.json").write_text(json.dumps(config))
    reference, _, transform = open_clip.create_model_and_transforms(f"local-dir:{base}")
    image = save_picture(tmp_path / "wide.png", picture(0))
    texts = ["There is a  small cyst &amp;amp; a scar.", "No ﬁnding"]
    with torch.no_grad():
        tokens = open_clip.get_tokenizer(f"local-dir:{base}")(texts)
        image_emb, text_embs, scale = reference.eval()(transform(Image.open(image))[None], tokens)
    loaded = medloom.load(model, device="cpu", precision="fp32")
    np.testing.assert_allclose(loaded.embed([image]), image_emb, atol=1e-5)
    np.testing.assert_allclose(loaded.embed(text=texts), text_embs, atol=1e-5)
    probabilities = loaded.predict(image, prompt=[f"a={texts[0]}", f"b={texts[1]}"])
    assert [*probabilities.values()] == pytest.approx(
        (scale * image_emb @ text_embs.T).softmax(1)[0], abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.skipif(not RELEASED.exists(), reason="the released adapter is not part of the project")
def test_the_released_adapter_matches_the_reference_vector(base, tmp_path):
    model = medloom.import_checkpoint("ace-lora", [RELEASED, base], tmp_path / "model")
    network = medloom.load(model, device="cpu", precision="fp32").network
    check_vector(network, "released", 224)


@pytest.mark.parametrize("kind", ["dinov2", "vit"])
def test_paired_towers_match_transformers(tmp_path, kind):
    vit, bert = (write_transformer(tmp_path / name, name) for name in (kind, "bert"))
    base = paired_base(PairedBase(image=str(tmp_path / kind), text=str(tmp_path / "bert")))
    settings = base.info.settings | {"images": {"size": 24}}
    network = AceTraining.network_for(base.info.model_copy(update={"settings": settings})).eval()
    load_base(network, base)

    images, ids = (
        weights.sample_input("pair", (2, 3, 24, 24)),
        torch.tensor([[2, 9, 7, 3], [2, 3, 0, 0]]),
    )
    expected = vit(images, **({"interpolate_pos_encoding": True} if kind == "vit" else {}))[0]
    torch.testing.assert_close(
        network.encoder.forward_features(images), expected, atol=1e-4, rtol=0
    )
    states, _ = network.text_encoder(ids, ids > 0)
    torch.testing.assert_close(states[ids > 0], bert(ids, ids > 0)[0][ids > 0], atol=1e-5, rtol=0)
