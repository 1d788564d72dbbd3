"""SAT and its knowledge pre-training against the published code, using its checkpoint layout."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import medloom
from medloom.data.preprocessing.volumes import preprocess_volume
from medloom.data.settings import PreprocessingSettings
from medloom.data.text import Tokenizer
from medloom.engine.optimizers import lr_factor
from medloom.inference.settings import SlidingWindowSettings
from medloom.inference.sliding_window import window_weights
from medloom.io.hub import DownloadFailed
from medloom.io.volume import Volume
from medloom.methods import registry
from medloom.methods.sat import published
from medloom.methods.sat.knowledge.network import atlas_loss, region_means, text_loss
from medloom.methods.sat.loss import dice_and_bce, level_weights, loss_terms, patch_terms
from medloom.methods.sat.network import position_table
from medloom.methods.sat.published import NETWORK_RENAMES, TEXT_RENAMES
from medloom.methods.sat.text_encoder import marked_tokenizer
from medloom.networks.weights import rename_key
from medloom.tasks.prompted_segmentation.probabilities import PromptedPredictor
from medloom.training.request import Request

import weights
from support import checkpoints, distances
from support.masks import mask_scores
from support.plain_sat import PlainSat

SAT, KNOWLEDGE = (Path(__file__).parent / "parity" / name for name in ("sat", "sat-knowledge"))
PIPELINE, TRAIN = (dict(np.load(SAT / f"{name}.npz")) for name in ("pipeline", "nano_train"))
QUERIES = weights.tensor("sat/queries", (6, 768)) * math.sqrt(768)
TARGETS = torch.from_numpy(np.unpackbits(TRAIN["target_bits"]).reshape(2, 3, 64, 64, 32) > 0)
REAL = torch.from_numpy(TRAIN["query_mask"] > 0)


def assert_matches(vector, tolerance=1e-4, **actual):
    errors = {name: distances.error(vector, name, value) for name, value in actual.items()}
    assert max(errors.values()) < tolerance, errors


def gradients_of(network, published_keys, renames):
    parameters = dict(network.named_parameters())
    return {str(key): parameters[rename_key(str(key), renames)].grad for key in published_keys}


def mismatched_gradients(vector, gradients, tolerance, convolutions):
    return {
        key: error
        for key, error in distances.gradient_errors(vector, gradients).items()
        if not error < (1e-2 if convolutions in key else tolerance)
    }


def imported(folder, states, recipe):
    """Returns the recipe's network, with the weights and sizes that `import` reads."""
    checkpoints.write_mpnet(folder, checkpoints.MPNET)
    with pytest.MonkeyPatch.context() as patch:  # avoids writing gigabytes to disk
        patch.setattr(published, "read_torch_file", lambda path, mapped: states[path.name])
        info, state, _ = published.read_checkpoint([*states, str(folder)])
    config = Request.read(recipe, {"text_encoder": info.settings["text_encoder"]}).config()
    stored = config.kept_with_model.model_validate(info.settings)
    assert (info.recipe, stored.unet, stored.modalities) == (recipe, config.unet, config.modalities)
    assert getattr(stored, "decoder", None) == getattr(config, "decoder", None)
    settings = config.model_dump(mode="json", include={*config.kept_with_model.model_fields})
    network = registry.method(info.method).training.network_for(
        info.model_copy(update={"settings": settings})
    )
    network.load_state_dict(state, assign=True)
    return network.eval()


def sat(folder, manifest, recipe):
    files = {"network": manifest, "text": "manifest_text.json"}
    states = {
        name: {"model_state_dict": weights.state_dict(SAT / file)} for name, file in files.items()
    }
    return imported(folder, states, recipe)


def unet_parameter_count(network):
    parts = ("text_encoder", "text_projection", "modalities")
    return sum(
        parameter.numel()
        for key, parameter in network.named_parameters()
        if not key.startswith(parts)
    )


