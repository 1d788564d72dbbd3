"""The best, the median and the worst validation mask, for a run's report."""

from collections.abc import Callable, Sequence

from medloom.data.preprocessing.volume_cache import CachedVolume
from medloom.engine.method import Validation
from medloom.io.volume import Array
from medloom.methods.training import TrainingData
from medloom.report.figures import best_median_worst, overlay_figure
from medloom.report.page import Section


def case_section(
    data: TrainingData[CachedVolume],
    validation: Validation,
    label_maps: Callable[[CachedVolume], tuple[Array, Array, Sequence[str]]],
) -> Section:
    """`label_maps` gives a scan's true and found classes, and their names."""
    dices = {case: score["dice"] for case, score in validation.by_case.items()}
    chosen = [
        (f"{rank}, Dice {dices[case]:.3f}", data.val[case])
        for rank, case in best_median_worst(dices).items()
    ] or [("A training case, so a fit and not a test", data.train[0])]
    figures = [
        overlay_figure(
            f"{title}: {scan.checked.case.name}",
            scan.spacing_mm,
            scan.image()[0],
            *label_maps(scan),
        )
        for title, scan in chosen
    ]
    return Section("Cases", figures=figures)
