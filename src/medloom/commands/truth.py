"""What a case needs in order to teach or test a task, and the words for that."""

from medloom.data.cases import Case
from medloom.io.model_folder import Task

WITH_TRUTH = {
    "encoder": "",
    "masks": " with a mask",
    "labels": " with a label",
    "reports": " with a report",
    "terms": " with a mask",
}
NO_TRUTH = {
    "masks": "no scan has a mask. Give the folder that holds both `images/` and `labels/`, "
    "a table with a `mask` column, or a Decathlon or nnU-Net folder.",
    "labels": "no scan has a label. Give the folder above the classes' folders, or a table "
    "with a `label` column or a 0/1 column for each finding. "
    "--set data.columns.label=NAME names any other column.",
    "reports": "no image has a report. Give a table with a `text` column, or with `findings` and "
    "`impression`. --set data.columns.text=NAME names any other column.",
}
NO_TRUTH["terms"] = NO_TRUTH["masks"]
NO_TERMS = (
    "no source holds terms. Name one with a --data of its own: a JSON file such as "
    '{"liver": {"cleaned_definition": "A gland that makes bile.", "synonyms": ["hepar"]}}.'
)


def has_truth(case: Case, task: Task) -> bool:
    truths = {
        "encoder": True,
        "masks": case.mask,
        "labels": case.class_labels,
        "reports": case.report,
    }
    return truths["masks" if task == "terms" else task] is not None
