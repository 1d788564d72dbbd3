"""Settings of `classify`."""

from medloom.core.settings import Auto, Fraction
from medloom.methods.settings import WholeCaseConfig, WholeCaseModel


class ClassifyModel(WholeCaseModel):
    multi_label: bool | Auto = "auto"
    """Multi-label classification (true) or multi-class (false). `auto` follows the data."""


class ClassifyConfig(ClassifyModel, WholeCaseConfig):
    kept_with_model = ClassifyModel

    balance: Fraction = 1
    """Class balancing by logit adjustment: 1 trains as if balanced, and 0 keeps the priors."""


CONFIG = ClassifyConfig