def check_inference(network, name, shape):
    vector, image = np.load(SAT / f"{name}.npz"), weights.sample_input(f"sat/{name}", shape)
    image, activations = image.to(next(network.parameters())), {}
    network.token_projection.register_forward_hook(
        lambda _, __, out: activations.update(tokens=out)
    )
    with torch.no_grad():  # large enough for the low-memory code paths
        [(masks, features)] = network.vectors_and_features(image, QUERIES[None].to(image))
    assert_matches(
        vector,
        tokens=activations["tokens"].flatten(1, 3),
        position=position_table(activations["tokens"].shape[1:4], 768, image),
        decoder0=features,
        logits0=torch.einsum("bnc,bcxyz->bnxyz", masks, features),
    )


def targets_for(image):
    return TARGETS[..., *map(slice, image.shape[2:])].to(image.device)


def training_pass(network, image, queries):
    """Returns the loss, and each level's Dice and cross-entropy terms and logits."""
    parts, logits = [], {}
    for level, (masks, features) in enumerate(network.vectors_and_features(image, queries, 4)):
        logits[f"logits{level}"] = torch.einsum("bnc,bcxyz->bnxyz", masks, features)
        targets = targets_for(image)[..., :: 2**level, :: 2**level, :: 2**level]
        per_sample = [
            dice_and_bce(patch_terms([(masks[b, REAL[b]], features[b])], targets[b, REAL[b]]))
            for b in (0, 1)
        ]
        parts.append(torch.cat(per_sample, dim=1).mean(1))
    loss = torch.stack(parts).sum(1) @ image.new_tensor(level_weights(4))
    return {"loss": loss, "dice_bce": torch.stack(parts), **logits}


def check_training_pass(network, image):
    activations, queries = {}, QUERIES.view(2, 3, 768).to(image.device, copy=True).requires_grad_()
    hooked = {f"encoder{n}": level for n, level in enumerate(network.encoder.levels)}
    hooked |= {f"decoder{n}": level for n, level in enumerate(network.decoder.levels)}
    hooked |= {"layer0": network.query_decoder.layers[0], "decoded": network.query_decoder}
    hooked |= {"tokens": network.token_projection, "mask_embedding": network.mask_heads[0]}
    for name, module in hooked.items():
        module.register_forward_hook(lambda _, __, out, name=name: activations.update({name: out}))
    outputs = training_pass(network, image, queries)
    [queries_grad] = torch.autograd.grad(outputs["loss"], queries)

    activations["tokens"] = activations["tokens"].flatten(1, 3)
    assert_matches(TRAIN, **activations, **outputs, queries_grad=queries_grad)


def plain_in_float64(state, device):
    """Returns the reference implementation, and its tensors under their published keys."""
    state = {key: value.to(device, torch.float64).requires_grad_() for key, value in state.items()}
    return PlainSat(state), state


def check_against_plain(network, state, queries, patch_size=(64, 64, 32)):
    """Asserts that the loss and gradients match the reference's, and returns the reference's.

    Both run in float64. Some voxels lie within float32's rounding of a LeakyReLU's kink, so there
    the processor decides which slope they get.
    """
    device = next(network.parameters()).device
    image = weights.sample_input("sat/image", (2, 1, *patch_size)).to(device, torch.float64)
    queries, (plain, state) = queries.to(image), plain_in_float64(state, device)
    expected = plain.loss(image, queries, targets_for(image), REAL.to(device))
    expected.backward()
    loss = training_pass(network.double().requires_grad_(), image, queries)["loss"]
    loss.backward()

    gradients = {str(key): state[str(key)].grad for key in TRAIN["grad.keys"]}
    assert loss.item() == pytest.approx(expected.item(), rel=1e-10)
    actual = gradients_of(network, gradients, NETWORK_RENAMES)
    torch.testing.assert_close(actual, gradients, rtol=1e-8, atol=1e-12)
    return expected, gradients


