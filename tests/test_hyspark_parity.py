"""HySparK parity with the published implementation, on checkpoints loaded through `import`."""

import statistics
from pathlib import Path

import numpy as np
import pytest
import torch

import medloom
from medloom.engine.hardware import Hardware
from medloom.engine.method import Method
from medloom.engine.settings import TrainSettings
from medloom.engine.trainer import Trainer
from medloom.io.model_folder import ModelFolder
from medloom.methods.hyspark import published
from medloom.methods.hyspark.network import HySparK, squared_error
from medloom.methods.loading import load_model
from medloom.methods.segment.loss import cross_entropy_and_dice
from medloom.networks.encoders.hybrid import VisiblePatches, position_table, to_voxels
from medloom.networks.settings import HybridEncoderSettings
from medloom.networks.weights import rename_key

import weights
from support import distances
from support.dense_hyspark import DenseHySparK

PARITY = Path(__file__).parent / "parity" / "hyspark"


@pytest.fixture
def imported(tmp_path, monkeypatch, device):
    def network(manifest, precision="fp32", wrap=lambda state: state):
        # The tiny vectors were made with 2 heads, which no file records.
        monkeypatch.setattr(published, "HEADS", 2 if "tiny" in manifest else 12)
        torch.save(wrap(weights.state_dict(PARITY / manifest)), tmp_path / "published.pth")
        folder = medloom.import_checkpoint(
            "hyspark", tmp_path / "published.pth", tmp_path / manifest
        )
        (tmp_path / "published.pth").unlink()
        return load_model(folder, str(device), precision).network.train()

    return network


def as_pretraining_checkpoint(state):
    return {
        "module": state | {"config": {"mask_ratio": 0.75}},
        "optimizer": {},
        "epoch": 3,
        "args": "...",
    }


def patches_of(mask, device="cpu"):
    mask = torch.as_tensor(mask, device=device)
    return VisiblePatches(
        mask.flatten(1).nonzero()[:, 1].view(len(mask), -1), tuple(mask.shape[1:])
    )


def pretraining_loss(network, volumes, visible):
    masked = to_voxels(~visible.mask(), 16)
    return squared_error(network(volumes, visible), volumes, masked, 16) / masked.sum()


def record_outputs(network, modules):
    """Returns a dictionary that forward hooks fill with the outputs of the named modules."""
    outputs = {}
    for name, key in modules.items():
        network.get_submodule(key).register_forward_hook(
            lambda _module, _input, output, name=name: outputs.update({name: output})
        )
    return outputs


ENCODER_MODULES = {
    "stem": "encoder.stem",
    "layer1": "encoder.levels.0.0",
    "layer5": "encoder.levels.4.0",
    "features": "encoder",
}


def encoder_outputs(outputs):
    features = {f"f{level}": value for level, value in enumerate(outputs.pop("features"), start=1)}
    return features | {name: outputs.pop(name) for name in ("stem", "layer1", "layer5")}


def assert_tensors_match(vector, tensors):
    errors = {name: distances.error(vector, name, value) for name, value in tensors.items()}
    assert max(errors.values()) < 1e-4, errors
    recorded = {key.removesuffix(".shape") for key in vector if key.endswith(".shape")}
    assert set(tensors) == recorded


def assert_gradients_match(vector, network):
    parameters = dict(network.named_parameters())
    keys = {str(key): rename_key(str(key), published.RENAMES) for key in vector["grad.keys"]}
    assert set(keys.values()) == set(parameters)
    errors = distances.gradient_errors(
        vector, {key: parameters[name].grad for key, name in keys.items()}
    )
    assert max(errors.values()) < 0.1
    assert statistics.median(errors.values()) < 1e-2


