"""`medloom predict`"""

from collections.abc import Mapping, Sequence
from typing import Any

from medloom.core import ranks
from medloom.data.checks import stop_at_errors
from medloom.data.settings import data_settings
from medloom.engine.launch import on_all_devices
from medloom.inference.predictor import find_inputs
from medloom.io.files import PathLike, absolute, check_writable
from medloom.methods.loading import load_ensemble, prediction_task
from medloom.tasks.base import Options
from medloom.tasks.prompts import parse_prompts
from medloom.tasks.results import PredictResult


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
    overwrite: bool = False,
    devices: int | None = None,
    nodes: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    set: Mapping[str, Any] | None = None,
) -> PredictResult:
    """Write a mask, a label or a value for each scan in `inputs`.

    `model` is a model or run folder, or a model from `medloom.load`. `inputs` is a file, a folder,
    a table or a pandas DataFrame, or a list of those.

    Masks are resampled to each scan's original grid; labels and values go to `predictions.csv`.
    A broken scan does not stop the others: the final error names it, and a second call does only
    what is missing.

    With `format="dicom-seg"`, the mask of a DICOM series is a DICOM segmentation that refers to it,
    and with `format="rtstruct"` a radiotherapy structure set.
    `tta` (test-time augmentation) averages the probabilities over flips, `ensemble` over models.

    `review.csv` and `review.html` list the least confident cases first, and flag those that are
    unlike the training data.

    A file in `out` that medloom did not write is refused, and an edited one is kept or moved to a
    backup. With `overwrite`, both are replaced; an input never is.

    An image-text model takes each `prompt`, a name or `NAME=TEXT`, as a class of a multi-class
    problem or, with `multi_label`, as an independent label. SAT takes each as a structure; without
    any, it segments every structure that it was trained on in the scan's modality.
    """
    options = Options(
        parse_prompts(prompt),
        multi_label,
        tta,
        separate,
        probabilities,
        format,
        modality,
        overwrite=overwrite,
    )
    check_writable(folder := absolute(out))
    models = load_ensemble(model, ensemble, device, precision)
    task = prediction_task(models.first, options)
    settings = data_settings(inputs, set)
    discovered = find_inputs(settings, models.first)
    predictor = task.for_prediction(models, options, discovered.cases)
    result = predictor.write(discovered, folder, settings.sources)
    ranks.wait_for_all()  # no process may exit with an error until everything is written
    written = result.masks or result.labels or result.values
    outcome = f"The rest is done. {result.summary()}." if written else "Nothing was written."
    stop_at_errors(discovered.problems, outcome)
    return result