def imported_narrow(folder, *files):
    mpnet = checkpoints.write_mpnet(folder / "mpnet")
    model = medloom.import_checkpoint("sat", [*files, mpnet], folder / "model")
    states = [torch.load(file)["model_state_dict"] for file in files]
    return medloom.load(model, device="cpu", precision="fp64").network, *states


def test_a_narrow_nano_matches_the_reference_loss_and_gradients(tmp_path):
    files = checkpoints.write_sat(tmp_path / "network.pth", tmp_path / "text.pth")
    network, state, _ = imported_narrow(tmp_path, *files)
    check_against_plain(
        network, state, weights.tensor("sat/queries", (2, 3, 48)) * 12, (64, 32, 32)
    )


def test_a_narrow_text_encoder_matches_transformers(tmp_path):
    from transformers import AutoConfig, AutoModel

    files = checkpoints.write_sat(tmp_path / "network.pth", tmp_path / "text.pth")
    network, _, state = imported_narrow(tmp_path, *files)
    plain, _ = plain_in_float64(state, "cpu")
    mpnet = AutoModel.from_config(AutoConfig.for_model(**checkpoints.NARROW_MPNET)).double().eval()
    mpnet.load_state_dict({key: plain.w[f"text_tower.biolord.{key}"] for key in mpnet.state_dict()})
    ids, modality = torch.from_numpy(np.load(SAT / "text.npz")["input_ids"]), torch.arange(6) % 4

    real = (ids > 0)[..., None]
    pooled = (mpnet(ids, ids > 0)[0] * real).sum(1) / real.sum(1)
    hidden = F.gelu(F.linear(pooled, *plain.layer("projection_layer.0")))
    projected = F.linear(hidden, *plain.layer("projection_layer.2"))
    expected = projected + plain.w["modality_embed.weight"][modality]
    torch.testing.assert_close(network.queries(network.pooled(ids), modality), expected)


@pytest.mark.slow
@pytest.mark.on_device
def test_nano_and_its_text_encoder_match_the_published_outputs(tmp_path, device):
    network = sat(tmp_path, "manifest.json", "sat-nano").to(device)
    assert (
        unet_parameter_count(network) == 110_277_568 - 6 * 2 * 768
    )  # minus the unused norm layers

    text = np.load(SAT / "text.npz")
    with torch.no_grad():
        pooled = network.pooled(torch.from_numpy(text["input_ids"]))
        assert_matches(
            text,
            pooled=pooled,
            queries=network.queries(pooled.view(2, 3, -1), torch.tensor([[0], [3]]).to(device)),
        )

    check_training_pass(network, weights.sample_input("sat/image", (2, 1, 64, 64, 32)).to(device))
    check_inference(network, "nano_infer", (1, 1, 96, 64, 64))


@pytest.mark.slow
@pytest.mark.on_device
def test_nano_and_the_reference_match_the_published_gradients(tmp_path, device):
    network = sat(tmp_path, "manifest.json", "sat-nano").to(device)
    state = weights.state_dict(SAT / "manifest.json")
    loss, gradients = check_against_plain(network, state, QUERIES.view(2, 3, 768))
    assert_matches(TRAIN, loss=loss)
    assert not mismatched_gradients(TRAIN, gradients, 1e-4, "backbone")


@pytest.mark.slow
def test_pro_matches_the_published_outputs(tmp_path):
    network = sat(tmp_path, "manifest_pro.json", "sat-pro")
    assert unet_parameter_count(network) == 477_087_360 - 6 * 2 * 768
    check_inference(network, "pro_infer", (1, 1, 64, 32, 64))


def term_indices(terms):
    return torch.from_numpy(np.unique(terms, return_inverse=True)[1])


def masks_of(boxes):
    masks = torch.zeros(2, len(boxes), 64, 64, 32)
    for number, (image, *box) in enumerate(boxes):
        masks[image, number, *map(slice, box[:3], box[3:])] = 1
    return masks


