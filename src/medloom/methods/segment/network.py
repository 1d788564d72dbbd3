"""Builds a segmenter on any encoder, and measures the memory of training it."""

from typing import Any

from medloom.methods.planning.memory import pass_memory_gb
from medloom.methods.segment.settings import SegmentConfig
from medloom.methods.segment.supervision import summed_losses
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.image import ImageEncoder
from medloom.networks.heads import EncoderDecoder, Segmenter
from medloom.networks.pyramid import PyramidSegmenter


def segmenter(
    encoder: Encoder[Any], channels: int, classes: int, scales: int, spatial_dims: int = 3
) -> Segmenter:
    if isinstance(encoder, ImageEncoder):
        return PyramidSegmenter(encoder, channels, classes, scales)
    return EncoderDecoder(encoder, classes, scales, spatial_dims)


def segmenter_memory_gb(config: SegmentConfig, patches: int, channels: int, classes: int) -> float:
    """Returns the memory of training on this many patches at a time."""
    return pass_memory_gb(
        config,
        patches,
        channels,
        lambda encoder: segmenter(encoder, channels, classes, config.supervised_scales),
        lambda network, x: summed_losses(network, {"image": x, "mask": x[:, 0].long()}),
    )
