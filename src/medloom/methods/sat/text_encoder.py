"""SAT's text side, which it shares with its knowledge pre-training, and the base it starts from."""

from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from medloom.core.errors import UserError
from medloom.core.settings import check, resolved
from medloom.core.tensors import to_device
from medloom.io import hub
from medloom.io.files import absolute, read_json
from medloom.io.model_folder import ModelFolder
from medloom.io.torch_files import read_state_dict
from medloom.methods.base import imported_info
from medloom.methods.sat.settings import SharedConfig, SharedModel, TextSettings, TowerSettings
from medloom.networks.heads import mlp
from medloom.networks.pretrained import (
    TEXT_ENCODER_RENAMES,
    WEIGHTS,
    Base,
    read_tokenizer,
    text_encoder_sizes,
)
from medloom.networks.settings import PlainUNetSettings
from medloom.networks.weights import renamed
from medloom.tasks.prompted_segmentation.model import TermNetwork


class TextTower(nn.Module):
    """transformers' BERT or MPNet, which pools its last hidden states."""

    def __init__(self, sizes: TowerSettings, settings: TextSettings) -> None:
        super().__init__()
        max_length = sizes.positions - (2 if sizes.kind == "mpnet" else 0)  # MPNet counts from 2
        for key, limit in {"trained_layers": sizes.blocks, "length": max_length}.items():
            if getattr(settings, key) > limit:
                raise UserError(f"this text encoder allows a text.{key} of {limit}. Lower it.")
        self.pooling = settings.pooling
        dropout = settings.dropout if settings.trained_layers else 0.0
        arguments = sizes.for_transformers(dropout) | {"attention_probs_dropout_prob": dropout}
        config = AutoConfig.for_model(sizes.kind, **arguments)
        self.model = AutoModel.from_config(config, add_pooling_layer=False).requires_grad_(False)
        self.model.encoder.layer[sizes.blocks - settings.trained_layers :].requires_grad_()

    def forward(self, ids: Tensor) -> Tensor:
        """Buckets the texts by length, or one long definition would pad them all."""
        groups = (ids > 0).sum(1).float().log2().mul(2).ceil()
        rows = [(groups == group).nonzero()[:, 0] for group in groups.unique()]
        pooled = torch.cat([self._pool(ids[bucket]) for bucket in rows])
        return pooled[to_device(torch.cat(rows).argsort(), pooled.device)]

    def _pool(self, ids: Tensor) -> Tensor:
        ids = to_device(ids[:, (ids > 0).any(0)], self.model.device)
        not_padding = ids > 0
        # With a boolean mask, transformers would wait for the device to check for padding.
        additive_mask = torch.where(not_padding, 0.0, -torch.inf)[:, None, None].to(
            self.model.dtype
        )
        states = self.model(input_ids=ids, attention_mask=additive_mask).last_hidden_state
        if self.pooling == "class-token":
            return states[:, 0]
        return (states * not_padding[..., None]).sum(1) / not_padding.sum(1, keepdim=True)


class TextProjection(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, inputs: int, width: int, has_layers: bool = True) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("std", torch.ones(()))
        if not has_layers and inputs != width:
            raise UserError(f"without text.projection, width must be the text encoder's {inputs}.")
        self.layers = mlp(inputs, width, width, last_gelu=False) if has_layers else nn.Sequential()
        for layer in self.layers:
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=layer.in_features**-0.5)

    def standardise(self, pooled: Tensor) -> None:
        """Spreads out the terms. A small model would confuse such close ones as the two kidneys."""
        if (spread := (pooled - pooled.mean(0)).std()) > 0:
            self.mean.copy_(pooled.mean(0))
            self.std.copy_(spread)

    def forward(self, pooled: Tensor) -> Tensor:
        return self.layers((pooled - self.mean) / self.std)


class TermEncoder(TermNetwork):
    def __init__(self, settings: SharedModel) -> None:
        super().__init__()
        sizes, self.modality_names = resolved(settings.text_encoder), settings.modalities
        self.text_encoder = TextTower(sizes, settings.text)
        self.text_projection = TextProjection(sizes.width, settings.width, settings.text.projection)
        self.text_projection.requires_grad_(bool(settings.text.train_projection))
        self.modalities = nn.Embedding(len(settings.modalities), settings.width)
        if settings.text.standardise:
            nn.init.zeros_(self.modalities.weight)

    def pooled(self, ids: Tensor) -> Tensor:
        return self.text_encoder(ids)

    def queries(self, pooled: Tensor, modality: Tensor) -> Tensor:
        return self.text_projection(pooled) + self.modalities(modality)


def token_projection(settings: PlainUNetSettings, width: int) -> nn.Sequential:
    """Builds the MLP that takes the concatenated features of all levels."""
    return mlp(sum(settings.widths), settings.projection_width, width)


def open_text_encoder(config: SharedConfig) -> ModelFolder:
    """Opens the pretrained text encoder that the `base` setting names."""
    if (source := config.base) is None:
        raise UserError("there is no text encoder. Name one with --set base=NAME, or give --init.")
    try:
        sizes, tokenizer = tower_settings(source), marked_tokenizer(source)
        weights = hub.fetch(source, WEIGHTS)
    except hub.DownloadFailed as error:
        raise UserError(f"{error} That is --set base=FOLDER.") from None
    info = imported_info(
        "sat.knowledge",
        recipe="base",
        is_base=True,
        modalities=(),
        settings={"text_encoder": sizes.tree(), "terms": {}, "atlas_stage": False},
        bases=() if absolute(source).exists() else (source,),  # paths are private
    )
    return Base(Path(source), info, partial(_read_weights, weights), tokenizer)


def tower_settings(source: str) -> TowerSettings:
    config = read_json(hub.fetch(source, ["config.json"]))
    kind, sizes = config.get("model_type"), text_encoder_sizes(config)
    if kind not in ("bert", "mpnet") or sizes is None:
        raise UserError(
            f"{source} is not a plain BERT or MPNet of transformers. Name another as base; "
            "a medloom model goes to --init."
        )
    return check(TowerSettings, sizes | {"kind": kind})


def marked_tokenizer(source: str) -> str:
    """SAT wraps a text in BERT's special tokens, which to MPNet are ordinary words."""
    tokenizer = Tokenizer.from_str(read_tokenizer([source])[0])
    special = [(token, tokenizer.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
    if not all(token_id for _, token_id in special):
        raise UserError(f"the vocabulary of {source} lacks [CLS] or [SEP]. Name another as base.")
    tokenizer.post_processor = TemplateProcessing("[CLS] $A [SEP]", special_tokens=special)
    return tokenizer.to_str()


def _read_weights(path: Path) -> dict[str, Tensor]:
    prefix = {r"^(?=embeddings\.|encoder\.)": "text_encoder.model."}
    return renamed(read_state_dict(path), TEXT_ENCODER_RENAMES | prefix)
