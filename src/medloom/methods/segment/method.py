"""Segmentation with self-training in stages, after ST++ (Yang et al., 2022, arXiv:2106.05095).

The first stage is supervised, and without unlabelled scans it is the only one. Before each later
one, the network so far becomes the teacher, and segments the unlabelled scans without augmentation.
The most reliable pseudo-labels then join the labelled scans, under the same strong augmentation.

The paper judges reliability by the agreement of several checkpoints, and trains each stage from
new weights. To save time, it is the teacher's confidence here, and the weights carry over. A
teacher that does not yet fit the labelled scans is not used.
"""

import math
import time
from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.console import note, warn
from medloom.core.errors import counted
from medloom.core.settings import resolved
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.training_data import TrainingData
from medloom.data.unlabelled import cache_unlabelled
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Validation
from medloom.engine.settings import ScheduleSettings
from medloom.inference.model import Ensemble
from medloom.io.model_folder import ModelFolder
from medloom.methods.segment.pseudo_label_report import (
    implausible_sizes,
    pseudo_label_section,
    size_ratios,
)
from medloom.methods.segment.pseudo_labels import (
    PseudoLabelled,
    mixture_weights,
    most_reliable,
    pseudo_label,
)
from medloom.methods.segment.sampling import PatchSampler
from medloom.methods.segment.settings import SegmentConfig
from medloom.methods.segment.supervised import SupervisedTraining
from medloom.report.page import Section
from medloom.tasks.base import Options
from medloom.tasks.segmentation.postprocessing import (
    has_single_piece_foreground,
    single_piece_labels,
)
from medloom.tasks.segmentation.task import Segmentation

TEACHER = "teacher"
"""The teacher is a part of the network being trained, so that checkpoints hold it."""
ACCEPTED = "is_accepted"
"""Whether a teacher has passed its check. Its students see fewer labelled patches, and need not."""
TEACHER_OVERLAP = 0.25
CHECKED_SCANS = 4
"""The number of labelled scans on which a teacher is scored."""
MIN_MASKS = 2
"""The number of training masks needed to conclude that a structure has a single component."""


