"""Builds a segmenter on any encoder, and measures the memory of training it."""

from typing import Any

import torch

from medloom.core.settings import resolved
from medloom.engine.hardware import Hardware
from medloom.engine.memory import META, step_memory_gb
from medloom.methods.segment.resources import Resources
from medloom.methods.segment.settings import SegmentConfig
from medloom.methods.segment.supervision import summed_losses
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import ENCODERS
from medloom.networks.encoders.image import ImageEncoder
from medloom.networks.heads import EncoderDecoder, Segmenter
from medloom.networks.pyramid import PyramidSegmenter


def segmenter(
    encoder: Encoder[Any], channels: int, classes: int, scales: int, spatial_dims: int = 3
) -> Segmenter:
    if isinstance(encoder, ImageEncoder):
        return PyramidSegmenter(encoder, channels, classes, scales)
    return EncoderDecoder(encoder, classes, scales, spatial_dims)


def pass_memory_gb(config: SegmentConfig, samples: int, channels: int, classes: int) -> float:
    """Returns the memory of training on this many patches at a time."""
    hardware = Hardware(META, Resources.of(config).hardware.precision)
    with META:
        encoder = ENCODERS[config.network](config.tree(), channels)
        network = hardware.place(segmenter(encoder, channels, classes, config.supervised_scales))
    encoder.set_up_for_training(network, config.recompute)

    def backward() -> None:
        shape = samples, channels, *resolved(config.crop)
        image = torch.empty(shape, dtype=hardware.dtype, device=META)
        with hardware.autocast():
            losses = summed_losses(network, {"image": image, "mask": image[:, 0].long()})
        torch.autograd.backward([*losses.values()])

    return step_memory_gb(network, config.optimizer, backward)
