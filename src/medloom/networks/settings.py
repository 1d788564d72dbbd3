"""The sizes of the shared networks."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from medloom.core.settings import Count, Positive, Settings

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
