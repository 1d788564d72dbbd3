"""`medloom predict`"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from medloom.commands.configuration import data_settings
from medloom.commands.ensemble import Ensemble
from medloom.commands.labelling import Labeller
from medloom.commands.mask_files import suffix_for
from medloom.commands.mask_prediction import MaskWriter
from medloom.commands.prompted_masks import PromptedMasks
from medloom.commands.prompting import refuse_prompts
from medloom.core import ranks
from medloom.core.errors import UserError, counted
from medloom.core.results import Result, text_table
from medloom.data.cache import file_states
from medloom.data.cases import Case, Discovered
from medloom.data.checks import stop_at_errors
from medloom.engine.launch import on_all_devices
from medloom.io.files import PathLike, absolute, pretty_path
from medloom.io.manifest import Manifest, ManifestEntry, digest_of
from medloom.io.mask_folder import MaskFolder
from medloom.io.predictions_file import PredictionsFile
from medloom.tasks.label_metrics import chosen_classes
from medloom.tasks.prompts import parse_prompts


@dataclass(frozen=True)
class PredictResult(Result):
    folder: Path
    masks: dict[str, Path]
    """Each case's label map."""
    volumes_ml: dict[str, dict[str, float]]
    """By case, then by label."""
    labels: dict[str, str] = field(default_factory=dict, repr=False)
    """A classifier's label for each file; several are joined with `;`."""
    probabilities: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)
    """By file, then by class."""
    pixels: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)
    """For 2D images, in the place of `volumes_ml`."""
    kept: int = 0
    """The scans among those that an earlier call had finished."""

    def __repr__(self) -> str:
        filled = (
            "labels, probabilities"
            if self.labels
            else f"masks, {'pixels' if self.pixels else 'volumes_ml'}"
        )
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
        kept = f", and kept {self.kept:,} from before" if self.kept else ""
        new = len(self.labels or self.masks) - self.kept
        if self.labels:
            file = pretty_path(PredictionsFile(self.folder).path)
            return f"Wrote the labels of {counted(new, 'scan')} to {file}{kept}"
        return f"Wrote {counted(new, 'mask')} to {pretty_path(self.folder)}{kept}"


@on_all_devices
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
    tta: bool = False,
    ensemble: PathLike | Sequence[PathLike] | None = None,
    format: str = "nifti",
    devices: int | None = None,
    nodes: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    set: Mapping[str, Any] | None = None,
) -> PredictResult:
    """Write a mask or a label for each scan in `inputs`: files, folders or tables.

    Masks lie on their scan's own grid; labels go to `predictions.csv`. A broken scan does not stop
    the others; it is named in the error at the end, and a second call does only what is missing.
    With the `format` "dicom-seg", the mask of a DICOM series is a segmentation that refers to it.
    `tta` adds mirrored views, and `ensemble` further models, whose probabilities are averaged.

    An image-text model takes each `prompt`, a name or `NAME=TEXT`, as a rival class or, with
    `multi_label`, as a finding of its own. SAT takes each as a structure; without any, it looks
    for all that it was trained on in the scan's modality.
    """
    prompts = parse_prompts(prompt)
    models = Ensemble.open(model, ensemble, tta, device, precision)
    opened = models.first
    opened.refuse_encoder()
    refuse_prompts(opened, prompts, multi_label)
    settings = data_settings(inputs, set)
    found = opened.find_inputs(settings)
    suffix = suffix_for(format, opened.info.flat)
    asked = [models.digest(), repr(prompts), multi_label, modality]
    if opened.info.task == "masks":
        prompted = PromptedMasks(models, prompts, found.cases) if opened.info.reads_terms else None
        folder = MaskFolder(absolute(out), (prompted or opened.info).labels, suffix)
        request = digest_of(asked, separate, probabilities, format)
        writer = MaskWriter(models, prompted, folder, separate, probabilities, request)
        sizes = writer.write_all(found, modality)
        masks = {name: folder.label_map(name) for name in sizes}
        volumes_ml, pixels = ({}, sizes) if opened.info.flat else (sizes, {})
        result = PredictResult(folder.path, masks, volumes_ml, pixels=pixels, kept=writer.kept)
    elif separate or format != "nifti":
        flag = "--separate" if separate else "--format"
        raise UserError(f"{flag} is for masks, and this model gives labels. Leave it out.")
    else:
        file, labeller = PredictionsFile(absolute(out)), Labeller.of(models, prompts, multi_label)
        file.refuse_to_overwrite(labeller.classes.names, map(Path, settings.sources))
        result = _predict_labels(labeller, found, file, modality, digest_of(asked))
    ranks.wait_for_all()  # until all is written, no process may end in an error
    written = result.masks or result.labels
    stop_at_errors(
        found.problems,
        f"The rest is done. {result._summary()}." if written else "Nothing was written.",
    )
    return result


def _predict_labels(
    labeller: Labeller,
    found: Discovered,
    file: PredictionsFile,
    modality: str | None,
    request: str,
) -> PredictResult:
    """The file also keeps the rows of other scans, from earlier calls that asked the same."""
    manifest, names = Manifest(file.folder, "labels", is_valid=True), labeller.classes.names

    def keys(case: Case) -> tuple[str, str, str]:
        state = digest_of(file_states(case), case.modalities, case.orientation)
        return digest_of(case.scan_key), request, state

    missing = [case for case in found.cases if manifest.result(*keys(case)) is None]
    ranks.wait_for_all()  # all have read the ledger before it grows
    failed = {digest_of(case.scan_key) for case in missing}
    for case, row in labeller.by_case(missing, found.problems, modality):
        scan, _, state = keys(case)
        manifest.add(
            ManifestEntry(scan, str(case.images[0]), request, state, row.tolist()), ranks.is_first()
        )
        failed.discard(scan)
    asked = {digest_of(case.scan_key): None for case in found.cases}
    earlier = [own for own in manifest.entries if own not in asked and file.path.exists()]
    entries = [manifest.entries[scan] for scan in (*earlier, *asked) if scan not in failed]
    entries = [own for own in entries if own.request == request]
    probabilities = np.reshape([own.result for own in entries], (-1, len(names)))
    chosen = chosen_classes(probabilities, labeller.classes.multi_label)
    labels = [";".join(compress(names, row)) for row in chosen]
    if len(asked) > len(failed) and ranks.is_first():
        file.write([own.name for own in entries], labels, names, probabilities)
    own_rows = [
        (own, label) for own, label in zip(entries, labels, strict=True) if own.scan in asked
    ]
    return PredictResult(
        file.folder,
        masks={},
        volumes_ml={},
        labels={own.name: label for own, label in own_rows},
        probabilities={own.name: dict(zip(names, own.result, strict=True)) for own, _ in own_rows},
        kept=len(found.cases) - len(missing),
    )
