"""Settings of `ace-lora`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from medloom.core.settings import Auto, Count, Fraction, NonNegative, Positive, Resume, Settings
from medloom.inference.settings import TextSettings
from medloom.methods.settings import CachedViews, ImageModelSettings, ImageRunConfig
from medloom.networks.settings import LoraSettings, TextEncoderSettings

BIOMEDCLIP = "microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224"

Towers = Literal["both", "image", "text", "none"]
Blocks = Count | Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1)] | None


class TowerLoraSettings(LoraSettings):
    towers: Towers = "both"
    """Towers that get LoRA."""
    image_blocks: Blocks = None
    """Image blocks with LoRA, if not all: a number of last blocks, or a list of indices from 0."""
    text_blocks: Blocks = None
    """Text blocks with LoRA, if not all, in the same form."""


class HypergraphSettings(Settings):
    towers: Towers = "both"
    """Towers that get a hypergraph head. A tower without one outputs its class token."""
    width: Annotated[int, Field(ge=2, multiple_of=2)] = 128
    """Hidden width of the head's hyperedge and node MLPs."""
    attended: Count = 5
    """Top-k: the number of tokens that are selected by the class token's attention."""
    neighbours: Count = 5
    """Nearest neighbours of each selected token, by cosine similarity."""
    start: Literal["random", "identity"] = "random"
    """Initialisation. `identity` starts as the tokens' sum, in their first `width`/2 dimensions."""


class ProjectionSettings(Settings):
    """The frozen projections of an open_clip base."""

    width: Count
    """Embedding dimension."""
    text: Literal["linear", "mlp"]
    """Type of the text projection."""
    image_bias: bool = False
    """Whether the image projection has a bias."""


class NewProjectionSettings(Settings):
    """Trainable projections, for towers that come without any."""

    width: Count = 64
    """Embedding dimension."""
    regions: Count = 3
    """Regions along each side of an image. Each region has a separate projection."""
    context: Fraction = 0.9
    """Context mixing: the fraction of a sample's mean token that is mixed into each token."""
    offset: NonNegative = 60
    """Constant offset of the image embedding, so that an unremarkable image scores neutrally."""


class PairedBase(Settings):
    """Two separately pretrained encoders. Each is a name on the Hugging Face Hub, or a folder."""

    image: Annotated[str, Resume.PATH_OR_HUB]
    """Image encoder: a vision transformer, also as `timm:NAME` or as a model of medloom."""
    text: Annotated[str, Resume.PATH_OR_HUB]
    """Text encoder: a BERT of transformers."""
    image_blocks: Count | None = None
    """Image encoder depth: if set, only this many first blocks are kept."""
    projection: NewProjectionSettings = NewProjectionSettings()
    scale: Positive = 14.0
    """Initial logit scale (inverse temperature)."""


class AceModel(ImageModelSettings):
    text_encoder: TextEncoderSettings | Auto = "auto"
    """Sizes of the text encoder. `auto` takes them from the base."""
    projection: ProjectionSettings | NewProjectionSettings | Auto = "auto"
    """Projections from the towers to the embedding space. `auto` takes them from the base."""
    lora: TowerLoraSettings = TowerLoraSettings()
    hypergraph: HypergraphSettings = HypergraphSettings()
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Dropout probability, on LoRA's input and in the text tower."""
    text: TextSettings = TextSettings()
    published_faults: bool = False
    """Compatibility with the released adapter: padding as neighbours; prompts averaged by token."""
    multi_label: bool | Auto = "auto"
    """Multi-label (true) or multi-class (false) training labels. `auto` follows the data."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.text_encoder != "auto" and self.text.length > self.text_encoder.positions:
            raise ValueError(f"text.length can be at most {self.text_encoder.positions} here")
        return self


class AceConfig(AceModel, ImageRunConfig):
    kept_with_model = AceModel

    base: Annotated[PairedBase | str | None, Resume.PATH_OR_HUB] = BIOMEDCLIP
    """Base model: an open_clip Hub name or folder, or two encoders. `--init` replaces it."""
    train_scale: bool = True
    """Whether the logit scale is trained. Otherwise it stays that of the base."""
    cached_views: CachedViews = 0
    """Cached views of each image, for the frozen blocks. 0 computes those anew in every step."""
    label_guided: bool = True
    """Label-guided InfoNCE: cases with the same labels are not each other's negatives."""
    shared_findings: NonNegative = 0
    """Soft-target weight: above 0, cases that share labels are partly each other's positives."""
    sentence_share: Annotated[float, Field(gt=0, le=1)] = 1
    """Sentence sampling: the approximate fraction of a report's sentences that a sample reads."""


CONFIG = AceConfig
