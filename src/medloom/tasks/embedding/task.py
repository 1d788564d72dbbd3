"""An encoder predicts nothing. It is used for its features, or to initialise another model."""

from torch import nn

from medloom.data.preprocessing.registry import preprocessor_of
from medloom.inference.model import LoadedModel
from medloom.io.model_folder import ModelInfo
from medloom.tasks.base import Task
from medloom.tasks.targets import Target


class EncoderModel(LoadedModel):
    @property
    def module(self) -> nn.Module:
        return self.encoder.module


class Embedding(Task):
    name, model_kind, output_name = "encoder", "an encoder", "features"
    target, model_class = Target(), EncoderModel

    @staticmethod
    def usage(info: ModelInfo, model: str) -> str:
        recipe = {2: "classify-small", 3: "segment-small"}[preprocessor_of(info).spatial_dims]
        return f"medloom train {recipe} --init {model} --data LABELLED --out RUN"

    @staticmethod
    def describe_output(model: LoadedModel) -> str:
        return "None. Where there are several feature maps, they run from fine to coarse."