class SegmentTraining(SupervisedTraining):
    def __init__(
        self, config: SegmentConfig, data: TrainingData[CachedVolume], init: ModelFolder | None
    ) -> None:
        super().__init__(config, data, init)
        self._fractions = resolved(self.config.self_training.fractions)
        self._reliable: Sequence[PseudoLabelled] = ()
        if self.config.unlabelled == "use":
            count = resolved(self.config.self_training.max_scans) or len(data.unlabelled)
            self.unlabelled = cache_unlabelled(self.config.tree(), data, count)

    def describe(self) -> dict[str, str]:
        scans = f"{len(self.unlabelled):,} of {len(self.data.unlabelled):,}"
        stages = counted(len(self._fractions), "stage")
        line = {"unlabelled scans": f"{scans}, pseudo-labelled in {stages} of self-training"}
        return super().describe() | (line if self.unlabelled else {})

    def build_network(self) -> nn.Module:
        network = super().build_network()
        if self.unlabelled:
            network.add_module(TEACHER, teacher := deepcopy(network).requires_grad_(False))
            teacher.register_buffer(ACCEPTED, torch.tensor(False))
        return network

    def model_weights(self, network: nn.Module) -> dict[str, Tensor]:
        weights = super().model_weights(network)
        return {key: weights[key] for key in weights if not key.startswith(f"{TEACHER}.")}

    def schedule(self, given: ScheduleSettings) -> ScheduleSettings:
        """Each stage has a whole schedule, since a teacher that has not converged teaches badly."""
        if not self.unlabelled:
            return given
        peak = resolved(self.config.self_training.peak)
        scaled = [s.model_copy(update={"peak": s.peak * peak}) for s in given.stages]
        stages = (*given.stages, *scaled * len(self._fractions))
        return given.model_copy(update={"stages": stages})

    def begin_stage(self, network: nn.Module, stage: int, is_resumed: bool) -> None:
        config, data = self.config, self.data
        done, part = divmod(stage, len(config.schedule.stages))
        if not done:
            return
        if not (is_resumed or part):
            _update_teacher(network)
        teacher, is_accepted = self._teacher(network), network.get_buffer(f"{TEACHER}.{ACCEPTED}")
        is_accepted.fill_(bool(is_accepted) or self._can_teach(teacher))
        candidates = pseudo_label(teacher, self.unlabelled if is_accepted else (), config.precision)
        self._reliable = most_reliable(candidates, self._fractions[done - 1])
        added = [scan for _, scan in self._reliable]
        self.sampler = PatchSampler(config, data, self.info.nesting, added)
        self.train_size = len(self.sampler.scans)
        self.summed_weights = mixture_weights(data.train, added, config).cumsum()
        if candidates:
            self._announce(added, len(candidates))

    def _can_teach(self, teacher: Segmentation) -> bool:
        """Every process calls it."""
        if not (needed := resolved(self.config.self_training.min_teacher_dice)):
            return True
        scans = [scan for scan in self.data.train if scan.checked.stats.mask_values]
        cases = teacher.from_cache([scans[n] for n in evenly_spaced(len(scans), CHECKED_SCANS)])
        dice = teacher.monitor(cases, teacher.score_cases(cases))[0].get("dice", 0)
        outcome = "" if dice >= needed else f" Below {needed:g}, it learns from those alone."
        note(f"The model has a Dice of {dice:.3f} on its training masks.{outcome}")
        return dice >= needed

    def _announce(self, added: Sequence[CachedVolume], candidates: int) -> None:
        ratios = size_ratios(self.data.train, added, self.data.labels)
        low, high = min(ratios.values()), max(ratios.values())
        sizes = f" Their structures have {low:.0%} to {high:.0%} of the labelled size."
        scans = f"{len(added):,} of {counted(candidates, 'scan')}"
        note(f"Adding the pseudo-labels of {scans}.{sizes if added else ''}")
        if added and (names := implausible_sizes(ratios)):
            warn(
                f"the pseudo-labels of {', '.join(names)} are far from the training masks' size. "
                "Look at them in the report, and compare with --set unlabelled=ignore."
            )

    def seconds_between_stages(self, network: nn.Module) -> float:
        if not self.unlabelled:
            return 0
        teacher, seconds = self._teacher(network), []
        for case in teacher.from_cache(self.unlabelled[:2]):  # the first also chooses kernels
            started = time.perf_counter()
            teacher.segment(*teacher.one(case))
            seconds.append(time.perf_counter() - started)
        checked = min(CHECKED_SCANS, len(self.data.train))
        scans = math.ceil((len(self.unlabelled) + checked) / ranks.world_size())
        return min(seconds) * scans * len(self._fractions)

    def _teacher(self, network: nn.Module) -> Segmentation:
        model, data = self.as_model(network.get_submodule(TEACHER)), self.data
        model.settings = self.config.changed({"window": {"overlap": TEACHER_OVERLAP}})
        masks = data.train, data.labels, MIN_MASKS
        fields = Segmentation.describe_labels(data) | {
            "single_piece_labels": (*single_piece_labels(*masks),),
            "single_piece_foreground": has_single_piece_foreground(*masks),
        }
        model.info = model.info.model_copy(update=fields)
        return Segmentation(Ensemble([model]), Options())

    def sections(self, network: nn.Module, validation: Validation) -> list[Section]:
        sections, data = super().sections(network, validation), self.data
        if not self._reliable:
            return sections
        return [*sections, pseudo_label_section(data.train, self._reliable, data.labels)]


def _update_teacher(network: nn.Module) -> None:
    teacher, state = network.get_submodule(TEACHER), network.state_dict()
    teacher.load_state_dict({key: state.get(key, own) for key, own in teacher.state_dict().items()})


TRAINING = SegmentTraining
