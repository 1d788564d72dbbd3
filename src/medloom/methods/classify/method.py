"""Classification by cross-entropy with logit adjustment (Menon et al., 2021, arXiv:2007.07314).

In training, each class's log prior is added to its logit, so that the network's logits come out as
if the classes were balanced. Unlike sample weights, that adds no noise to the gradient.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.core.tensors import to_device_of
from medloom.data.labels import UNCERTAIN
from medloom.data.training_data import TrainingData
from medloom.engine.method import Batch
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array
from medloom.methods.classify.settings import ClassifyConfig
from medloom.methods.whole_case import WholeCaseTraining
from medloom.networks.encoders.families import encoder_of
from medloom.networks.heads import Classifier
from medloom.tasks.classification.task import Classification


class ClassifyTraining(WholeCaseTraining[ClassifyConfig]):
    task, prior_precision = Classification, 0.02
    paper = (
        'The loss: Menon et al., "Long-tail learning via logit adjustment", ICLR 2021, '
        "arXiv:2007.07314. 2D backbones: Wightman, PyTorch Image Models (timm). "
        'The 3D encoder: Tang et al., "HySparK", MICCAI 2024, arXiv:2408.05815.'
    )

    def __init__(
        self, config: ClassifyConfig, data: TrainingData[Any], init: ModelFolder | None
    ) -> None:
        if config.multi_label is True:
            data = replace(data, classes=replace(data.classes, multi_label=True))
        super().__init__(config, data, init)

    @staticmethod
    def network_for(info: ModelInfo) -> Classifier:
        return Classifier(
            encoder_of(info), len(info.labels), info.settings.get("readout_blocks", 0)
        )

    @staticmethod
    def plan(config: ClassifyConfig, data: TrainingData[Any]) -> Tree:
        multi_label = data.classes.multi_label
        if multi_label and config.multi_label is False:
            raise UserError(
                "multi_label is false, but in the data a case may have several labels or none. "
                "Leave it at auto, or give one `label` column."
            )
        return WholeCaseTraining.plan(config, data) | {"multi_label": multi_label}

    @cached_property
    def _logit_offsets(self) -> Array:
        priors = log_priors(self.data.train_truth, self.data.classes.multi_label)
        return self.config.balance * priors

    def initial_weights(self, init: ModelFolder) -> dict[str, Tensor]:
        # A head for other labels may have the right shape, but not the right meaning.
        same = init.info.labels == self.info.labels
        same &= init.info.settings.get("multi_label") == self.config.multi_label
        same &= init.info.settings.get("readout_blocks", 0) == self.config.readout_blocks
        weights = super().initial_weights(init).items()
        return {key: weight for key, weight in weights if same or key.startswith("encoder.")}

    def truth(self, case: int) -> Tensor:
        return torch.from_numpy(self.data.train_truth[case])

    def output_loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        adjusted = outputs + to_device_of(self._logit_offsets, outputs)
        return label_loss(adjusted, truth, self.data.classes.multi_label)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        multi_label = self.data.classes.multi_label
        return {"loss": (batch["truth"] != UNCERTAIN).sum()} if multi_label else {}


def log_priors(truth: Array, multi_label: bool) -> Array:
    """Returns each class's log prior from (cases, classes) labels: its log odds if multi-label."""
    present, absent = ((truth == value).sum(0).clip(min=1) for value in (1, 0))
    return np.log(present / (absent if multi_label else present.sum()))


def label_loss(logits: Tensor, truth: Tensor, multi_label: bool) -> Tensor:
    """Sums the cross-entropy over cases or, if multi-label, over all but the uncertain labels."""
    if not multi_label:
        return F.cross_entropy(logits, truth.argmax(1), reduction="sum")
    present, known = (truth == 1).to(logits.dtype), (truth != UNCERTAIN).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, present, weight=known, reduction="sum")


TRAINING = ClassifyTraining
