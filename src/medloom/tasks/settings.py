"""Settings for using a model."""

from typing import Annotated

from pydantic import Field

from medloom.core.settings import Count, Settings


class WindowSettings(Settings):
    overlap: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """Share of a window that its neighbour also covers. More is smoother and slower."""
    batch: Count = 1
    """Windows that go through the network at once."""
