"""Settings for inference: sliding windows, text prompts and anatomical terms."""

from typing import Annotated

from pydantic import Field

from medloom.core.settings import Count, Resume, Settings, Shape


class SlidingWindowSettings(Settings):
    overlap: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """Sliding-window overlap: the fraction shared with a neighbour. More is smoother and slower."""
    batch: Annotated[Count, Resume.MAY_CHANGE] = 1
    """Sliding-window batch size: the number of patches in each forward pass."""


class TextSettings(Settings):
    length: Annotated[int, Field(ge=3)] = 256
    """Maximum text length in tokens. A longer text is truncated."""
    sections: bool = False
    """Whether to keep only the findings and impression sections of a report with headings."""
    templates: tuple[Annotated[str, Field(pattern=r"\{\}")], ...] = Field(
        ("a chest X-ray image of {}.", "Findings suggesting {}."), min_length=1
    )
    """Prompt templates, in which a label's name replaces `{}`."""
    normal: str = "No Finding"
    """Negative prompt: the name that each label is contrasted with in multi-label prediction."""
    abnormal: str = "abnormal findings"
    """Negative prompt for `normal` itself."""


class PromptedWindowSettings(SlidingWindowSettings):
    size: Shape | None = None
    """Patch size for sliding-window inference, if it differs from the training patch size."""


class TermSettings(Settings):
    rename: dict[str, str] = Field(default_factory=dict)
    """Prompt for a label, as in `Anterior: anterior hippocampus`. `SET/LABEL` is one data set's."""
    synonyms: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Synonyms of a term, which training samples as often as the term itself."""
