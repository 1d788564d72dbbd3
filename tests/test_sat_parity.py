"""SAT and its knowledge pre-training against the published code, from files in its layout."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from medloom.data.preprocessing.volumes import preprocess_volume
from medloom.data.settings import PreprocessingSettings
from medloom.data.text import Tokenizer
from medloom.engine.schedules import lr_factor
from medloom.inference.settings import SlidingWindowSettings
from medloom.inference.sliding_window import window_weights
from medloom.io.hub import DownloadFailed
from medloom.io.volume import Volume
from medloom.methods import registry
from medloom.methods.sat import published
from medloom.methods.sat.knowledge.network import atlas_loss, region_means, text_loss
from medloom.methods.sat.network import dice_and_bce, level_weights, mask_losses, position_table
from medloom.methods.sat.published import NETWORK_RENAMES, TEXT_RENAMES
from medloom.methods.sat.text_encoder import marked_tokenizer
from medloom.networks.weights import rename_key
from medloom.tasks.prompted_segmentation.probabilities import PromptedPredictor
from medloom.tasks.segmentation.metrics import mask_scores
from medloom.training.request import Request

import weights
from support import distances
from support.plain_sat import PlainSat
from support.terms import write_vocabulary

SAT, KNOWLEDGE = (Path(__file__).parent / "parity" / name for name in ("sat", "sat-knowledge"))
PIPELINE, TRAIN = (dict(np.load(SAT / f"{name}.npz")) for name in ("pipeline", "nano_train"))
QUERIES = weights.tensor("sat/queries", (6, 768)) * math.sqrt(768)
TARGETS = torch.from_numpy(np.unpackbits(TRAIN["target_bits"]).reshape(2, 3, 64, 64, 32) > 0)
REAL = torch.from_numpy(TRAIN["query_mask"] > 0)
MPNET = {"model_type": "mpnet", "vocab_size": 30527, "max_position_embeddings": 514}
MPNET |= {"layer_norm_eps": 1e-5}


def close(vector, tolerance=1e-4, **found):
    errors = {name: distances.error(vector, name, value) for name, value in found.items()}
    assert max(errors.values()) < tolerance, errors


def gradients_off(vector, network, renames, tolerance, convolutions):
    own = dict(network.named_parameters())
    found = {str(key): own[rename_key(str(key), renames)].grad for key in vector["grad.keys"]}
    return {
        key: error
        for key, error in distances.gradient_errors(vector, found).items()
        if not error < (1e-2 if convolutions in key else tolerance)
    }


def imported(folder, states, recipe):
    """The recipe's own network, with the weights and the sizes that `import` reads."""
    (folder / "config.json").write_text(json.dumps(MPNET))
    write_vocabulary(folder)
    with pytest.MonkeyPatch.context() as patch:  # gigabytes need not go through the disk
        patch.setattr(published, "read_torch_file", lambda path, mapped: states[path.name])
        info, state, _ = published.read_checkpoint([*states, str(folder)])
    config = Request.read(recipe, {"text_encoder": info.settings["text_encoder"]}).config()
    read = config.kept_with_model.model_validate(info.settings)
    assert (info.recipe, read.unet, read.modalities) == (recipe, config.unet, config.modalities)
    assert getattr(read, "decoder", None) == getattr(config, "decoder", None)
    settings = config.model_dump(mode="json", include={*config.kept_with_model.model_fields})
    network = registry.method(info.method).training.network_for(
        info.model_copy(update={"settings": settings})
    )
    network.load_state_dict(state, assign=True)
    return network.eval()


def sat(folder, manifest, recipe):
    files = {"network": manifest, "text": "manifest_text.json"}
    states = {
        name: {"model_state_dict": weights.state_dict(SAT / own)} for name, own in files.items()
    }
    return imported(folder, states, recipe)


def unet_weights(network):
    parts = ("text_encoder", "text_projection", "modalities")
    return sum(own.numel() for key, own in network.named_parameters() if not key.startswith(parts))


def check_inference(network, name, shape):
    vector, image = np.load(SAT / f"{name}.npz"), weights.sample_input(f"sat/{name}", shape)
    image, seen = image.to(next(network.parameters())), {}
    network.token_projection.register_forward_hook(lambda _, __, out: seen.update(tokens=out))
    with torch.no_grad():  # large enough for the paths that spare memory
        [(masks, features)] = network.vectors_and_features(image, QUERIES[None].to(image))
    close(
        vector,
        tokens=seen["tokens"].flatten(1, 3),
        position=position_table(seen["tokens"].shape[1:4], 768, image),
        decoder0=features,
        logits0=torch.einsum("bnc,bcxyz->bnxyz", masks, features),
    )


