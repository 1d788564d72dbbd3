"""Compares a training step with that of the recipe's plain version, eager or compiled."""

from functools import partial
from statistics import median

from gpu_check.jobs import Context, Job
from gpu_check.results import MOSTLY_BUSY, TWICE_AS_FAST, Result

from steps.measure import Comparison, compare


def check(context: Context, recipe: str, result: Result, compiled: bool = False) -> None:
    on_gpu = context.on_gpu
    sizes = {} if on_gpu else _tiny_sizes(recipe)
    # Generating a CPU's code takes minutes, so there the graphs are only traced.
    backend = ("inductor" if on_gpu else "eager") if compiled else None
    turns = 3 if on_gpu else 1
    work = partial(compare, recipe, context.hardware, turns, context.scratch, backend, **sizes)
    comparison: Comparison = Job(context, result.name, work).result()

    metrics, plain_s = result.metrics, median(comparison.plain.seconds)
    metrics |= {"size": comparison.sample, "speedup": median(comparison.speedups)}
    metrics["fraction_of_peak_flops"] = comparison.fraction_of_peak
    step_s = median(comparison.medloom.seconds)
    metrics["plain_fraction_of_peak_flops"] = comparison.fraction_of_peak * step_s / plain_s
    costs = {"": comparison.medloom, "plain_": comparison.plain}
    if comparison.compiled:
        plain, medloom = comparison.compiled
        costs |= {"compiled_": medloom, "compiled_plain_": plain}
        metrics["gain_from_compiling"] = step_s / median(medloom.seconds)
        metrics["speedup_over_compiled_plain"] = median(plain.seconds) / step_s
        metrics["compiled_fraction_of_peak_flops"] = (
            comparison.fraction_of_peak * metrics["gain_from_compiling"]
        )
        metrics["compiled_first_step_s"] = medloom.first_step_s
    for prefix, cost in costs.items():
        metrics[f"{prefix}step_s"] = median(cost.seconds)
        metrics[f"{prefix}peak_gb"] = cost.peak_bytes and cost.peak_bytes / 1e9
        metrics[f"{prefix}busy"] = cost.busy
    if on_gpu:
        result.targets |= {"speedup": TWICE_AS_FAST, "busy": MOSTLY_BUSY}


def _tiny_sizes(recipe: str) -> dict[str, object]:
    """Most plain versions exist only at the published widths, so only their inputs shrink."""
    if recipe in ("byol", "simsiam", "classify"):
        return {"backbone.name": "resnet14t_narrow", "images.size": 32}
    return {"crop": [32, 32, 32]} if recipe.startswith("hyspark") else {}
