import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medloom.extend import Batch, ContrastiveObjective, ImagePretraining
from medloom_simclr.settings import SimClrConfig


class SimClr(ImagePretraining[SimClrConfig], ContrastiveObjective):
    """Each view must identify its positive among all the views of the batch."""

    paper = "Chen et al., SimCLR, ICML 2020, arXiv:2002.05709."

    def with_heads(self, encoder: nn.Module, width: int) -> nn.Module:
        head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 128))
        return nn.ModuleDict({"encoder": encoder, "head": head})

    def embed(self, network: nn.Module, batch: Batch) -> Batch:
        encoder, head = network.children()
        return {view: F.normalize(head(encoder(images))) for view, images in batch.items()}

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        # `batch` holds the output of `embed` from all devices. A loss is summed over the samples.
        views = torch.cat([batch["first"], batch["second"]]).float()  # (2B, 128)
        logits = (views @ views.T / self.config.temperature).fill_diagonal_(-torch.inf)
        positives = torch.arange(len(views), device=views.device).roll(len(views) // 2)
        return {"loss": F.cross_entropy(logits, positives, reduction="sum") / 2}


TRAINING = SimClr
