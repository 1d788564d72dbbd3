"""What every contest is given, and what it gives."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from timing import Cost, timed

PEERS = Path(__file__).parents[1] / "peers"


class Row(NamedTuple):
    work: str
    rival: str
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
    """On every training's minutes. Under 1, a run only shows that the contests work."""

    def peer(self, script: str, *words: object) -> list[str]:
        return [*map(str, (self.peers_python, PEERS / script, self.precision, *words))]

    def medloom(self, *words: object) -> Cost:
        return timed(*words, "--device", "cpu", "--precision", self.precision)

    def score(self, metric: str, data: Path, *words: object) -> float:
        """On `val`, by the same code for medloom and its peers."""
        own = ["evaluate", *words, "--data", data, "--split", "val", "--json"]
        output = subprocess.check_output([sys.executable, "-m", "medloom", *map(str, own)])
        return json.loads(output)["metrics"][metric]
