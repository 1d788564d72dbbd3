"""Every encoder family implements the `Encoder` interface, with every head that accepts it."""

import numpy as np
import pytest
import torch
from PIL import Image

import medloom
from medloom.networks.encoders.families import ENCODERS
from medloom.networks.heads import Classifier, EncoderDecoder

HYBRID = {"widths": [4, 8, 12], "blocks": [1] * 3, "expansions": [2] * 3, "heads": 2}
UNET = {"widths": [4, 6, 8], "strides": [[2, 2, 1], [2, 2, 2]], "kernels": [[3, 3, 3]] * 3}
VIT = {"name": "test_vit", "options": {"depth": 2}}
SIGLIP = {"name": "siglip", "arguments": '{"hidden_size": 12, "num_hidden_layers": 2}'}
EXAMPLES = {
    "resnet": ("timm", {"backbone": {"name": "resnet14t_narrow"}, "images": {"size": 64}}),
    "vit": ("timm", {"backbone": VIT, "images": {"size": 64}}),
    "siglip": ("transformers", {"backbone": SIGLIP, "images": {"size": 64}}),
    "hybrid": ("hybrid", {"encoder": HYBRID}),
    "unet": ("unet", {"unet": UNET}),
    "plain_unet": ("plain_unet", {"unet": {"widths": [4, 6, 8]}}),
    "sat": ("sat", {"sat_unet": {"widths": [4, 6, 8], "residual": True}}),
}


def example(name):
    torch.manual_seed(0)
    family, settings = EXAMPLES[name]
    shape = (64, 64) if "images" in settings else (16, 12, 8)
    return ENCODERS[family](settings, channels=1), torch.randn(2, 1, *shape)


def test_every_family_has_an_example():
    assert {family for family, _ in EXAMPLES.values()} == ENCODERS.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_feature_maps_have_the_declared_widths_and_strides(name):
    encoder, inputs = example(name)

    shapes = [tuple(level.shape) for level in encoder.feature_maps(inputs)]

    assert shapes == [
        (2, width, *(np.array(inputs.shape[2:]) // stride))
        for width, stride in zip(encoder.widths, encoder.strides, strict=True)
    ]
    assert encoder.pooled(inputs).shape == (2, encoder.pooled_width)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_linear_head_trains_any_encoder_and_keeps_its_parameter_names(name):
    encoder, inputs = example(name)
    network = Classifier(encoder, outputs=3)
    torch.nn.init.normal_(network.head.weight)

    network(inputs).square().sum().backward()

    assert next(encoder.module.parameters()).grad.abs().sum() > 0
    names = {key for key in network.state_dict() if not key.startswith("head.")}
    assert names == {f"encoder.{key}" for key in encoder.module.state_dict()}


@pytest.mark.parametrize("name", ["hybrid", "unet"])
def test_a_segmenter_takes_any_size_as_if_it_were_padded(name):
    encoder, inputs = example(name)
    network = EncoderDecoder(encoder, classes=3, scales=1).eval()
    inputs[:, :, 14:], inputs[:, :, :, 9:], inputs[..., 7:] = 0, 0, 0

    logits = network(inputs[:, :, :14, :9, :7])

    torch.testing.assert_close(logits, network(inputs)[:, :, :14, :9, :7])


def test_a_loaded_2d_segmenter_takes_images_and_volumes_of_one_slice(image_segmenter, outlined):
    model = medloom.load(image_segmenter, precision="fp32")
    path = next((outlined / "val" / "images").iterdir())
    pixels = torch.tensor(np.array(Image.open(path))).float().movedim(-1, 0)[None]  # (1, 3, H, W)
    mean, std = pixels.mean((2, 3), keepdim=True), pixels.std((2, 3), keepdim=True)
    images = (pixels - mean) / std

    with torch.no_grad():
        logits, one_slice = model(images), model(images.flip(2).mT[..., None])

    assert logits.shape == (1, 3, *pixels.shape[2:])
    torch.testing.assert_close(one_slice[..., 0].mT.flip(2), logits)
    truth = np.asarray(Image.open(outlined / "val" / "masks" / path.name))
    assert np.mean(logits[0].argmax(0).numpy() == truth) > 0.97 > np.mean(truth == 0)
