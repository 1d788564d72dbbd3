"""Settings of `ace-lora`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from medloom.core.settings import Auto, Count, Fraction, NonNegative, Positive, Resume, Settings
from medloom.inference.settings import TextSettings
from medloom.methods.settings import ImageModelSettings, ImageRunConfig
from medloom.networks.settings import LoraSettings, TextEncoderSettings

BIOMEDCLIP = "microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224"

Towers = Literal["both", "image", "text", "none"]


class TowerLoraSettings(LoraSettings):
    towers: Towers = "both"
    """Which towers get low-rank updates."""
    image_blocks: Count | None = None
    """If set, only so many of the last blocks get updates, which saves their gradient's time."""
    text_blocks: Count | None = None
    """The same for the text tower."""


class HypergraphSettings(Settings):
    towers: Towers = "both"
    """Which towers get a head. A tower without one gives its class token."""
    width: Annotated[int, Field(ge=2, multiple_of=2)] = 128
    """Inside its two small networks."""
    attended: Count = 5
    """Tokens that the class token's attention picks."""
    neighbours: Count = 5
    """Tokens that each of those picks, by their likeness."""
    start: Literal["random", "identity"] = "random"
    """`identity` first passes on the tokens' sum, in `width`/2 of their dimensions."""


class ProjectionSettings(Settings):
    """Those of an open_clip base."""

    width: Count
    """Of an embedding."""
    text: Literal["linear", "mlp"]
    """The text tower's kind of projection."""
    image_bias: bool = False
    """Whether the image tower's has a bias."""


class NewProjectionSettings(Settings):
    """For towers that bring none. They train."""

    width: Count = 64
    """Of an embedding."""
    regions: Count = 3
    """Along each side of an image; each region has a projection of its own."""
    context: Fraction = 0.9
    """Share of a sample's mean token in each of its tokens."""
    offset: NonNegative = 60
    """A constant beside an image's features, so that one with little to show commits to little."""


class PairedBase(Settings):
    """Two encoders that were trained apart. Each is a name on the Hugging Face Hub, or a folder."""

    image: Annotated[str, Resume.PATH_OR_HUB]
    """A DINOv2 or a ViT of transformers."""
    text: Annotated[str, Resume.PATH_OR_HUB]
    """A BERT of transformers."""
    image_blocks: Count | None = None
    """If set, only so many of the first blocks are kept."""
    projection: NewProjectionSettings = NewProjectionSettings()
    scale: Positive = 14.0
    """The first factor from a cosine to a logit."""


class AceModel(ImageModelSettings):
    text_encoder: TextEncoderSettings | Auto = "auto"
    """The text tower's sizes; `auto` is the base's."""
    projection: ProjectionSettings | NewProjectionSettings | Auto = "auto"
    """From each tower to the embeddings; `auto` is the base's."""
    lora: TowerLoraSettings = TowerLoraSettings()
    hypergraph: HypergraphSettings = HypergraphSettings()
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Of LoRA's input, and in the text tower."""
    text: TextSettings = TextSettings()
    published_faults: bool = False
    """What the released adapter needs: pads as neighbours, and prompts averaged token by token."""
    multi_label: bool | Auto = "auto"
    """Whether the training table's labels are findings, not rivals; `auto` follows the data."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.text_encoder != "auto" and self.text.length > self.text_encoder.positions:
            raise ValueError(f"text.length can be at most {self.text_encoder.positions} here")
        return self


class AceConfig(AceModel, ImageRunConfig):
    kept_with_model = AceModel

    base: Annotated[PairedBase | str | None, Resume.PATH_OR_HUB] = BIOMEDCLIP
    """An open_clip model, by hub name or as a folder, or two encoders. `--init` replaces it."""
    label_guided: bool = True
    """Whether cases with the same labels are kept from being each other's negatives."""
    shared_findings: NonNegative = 0
    """Above 0, guidance makes cases partly each other's positives, by the findings they share."""
    sentence_share: Annotated[float, Field(gt=0, le=1)] = 1
    """Below 1, each sample reads only about this share of its report's sentences."""


CONFIG = AceConfig
