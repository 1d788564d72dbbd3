"""Draw a term towards its definition, synonyms and relations; in the last stage, its masks too."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from pathlib import PurePath

import numpy as np
import torch
from torch import Tensor, nn

from medloom.core import ranks
from medloom.core.errors import UserError, counted
from medloom.core.seeds import stable_hash, torch_seed
from medloom.core.settings import Tree, resolved
from medloom.data.preprocessing.volume_cache import CachedVolume
from medloom.data.terms import Statement, split_statements
from medloom.data.training_data import TrainingData
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Batch, ContrastiveObjective, Update, Validation
from medloom.engine.settings import BatchSize, ScheduleSettings
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array
from medloom.methods.sat.knowledge.atlas import AtlasObjective
from medloom.methods.sat.knowledge.loss import text_loss
from medloom.methods.sat.knowledge.network import Knowledge
from medloom.methods.sat.knowledge.settings import KnowledgeConfig, KnowledgeModel
from medloom.methods.sat.term_training import TermTraining
from medloom.report.page import Section
from medloom.tasks.term_retrieval.search import Search, recall_table, search_masks, search_texts
from medloom.tasks.term_retrieval.task import TermRetrieval

STANDARDISING_TERMS = 256
VALIDATION_TERMS = 500
VALIDATION_SCANS = 20


class KnowledgeTraining(TermTraining[KnowledgeConfig], ContrastiveObjective):
    """A case is one statement about a term."""

    task = TermRetrieval
    on_host = ("ids",)
    restarts_optimizer = True
    closing_validations = 2
    projects = True
    """Whether the projected vectors have a loss too."""

    def __init__(
        self, config: KnowledgeConfig, data: TrainingData[CachedVolume], init: ModelFolder | None
    ) -> None:
        super().__init__(config, data, init)
        self.statements, held_out = split_statements(data.statements, self.vocabulary.texts)
        self.terms = [*dict.fromkeys(own.term for own in self.statements)]
        if len(self.terms) < 2:
            raise UserError("fewer than two terms are left to train on. Give more terms.")
        self.held_terms = [*dict.fromkeys(own.term for own in held_out)]
        scored = {self.held_terms[n] for n in evenly_spaced(len(self.held_terms), VALIDATION_TERMS)}
        self.held_out = [own for own in held_out if own.term in scored]
        # Retrieval ranks all candidates, so a validation is one piece of work.
        self.train_size, self.validation_size = len(self.statements), 1
        self.summed_weights = statement_weights(self.statements, config.ratios).cumsum()
        self.atlas = None
        if self.config.atlas_stage:
            self.atlas = AtlasObjective(data.train, self.vocabulary, self.ids, self.config)

    @staticmethod
    def network_for(info: ModelInfo) -> Knowledge:
        return Knowledge(KnowledgeModel.model_validate(info.settings))

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        text = TermTraining.text_settings(init)
        is_own = "atlas_stage" in init.info.settings and not init.info.is_base
        return text | ({"unet": init.info.settings["unet"]} if is_own else {})

    @staticmethod
    def plan(config: KnowledgeConfig, data: TrainingData[CachedVolume]) -> Tree:
        if config.atlas_stage is True and not data.train:
            raise UserError("atlas_stage needs scans with masks. Add them with another --data.")
        return TermTraining.plan_crop(config, data) | {
            "atlas_stage": bool(config.atlas_stage and data.train),
            "text": {"train_projection": bool(config.text.train_projection)},
        }

    def describe(self) -> dict[str, str]:
        kinds = Counter(own.kind for own in self.statements)
        stages = len(self.schedule(self.config.schedule).stages)
        return {
            "terms": f"{len(self.terms):,} train, {len(self.held_terms):,} held out",
            "pairs": ", ".join(counted(count, kind) for kind, count in kinds.items()),
            "stages": ", then ".join(
                "text and atlas" if self.atlas and stage == stages - 1 else "text"
                for stage in range(stages)
            ),
        } | (super().describe() if self.atlas else {})

    def schedule(self, given: ScheduleSettings) -> ScheduleSettings:
        return given if self.atlas else given.model_copy(update={"stages": given.stages[:1]})

    def updates(self, stage: int, size: BatchSize) -> Sequence[Update]:
        # With no atlas stage to follow, the projection learns now: SAT's prompts go through it.
        if self.atlas is None:
            return [Update(self, size)]
        if stage == len(self.config.schedule.stages) - 1:
            return [Update(self.atlas, self.config.crop_batch, "atlas"), Update(self, size)]
        pooled_only = copy(self)
        pooled_only.projects = False
        return [Update(pooled_only, size)]

    def begin(self, network: nn.Module) -> None:
        assert isinstance(network, Knowledge)
        if self.config.text.standardise and self.init.info.is_base:
            terms = [self.terms[n] for n in evenly_spaced(len(self.terms), STANDARDISING_TERMS)]
            network.text_projection.standardise(self.as_model(network).pooled(terms))

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        own = self.statements[case]
        term, text = own.term, own.text
        if own.kind == "relation":
            ways = (own.text, f"{term} {own.relation}"), (term, f"{own.relation} {own.text}")
            term, text = ways[rng.integers(2)]
        ids = [self.tokenizer.encode_random_span(words, rng) for words in (term, text)]
        return {
            "ids": torch.from_numpy(np.stack(ids)),
            "term": torch.tensor(stable_hash(term) >> 1),
        }

    def embed(self, network: nn.Module, batch: Batch) -> Batch:
        assert isinstance(network, Knowledge)
        pooled = network.pooled(batch["ids"].flatten(0, 1)).unflatten(0, (-1, 2))  # (B, 2, W)
        projected = {"projected": network.text_projection(pooled)} if self.projects else {}
        return {"term": batch["term"], "pooled": pooled} | projected

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(network, Knowledge)
        return {
            name: len(pairs) * text_loss(network.logits(*pairs.unbind(1)), batch["term"])
            for name, pairs in batch.items()
            if name != "term"
        }

    def after_update(self, network: nn.Module) -> Batch:
        assert isinstance(network, Knowledge)
        network.bound_scale()
        return {}

    def _searches(self, network: nn.Module) -> dict[str, Search]:
        model, val = self.as_model(network), self.data.val if self.atlas else ()
        scans = [val[place] for place in evenly_spaced(len(val), VALIDATION_SCANS)]
        crop, rename = resolved(self.config.crop), self.config.terms.rename
        return search_texts(model, self.held_out) | search_masks(model, scans, crop, rename)

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        searches = ranks.gather(self._searches(network) if ranks.is_first() else {})[0]
        scores = {
            f"{name}_at_1": float(np.mean(own.places == 1))
            for name, own in searches.items()
            if name in ("recall", "synonym_to_term_recall", "mask_to_term_recall")
        }
        return Validation(scores, {})

    def score_table(self, network: nn.Module, validation: Validation) -> list[dict[str, str]]:
        """Beside the same scores before training."""
        if not ranks.is_first():
            return []
        torch.manual_seed(torch_seed(self.config.seed, "weights"))
        untrained = self.build_network().to(next(network.parameters())).eval()
        self.begin(untrained)
        tables = [recall_table(self._searches(own)) for own in (untrained, network)]
        return [
            {"Retrieval": row["Retrieval"], "Model": when} | row
            for rows in zip(*tables, strict=True)
            for when, row in zip(("before training", "trained"), rows, strict=True)
        ]

    def sections(self, network: nn.Module, validation: Validation) -> list[Section]:
        about = "Terms are held out by a hash, and the intervals come from a bootstrap over them."
        rows = [{"Data": name, "Used": text} for name, text in self.describe().items()]
        return [Section("What was learnt from", about, table=rows)]


def statement_weights(
    statements: Sequence[Statement], ratios: dict[str, tuple[float, float]]
) -> Array:
    """Each file has a pool of definitions, with its synonyms, and a pool of relations."""
    pools = [(own.file, own.kind == "relation") for own in statements]
    each = {
        (file, related): round(ratios.get(PurePath(file).stem, (1, 1))[related] * size) / size
        for (file, related), size in Counter(pools).items()
    }
    if not any(each.values()):
        raise UserError("with these ratios, no definition or relation is ever drawn. Raise them.")
    return np.array([each[pool] for pool in pools])


TRAINING = KnowledgeTraining
