"""The classes from which another package builds a method. `examples/simclr` shows how."""

from medloom.engine.method import Batch, ContrastiveObjective
from medloom.methods.image_training import ImagePretraining
from medloom.methods.settings import ImageRunConfig

__all__ = ["Batch", "ContrastiveObjective", "ImagePretraining", "ImageRunConfig"]
