"""A run's `report.html`."""

from collections.abc import Mapping, Sequence

from medloom.io.run_folder import RunFolder
from medloom.report.figures import curve_figure
from medloom.report.page import Section, write_page

SPELLINGS = {"dice": "Dice", "auroc": "AUROC", "knn": "kNN"}
WATCHED = {"spread": "Spread of the features (0 is a collapse)", "rank": "Rank of the features"}


def write_run_report(
    run: RunFolder,
    title: str,
    facts: Mapping[str, str],
    scores: Sequence[Mapping[str, str]],
    own_sections: Sequence[Section],
) -> None:
    lines = run.read_metrics()

    def by_step(name: str) -> dict[int, float]:
        return {line["step"]: line[name] for line in lines if name in line}

    losses = {"training": by_step("loss"), "validation": by_step("val_loss")}
    curves = [curve_figure("Loss", {name: series for name, series in losses.items() if series})]
    for key in lines[-1]:
        if key.startswith("val_") and key != "val_loss" and "/" not in key:
            name = key.removeprefix("val_")
            words = " ".join(SPELLINGS.get(word, word) for word in name.split("_"))
            curves.append(curve_figure(f"Validation {words}", {name: by_step(key)}))
        elif key in WATCHED:
            curves.append(curve_figure(WATCHED[key], {key: by_step(key)}))
    curves.append(curve_figure("Learning rate", {"lr": by_step("lr")}))

    about_scores = (
        "The last step's model on the validation cases, as they were prepared for training, "
        "with 95% intervals from a bootstrap over patients."
        if scores
        else "No validation case was scored, so nothing here says how the model does on new scans."
    )
    sections = [
        Section("Validation", about_scores, table=scores),
        Section("Curves", figures=curves),
        *own_sections,
        Section("Settings", code=run.config.read_text(encoding="utf-8"), folded=True),
    ]
    write_page(run.report, title, facts, sections)