@pytest.mark.on_device
@pytest.mark.parametrize(
    ("name", "manifest", "batch", "side"),
    [
        ("tiny", "manifest.tiny.json", 2, 48),
        pytest.param("pretrain", "manifest.json", 1, 48, marks=pytest.mark.slow),
        pytest.param("pretrain96", "manifest.json", 1, 96, marks=pytest.mark.slow),
    ],
)
def test_pretraining_matches_the_reference(imported, device, name, manifest, batch, side):
    vector = np.load(PARITY / f"{name}.npz")
    network = imported(manifest, wrap=as_pretraining_checkpoint)
    decoder = {f"skip{i}": f"skips.{i}" for i in range(4)} | {
        f"dec{i}": f"stages.{i}" for i in range(4)
    }
    outputs = record_outputs(
        network, ENCODER_MODULES | decoder | {"fuse1": "fusions.0", "reconstruction": "to_voxels"}
    )
    volumes = weights.sample_input(f"hyspark/{name}", (batch, 1, side, side, side)).to(device)
    visible = patches_of(vector["visible"], device)

    with torch.set_grad_enabled("grad.keys" in vector):
        loss = pretraining_loss(network, volumes, visible)

    dense = {
        key: visible.paste(blocks, volumes.new_zeros(1))
        for key, blocks in encoder_outputs(outputs).items()
    }
    norm = network.stages[3].second_norm
    table = position_table(visible.grid, dense["f5"].shape[1], volumes)[None]
    state = {"pos_embed": table, "running_mean": norm.running_mean, "running_var": norm.running_var}
    assert_tensors_match(vector, dense | outputs | state)
    assert loss.item() == pytest.approx(vector["loss"], rel=1e-4)
    if "grad.keys" in vector:
        loss.backward()
        assert_gradients_match(vector, network)


@pytest.mark.on_device
@pytest.mark.parametrize(
    ("name", "batch", "side"),
    [("segment_tiny", 2, 32), pytest.param("segment", 1, 48, marks=pytest.mark.slow)],
)
def test_segmentation_matches_the_reference(imported, device, name, batch, side):
    vector = np.load(PARITY / f"{name}.npz")
    network = imported(f"manifest.{name}.json")
    stages = {f"d{level}": f"decoder.{level - 1}" for level in range(1, 5)}
    outputs = record_outputs(
        network, ENCODER_MODULES | stages | {"up4": "decoder.3.up", "logits": "heads.0"}
    )
    labels = to_voxels(torch.as_tensor(vector["labels"], device=device), 8)[:, 0].long()

    volumes = weights.sample_input(f"hyspark/{name}", (batch, 1, side, side, side))
    logits = network(volumes.to(device))
    cross_entropy, dice = (term.mean() for term in cross_entropy_and_dice(logits, labels))
    (cross_entropy + dice).backward()

    assert_tensors_match(vector, encoder_outputs(outputs) | outputs)
    assert cross_entropy.item() == pytest.approx(vector["loss.ce"], rel=1e-4)
    assert (cross_entropy + dice).item() == pytest.approx(vector["loss"], rel=1e-4)
    assert_gradients_match(vector, network)


def test_the_plain_segmenter_gives_the_published_logits():
    plain = DenseHySparK(weights.state_dict(PARITY / "manifest.segment_tiny.json"), heads=2)
    logits = plain.segment(weights.sample_input("hyspark/segment_tiny", (2, 1, 32, 32, 32)))
    assert distances.error(np.load(PARITY / "segment_tiny.npz"), "logits", logits) < 1e-4


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_the_released_encoder_layout_gives_the_published_features(tmp_path, prefix):
    state = weights.state_dict(PARITY / "manifest.encoder.json")
    torch.save({prefix + key: value for key, value in state.items()}, tmp_path / "encoder.pth")
    model = medloom.import_checkpoint("hyspark", tmp_path / "encoder.pth", tmp_path / "model")

    with torch.no_grad():
        features = medloom.load(model, device="cpu")(
            weights.sample_input("hyspark/segment", (1, 1, 48, 48, 48))
        )

    vector = np.load(PARITY / "segment.npz")
    assert (
        max(distances.error(vector, f"f{n}", value) for n, value in enumerate(features, start=1))
        < 1e-4
    )
    ct = ModelFolder.open(model).info.settings["preparation"]["modalities"]["ct"]
    assert ct == {
        "spacing_mm": [1.5] * 3,
        "intensity": {"low": -175, "high": 250, "mean": -175, "std": 425},
    }


