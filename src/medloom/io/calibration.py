"""How a model folder stores the calibration of one label."""

from pydantic import BaseModel, ConfigDict


class LabelCalibration(BaseModel):
    """The calibrated logit is `slope` times the network's logit, plus `intercept`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    slope: float
    intercept: float
    threshold: float
    """The calibrated probability from which the label is predicted."""
