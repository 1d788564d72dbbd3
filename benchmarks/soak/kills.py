"""Kills every recipe with `kill -9` at random moments, and checks that it resumes exactly."""

import math
import random
import time
from collections import Counter
from itertools import product
from pathlib import Path

from medloom.methods import registry
from soak.jobs import Bench, Job, assert_identical, wait_until

from support.commands import steps_logged

KILLS, STEPS = 200, 12
EXIT_TIMEOUT_S = 10


def kills(bench: Bench) -> str:
    setups = [*product(registry.recipe_files(), (1, 2))]
    rng, phases, runs, delays = random.Random(0), Counter[str](), 0, []
    for number, (recipe, processes) in enumerate(setups, start=1):
        settings = {"atlas.crops": 2} if "knowledge" in recipe else {}
        arguments = bench.arguments(recipe, steps=STEPS, save_every=2, validate_every=5, **settings)
        job, started = bench.start(arguments, processes=processes), time.monotonic()
        reference, run_s = job.end(), time.monotonic() - started
        quota = math.ceil(KILLS * number / len(setups))
        while phases.total() < quota:
            run = bench.new_path(recipe)
            while phases.total() < quota and not (run / "report.html").exists():
                before = _logged_at(run)
                job = bench.start(arguments, run, processes)
                time.sleep(rng.uniform(0, 0.7 * run_s))
                if phase := _kill_one(job, rng, before, delays):
                    phases[phase] += 1
            assert_identical(bench.start(arguments, run, processes).end(), reference)
            runs += 1
    when = ", ".join(f"{count} {phase}" for phase, count in sorted(phases.items()))
    return (
        f"{phases.total()} kills ({when}) in {runs} runs of {len(setups) // 2} recipes, which all "
        f"matched their references; {len(delays)} surviving processes exited within "
        f"{max(delays):.1f} s"
    )


def _logged_at(run: Path) -> int:
    return (run / "metrics.jsonl").stat().st_mtime_ns if steps_logged(run) else 0


def _kill_one(job: Job, rng: random.Random, before: int, delays: list[float]) -> str | None:
    """Kills a random process, and returns the phase that it was in, or None if it had finished."""
    victim, was_training = rng.choice(job.ranks), _logged_at(job.run) > before
    victim.kill()
    victim.join()
    started, step = time.monotonic(), steps_logged(job.run)
    assert victim.exitcode in (0, -9), job.output
    if was_training and 0 < step < STEPS and len(job.ranks) > 1:
        wait_until(job.has_ended, "the survivor's end", EXIT_TIMEOUT_S)
        delays.append(time.monotonic() - started)
        assert "lost contact" in job.output, job.output
    job.kill()  # as a launcher does
    if victim.exitcode == 0:
        return None
    if not was_training:
        return "during start-up"
    return "during training" if step < STEPS else "during the last save or the report"