def test_seven_training_steps_match_the_published_run(imported):
    vector = np.load(PARITY / "tiny.npz")
    volumes, visible = (
        weights.sample_input("hyspark/tiny", (2, 1, 48, 48, 48)),
        patches_of(vector["visible"]),
    )

    class SameBatch(Method):
        def build_network(self):
            return imported("manifest.tiny.json")

        def sample(self, case, rng):
            raise NotImplementedError

        def losses(self, network, batch):
            return {"error": 2 * pretraining_loss(network, batch["image"], visible)}

    settings = TrainSettings(
        steps=7,
        optimizer={"lr": 1e-3, "weight_decay": 0.04, "final_weight_decay": 0.2, "clip": 1},
        schedule={"warmup": 2 / 7},
    )
    trainer = Trainer(SameBatch(), settings, Hardware(torch.device("cpu"), "fp32"))
    steps = [trainer.update([{"image": volumes}], step, 7) for step in range(7)]

    for name, tolerance in {
        "loss": 2e-3,
        "grad_norm": 5e-2,
        "lr": 1e-6,
        "weight_decay": 1e-6,
    }.items():
        assert [step[name] for step in steps] == pytest.approx(
            vector[f"steps.{name}"], rel=tolerance
        )


def test_the_fast_path_equals_the_dense_one_in_float64(imported):
    network = imported("manifest.tiny.json", "fp64")
    state = weights.state_dict(PARITY / "manifest.tiny.json")
    state = {key: value.double().requires_grad_() for key, value in state.items()}
    torch.manual_seed(0)
    volumes = torch.randn(2, 1, 32, 48, 16, dtype=torch.float64)
    # The visible patches share faces and edges, and differ between the samples.
    visible = VisiblePatches(torch.tensor([[0, 1, 5], [0, 2, 4]]), (2, 3, 1))

    fast = pretraining_loss(network, volumes, visible)
    dense = DenseHySparK(state, heads=2).loss(volumes, visible.mask())
    (fast + dense).backward()

    assert fast.item() == pytest.approx(dense.item(), rel=1e-10)
    plain = {rename_key(key, published.RENAMES): value.grad for key, value in state.items()}
    for key, weight in network.named_parameters():
        torch.testing.assert_close(
            weight.grad, plain[key].view(weight.shape), rtol=1e-10, atol=1e-10
        )


def test_masked_voxels_do_not_affect_the_reconstruction():
    torch.manual_seed(0)
    settings = HybridEncoderSettings(
        widths=(4, 6, 12), blocks=(1, 1, 1), expansions=(2, 2, 2), heads=2
    )
    network = HySparK(2, settings, decoder_width=12)
    visible = VisiblePatches(torch.tensor([[0, 3, 7], [1, 2, 11]]), (2, 3, 2))
    volumes = torch.randn(2, 2, 8, 12, 8)
    visible_voxels = to_voxels(visible.mask(), 4)

    assert torch.equal(network(volumes, visible), network(volumes + 5 * ~visible_voxels, visible))
    assert not torch.equal(
        network(volumes, visible), network(volumes + 5 * visible_voxels, visible)
    )


class _RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_invalid_checkpoints_are_refused_with_the_cause(tmp_path):
    state = weights.state_dict(PARITY / "manifest.tiny.json")
    del state["sparse_encoder.embeddings.expend2.bias"]
    files = {
        "0 of its 2 tensors": torch.nn.Linear(2, 3).state_dict(),
        r"99.\d% of the tensors match\n  encoder.widenings.1.bias is missing": state,
        "could run code": {"weight": _RunsCode(tmp_path / "ran")},
    }
    for cause, content in files.items():
        torch.save(content, tmp_path / "file.pth")
        with pytest.raises(medloom.UserError, match=cause):
            medloom.import_checkpoint("hyspark", tmp_path / "file.pth", tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["file.pth"]
