"""From a term to a prompt's vector: the part that SAT takes from its knowledge pre-training."""

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from medloom.core.errors import UserError
from medloom.core.settings import resolved
from medloom.core.tensors import to_device
from medloom.methods.sat.settings import SharedModel, TextSettings, TowerSettings
from medloom.networks.heads.linear import mlp
from medloom.networks.settings import PlainUNetSettings
from medloom.tasks.prompted_segmentation.model import TermNetwork


class TextTower(nn.Module):
    """transformers' BERT or MPNet, with the mean of its last states as a text's vector."""

    def __init__(self, sizes: TowerSettings, settings: TextSettings) -> None:
        super().__init__()
        room = sizes.positions - (2 if sizes.kind == "mpnet" else 0)  # MPNet counts from 2
        for key, most in {"trained_layers": sizes.blocks, "length": room}.items():
            if getattr(settings, key) > most:
                raise UserError(f"this text encoder allows a text.{key} of {most}. Lower it.")
        dropout = settings.dropout if settings.trained_layers else 0.0
        config = AutoConfig.for_model(
            sizes.kind,
            vocab_size=sizes.vocabulary,
            hidden_size=sizes.width,
            num_hidden_layers=sizes.blocks,
            num_attention_heads=sizes.heads,
            intermediate_size=sizes.mlp_width,
            max_position_embeddings=sizes.positions,
            type_vocab_size=sizes.token_types,
            layer_norm_eps=sizes.norm_eps,
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=dropout,
        )
        self.model = AutoModel.from_config(config, add_pooling_layer=False).requires_grad_(False)
        self.model.encoder.layer[sizes.blocks - settings.trained_layers :].requires_grad_()

    def forward(self, ids: Tensor) -> Tensor:
        """Texts of like length go together, or one long definition would pad them all."""
        groups = (ids > 0).sum(1).float().log2().mul(2).ceil()
        rows = [(groups == group).nonzero()[:, 0] for group in groups.unique()]
        means = torch.cat([self._mean(ids[own]) for own in rows])
        return means[to_device(torch.cat(rows).argsort(), means.device)]

    def _mean(self, ids: Tensor) -> Tensor:
        ids = to_device(ids[:, (ids > 0).any(0)], self.model.device)
        real = ids > 0
        # Of a plain mask, transformers would ask the device whether it hides anything.
        added = torch.where(real, 0.0, -torch.inf)[:, None, None].to(self.model.dtype)
        states = self.model(input_ids=ids, attention_mask=added).last_hidden_state
        return (states * real[..., None]).sum(1) / real.sum(1, keepdim=True)


class TextProjection(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("std", torch.ones(()))
        self.layers = mlp(inputs, width, width, last_gelu=False)
        for layer in self.layers:
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=layer.in_features**-0.5)

    def standardise(self, pooled: Tensor) -> None:
        """Terms such as the two kidneys' lie so close that a small model takes them for one."""
        if (spread := (pooled - pooled.mean(0)).std()) > 0:
            self.mean.copy_(pooled.mean(0))
            self.std.copy_(spread)

    def forward(self, pooled: Tensor) -> Tensor:
        return self.layers((pooled - self.mean) / self.std)


class ReadsTerms(TermNetwork):
    def __init__(self, settings: SharedModel) -> None:
        super().__init__()
        sizes, self.modality_names = resolved(settings.text_encoder), settings.modalities
        self.text_encoder = TextTower(sizes, settings.text)
        self.text_projection = TextProjection(sizes.width, settings.width)
        self.text_projection.requires_grad_(bool(settings.text.train_projection))
        self.modalities = nn.Embedding(len(settings.modalities), settings.width)
        if settings.text.standardise:
            nn.init.zeros_(self.modalities.weight)

    def pooled(self, ids: Tensor) -> Tensor:
        return self.text_encoder(ids)

    def queries(self, pooled: Tensor, modality: Tensor) -> Tensor:
        return self.text_projection(pooled) + self.modalities(modality)


def token_projection(settings: PlainUNetSettings, width: int) -> nn.Sequential:
    """From the features of all levels, side by side."""
    return mlp(sum(settings.widths), settings.projection_width, width)
