"""The sizes of the shared networks."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from medloom.core.settings import Auto, Count, Positive, Settings, Shape, resolved

ViTOption = Literal["patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "global_pool"]


class BackboneSettings(Settings):
    name: str = "densenet121"
    """Any model of timm, or `resnet14t_narrow`. `--init timm:NAME` brings one with its weights."""
    options: dict[ViTOption, int | Positive | Literal["avg"]] = Field(default_factory=dict)
    """A vision transformer's sizes and pooling, in timm's words, where not the model's own."""


class TextEncoderSettings(Settings):
    """The defaults are BERT-base's."""

    vocabulary: Count = 30522
    width: Count = 768
    blocks: Count = 12
    heads: Count = 12
    mlp_width: Count = 3072
    positions: Count = 512
    token_types: Count = 2
    norm_eps: Positive = 1e-12
    pad_id: Annotated[int, Field(ge=0)] = 0


class HybridEncoderSettings(Settings):
    widths: tuple[Count, ...] = Field((32, 64, 128, 256, 384), min_length=2)
    """Channels at each level, fine to coarse. Each level halves the grid."""
    blocks: tuple[Count, ...] = (1, 1, 3, 3, 1)
    """Convolutional blocks at each level."""
    expansions: tuple[Count, ...] = (2, 4, 4, 4, 2)
    """How many times a block widens its input, at each level."""
    transformer_blocks: Count = 3
    """Depth of the transformer on the coarsest level."""
    heads: Count = 12
    """Attention heads."""

    @property
    def patch(self) -> int:
        """The side, in voxels, that one token of the transformer stands for."""
        return 2 ** (len(self.widths) - 1)

    @property
    def output_widths(self) -> tuple[int, ...]:
        """Channels of each level's features: a level already widens to the next one."""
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
    widths: tuple[Count, ...] = Field((32, 64, 128, 256, 320, 320), min_length=2)
    """Channels at each level, fine to coarse. Small crops use only the first few."""
    blocks: Count = 2
    """Residual convolutions at each level of the encoder but the finest."""
    finest_blocks: Annotated[int, Field(ge=0)] = 1
    """Residual convolutions at the encoder's finest level, where they cost the most."""
    strides: tuple[Shape, ...] | Auto = "auto"
    """From each level to the next; `auto` halves the fine axes first, down to 4 voxels."""
    kernels: tuple[Shape, ...] | Auto = "auto"
    """At each level; `auto` is 3, or 1 along an axis that is still much coarser than the rest."""

    @property
    def used_widths(self) -> tuple[int, ...]:
        return self.widths[: len(resolved(self.strides)) + 1]

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if self.strides != "auto" and not 0 < len(self.strides) < len(self.widths):
            raise ValueError(f"{len(self.widths)} widths allow 1 to {len(self.widths) - 1} strides")
        if self.kernels != "auto":
            if self.strides == "auto" or len(self.kernels) != len(self.strides) + 1:
                raise ValueError("kernels need strides, and one entry more than those")
            if any(side % 2 == 0 for kernel in self.kernels for side in kernel):
                raise ValueError("the sides of kernels must be odd")
        return self


class PlainUNetSettings(Settings):
    widths: tuple[Count, ...] = Field((64, 64, 128, 256, 512, 768), min_length=2)
    """Channels at each level, fine to coarse. Each level halves the grid."""
    blocks: Count = 2
    """Convolutions at each level, in the encoder and in the decoder."""
    finest_blocks: Count | None = None
    """The same at the finest level, where they cost the most, if it has another number."""
    copies: Count = 3
    """How many times the scan is repeated as the input's channels."""
    projection_width: Count = 768
    """Hidden width of the layers that make a token of all levels' features."""

    @property
    def step(self) -> int:
        """The side, in voxels, that one token stands for."""
        return 2 ** (len(self.widths) - 1)

    def blocks_at(self, level: int) -> int:
        return self.blocks if level else self.finest_blocks or self.blocks


class LoraSettings(Settings):
    rank: Count = 4
    """Rank of each low-rank update."""
    alpha: Positive = 1
    """An update is multiplied by `alpha` over the square root of the rank."""
    projections: tuple[Literal["q", "k", "v", "o"], ...] = Field(("q", "k", "v"), min_length=1)
    """The attention projections that get an update: query, key, value and output."""
