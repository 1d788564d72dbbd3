"""Aligns a term with its definition, synonyms and relations, and in the last stage its masks."""

import math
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
from medloom.core.tensors import to_device
from medloom.data.augmentation.patches import PatchLocation, crop_image, crop_mask
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.terms import Statement, split_statements
from medloom.data.training_data import TrainingData
from medloom.engine.batches import evenly_spaced
from medloom.engine.method import Batch, ContrastiveObjective, Update, Validation
from medloom.engine.settings import BatchSize, ScheduleSettings
from medloom.io.model_folder import ModelFolder, ModelInfo
from medloom.io.volume import Array
from medloom.methods.sat.knowledge.network import Knowledge, atlas_loss, text_loss
from medloom.methods.sat.knowledge.settings import KnowledgeConfig, KnowledgeModel
from medloom.methods.sat.masks import MaskPacker, unpack_masks
from medloom.methods.sat.term_training import TermTraining
from medloom.methods.sat.vocabulary import data_set_of, draw_voxel, present
from medloom.networks.settings import PlainUNetSettings
from medloom.report.page import Section
from medloom.tasks.retrieval import Ranking, recall_table
from medloom.tasks.term_retrieval.task import TermRetrieval, rank_masks, rank_texts

STANDARDISING_TERMS = 256
VALIDATION_TERMS = 500
VALIDATION_SCANS = 20
MAX_LOGIT_SCALE = 100


def _clamp_scale(network: nn.Module) -> Batch:
    network.get_parameter("log_scale").detach().clamp_(0, math.log(MAX_LOGIT_SCALE))
    return {}


class KnowledgeTraining(TermTraining[KnowledgeConfig], ContrastiveObjective):
    """A case is one statement about a term."""

    task = TermRetrieval
    on_host = ("ids",)
    after_update = staticmethod(_clamp_scale)
    restarts_optimizer = True
    closing_validations = 2
    projects = True
    """Whether the projected embeddings also get a loss."""

    def __init__(
        self, config: KnowledgeConfig, data: TrainingData[CachedVolume], init: ModelFolder | None
    ) -> None:
        super().__init__(config, data, init)
        self.statements, held_out = split_statements(data.statements, self.vocabulary.texts)
        self.terms = [*dict.fromkeys(entry.term for entry in self.statements)]
        if len(self.terms) < 2:
            raise UserError("fewer than two terms are left to train on. Give more terms.")
        self.held_terms = [*dict.fromkeys(entry.term for entry in held_out)]
        scored = {self.held_terms[n] for n in evenly_spaced(len(self.held_terms), VALIDATION_TERMS)}
        self.held_out = [entry for entry in held_out if entry.term in scored]
        # Retrieval ranks all candidates at once, so the validation counts as one case.
        self.train_size, self.validation_size = len(self.statements), 1
        self.summed_weights = statement_weights(self.statements, config.ratios).cumsum()
        self.atlas = AtlasObjective(self) if self.config.atlas_stage else None

    @staticmethod
    def network_for(info: ModelInfo) -> Knowledge:
        return Knowledge(KnowledgeModel.model_validate(info.settings))

    @staticmethod
    def network_settings(init: ModelFolder) -> Tree:
        text = TermTraining.text_settings(init)
        if "atlas_stage" not in init.info.settings or init.info.is_base:
            return text
        # Validation fills in the keys that an older model lacks, which the recipe must not set.
        return text | {"unet": PlainUNetSettings.model_validate(init.info.settings["unet"]).tree()}

    @staticmethod
    def plan(config: KnowledgeConfig, data: TrainingData[CachedVolume]) -> Tree:
        if config.atlas_stage is True and not data.train:
            raise UserError("atlas_stage needs scans with masks. Add them with another --data.")
        return TermTraining.plan_patch_size(config, data) | {
            "atlas_stage": bool(config.atlas_stage and data.train),
            "text": {"train_projection": bool(config.text.train_projection)},
        }

    def describe(self) -> dict[str, str]:
        kinds = Counter(statement.kind for statement in self.statements)
        stages = len(self.schedule(self.config.schedule).stages)
        return {
            "terms": f"{len(self.terms):,} train, {len(self.held_terms):,} held out",
            "pairs": ", ".join(counted(count, kind) for kind, count in kinds.items()),
            "stages": ", then ".join(
                "text and atlas" if self.atlas and stage == stages - 1 else "text"
                for stage in range(stages)
            ),
        } | (super().describe() if self.atlas else {})

    def schedule(self, settings: ScheduleSettings) -> ScheduleSettings:
        return (
            settings if self.atlas else settings.model_copy(update={"stages": settings.stages[:1]})
        )

    def updates(self, stage: int, size: BatchSize) -> Sequence[Update]:
        # Without an atlas stage, the projection must train now: SAT's prompts go through it.
        if self.atlas is None:
            return [Update(self, size)]
        if stage == len(self.config.schedule.stages) - 1:
            return [Update(self.atlas, self.config.atlas_batch, "atlas"), Update(self, size)]
        pooled_only = copy(self)
        pooled_only.projects = False
        return [Update(pooled_only, size)]

    def begin(self, network: nn.Module) -> None:
        assert isinstance(network, Knowledge)
        if self.config.text.standardise and self.init.info.is_base:
            terms = [self.terms[n] for n in evenly_spaced(len(self.terms), STANDARDISING_TERMS)]
            network.text_projection.standardise(self.as_model(network).pooled(terms))

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        statement = self.statements[case]
        term, relation, text = statement.term, statement.relation, statement.text
        if statement.kind == "relation":
            pairings = (text, f"{term} {relation}"), (term, f"{relation} {text}")
            term, text = pairings[rng.integers(2)]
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

    def _searches(self, network: nn.Module) -> dict[str, Ranking]:
        model, val = self.as_model(network), self.data.val if self.atlas else ()
        scans = [val[index] for index in evenly_spaced(len(val), VALIDATION_SCANS)]
        patch_size, rename = resolved(self.config.crop), self.config.terms.rename
        return rank_texts(model, self.held_out) | rank_masks(model, scans, patch_size, rename)

    def validate(self, network: nn.Module, cases: Sequence[int]) -> Validation:
        searches = ranks.gather(self._searches(network) if ranks.is_first() else {})[0]
        scores = {
            f"{name}_at_1": float(np.mean(search.ranks == 1))
            for name, search in searches.items()
            if name in ("recall", "synonym_to_term_recall", "mask_to_term_recall")
        }
        return Validation(scores, {})

    def score_table(self, network: nn.Module, validation: Validation) -> list[dict[str, str]]:
        """Also scores the network before training, for comparison."""
        if not ranks.is_first():
            return []
        torch.manual_seed(torch_seed(self.config.seed, "weights"))
        untrained = self.build_network().to(next(network.parameters())).eval()
        self.begin(untrained)
        tables = [recall_table(self._searches(model)) for model in (untrained, network)]
        return [
            {"Retrieval": row["Retrieval"], "Model": when} | row
            for rows in zip(*tables, strict=True)
            for when, row in zip(("before training", "trained"), rows, strict=True)
        ]

    def sections(self, network: nn.Module, validation: Validation) -> list[Section]:
        about = "Terms are held out by a hash, and the intervals are over them."
        rows = [{"Data": name, "Used": text} for name, text in self.describe().items()]
        return [Section("Training data", about, table=rows)]


