"""Settings of `sat`, and those that its knowledge pre-training shares."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from medloom.core.settings import (
    Auto,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Resume,
    Settings,
    Shape,
    merge,
)
from medloom.data.settings import AugmentSettings
from medloom.inference.settings import PromptedWindowSettings, TermSettings
from medloom.methods.settings import VolumeModelSettings, VolumeRunConfig
from medloom.networks.settings import PlainUNetSettings, TextEncoderSettings

BIOLORD = "FremyCompany/BioLORD-2023-C"
Dropout = Annotated[float, Field(ge=0, lt=1)]


class DecoderSettings(Settings):
    width: Count | None = None
    """Width of the tokens and the decoder, if an MLP widens the prompts to it, as in UNET-H."""
    layers: Count = 6
    """Transformer decoder layers, in each of which a prompt attends to the scan's tokens."""
    heads: Count = 8
    """Attention heads of the transformer decoder."""
    mlp_width: Count = 2048
    """Hidden width of each layer's MLP."""
    dropout: Dropout = 0.1
    """Dropout probability, in the attention and after each sublayer."""
    mask_heads: tuple[Count, ...] = Field((256, 256, 384, 512), min_length=1)
    """Deep supervision: the hidden width of each supervised level's head, from fine to coarse."""
    last_gelu: bool = True
    """Whether a head ends in GELU, as published. A small model then ignores its prompts."""
    fusion: bool = False
    """Multi-scale fusion: each supervised level adds its logits to those of the coarser ones."""


class TowerSettings(TextEncoderSettings):
    kind: Literal["bert", "mpnet"] = "mpnet"


class TextSettings(Settings):
    length: Annotated[int, Field(ge=3)] = 256
    """Maximum text length in tokens."""
    pooling: Literal["mean", "class-token"] = "mean"
    """Text pooling: the mean over a text's tokens, or its class token, as MedCPT is read."""
    projection: bool = True
    """Whether an MLP projects the pooled text. Without it, `width` is the text encoder's."""
    trained_layers: Annotated[int, Field(ge=0)] = 0
    """Trainable layers: how many of the text encoder's last layers are fine-tuned."""
    train_projection: bool | Auto = "auto"
    """Whether the text projection is trained. `auto` is true, unless --init has a trained one."""
    dropout: Dropout = 0.0
    """Dropout probability in all layers of the text encoder, if any of them is trained."""
    standardise: bool = False
    """Whether to standardise the training terms' embeddings, and start the modalities' at 0."""


class SharedModel(VolumeModelSettings):
    unet: PlainUNetSettings = PlainUNetSettings()
    width: Count = 768
    """Embedding dimension of the image tokens and the prompts."""
    text_encoder: TowerSettings | Auto = "auto"
    """Sizes of the text encoder. `auto` takes them from the base."""
    text: TextSettings = TextSettings()
    modalities: tuple[str, ...] = Field(("ct", "mr", "us", "pet"), min_length=1)
    """Modalities. Each has a learned embedding that is added to the prompts."""
    terms: TermSettings = TermSettings()


class SharedConfig(VolumeRunConfig):
    base: Annotated[str | None, Resume.PATH_OR_HUB] = BIOLORD
    """Pretrained text encoder, unless --init has one: a BERT or MPNet, by Hub name or folder."""

    @model_validator(mode="after")
    def _check_flip(self) -> Self:
        if any(self.augment.flip):
            raise ValueError("augment.flip must stay 0: prompts say left, front and upper")
        return self


class SatModel(SharedModel):
    decoder: DecoderSettings = DecoderSettings()
    window: PromptedWindowSettings = PromptedWindowSettings()
    protocol_crops: tuple[Shape, ...] | Auto = ()
    """Patch size of each of `preparation.protocols`. `auto` plans them, unless `crop` is given."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if (self.decoder.width or self.width) % self.decoder.heads:
            raise ValueError(f"width must be a multiple of the {self.decoder.heads} decoder.heads")
        if len(self.decoder.mask_heads) >= len(self.unet.widths):
            raise ValueError("decoder.mask_heads needs fewer values than unet.widths")
        return self


class SamplingSettings(Settings):
    data_sets: dict[str, Positive] = Field(default_factory=dict)
    """Sampling weight of each data set, by name."""
    labels_per_draw: Count = 32
    """Labels per draw: a scan with more labels is sampled proportionally more often."""
    foreground: Fraction = 1.0
    """Foreground oversampling: the fraction of patches centred on a label. SAT's code uses 0."""
    prompts: Count = 32
    """Maximum number of prompts per patch."""
    absent_prompts: NonNegative = 0.5
    """Negative prompts: the number of absent structures prompted for each one in the patch."""


class SatAugmentSettings(Settings):
    zoom: Fraction = 0.2
    """Probability of a zoom by 0.7 to 1.4."""
    noise: Fraction = 0.1
    """Probability of Gaussian noise."""
    sharpen: Fraction = 0.2
    """Probability of sharpening."""
    scale: Fraction = 0.15
    """Probability of scaling the intensities by 0.75 to 1.25."""
    gamma: tuple[Fraction, ...] = (0.1, 0.3)
    """Probabilities of successive gamma corrections, each with an exponent of 0.7 to 1.5."""


class DataSetSettings(Settings):
    crop: Shape | None = None
    """Patch size for training on this data set."""
    absent: tuple[str, ...] = ()
    """Negative prompts: terms of other data sets that no scan of this one shows."""
    augment: AugmentSettings = AugmentSettings()
    """This data set's `augment`. What it leaves out is the run's."""
    variation: SatAugmentSettings = SatAugmentSettings()
    """This data set's `variation`. What it leaves out is the run's."""


class SatConfig(SatModel, SharedConfig):
    kept_with_model = SatModel

    inherit_encoder: bool = False
    """Whether the image encoder is also initialised from the knowledge model given to --init."""
    bce_weight: NonNegative = 1.0
    """Weight of the binary cross-entropy in the loss."""
    sampling: SamplingSettings = SamplingSettings()
    variation: SatAugmentSettings = SatAugmentSettings()
    batch_dice: bool = False
    """Batch Dice: whether each structure's loss treats the global batch as one volume."""
    data_sets: dict[str, DataSetSettings] = Field(default_factory=dict)
    """Patch size, augmentation and absent terms of single data sets, by name."""

    @model_validator(mode="before")
    @classmethod
    def _complete_data_sets(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and isinstance(values.get("data_sets"), dict)):
            return values
        shared = {key: values[key] for key in ("augment", "variation") if key in values}
        return merge({"data_sets": dict.fromkeys(values["data_sets"], shared)}, values)

    @model_validator(mode="after")
    def _check_data_sets(self) -> Self:
        for name, data_set in self.data_sets.items():
            if any(data_set.augment.flip) or "auto" in data_set.augment.tree().values():
                raise ValueError(f"data_sets.{name}.augment can have neither flips nor `auto`")
        return self


CONFIG = SatConfig
