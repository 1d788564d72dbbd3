from medloom.extend import ImageRunConfig


class SimClrConfig(ImageRunConfig):
    temperature: float = 0.2
    """Temperature of the NT-Xent loss. A lower one puts more weight on hard negatives."""


CONFIG = SimClrConfig
