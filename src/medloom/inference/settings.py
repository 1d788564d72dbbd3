"""Settings for using a model."""

from typing import Annotated

from pydantic import Field

from medloom.core.settings import Count, Resume, Settings, Shape


class SlidingWindowSettings(Settings):
    overlap: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """Share of a window that its neighbour also covers. More is smoother and slower."""
    batch: Annotated[Count, Resume.MAY_CHANGE] = 1
    """Windows that go through the network at once."""


class TextSettings(Settings):
    length: Annotated[int, Field(ge=3)] = 256
    """Most tokens of a text. A longer one is cut at the end."""
    sections: bool = False
    """Whether only the findings and the impression are taken from a report with headings."""
    templates: tuple[Annotated[str, Field(pattern=r"\{\}")], ...] = Field(
        ("a chest X-ray image of {}.", "Findings suggesting {}."), min_length=1
    )
    """Sentences in which a label's name takes the place of `{}`."""
    normal: str = "No Finding"
    """The name that a finding is scored against."""
    abnormal: str = "abnormal findings"
    """The name that `normal` itself is scored against."""


class PromptedWindowSettings(SlidingWindowSettings):
    size: Shape | None = None
    """Voxels of a window, if not the training crop's."""


class TermSettings(Settings):
    rename: dict[str, str] = Field(default_factory=dict)
    """The words for a label, as in `Anterior: anterior hippocampus`. `SET/LABEL` is one set's."""
    synonyms: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Other words for a term, which training uses as often as the term itself."""