def statement_weights(
    statements: Sequence[Statement], ratios: dict[str, tuple[float, float]]
) -> Array:
    """Weights each file's two pools by `ratios`: definitions with synonyms, and relations."""
    pools = [(statement.file, statement.kind == "relation") for statement in statements]
    weights = {
        (file, related): round(ratios.get(PurePath(file).stem, (1, 1))[related] * size) / size
        for (file, related), size in Counter(pools).items()
    }
    if not any(weights.values()):
        raise UserError("with these ratios, no definition or relation is ever drawn. Raise them.")
    return np.array([weights[pool] for pool in pools])


class AtlasObjective(ContrastiveObjective):
    """Aligns a term with the image features inside its mask. A case is one structure of a scan."""

    on_host = ("ids", "terms")
    after_update = staticmethod(_clamp_scale)

    def __init__(self, training: KnowledgeTraining) -> None:
        vocabulary = self.vocabulary = training.vocabulary
        self.ids, self.config = training.ids, training.config
        structures = map(vocabulary.structures, training.data.train)
        self._packer = MaskPacker(structures, self.config.atlas.masks)
        self.cases = [
            (term, scan)
            for scan in training.data.train
            for term in present(vocabulary.structures(scan), [*scan.sizes()])
        ]
        self.train_size, counts = len(self.cases), Counter(term for term, _ in self.cases)
        if len(counts) < 2:
            raise UserError(
                "the masks hold fewer than two structures, so no mask has a negative, and nothing "
                "would be learnt from them. Give more masks, or the terms alone."
            )
        # Sample a term by the square root of its scan count, and downweight large data sets.
        terms = np.array([term for term, _ in self.cases])
        sizes = [vocabulary.set_sizes[data_set_of(scan)] for _, scan in self.cases]
        weights = np.array(sizes) ** -0.5
        roots = [round(math.sqrt(counts[term])) for term, _ in self.cases]
        self.summed_weights = np.cumsum(roots * weights / np.bincount(terms, weights)[terms])

    def sample(self, case: int, rng: np.random.Generator) -> Batch:
        (term, scan), max_masks = self.cases[case], self.config.atlas.masks
        structures, modalities = self.vocabulary.structures(scan), scan.checked.stats.modalities
        centre = draw_voxel(scan, structures[term], rng)
        location = PatchLocation.around(centre, scan.shape, resolved(self.config.crop))
        mask = crop_mask(scan.mask(), location).numpy()
        others = [other for other in present(structures, np.unique(mask)) if other != term]
        terms = [term, *rng.permutation(others).tolist()][:max_masks]
        texts = [self.vocabulary.draw_text(term, rng) for term in terms]
        channel, padding = rng.integers(len(modalities)), max_masks - len(terms)
        return self._packer.pack(mask, structures, terms) | {
            "image": crop_image(scan.image()[channel : channel + 1], location),
            "terms": torch.tensor(terms + [-1] * padding),
            "ids": self.ids[texts + [0] * padding],
            "modality": torch.tensor([self.config.modalities.index(modalities[channel])]),
        }

    def augment(self, batch: Batch) -> Batch:
        return batch | {"masks": unpack_masks(batch)}

    def embed(self, network: nn.Module, batch: Batch) -> Batch:
        assert isinstance(network, Knowledge)
        valid = batch["terms"] >= 0
        pooled = network.pooled(batch["ids"][valid])
        names = pooled.new_zeros(*valid.shape, pooled.shape[1])
        names = names.index_put(_indices(valid, pooled.device), pooled)
        return {
            "regions": network(batch["image"], batch["masks"]),
            "names": network.queries(names, batch["modality"]),
            "terms": batch["terms"],
        }

    def losses(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(network, Knowledge)
        valid, device = batch["terms"] >= 0, batch["regions"].device
        regions, names = (batch[key][_indices(valid, device)] for key in ("regions", "names"))
        logits = network.logits(regions, names)
        return {"atlas": len(valid) * atlas_loss(logits, to_device(batch["terms"][valid], device))}


def _indices(chosen: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    return to_device(chosen.nonzero(), device).unbind(1)


TRAINING = KnowledgeTraining
