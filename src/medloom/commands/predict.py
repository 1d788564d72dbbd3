"""`medloom predict`"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

from medloom.commands.case_features import probabilities_by_case
from medloom.commands.configuration import data_settings
from medloom.commands.mask_prediction import MaskWriter
from medloom.commands.open_model import OpenModel
from medloom.commands.prompted_masks import PromptedMasks
from medloom.commands.prompting import Labeller, labeller_for, refuse_prompts
from medloom.commands.wording import text_table
from medloom.core.errors import UserError, counted
from medloom.data.cases import Found
from medloom.data.survey import stop_at_errors
from medloom.io.files import PathLike, absolute, shown
from medloom.io.mask_folder import MaskFolder
from medloom.io.predictions_file import PredictionsFile
from medloom.tasks.label_metrics import chosen_classes
from medloom.tasks.prompts import parse_prompts


@dataclass(frozen=True)
class PredictResult:
    folder: Path
    masks: dict[str, Path]
    """Each case's label map."""
    volumes_ml: dict[str, dict[str, float]]
    """By case, then by label."""
    labels: dict[str, str] = field(default_factory=dict, repr=False)
    """A classifier's label for each file; several are joined with `;`."""
    probabilities: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)
    """By file, then by class."""

    def __repr__(self) -> str:
        filled = "labels, probabilities" if self.labels else "masks, volumes_ml"
        return f"<{self._summary()}; see {filled}>"

    def __str__(self) -> str:
        if len(self.probabilities) == 1:
            [own] = self.probabilities.values()
            rows = [{"Label": name, "Probability": f"{value:.3f}"} for name, value in own.items()]
        elif len(self.volumes_ml) == 1 and any(self.volumes_ml.values()):
            [own] = self.volumes_ml.values()
            rows = [{"Label": name, "mL": f"{value:,.1f}"} for name, value in own.items()]
        else:
            return self._summary()
        return f"{text_table(rows)}\n{self._summary()}"

    def _summary(self) -> str:
        if self.labels:
            file = shown(PredictionsFile(self.folder).path)
            return f"Wrote the labels of {counted(len(self.labels), 'scan')} to {file}"
        return f"Wrote {counted(len(self.masks), 'mask')} to {shown(self.folder)}"


def predict(
    model: PathLike,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    prompt: str | Sequence[str] | None = None,
    multi_label: bool = False,
    modality: str | None = None,
    separate: bool = False,
    probabilities: bool = False,
    device: str = "auto",
    precision: str = "auto",
    set: Mapping[str, Any] | None = None,
) -> PredictResult:
    """Write a mask or a label for each scan in `inputs`: files, folders or tables.

    Masks lie on their scan's own grid; labels go to `predictions.csv`. A broken scan does not stop
    the others; it is named in the error at the end.

    An image-text model takes each `prompt`, a name or `NAME=TEXT`, as a rival class or, with
    `multi_label`, as a finding of its own. SAT takes each as a structure; without any, it looks
    for all that it was trained on in the scan's modality.
    """
    prompts = parse_prompts(prompt)
    opened = OpenModel(model, device, precision)
    opened.refuse_encoder()
    refuse_prompts(opened, prompts, multi_label)
    settings = data_settings(inputs, set)
    found = opened.find_inputs(settings)
    if opened.info.task == "masks":
        prompted = PromptedMasks(opened, prompts, found.cases) if opened.info.reads_terms else None
        folder = MaskFolder(absolute(out), (prompted or opened.info).labels)
        writer = MaskWriter(opened, prompted, folder, separate, probabilities)
        volumes_ml = writer.write_all(found, modality)
        masks = {name: folder.label_map(name) for name in volumes_ml}
        result = PredictResult(folder.path, masks, volumes_ml)
    elif separate:
        raise UserError("--separate is for masks, and this model gives labels. Leave it out.")
    else:
        file, labeller = PredictionsFile(absolute(out)), labeller_for(opened, prompts, multi_label)
        file.refuse_to_overwrite(labeller.classes.names, map(Path, settings.sources))
        result = _predict_labels(opened, labeller, found, file, modality)
    written = result.masks or result.labels
    stop_at_errors(
        found.problems,
        f"{result._summary()}, for the other scans." if written else "Nothing was written.",
    )
    return result


def _predict_labels(
    model: OpenModel, labeller: Labeller, found: Found, file: PredictionsFile, modality: str | None
) -> PredictResult:
    names = labeller.classes.names
    cases, probabilities = probabilities_by_case(
        model, labeller, found.cases, found.problems, modality
    )
    images = [str(case.images[0]) for case in cases]
    chosen = chosen_classes(probabilities, labeller.classes.multi_label)
    labels = [";".join(compress(names, row)) for row in chosen]
    if cases:
        file.write(images, labels, names, probabilities)
    rows = [dict(zip(names, row, strict=True)) for row in probabilities.tolist()]
    return PredictResult(
        file.folder,
        masks={},
        volumes_ml={},
        labels=dict(zip(images, labels, strict=True)),
        probabilities=dict(zip(images, rows, strict=True)),
    )
