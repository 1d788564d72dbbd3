"""The conditions under which every benchmark runs, and the table row that it yields."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from timing import Cost, timed

PEERS = Path(__file__).parents[1] / "peers"


class Row(NamedTuple):
    title: str
    baseline: str
    medloom: str
    result: str
    target: str
    is_met: bool


@dataclass(frozen=True)
class Setting:
    data: Path
    scratch: Path
    precision: str
    peers_python: Path
    time_factor: float
    """Scales every training budget. Below 1, a run only shows that the benchmarks work."""

    def peer(self, script: str, *arguments: object) -> list[str]:
        return [*map(str, (self.peers_python, PEERS / script, self.precision, *arguments))]

    def medloom(self, *arguments: object) -> Cost:
        return timed(*arguments, "--device", "cpu", "--precision", self.precision)

    def score(self, metric: str, data: Path, *arguments: object) -> float:
        """Returns a metric on `val`, computed by the same code for medloom and its peers."""
        command = ["evaluate", *arguments, "--data", data, "--split", "val", "--json"]
        output = subprocess.check_output([sys.executable, "-m", "medloom", *map(str, command)])
        return json.loads(output)["metrics"][metric]
