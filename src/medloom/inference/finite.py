"""Refuses outputs of NaN or infinity, which would otherwise pass for a label or an empty mask."""

import numpy as np
from numpy.typing import ArrayLike

from medloom.core.errors import UserError
from medloom.inference.model import LoadedModel


def require_finite(model: LoadedModel | str, outputs: ArrayLike) -> None:
    """`model` is the one that gave the outputs, or its name.

    A model in training passes, because the training loop deals with a run that diverges.
    """
    is_in_training = isinstance(model, LoadedModel) and model.folder is None
    if not (is_in_training or np.isfinite(outputs).all()):
        raise UserError(
            f"{model} outputs NaN or infinity. Its activations may overflow in fp16: try "
            "--precision fp32. If that does not help, its training diverged: train it again with "
            "a lower optimizer.lr."
        )