def test_a_narrow_atlas_tower_matches_the_reference_embeddings_and_gradients(tmp_path):
    network, state = imported_narrow(tmp_path, checkpoints.write_knowledge(tmp_path / "step.pth"))
    plain, state = plain_in_float64(state, "cpu")
    vector = np.load(KNOWLEDGE / "atlas.npz")
    images = weights.sample_input("sat-knowledge/image", (2, 1, 64, 64, 32)).double()
    masks = masks_of(vector["boxes"])

    actual, expected = network.requires_grad_()(images, masks), plain.regions(images, masks)
    ((actual + expected) * weights.tensor("direction", actual.shape)).sum().backward()

    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)
    gradients = {str(key): state[key].grad for key in vector["grad.keys"] if "atlas_tower" in key}
    torch.testing.assert_close(
        gradients_of(network, gradients, TEXT_RENAMES), gradients, rtol=1e-8, atol=1e-12
    )


def test_the_knowledge_logits_and_losses_match_the_published_ones(tmp_path):
    network, _ = imported_narrow(tmp_path, checkpoints.write_knowledge(tmp_path / "step.pth"))
    text, atlas = (np.load(KNOWLEDGE / f"{name}.npz") for name in ("text", "atlas"))

    def stored_tensor(vector, name):
        return torch.from_numpy(vector[name]).view(*vector[f"{name}.shape"])

    assert_matches(
        text, loss_pooled=text_loss(stored_tensor(text, "logits"), term_indices(text["terms"]))
    )
    logits = network.logits(stored_tensor(atlas, "atlas"), stored_tensor(atlas, "text"))
    assert_matches(atlas, logits=logits, loss=atlas_loss(logits, term_indices(atlas["terms"])))


@pytest.mark.slow
@pytest.mark.on_device
def test_both_knowledge_stages_match_the_published_outputs(tmp_path, device):
    state = weights.state_dict(KNOWLEDGE / "manifest.json")
    state["module.temperature"] = torch.tensor(math.log(1 / 0.07))
    network = imported(tmp_path, {"step.pth": {"model_state_dict": state}}, "sat-knowledge")
    network.to(device)

    def trained():
        return {key for key, parameter in network.named_parameters() if parameter.grad is not None}

    def gradients(vector):
        return gradients_of(network, vector["grad.keys"], TEXT_RENAMES)

    vector = np.load(KNOWLEDGE / "text.npz")
    pooled = torch.cat(
        [network.pooled(torch.from_numpy(vector[key])) for key in ("term_ids", "text_ids")]
    )
    projected = network.text_projection(pooled)
    logits = [network.logits(*embeddings.chunk(2)) for embeddings in (pooled, projected)]
    losses = [
        text_loss(pair_logits, term_indices(vector["terms"]).to(device)) for pair_logits in logits
    ]
    sum(losses).backward()
    assert_matches(vector, pooled=pooled, projected=projected, logits=logits[0])
    assert_matches(vector, loss_pooled=losses[0], loss_projected=losses[1])
    assert not mismatched_gradients(vector, gradients(vector), 1e-3, "atlas_tower")
    assert trained() == {rename_key(str(key), TEXT_RENAMES) for key in vector["grad.keys"]}

    network.zero_grad()
    vector = np.load(KNOWLEDGE / "atlas.npz")
    masks, image_indices = masks_of(vector["boxes"]).to(device), vector["boxes"][:, 0]
    images = weights.sample_input("sat-knowledge/image", (2, 1, 64, 64, 32))
    levels = network.encoder(images.to(device))
    roi = region_means(levels, masks)[image_indices, range(5)]
    atlas, modality = (
        network.token_projection(roi),
        torch.from_numpy(vector["modality"][image_indices]),
    )
    text = network.queries(
        network.pooled(torch.from_numpy(vector["term_ids"])), modality.to(device)
    )
    loss = atlas_loss(
        logits := network.logits(atlas, text), term_indices(vector["terms"]).to(device)
    )
    loss.backward()
    assert_matches(
        vector, stage0=levels[0], stage2=levels[2], stage5=levels[5], roi=roi, atlas=atlas
    )
    assert_matches(vector, text=F.normalize(text), logits=logits, loss=loss)
    assert not mismatched_gradients(vector, gradients(vector), 1e-3, "atlas_tower.encoder")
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
def test_scans_are_preprocessed_as_published(name, modality):
    scan, box = np.full((1, 60, 50, 40), -1000, np.float32), np.s_[0, 7:52, 4:45, 5:33]
    scan[box] = 500 * weights.sample_input("sat/scan", (1, 1, 60, 50, 40))[0].numpy()[box]
    settings = PreprocessingSettings(
        modalities={modality: {"spacing_mm": (1, 1, 3), "intensity": "clipped"}}
    )
    reoriented = Volume(scan, PIPELINE["affine"]).reoriented(name[-3:].upper())
    preprocessed = preprocess_volume(reoriented, [modality], settings, Path("scan.nii"))
    assert_matches(PIPELINE, **{name: torch.from_numpy(preprocessed.voxels[0])})


