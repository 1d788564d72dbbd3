"""The settings of the networks that several methods share."""

import json
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from medloom.core.settings import Auto, Count, Positive, Settings, Shape, Tree, resolved

ViTOption = Literal["patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "global_pool"]
PYRAMID_STRIDE = 8
"""The stride of the coarsest level in the decoder of a 2D encoder."""
TRANSFORMERS_NAMES = {
    "vocabulary": "vocab_size",
    "width": "hidden_size",
    "blocks": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "positions": "max_position_embeddings",
    "token_types": "type_vocab_size",
    "norm_eps": "layer_norm_eps",
}


class BackboneSettings(Settings):
    name: str = "densenet121"
    """Backbone: any timm model, or `resnet14t_narrow`. `--init timm:NAME` loads it pretrained."""
    options: dict[ViTOption, int | Positive | Literal["avg"]] = Field(default_factory=dict)
    """ViT options: sizes and pooling, by timm's argument names, that override the model's."""
    library: Literal["timm", "transformers"] = "timm"
    """Library that builds the backbone. `--init` sets it."""
    arguments: str | None = None
    """Architecture of a model from the Hub or a folder, as JSON in its library's terms."""

    @field_validator("arguments")
    @classmethod
    def _is_json_object(cls, text: str | None) -> str | None:
        if text and not isinstance(json.loads(text), dict):
            raise ValueError("write a JSON object")
        return text

    def with_arguments(self, changes: Tree) -> Self:
        arguments = json.loads(self.arguments or "{}") | changes
        text = json.dumps(arguments, sort_keys=True)
        return self.model_copy(update={"arguments": text}) if arguments else self


class TextEncoderSettings(Settings):
    """The text encoder's sizes. The defaults are BERT-base's."""

    vocabulary: Count = 30522
    width: Count = 768
    blocks: Count = 12
    heads: Count = 12
    mlp_width: Count = 3072
    positions: Count = 512
    token_types: Count = 2
    norm_eps: Positive = 1e-12
    pad_id: Annotated[int, Field(ge=0)] = 0

    def for_transformers(self, dropout: float) -> Tree:
        """Returns the arguments of transformers' config class."""
        sizes = {name: getattr(self, key) for key, name in TRANSFORMERS_NAMES.items()}
        return sizes | {"hidden_dropout_prob": dropout}


class HybridEncoderSettings(Settings):
    widths: tuple[Count, ...] = Field((32, 64, 128, 256, 384), min_length=2)
    """Channels at each level, from fine to coarse. Each level halves the resolution."""
    blocks: tuple[Count, ...] = (1, 1, 3, 3, 1)
    """Convolutional blocks at each level."""
    expansions: tuple[Count, ...] = (2, 4, 4, 4, 2)
    """Expansion ratio of the blocks at each level."""
    transformer_blocks: Count = 3
    """Transformer depth: the number of blocks, which run on the coarsest level."""
    heads: Count = 12
    """Attention heads of the transformer."""

    @property
    def token_size(self) -> int:
        """The side, in voxels, of the cube that one token covers. HySparK masks such cubes."""
        return 2 ** (len(self.widths) - 1)

    @property
    def output_widths(self) -> tuple[int, ...]:
        """The channels of each feature map. A level's output already has the next level's width."""
        return (*self.widths[1:], self.widths[-1])

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if not len(self.widths) == len(self.blocks) == len(self.expansions):
            raise ValueError("widths, blocks and expansions need one value each for every level")
        if self.widths[-1] % 6 or self.widths[-1] % self.heads:
            raise ValueError(
                f"the last width must be a multiple of 6 and of the {self.heads} heads"
            )
        return self


class UNetSettings(Settings):
    widths: Annotated[tuple[Count, ...], Field(min_length=2)] | Auto = (32, 64, 128, 256, 320, 320)
    """Channels at each level, from fine to coarse. A small patch size uses only the first few."""
    blocks: Count | Annotated[tuple[Count, ...], Field(min_length=1)] | Auto = 2
    """Residual blocks at each encoder level below the finest. A list's last entry is repeated."""
    finest_blocks: Annotated[int, Field(ge=0)] | Auto = 1
    """Residual blocks at the encoder's finest level, where they cost the most."""
    block_convolutions: Count | Auto = 1
    """Convolutions in each residual block of the encoder. A ResNet's basic block has 2."""
    normalisation: Literal["instance", "weight"] | Auto = "instance"
    """Normalisation: instance norm, or weight standardisation, which suits small patches."""
    strides: tuple[Shape, ...] | Auto = "auto"
    """Strides between levels. `auto` halves the finest-spaced axes first, down to 4 voxels."""
    kernels: tuple[Shape, ...] | Auto = "auto"
    """Kernel size at each level. `auto` is 3, or 1 along an axis whose spacing is much coarser."""

    @property
    def used_widths(self) -> tuple[int, ...]:
        return resolved(self.widths)[: len(resolved(self.strides)) + 1]

    def blocks_at(self, level: int) -> int:
        blocks = resolved(self.blocks if level else self.finest_blocks)
        return blocks if isinstance(blocks, int) else blocks[:level][-1]

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if "auto" not in (self.strides, self.widths) and not (
            0 < len(self.strides) < len(self.widths)
        ):
            raise ValueError(f"{len(self.widths)} widths allow 1 to {len(self.widths) - 1} strides")
        if self.kernels != "auto":
            if self.strides == "auto" or len(self.kernels) != len(self.strides) + 1:
                raise ValueError("kernels need strides, and one entry more than those")
            if any(side % 2 == 0 for kernel in self.kernels for side in kernel):
                raise ValueError("kernel sizes must be odd")
        return self


class PlainUNetSettings(Settings):
    widths: tuple[Count, ...] = Field((64, 64, 128, 256, 512, 768), min_length=2)
    """Channels at each level, from fine to coarse. Each level halves the resolution."""
    blocks: Count = 2
    """Convolutions at each level, in the encoder and in the decoder."""
    finest_blocks: Count | None = None
    """Convolutions at the finest level, where they cost the most. The default is `blocks`."""
    copies: Count = 3
    """Input channels: the number of copies of the scan that the network receives."""
    projection_width: Count = 768
    """Hidden width of the MLP that projects the features of all levels to a token."""
    residual: bool = False
    """Whether it has `segment`'s residual blocks and weight standardisation, in place of SAT's."""

    @property
    def token_size(self) -> int:
        """The side, in voxels, of the cube that one token covers."""
        return 2 ** (len(self.widths) - 1)

    def blocks_at(self, level: int) -> int:
        return self.blocks if level else self.finest_blocks or self.blocks

    def as_residual(self) -> UNetSettings:
        """Returns the residual encoder with as many convolutions at each level."""
        return UNetSettings(
            widths=self.widths,
            blocks=max(1, self.blocks - 1),
            finest_blocks=self.blocks_at(0) - 1,
            normalisation="weight",
            strides=((2, 2, 2),) * (len(self.widths) - 1),
            kernels=((3, 3, 3),) * len(self.widths),
        )


class LoraSettings(Settings):
    rank: Count = 4
    """LoRA rank."""
    alpha: Positive = 1
    """LoRA alpha: each update is scaled by `alpha` divided by the square root of the rank."""
    projections: tuple[Literal["q", "k", "v", "o"], ...] = Field(("q", "k", "v"), min_length=1)
    """LoRA targets: which of the query, key, value and output projections are adapted."""
