"""Settings of `regress`."""

from medloom.methods.settings import WholeCaseConfig, WholeCaseModel


class RegressConfig(WholeCaseConfig):
    kept_with_model = WholeCaseModel


CONFIG = RegressConfig
