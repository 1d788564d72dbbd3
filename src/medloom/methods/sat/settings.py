"""Settings of `sat`, and those that its knowledge pre-training shares."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from medloom.core.settings import Auto, Count, Fraction, NonNegative, Positive, Resume, Settings
from medloom.inference.settings import PromptedWindowSettings, TermSettings
from medloom.methods.settings import VolumeModelSettings, VolumeRunConfig
from medloom.networks.settings import PlainUNetSettings, TextEncoderSettings

BIOLORD = "FremyCompany/BioLORD-2023-C"
Dropout = Annotated[float, Field(ge=0, lt=1)]


class DecoderSettings(Settings):
    layers: Count = 6
    """Rounds in which a prompt looks at the scan's tokens."""
    heads: Count = 8
    """Attention heads."""
    mlp_width: Count = 2048
    """Hidden width of a layer."""
    dropout: Dropout = 0.1
    """In the attention, and after each part of a layer."""
    mask_heads: tuple[Count, ...] = Field((256, 256, 384, 512), min_length=1)
    """Hidden width of the head of each level that gets a loss, fine to coarse."""
    last_gelu: bool = True
    """Whether a head ends in GELU, as published. A small model then ignores its prompts."""


class TowerSettings(TextEncoderSettings):
    kind: Literal["bert", "mpnet"] = "mpnet"


class TextSettings(Settings):
    length: Annotated[int, Field(ge=3)] = 256
    """Most tokens of a text."""
    trained_layers: Annotated[int, Field(ge=0)] = 0
    """How many of the text encoder's last layers learn."""
    train_projection: bool | Auto = "auto"
    """Whether the projection after it learns; `auto` is yes, unless --init brings one."""
    dropout: Dropout = 0.0
    """In all its layers, while any of them learn."""
    standardise: bool = False
    """Spreads the training terms' vectors around 0, and starts the modalities' vectors at 0."""


class SharedModel(VolumeModelSettings):
    unet: PlainUNetSettings = PlainUNetSettings()
    width: Count = 768
    """Of a token, and of a prompt's vector."""
    text_encoder: TowerSettings | Auto = "auto"
    """The text encoder's sizes, which are the base's."""
    text: TextSettings = TextSettings()
    modalities: tuple[str, ...] = Field(("ct", "mr", "us", "pet"), min_length=1)
    """Each has a vector that is added to the prompts."""
    terms: TermSettings = TermSettings()


class SharedConfig(VolumeRunConfig):
    base: Annotated[str | None, Resume.PATH_OR_HUB] = BIOLORD
    """The text encoder, unless --init brings one: a BERT or MPNet on the hub, or its folder."""

    @model_validator(mode="after")
    def _keep_sides(self) -> Self:
        if any(self.augment.flip):
            raise ValueError("augment.flip must stay 0: prompts say left, front and upper")
        return self


class SatModel(SharedModel):
    decoder: DecoderSettings = DecoderSettings()
    window: PromptedWindowSettings = PromptedWindowSettings()

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.width % self.decoder.heads:
            raise ValueError(f"width must be a multiple of the {self.decoder.heads} decoder.heads")
        if len(self.decoder.mask_heads) >= len(self.unet.widths):
            raise ValueError("decoder.mask_heads needs fewer values than unet.widths")
        return self


class SamplingSettings(Settings):
    data_sets: dict[str, Positive] = Field(default_factory=dict)
    """A factor on how often a data set's scans are drawn, by its name."""
    labels_per_draw: Count = 32
    """A scan with more labels than this is drawn so much more often."""
    foreground: Fraction = 1.0
    """Share of the crops that is centred on a labelled voxel. The published code never does."""
    prompts: Count = 32
    """Most prompts for a crop."""
    absent_prompts: NonNegative = 0.5
    """Prompts for what is not in the crop, for each one that is."""


class SatAugmentSettings(Settings):
    zoom: Fraction = 0.2
    """Chance of a zoom by 0.7 to 1.4."""
    noise: Fraction = 0.1
    """Chance of Gaussian noise."""
    sharpen: Fraction = 0.2
    """Chance of sharpening."""
    scale: Fraction = 0.15
    """Chance of a factor of 0.75 to 1.25."""
    gamma: tuple[Fraction, ...] = (0.1, 0.3)
    """Chances of an exponent of 0.7 to 1.5, one after the other."""


class SatConfig(SatModel, SharedConfig):
    kept_with_model = SatModel

    inherit_encoder: bool = False
    """Whether a knowledge model of --init also gives its image encoder."""
    bce_weight: NonNegative = 1.0
    """Factor on the cross-entropy."""
    sampling: SamplingSettings = SamplingSettings()
    variation: SatAugmentSettings = SatAugmentSettings()


CONFIG = SatConfig
