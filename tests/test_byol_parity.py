"""BYOL and SimSiam parity with the published implementations, and import of their checkpoints."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

import medloom
from medloom.engine.hardware import Hardware
from medloom.methods.byol.method import Byol, view_loss
from medloom.methods.byol.published import RENAMES
from medloom.methods.byol.settings import HeadSettings
from medloom.networks.encoders.timm import TimmEncoder, build_backbone
from medloom.networks.settings import BackboneSettings
from medloom.networks.weights import rename_key

import weights
from support import distances
from support.pictures import picture, save_picture

FOLDER = Path(__file__).parent / "parity" / "byol"
VARIANTS = {
    "simsiam": ("manifest.json", HeadSettings()),
    "byol": ("manifest.json", HeadSettings()),
    "simsiam-library": ("manifest-library.json", HeadSettings(projector_layers=3)),
}


@cache
def published(manifest):
    return weights.state_dict(FOLDER / manifest)


def run_pass(variant, precision, device):
    """Runs one training-mode forward pass, and returns the network and the outputs to compare."""
    manifest, heads = VARIANTS[variant]
    network = Byol(build_backbone(BackboneSettings(), 3, 64), heads, variant == "byol")
    keys = (key for key in published(manifest) if network.target or not key.startswith("target"))
    network.load_state_dict(
        {new_key: published(manifest)[key] for key in keys if (new_key := rename_key(key, RENAMES))}
    )
    TimmEncoder({"backbone": {}, "images": {"size": 64}}, 3, network.encoder).set_up_for_training(
        network, False
    )
    hardware = Hardware(device, precision)
    hardware.place(network)

    features = network.encoder.features
    modules = {"stem": features.pool0, "block2": features.denseblock2, "features": network.encoder}
    activations = {name: [] for name in modules}
    for name, module in modules.items():
        module.register_forward_hook(
            lambda _, __, output, name=name: activations[name].append(output)
        )
    views = [
        weights.sample_input(f"byol/view{n}", (8, 3, 64, 64)).to(device, hardware.dtype)
        for n in (1, 2)
    ]
    z, p, t = network([torch.cat(views)] if variant == "simsiam-library" else views)
    outputs = {"projection": z, "prediction": p, "target": t, "loss": view_loss(p, t) / 8}
    return network, outputs | {name: torch.cat(tensors) for name, tensors in activations.items()}


@pytest.mark.on_device
@pytest.mark.parametrize("variant", VARIANTS)
def test_outputs_match_the_reference(variant, device):
    vector = np.load(FOLDER / f"{variant}.npz")
    with torch.no_grad():
        network, outputs = run_pass(variant, "fp32", device)
    if variant == "byol":
        network.move_target(0.99)
        after = [key for key in vector if key.startswith("after.") and f"{key}.step" in vector]
        outputs |= {
            key: network.state_dict()[rename_key(key.removeprefix("after."), RENAMES)]
            for key in after
        }
        assert len(after) == 6
    errors = {name: distances.error(vector, name, value) for name, value in outputs.items()}
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.on_device
@pytest.mark.parametrize(
    "variant", ["simsiam", "byol", pytest.param("simsiam-library", marks=pytest.mark.slow)]
)
def test_gradients_match_the_reference_in_float64(variant, device):
    vector = np.load(FOLDER / f"{variant}.npz")
    network, outputs = run_pass(variant, "fp64", device)
    outputs["loss"].backward()
    gradients_by_name = {
        key: weight.grad for key, weight in network.named_parameters() if weight.grad is not None
    }
    gradients = {
        str(key): gradients_by_name.pop(rename_key(str(key), RENAMES))
        for key in vector["grad.keys"]
    }
    assert max(distances.gradient_errors(vector, gradients).values()) < 1e-6
    assert not gradients_by_name


def test_the_published_checkpoint_imports_and_embeds(tmp_path, capsys):
    torch.save(published("manifest-checkpoint.json"), tmp_path / "byol_10.pth")
    model = medloom.load(
        medloom.import_checkpoint("byol", tmp_path / "byol_10.pth", tmp_path / "model"),
        device="cpu",
        precision="fp32",
    )
    assert "densenet121" in (message := capsys.readouterr().err) and "0.5444" in message
    with torch.no_grad():
        features = model(10 * weights.sample_input("byol/embed", (2, 3, 224, 224)))
    assert distances.error(np.load(FOLDER / "embed.npz"), "features", features) < 1e-4

    # This is the published script's preprocessing.
    from PIL import Image
    from torchvision import transforms

    path = save_picture(tmp_path / "a.png", picture(0))
    normalise = transforms.Normalize((0.5444, 0.3120, 0.2602), (0.2240, 0.1733, 0.1637))
    preprocessed = normalise(transforms.ToTensor()(transforms.Resize((224, 224))(Image.open(path))))
    with torch.no_grad():
        np.testing.assert_allclose(
            model.embed(path), model(preprocessed[None])[0], rtol=0, atol=1e-5
        )


@pytest.mark.parametrize(
    ("prefix", "heads", "mean"),
    [
        ("module.", {}, 0.485),
        ("module.", {"module.fc.bias": None}, 0.5444),
        ("online_encoder.net.", {"online_predictor.net.0.bias": torch.zeros(2)}, 0.5444),
        ("learner.net.", {"learner.online_predictor.0.bias": torch.zeros(2)}, 0.485),
        ("_orig_mod.online_encoder.net.", {"online_predictor.0.bias": torch.zeros(2)}, 0.485),
    ],
)
def test_a_resnet_is_recognised_under_any_prefix(tmp_path, prefix, heads, mean):
    resnet = torchvision.models.resnet18().eval()
    state = resnet.state_dict(prefix=prefix) | heads
    state = {key: weight for key, weight in state.items() if weight is not None}
    lightning = {"state_dict": state, "epoch": 3, "pytorch-lightning_version": "2.0.0"}
    torch.save(lightning if prefix.startswith("learner") else state, tmp_path / "a.pt")
    folder = medloom.import_checkpoint(
        "byol", tmp_path / "a.pt", tmp_path / "m", set={"images.size": 40}
    )

    images = json.loads((folder / "config.json").read_text())["settings"]["images"]
    assert (images["mean"][0], images["size"]) == (mean, 40)
    resnet.fc, x = torch.nn.Identity(), torch.randn(2, 3, 40, 40)
    torch.testing.assert_close(medloom.load(folder, device="cpu")(x), resnet(x), atol=1e-4, rtol=0)


def test_an_unrelated_or_incomplete_checkpoint_is_refused(tmp_path):
    partial = dict(published("manifest-checkpoint.json"))
    del partial["features.norm5.bias"]
    for state, message in [
        ({"a.weight": torch.ones(2)}, "at best 0%"),
        (partial, "bias is missing"),
    ]:
        torch.save(state, tmp_path / "a.pt")
        with pytest.raises(medloom.UserError, match=message):
            medloom.import_checkpoint("byol", tmp_path / "a.pt", tmp_path / "model")
