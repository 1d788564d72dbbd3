"""What a case needs in order to teach or test a task, and the words for that."""

from medloom.data.cases import Case
from medloom.io.model_folder import Task

WITH_TRUTH = {"encoder": "", "masks": " with a mask", "labels": " with a label"}
NO_TRUTH = {
    "masks": "no scan has a mask. Give the folder that holds both `images/` and `labels/`, "
    "a table with a `mask` column, or a Decathlon or nnU-Net folder.",
    "labels": "no scan has a label. Give the folder above the classes' folders, or a table "
    "with a `label` column or a 0/1 column for each finding. "
    "--set data.columns.label=NAME names any other column.",
}


def has_truth(case: Case, task: Task) -> bool:
    return {"encoder": True, "masks": bool(case.mask), "labels": case.marks is not None}[task]
