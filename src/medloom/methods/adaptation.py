"""Training a head on an encoder: which of the encoder's weights train, and how fast."""

from itertools import chain
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from medloom.core.console import note
from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.data.training_data import Sample, TrainingData
from medloom.engine.hardware import Hardware
from medloom.io.files import UnusableFile
from medloom.io.model_folder import ModelFolder
from medloom.methods.budget import Budget
from medloom.methods.caching import CachingTraining
from medloom.methods.settings import AdaptedRunConfig
from medloom.networks.encoders.base import Encoder
from medloom.networks.encoders.families import ENCODERS, encoder_of
from medloom.networks.lora import Update, add_weight_updates, merged_state

Config = TypeVar("Config", bound=AdaptedRunConfig)

LORA_LR_SCALE = 10
"""A low-rank update needs about ten times the learning rate of the weight that it changes."""


class AdaptedTraining(CachingTraining[Config, Sample]):
    few_cases: ClassVar[int]
    """With fewer training cases than this, training a ViT's weights would overfit."""

    def __init__(
        self, config: Config, data: TrainingData[Sample], init: ModelFolder | None
    ) -> None:
        super().__init__(config.changed(_implied_settings(config, init)), data, init)

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        if not init.info.settings.get("atlas_stage", True):  # it has learnt from text alone
            raise UnusableFile(init.path, "has no trained image encoder. Give another model.")
        given = ENCODERS[init.info.encoder]
        family = ENCODERS[given.transfers_as or given.name]
        sizes = {family.settings_key: init.info.settings[given.settings_key]}
        return sizes | {"network": family.name}

    # The network

    def build_network(self) -> nn.Module:
        network, config = super().build_network(), self.config
        stages = encoder_of(self.info, network).stages()
        self._freeze(stages)
        if config.adapt == "lora":
            adapted = [weight for stage in stages[1:] for weight in stage]
            add_weight_updates(network, adapted, config.adaptation.lora_rank)
        return network

    def _freeze(self, stages: list[list[nn.Parameter]]) -> None:
        by_adapt = {"last-blocks": self.config.adaptation.blocks, "lora": 0}
        is_frozen = self.config.freeze == "encoder"
        trained = 0 if is_frozen else by_adapt.get(self.config.adapt, len(stages))
        for weight in chain(*stages[: max(0, len(stages) - trained)]):
            weight.requires_grad_(False)

    def lr_scales(self, network: nn.Module) -> dict[nn.Parameter, float]:
        """Applies layer-wise learning-rate decay as in ELECTRA (Clark et al., 2020)."""
        if self.config.adapt == "lora":
            updates = (layer for layer in network.modules() if isinstance(layer, Update))
            return {weight: LORA_LR_SCALE for layer in updates for weight in layer.parameters()}
        decay = self.config.adaptation.layer_decay if self.init else 1
        stages = enumerate(reversed(encoder_of(self.info, network).stages()))
        return {weight: decay**depth for depth, stage in stages for weight in stage}

    def model_weights(self, network: nn.Module) -> dict[str, Tensor]:
        return merged_state(network)

    # Choosing the adaptation

    def prepare(self, hardware: Hardware, deadline: float | None) -> None:
        if not self.init:
            if self.config.adapt == "probe":
                note("  adaptation: probe, of frozen random weights, since there is no --init")
            return
        with torch.random.fork_rng([]):
            network: Any = hardware.place(self.first_network()[0]).eval()
        encoder, budget = encoder_of(self.info, network), self.budget(network, hardware, deadline)
        stages, how = encoder.stages(), ""
        if self.config.adapt == "auto":
            config = self.config.changed({"adapt": self._choose(encoder, budget, hardware)})
            self.config = config.changed(_implied_settings(config, self.init))
            how = " (chosen by auto)"
        note(f"  adaptation: {self._description(len(stages) - 1)}{how}")
        if self.config.adapt != "lora":  # which changes every block
            self._freeze(stages)
        views = self.plan_cache(network, self.config.adaptation.cached_views, budget, hardware)
        self.config = self.config.changed({"adaptation": {"cached_views": views}})

    def _choose(self, encoder: Encoder[Any], budget: Budget, hardware: Hardware) -> str:
        """Trains as much of a ViT as the labels and the time allow."""
        if not (vit := encoder.transformer):
            return "fine-tune"
        if self.train_size < self.few_cases:
            return "probe"
        last_blocks = min(1, self.config.adaptation.blocks / len(vit.blocks))
        # A dry run may plan for a GPU on a machine that has none.
        is_cpu = hardware.device.type == "cpu" and not self.config.device.startswith("cuda")
        return budget.adaptation(last_blocks, is_cpu)

    def _description(self, depth: int) -> str:
        settings = self.config.adaptation
        adapt = "probe" if self.config.freeze == "encoder" else self.config.adapt
        decay = f", with a layer-wise learning-rate decay of {settings.layer_decay:g}"
        what = {
            "probe": "the encoder is frozen",
            "last-blocks": f"the last {min(settings.blocks, depth)} of {depth} blocks train",
            "lora": f"updates of rank {settings.lora_rank} train",
            "fine-tune": "the encoder trains" + decay * (settings.layer_decay < 1),
        }[adapt]
        return f"{adapt}, {what}"


def _implied_settings(config: AdaptedRunConfig, init: ModelFolder | None) -> Tree:
    """Returns the settings that follow from `adapt` and `freeze` alone."""
    adapt, is_frozen = config.adapt, config.freeze == "encoder"
    if adapt in ("last-blocks", "lora") and (is_frozen or not init):
        cause = "freeze=encoder leaves none" if init else "there is no --init"
        raise UserError(
            f"--adapt {adapt} adapts pretrained weights, but {cause}. Use --adapt auto."
        )
    implied: Tree = {}
    if not init and config.adaptation.cached_views == "auto":
        implied["adaptation"] = {"cached_views": 0}
    if adapt == "probe" or (is_frozen and adapt == "auto"):
        return implied | {"adapt": "probe", "freeze": "encoder"}
    return implied | ({"adapt": "fine-tune"} if adapt == "auto" and not init else {})
