"""What methods and commands do with any model's encoder, 2D or 3D."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.console import progress
from medloom.core.settings import check, resolved
from medloom.data.preprocessing.images import CachedImage
from medloom.data.preprocessing.volume_cache import CachedVolume
from medloom.data.settings import ImageSettings
from medloom.io.model_folder import ModelInfo
from medloom.io.volume import Array
from medloom.networks.encoders.timm import build_backbone
from medloom.networks.settings import BackboneSettings
from medloom.tasks.features import Embedder, ImageEmbedder, VolumeEmbedder
from medloom.tasks.image_text import ImageTextNetwork

Prepared = CachedVolume | CachedImage

CALIBRATION_IMAGES = 512
CALIBRATION_BATCH = 32


def backbone_for(info: ModelInfo) -> nn.Module:
    size = check(ImageSettings, info.settings["images"]).size
    return build_backbone(check(BackboneSettings, info.settings["backbone"]), info.channels, size)


def embedder_for(network: nn.Module, info: ModelInfo) -> Embedder:
    is_joint = isinstance(network, ImageTextNetwork)
    encoder = network if is_joint else network.get_submodule("encoder")
    if info.has_backbone:
        return ImageEmbedder(encoder, check(ImageSettings, info.settings["images"]))
    return VolumeEmbedder(encoder, resolved(info.settings["crop"]))


def features_of(embedder: Embedder, cases: Sequence[Prepared], title: str = "") -> Array:
    """(cases, D). The processes share the work, and all get the result."""

    def inputs(own: Sequence[Prepared]) -> Iterator[Array]:
        with progress(title, len(own), shown=bool(title)) as advance:
            for case in own:
                yield case.preprocessed()
                advance("")

    return np.array(ranks.distribute(lambda own: embedder(inputs(own)), cases))


def estimate_batch_norm(embedder: Embedder, cases: Sequence[Prepared]) -> None:
    """Gives a random encoder the statistics of the data; without them it is unfairly weak."""
    if not isinstance(embedder, ImageEmbedder):
        return  # the 3D encoders have no batch norm

    count = min(CALIBRATION_IMAGES, max(len(cases), 2, ranks.world_size()))
    batches = max(1, count // max(CALIBRATION_BATCH, ranks.world_size()))
    places = np.arange(count) * len(cases) // count

    def batch(number: int) -> Tensor:
        # Interleaved, because a table may be sorted by class.
        own = np.array_split(places[number::batches], ranks.world_size())[ranks.rank()]
        return embedder.as_batch(cases[place].preprocessed() for place in own)

    torch.optim.swa_utils.update_bn(map(batch, range(batches)), embedder.encoder)
