"""`kill -9` at random moments, in every recipe."""

import math
import random
import time
from collections import Counter
from itertools import product
from pathlib import Path

from medloom.methods import registry
from soak.jobs import Bench, Job, assert_like, wait_until

from support.commands import steps_logged

KILLS, STEPS = 200, 12
PROMPTLY_S = 10


def kills(bench: Bench) -> str:
    kinds = [*product(registry.recipe_files(), (1, 2))]
    rng, moments, runs, delays = random.Random(0), Counter[str](), 0, []
    for number, (recipe, processes) in enumerate(kinds, start=1):
        own = {"atlas.crops": 2} if "knowledge" in recipe else {}
        words = bench.words(recipe, steps=STEPS, save_every=2, validate_every=5, **own)
        job, began = bench.start(words, processes=processes), time.monotonic()
        twin, whole_s = job.end(), time.monotonic() - began
        quota = math.ceil(KILLS * number / len(kinds))
        while moments.total() < quota:
            run = bench.new_path(recipe)
            while moments.total() < quota and not (run / "report.html").exists():
                before = _logged_at(run)
                job = bench.start(words, run, processes)
                time.sleep(rng.uniform(0, 0.7 * whole_s))
                if moment := _kill_one(job, rng, before, delays):
                    moments[moment] += 1
            assert_like(bench.start(words, run, processes).end(), twin)
            runs += 1
    when = ", ".join(f"{count} {moment}" for moment, count in sorted(moments.items()))
    return (
        f"{moments.total()} kills ({when}) in {runs} runs of {len(kinds) // 2} recipes, all like "
        f"their twins; {len(delays)} surviving processes ended within {max(delays):.1f} s"
    )


def _logged_at(run: Path) -> int:
    return (run / "metrics.jsonl").stat().st_mtime_ns if steps_logged(run) else 0


def _kill_one(job: Job, rng: random.Random, before: int, delays: list[float]) -> str | None:
    """When it struck, or None if the process had finished."""
    victim, was_training = rng.choice(job.ranks), _logged_at(job.run) > before
    victim.kill()
    victim.join()
    began, step = time.monotonic(), steps_logged(job.run)
    assert victim.exitcode in (0, -9), job.output
    if was_training and 0 < step < STEPS and len(job.ranks) > 1:
        wait_until(job.has_ended, "the survivor's end", PROMPTLY_S)
        delays.append(time.monotonic() - began)
        assert "lost contact" in job.output, job.output
    job.kill()  # as a launcher does
    if victim.exitcode == 0:
        return None
    if not was_training:
        return "while starting"
    return "among the steps" if step < STEPS else "in the last save or the report"