def check_training_pass(network, image):
    network.zero_grad()
    device = image.device
    seen, queries = {}, QUERIES.view(2, 3, 768).to(device, copy=True).requires_grad_()
    watched = {f"encoder{n}": own for n, own in enumerate(network.encoder.levels)}
    watched |= {f"decoder{n}": own for n, own in enumerate(network.decoder.levels)}
    watched |= {"layer0": network.query_decoder.layers[0], "decoded": network.query_decoder}
    watched |= {"tokens": network.token_projection, "mask_embedding": network.mask_heads[0]}
    for name, module in watched.items():
        module.register_forward_hook(lambda _, __, out, name=name: seen.update({name: out}))
    parts = []
    for level, (masks, features) in enumerate(network.vectors_and_features(image, queries, 4)):
        seen[f"logits{level}"] = torch.einsum("bnc,bcxyz->bnxyz", masks, features)
        targets = TARGETS[..., :: 2**level, :: 2**level, :: 2**level]
        targets = targets.to(device)
        each = [mask_losses(masks[b, REAL[b]], features[b], targets[b, REAL[b]]) for b in (0, 1)]
        parts.append(torch.cat(each, dim=1).mean(1))
    loss = torch.stack(parts).sum(1) @ torch.tensor(level_weights(4), device=device)
    loss.backward()

    seen["tokens"] = seen["tokens"].flatten(1, 3)
    close(TRAIN, **seen, dice_bce=torch.stack(parts), loss=loss, queries_grad=queries.grad)


@pytest.mark.on_device
def test_nano_and_its_text_encoder_give_the_published_numbers(tmp_path, device):
    network = sat(tmp_path, "manifest.json", "sat-nano").to(device)
    assert unet_weights(network) == 110_277_568 - 6 * 2 * 768  # less the norms that are never used

    text = np.load(SAT / "text.npz")
    with torch.no_grad():
        pooled = network.pooled(torch.from_numpy(text["input_ids"]))
        close(
            text,
            pooled=pooled,
            queries=network.queries(pooled.view(2, 3, -1), torch.tensor([[0], [3]]).to(device)),
        )

    # One voxel of this input lies within rounding of a LeakyReLU's kink. On the side that the
    # vector did not take, two gradients are 1.3e-2 off, so the input's last bit may be changed.
    image = weights.sample_input("sat/image", (2, 1, 64, 64, 32))
    for attempt in range(8):
        noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(attempt))
        check_training_pass(network, (image * (1 + 1e-7 * noise * bool(attempt))).to(device))
        if not (off := gradients_off(TRAIN, network, NETWORK_RENAMES, 1e-4, "backbone")):
            break
    assert not off
    check_inference(network, "nano_infer", (1, 1, 96, 64, 64))


def test_the_plain_version_gives_the_published_loss():
    plain = PlainSat(weights.state_dict(SAT / "manifest.json"))
    image = weights.sample_input("sat/image", (2, 1, 64, 64, 32))
    close(TRAIN, loss=plain.loss(image, QUERIES.view(2, 3, 768), TARGETS, REAL))


def test_pro_gives_the_published_numbers(tmp_path):
    network = sat(tmp_path, "manifest_pro.json", "sat-pro")
    assert unet_weights(network) == 477_087_360 - 6 * 2 * 768
    check_inference(network, "pro_infer", (1, 1, 64, 32, 64))


@pytest.mark.on_device
def test_both_knowledge_stages_give_the_published_numbers(tmp_path, device):
    state = weights.state_dict(KNOWLEDGE / "manifest.json")
    state["module.temperature"] = torch.tensor(math.log(1 / 0.07))
    network = imported(tmp_path, {"step.pth": {"model_state_dict": state}}, "sat-knowledge")
    network.to(device)

    def trained():
        return {key for key, own in network.named_parameters() if own.grad is not None}

    def numbers(terms):
        return torch.from_numpy(np.unique(terms, return_inverse=True)[1]).to(device)

    vector = np.load(KNOWLEDGE / "text.npz")
    pooled = torch.cat(
        [network.pooled(torch.from_numpy(vector[own])) for own in ("term_ids", "text_ids")]
    )
    projected = network.text_projection(pooled)
    logits = [network.logits(*own.chunk(2)) for own in (pooled, projected)]
    losses = [text_loss(own, numbers(vector["terms"])) for own in logits]
    sum(losses).backward()
    close(vector, pooled=pooled, projected=projected, logits=logits[0])
    close(vector, loss_pooled=losses[0], loss_projected=losses[1])
    assert not gradients_off(vector, network, TEXT_RENAMES, 1e-3, "atlas_tower")
    assert trained() == {rename_key(str(key), TEXT_RENAMES) for key in vector["grad.keys"]}

    network.zero_grad()
    vector = np.load(KNOWLEDGE / "atlas.npz")
    masks, owners = torch.zeros(2, 5, 64, 64, 32, device=device), vector["boxes"][:, 0]
    for number, (image, *box) in enumerate(vector["boxes"]):
        masks[image, number, *map(slice, box[:3], box[3:])] = 1
    images = weights.sample_input("sat-knowledge/image", (2, 1, 64, 64, 32))
    levels = network.encoder(images.to(device))
    roi = region_means(levels, masks)[owners, range(5)]
    atlas, modality = network.token_projection(roi), torch.from_numpy(vector["modality"][owners])
    text = network.queries(
        network.pooled(torch.from_numpy(vector["term_ids"])), modality.to(device)
    )
    loss = atlas_loss(logits := network.logits(atlas, text), numbers(vector["terms"]))
    loss.backward()
    close(vector, stage0=levels[0], stage2=levels[2], stage5=levels[5], roi=roi, atlas=atlas)
    close(vector, text=F.normalize(text), logits=logits, loss=loss)
    assert not gradients_off(vector, network, TEXT_RENAMES, 1e-3, "atlas_tower.encoder")
    assert trained() == {rename_key(str(key), TEXT_RENAMES) for key in vector["grad.keys"]}