def test_windows_are_placed_and_blended_as_published():
    def stand_in(windows, queries, levels):
        ramps = torch.linspace(-2, 2, 288)[:, None, None] + torch.linspace(1, -1, 96)
        return [(queries, windows + ramps)]

    size, volume = (288, 288, 96), weights.sample_input("sat/volume", (1, 1, 330, 150, 110))[0]
    predictor = PromptedPredictor(
        SimpleNamespace(vectors_and_features=stand_in, fused_levels=1),
        size,
        SlidingWindowSettings(),
    )
    [stitched] = predictor.probabilities(volume.numpy(), torch.ones(1, 1, 1))
    assert_matches(PIPELINE, stitched=torch.from_numpy(stitched))
    for axis, (side, window) in enumerate(zip(volume.shape[1:], size, strict=True)):
        assert {*window_weights(side, window, 0.5, torch.zeros(()), fixed_stride=True)} == {
            *PIPELINE["windows"][:, 2 * axis]
        }


def test_the_loss_position_encodings_and_metrics_match_the_published_ones():
    loss, logits = 0, []
    for level, weight in enumerate(level_weights(4)):
        targets = TARGETS[..., :: 2**level, :: 2**level, :: 2**level]
        level_logits = weights.sample_input(f"sat/logits{level}", targets.shape) + 3 * targets - 2
        logits.append(level_logits.requires_grad_())
        loss += (
            weight
            * dice_and_bce(loss_terms(level_logits[REAL].flatten(1), targets[REAL].flatten(1)))
            .sum(0)
            .mean()
        )
    loss.backward()
    assert_matches(PIPELINE, loss=loss, logits0_grad=logits[0].grad, logits3_grad=logits[3].grad)
    assert_matches(PIPELINE, position_9x9x3=position_table((9, 9, 3), 768, loss))
    assert_matches(PIPELINE, position_3x2x4_100=position_table((3, 2, 4), 100, loss))

    truth, predicted = np.unpackbits(PIPELINE["metric_bits"]).reshape(2, 40, 40, 16) > 0
    scores = mask_scores(predicted, truth, (1, 1, 3), 1)
    assert [scores["dice"], scores["nsd"]] == pytest.approx(PIPELINE["dice_nsd"], rel=1e-4)


def test_the_learning_rate_schedule_matches_the_published_one():
    stages = [{"length": 10, "warmup": 0.3}, {"length": 6, "warmup": 1 / 3, "peak": 0.5}]
    config = Request.read("sat-nano", {"schedule.stages": stages}).config()
    learning_rates = [
        config.optimizer.lr * lr_factor(config.schedule, step, 16) for step in range(16)
    ]
    assert learning_rates == pytest.approx(PIPELINE["lr"], rel=1e-9)
