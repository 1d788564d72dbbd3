from medloom.extend import ImageRunConfig


class SimClrConfig(ImageRunConfig):
    temperature: float = 0.2
    """A lower one weighs the nearest other images more."""


CONFIG = SimClrConfig
