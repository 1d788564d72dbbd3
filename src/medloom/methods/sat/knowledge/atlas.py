"""Draw a term towards the image features inside its mask."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core.errors import UserError
from medloom.core.settings import resolved
from medloom.core.tensors import to_device
from medloom.data.augmentation.patches import PatchLocation, crop_image, crop_mask
from medloom.data.preprocessing.volume_cache import CachedVolume
from medloom.engine.method import Batch, ContrastiveObjective
from medloom.methods.sat.knowledge.loss import atlas_loss
from medloom.methods.sat.knowledge.network import Knowledge
from medloom.methods.sat.knowledge.settings import KnowledgeConfig
from medloom.methods.sat.vocabulary import Vocabulary, data_set_of, draw_voxel, masks_of, present


class AtlasObjective(ContrastiveObjective):
    """A case is one structure of one scan."""

    on_host = ("ids", "terms")

    def __init__(
        self,
        scans: Sequence[CachedVolume],
        vocabulary: Vocabulary,
        ids: Tensor,
        config: KnowledgeConfig,
    ) -> None:
        """`ids` holds the tokens of the vocabulary's texts."""
        self.vocabulary, self.ids, self.config = vocabulary, ids, config
        self.cases = [
            (term, scan)
            for scan in scans
            for term in present(vocabulary.structures(scan), [*scan.sizes()])
        ]
        self.train_size, counts = len(self.cases), Counter(term for term, _ in self.cases)
        if len(counts) < 2:
            raise UserError(
                "the masks hold fewer than two structures, so no mask has a rival, and nothing "
                "would be learnt from them. Give more masks, or the terms alone."
            )
        # A term counts as the root of its scans, and a scan the less the larger its data set is.
        terms = np.array([term for term, _ in self.cases])
        shares = np.array([vocabulary.set_sizes[data_set_of(own)] for _, own in self.cases]) ** -0.5
        roots = [round(math.sqrt(counts[term])) for term, _ in self.cases]
        self.summed_weights = np.cumsum(roots * shares / np.bincount(terms, shares)[terms])

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        (term, scan), most = self.cases[case], self.config.atlas.masks
        structures, modalities = self.vocabulary.structures(scan), scan.checked.stats.modalities
        centre = draw_voxel(scan, structures[term], rng)
        placement = PatchLocation.around(centre, scan.shape, resolved(self.config.crop))
        mask = crop_mask(scan.mask(), placement).numpy()
        others = [own for own in present(structures, np.unique(mask)) if own != term]
        terms = [term, *rng.permutation(others).tolist()][:most]
        texts, gap = [self.vocabulary.draw_text(own, rng) for own in terms], most - len(terms)
        channel = rng.integers(len(modalities))
        return {
            "image": crop_image(scan.image()[channel : channel + 1], placement),
            "masks": torch.from_numpy(masks_of(mask, structures, terms, most)),
            "terms": torch.tensor(terms + [-1] * gap),
            "ids": self.ids[texts + [0] * gap],
            "modality": torch.tensor([self.config.modalities.index(modalities[channel])]),
        }

    def embed(self, network: nn.Module, batch: Batch) -> Batch:
        assert isinstance(network, Knowledge)
        real = batch["terms"] >= 0
        pooled = network.pooled(batch["ids"][real])
        names = pooled.new_zeros(*real.shape, pooled.shape[1])
        names = names.index_put(_places(real, pooled.device), pooled)
        return {
            "regions": network(batch["image"], batch["masks"]),
            "names": network.queries(names, batch["modality"]),
            "terms": batch["terms"],
        }

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(network, Knowledge)
        real, device = batch["terms"] >= 0, batch["regions"].device
        logits = network.logits(
            *(batch[key][_places(real, device)] for key in ("regions", "names"))
        )
        return {"atlas": len(real) * atlas_loss(logits, to_device(batch["terms"][real], device))}

    def after_update(self, network: nn.Module) -> Batch:
        assert isinstance(network, Knowledge)
        network.bound_scale()
        return {}


def _places(chosen: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    return to_device(chosen.nonzero(), device).unbind(1)