def test_terms_get_the_published_tokens():
    try:
        tokenizer = marked_tokenizer(published.MPNET)
    except DownloadFailed:
        pytest.skip("MPNet's vocabulary cannot be downloaded here")
    vector = np.load(SAT / "text.npz")
    expected = vector["input_ids"]
    assert np.array_equal(Tokenizer(tokenizer, 27, 0)(vector["texts"].tolist()), expected)
    assert Tokenizer(tokenizer, 5, 0)([str(vector["texts"][4])]).tolist() == [
        [*expected[4, :4], 106]
    ]


@pytest.mark.parametrize(
    ("name", "modality"), [("ct_ras", "ct"), ("mri_ras", "mr"), ("mri_asr", "mr")]
)
def test_scans_are_prepared_as_published(name, modality):
    scan, box = np.full((1, 60, 50, 40), -1000, np.float32), np.s_[0, 7:52, 4:45, 5:33]
    scan[box] = 500 * weights.sample_input("sat/scan", (1, 1, 60, 50, 40))[0].numpy()[box]
    settings = PreprocessingSettings(
        modalities={modality: {"spacing_mm": (1, 1, 3), "intensity": "clipped"}}
    )
    turned = Volume(scan, PIPELINE["affine"]).reoriented(name[-3:].upper())
    prepared = preprocess_volume(turned, [modality], settings, Path("scan.nii"))
    close(PIPELINE, **{name: torch.from_numpy(prepared.voxels[0])})


def test_windows_are_placed_and_blended_as_published():
    def stand_in(windows, queries):
        ramps = torch.linspace(-2, 2, 288)[:, None, None] + torch.linspace(1, -1, 96)
        return [(queries, windows + ramps)]

    size, volume = (288, 288, 96), weights.sample_input("sat/volume", (1, 1, 330, 150, 110))[0]
    predictor = PromptedPredictor(
        SimpleNamespace(vectors_and_features=stand_in), size, SlidingWindowSettings()
    )
    [stitched] = predictor.probabilities(volume.numpy(), torch.ones(1, 1, 1))
    close(PIPELINE, stitched=torch.from_numpy(stitched))
    for axis, (side, window) in enumerate(zip(volume.shape[1:], size, strict=True)):
        assert {*window_weights(side, window, 0.5, torch.zeros(()), fixed_stride=True)} == {
            *PIPELINE["windows"][:, 2 * axis]
        }


def test_the_loss_the_positions_and_the_scores_are_the_published_ones():
    loss, logits = 0, []
    for level, weight in enumerate(level_weights(4)):
        targets = TARGETS[..., :: 2**level, :: 2**level, :: 2**level]
        own = weights.sample_input(f"sat/logits{level}", targets.shape) + 3 * targets - 2
        logits.append(own.requires_grad_())
        loss += weight * dice_and_bce(own[REAL].flatten(1), targets[REAL].flatten(1)).sum(0).mean()
    loss.backward()
    close(PIPELINE, loss=loss, logits0_grad=logits[0].grad, logits3_grad=logits[3].grad)
    close(PIPELINE, position_9x9x3=position_table((9, 9, 3), 768, loss))
    close(PIPELINE, position_3x2x4_100=position_table((3, 2, 4), 100, loss))

    truth, found = np.unpackbits(PIPELINE["metric_bits"]).reshape(2, 40, 40, 16) > 0
    scores = mask_scores(found, truth, (1, 1, 3), 1)
    assert [scores["dice"], scores["nsd"]] == pytest.approx(PIPELINE["dice_nsd"], rel=1e-4)


def test_the_schedule_is_the_published_one():
    stages = [{"length": 10, "warmup": 0.3}, {"length": 6, "warmup": 1 / 3, "peak": 0.5}]
    config = Request.read("sat-nano", {"schedule.stages": stages}).config()
    rates = [config.optimizer.lr * lr_factor(config.schedule, step, 16) for step in range(16)]
    assert rates == pytest.approx(PIPELINE["lr"], rel=1e-9)
