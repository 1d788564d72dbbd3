"""A scan's modality, for a model that adds it to every prompt. `predict` never guesses it."""

from dataclasses import replace

from medloom.core.errors import UserError, did_you_mean
from medloom.data.cases import UNKNOWN, Case, modality_name
from medloom.io.files import UnusableFile, read_json
from medloom.io.model_folder import ModelInfo
from medloom.io.names import stem


def known_modality(info: ModelInfo, given: str) -> str:
    known = [name for [name] in info.modalities]
    if modality_name(given) not in known:
        raise UserError(
            f"the model was not trained on the modality {given}. "
            + (did_you_mean(given, known) or "It has seen no scan.")
        )
    return modality_name(given)


def with_modality(
    info: ModelInfo, case: Case, given: str | None, judged: str | None = None
) -> Case:
    """`given`, else what the data or a BIDS sidecar says, else the model's only one.

    `judged` is from the scan's values, which tell CT from MRI and no more.
    """
    path, known = case.images[0], [name for [name] in info.modalities]
    if given:
        return replace(case, modalities=(known_modality(info, given),) * len(case.modalities))
    names = case.modalities
    if UNKNOWN in names:
        sidecar = path.with_name(f"{stem(path)}.json")
        stated = read_json(sidecar).get("Modality") if sidecar.is_file() else None
        stated = stated or (judged if {*known} == {"ct", "mr"} else None)
        if not stated and len(known) > 1:
            raise UnusableFile(
                path,
                f"does not say whether it is {' or '.join(known)}. Say which, with "
                "--set data.modality=NAME, predict's --modality, or a table's `modality` column.",
            )
        names = (modality_name(str(stated or "".join(known))),) * len(names)
    try:
        return replace(case, modalities=tuple(known_modality(info, name) for name in names))
    except UserError as error:
        raise UnusableFile(
            path,
            f"cannot be used: {error} --modality, or --set data.modalities.OLD=NEW, renames it.",
        ) from None
