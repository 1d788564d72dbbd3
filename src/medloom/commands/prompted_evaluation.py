"""Scoring masks from prompts. Each label has its own mask, whatever else is asked for."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from medloom.commands.ensemble import Ensemble
from medloom.commands.mask_evaluation import label_scores
from medloom.commands.mask_sources import FoundMask
from medloom.commands.mask_summary import ScoredCase
from medloom.commands.prompted_masks import PromptedMasks
from medloom.commands.term_modality import with_modality
from medloom.core.console import note, warn
from medloom.core.errors import UserError, did_you_mean
from medloom.data.cases import UNKNOWN, Case
from medloom.data.checks import CheckedCase
from medloom.data.labels import IGNORED, label_key
from medloom.data.reading import load_case
from medloom.data.terms import terms_of
from medloom.tasks.mask_metrics import diagonal_mm
from medloom.tasks.prompted_masks import THRESHOLD, filled
from medloom.tasks.prompts import Prompt


class FromPrompts:
    def __init__(
        self, models: Ensemble, cases: Sequence[CheckedCase], given: Sequence[Prompt]
    ) -> None:
        """Without prompts, it asks for the data's labels that the model was trained on."""
        model = self.model = models.first
        self.rename, self._are_given = model.settings.terms.rename, bool(given)
        labelled = {
            term: None for case in cases for term in terms_of(case.case.source, self.rename)
        }
        for name in (own.name for own in given if label_key(own.name) not in labelled):
            raise UserError(
                f"no scored case has the label {name}, so that prompt cannot be scored. "
                f"{did_you_mean(name, labelled)}\n"
                'For other words than a label\'s name, write --prompt "LABEL=your words".'
            )
        trained = {*map(label_key, model.info.labels.values())} or labelled
        if not (prompts := given or [Prompt(term) for term in labelled if term in trained]):
            raise UserError(
                f"the model was trained on none of the data's labels ({', '.join(labelled)}). "
                'Say what each is, with --prompt "LABEL=your words".'
            )
        self.masks = PromptedMasks(models, prompts)
        self.numbers = {label_key(name): number for number, name in self.masks.labels.items()}
        self._held: dict[object, set[str]] = defaultdict(set)
        taken = [(own.case, self._with_modality(own)) for own in cases]
        unnamed = Counter(new.modalities[0] for old, new in taken if UNKNOWN in old.modalities)
        if unnamed and len(model.info.modalities) > 1:
            counts = " and ".join(f"{count} {name}" for name, count in unnamed.items())
            note(f"Scans whose data names no modality are taken as {counts}.")
        listed: dict[Hashable, tuple[str, set[str]]] = {}
        for case in cases:
            source, present = case.case.source, {*case.stats.mask_values}
            terms = terms_of(source, self.rename)
            self._held[source.key] |= {term for term, own in terms.items() if present & {*own}}
            listed.setdefault(source.key, (source.name, set()))[1].update(terms)
        for key, (name, terms_listed) in listed.items():
            if unheld := sorted(terms_listed & self.numbers.keys() - self._held[key]):
                warn(
                    f"no scored mask of {name} holds {', '.join(unheld)}. There that is taken as "
                    "not annotated, and is not scored."
                )

    def _with_modality(self, checked: CheckedCase) -> Case:
        """As in training, so that the data that a model trained with can be scored."""
        return with_modality(self.model.info, checked.case, None, checked.stats.modalities[0])

    def _annotated(self, checked: CheckedCase) -> dict[str, list[int]]:
        source = checked.case.source
        terms = terms_of(source, self.rename).items()
        return {term: own for term, own in terms if term in self._held[source.key]}

    def score(self, checked: CheckedCase, tolerance_mm: float) -> ScoredCase:
        case, terms = self._with_modality(checked), self._annotated(checked)
        loaded, asked = load_case(case), [term for term in terms if term in self.numbers]
        grid, by_label = loaded.image.grid, {}
        results = self.masks.parts(case, loaded, [self.numbers[term] for term in asked])
        for term, parts in zip(asked, results, strict=True):
            found = (filled(parts, grid.shape) > THRESHOLD) & (loaded.mask != IGNORED)
            by_label[term] = label_scores(found, loaded.region(*terms[term]), grid, tolerance_mm)
        unscored = [] if self._are_given else [term for term in terms if term not in asked]
        return ScoredCase(checked, by_label, diagonal_mm(grid.shape, grid.spacing_mm), unscored)

    def __call__(self, checked: CheckedCase) -> FoundMask:
        """As one label map under the data's own names, for a picture."""
        case, terms = self._with_modality(checked), self._annotated(checked)
        loaded = load_case(case)
        names = {
            self.numbers[term]: checked.labels[values[0]]
            for term, values in terms.items()
            if term in self.numbers
        }
        return FoundMask(loaded, self.masks.classes(case, loaded, [*names]), names)
