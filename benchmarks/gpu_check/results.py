"""The result of each check, and the table and the JSON file that hold them all."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


class CheckFailed(Exception):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise CheckFailed(message)


@dataclass(frozen=True)
class Target:
    bound: float
    is_upper: bool = False

    def is_met(self, value: float | None) -> bool:
        return value is not None and (value <= self.bound if self.is_upper else value >= self.bound)

    def __str__(self) -> str:
        return f"{'at most' if self.is_upper else 'at least'} {self.bound:.3g}"


TWICE_AS_FAST = Target(2)
MOSTLY_BUSY = Target(0.9)


@dataclass
class Result:
    """A check fills it in as it goes, so what it measured before a failure is kept."""

    name: str
    metrics: dict[str, Any] = field(default_factory=dict)
    targets: dict[str, Target] = field(default_factory=dict)
    """The performance targets of some metrics. Missing one is reported, but is not a failure."""
    error: str | None = None
    seconds: float = 0

    @property
    def missed(self) -> list[str]:
        return [key for key, target in self.targets.items() if not target.is_met(self.metrics[key])]

    @property
    def status(self) -> str:
        return "FAILED" if self.error else "target missed" if self.missed else "passed"

    def row(self) -> str:
        cells = [self.error] if self.error else []
        for key, value in self.metrics.items():
            text = f"{value:.3g}" if isinstance(value, float) else value
            cells.append(f"{key} {'not measured' if value is None else text}")
            if key in self.targets:
                cells[-1] += f" ({'MISSED: ' * (key in self.missed)}{self.targets[key]})"
        details = " ".join("; ".join(cells).replace("|", "/").split())
        return f"| {self.name} | {self.status} | {self.seconds:.0f} | {details} |"


def summary(machine: Mapping[str, Any], results: Sequence[Result]) -> str:
    failed = sum(bool(result.error) for result in results)
    return "\n".join(
        [
            "; ".join(f"{key}: {value}" for key, value in machine.items()),
            "\n| Check | Result | Seconds | Metrics |\n|---|---|---|---|",
            *(result.row() for result in results),
            f"\n{len(results) - failed} passed, {failed} failed\n",
        ]
    )


def write_results(folder: Path, machine: Mapping[str, Any], results: Sequence[Result]) -> None:
    checks = [asdict(r) | {"status": r.status, "missed": r.missed} for r in results]
    content = json.dumps({"machine": machine, "checks": checks}, indent=2)
    (folder / "results.json").write_text(content + "\n", encoding="utf-8")
    (folder / "summary.md").write_text(summary(machine, results), encoding="utf-8")
