"""The variants of SAT's paper: UNET-H's wider decoder, and BERT or MedCPT as the text encoder."""

import pytest
import torch

import medloom
from medloom.io.model_folder import ModelFolder
from medloom.methods.base import load_network

import weights
from support.checkpoints import narrow_state_dict
from support.commands import weights_of
from support.phantoms import TINY
from support.plain_sat import PlainSat
from support.terms import write_base


def test_a_wider_decoder_with_a_class_token_encoder_matches_the_plain_version(phantoms, tmp_path):
    bert = write_base(tmp_path / "bert")
    modalities = weights.tensor("modalities", (4, 16))
    text = bert.state_dict(prefix="module.model.") | {"module.modality_embed.weight": modalities}
    widening = {"0.weight": (48, 16), "0.bias": (48,), "2.weight": (48, 48), "2.bias": (48,)}
    state = narrow_state_dict("sat/manifest.json")
    state |= {f"module.query_proj.{k}": weights.tensor(k, shape) for k, shape in widening.items()}
    files = [tmp_path / "text.pth", tmp_path / "network.pth"]
    for path, tensors in zip(files, (text, state), strict=True):
        torch.save({"model_state_dict": tensors}, path)

    with pytest.raises(medloom.UserError, match="does not hold the vocabulary"):
        medloom.import_checkpoint("sat", files, tmp_path / "model")
    model = medloom.import_checkpoint(
        "sat", [*files, tmp_path / "bert"], tmp_path / "model", set={"text.length": 12}
    )
    network, plain = load_network(ModelFolder.open(model)).eval(), PlainSat(state)

    ids = torch.tensor([[2, 7, 9, 3], [2, 8, 3, 0]])
    image = weights.sample_input("variants", (1, 1, 64, 32, 32))
    with torch.no_grad():
        queries = network.queries(network.pooled(ids), torch.tensor([1]))[None]
        [(vectors, _)] = network.vectors_and_features(image, queries)
        prompts = (bert(ids, ids > 0).last_hidden_state[:, 0] + modalities[1])[None]
        decoded = plain.ask(plain.mlp("query_proj", prompts), plain.encode(image))
    torch.testing.assert_close(vectors, plain.mlp("mask_embed_proj", decoded), atol=1e-4, rtol=0)

    # A run that starts from this model reads its prompts in the same way.
    settings = {key: TINY["sat-nano"][key] for key in ("device", "text.length", "batch_size")}
    settings |= {"crop": [64, 32, 32], "steps": 1}
    plan = medloom.train("sat-nano", phantoms, init=model, set=settings, dry_run=True)
    assert plan.settings["text"]["pooling"] == "class-token"
    assert plan.parameters == sum(weight.numel() for weight in network.parameters())


def test_init_with_other_sizes_keeps_what_fits_and_lists_the_rest(
    phantoms, term_base, tmp_path, capsys
):
    settings = TINY["sat-small"] | {"steps": 1, "validation_cases": 1}
    first = medloom.train("sat-small", phantoms, tmp_path / "a", set=settings).run
    settings |= {"base": None, "seed": 1, "optimizer.lr": 1e-30, "decoder.mlp_width": 24}
    second = medloom.train("sat-small", phantoms, tmp_path / "b", init=first, set=settings).run

    before, after = weights_of(first), weights_of(second)
    kept = [key for key in after if after[key].shape == before[key].shape]
    assert len(after) - len(kept) == 3  # two matrices, and the first one's bias
    assert all(torch.allclose(after[key], before[key]) for key in kept if "text_proj" not in key)
    assert "sizes differ: 3 tensors of query_decoder." in capsys.readouterr().err
