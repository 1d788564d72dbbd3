"""One training step of HySparK at the published widths: medloom against the plain dense version.

Each version runs in a process of its own, by turns, on the same weights, input and mask, in
fp32. A step is forward, backward, clipping and AdamW.

    python benchmarks/hyspark_step.py [--side 96] [--batch 1] [--device cpu]
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from timing import peak_bytes
from torch import Tensor

from medloom.engine.hardware import Hardware
from medloom.engine.optimizers import build_optimizer
from medloom.engine.settings import OptimizerSettings
from medloom.methods.hyspark.loss import squared_error
from medloom.methods.hyspark.network import HySparK
from medloom.methods.hyspark.published import own_key
from medloom.networks.settings import HybridEncoderSettings
from medloom.networks.visible import VisiblePatches, to_voxels

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "parity")]

import weights  # noqa: E402
from support.dense_hyspark import DenseHySparK  # noqa: E402

Version = tuple[Callable[[], Tensor], torch.optim.Optimizer]
MANIFEST = TESTS / "parity" / "hyspark" / "manifest.json"


def dense(volumes: Tensor, visible: VisiblePatches) -> Version:
    state = {key: value.to(volumes.device) for key, value in weights.state_dict(MANIFEST).items()}
    trained = [value.requires_grad_() for value in state.values() if value.is_floating_point()]
    network = DenseHySparK(state, heads=12)
    return lambda: network.loss(volumes, visible.mask()), torch.optim.AdamW(trained, 1e-4)


def medloom(volumes: Tensor, visible: VisiblePatches) -> Version:
    network = HySparK(1, HybridEncoderSettings(), 768)
    state = network.state_dict()
    for published, shape in json.loads(MANIFEST.read_text()).items():
        if key := own_key(published):
            state[key].copy_(weights.tensor(published, shape).view_as(state[key]))
    del state
    Hardware(volumes.device, "fp32").place(network)
    hidden = to_voxels(~visible.mask(), 16)

    def loss() -> Tensor:
        fresh = VisiblePatches(visible.shown, visible.grid)  # its halos are numbered every step
        return squared_error(network(volumes, fresh), volumes, hidden, 16) / hidden.sum()

    return loss, build_optimizer(network, OptimizerSettings(lr=1e-4))


def measure(options: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    side = options.side // 16
    volumes = torch.randn(options.batch, 1, *[options.side] * 3).to(options.device)
    shown = torch.rand(options.batch, side**3).argsort()[:, : round(side**3 / 4)].sort().values
    build = {"dense": dense, "medloom": medloom}[options.version]
    loss, optimizer = build(volumes, VisiblePatches(shown.to(options.device), (side, side, side)))
    seconds, losses = [], []
    for _ in range(1 + options.steps):
        began = time.perf_counter()
        optimizer.zero_grad()
        value = loss()
        value.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 5)
        optimizer.step()
        losses.append(value.item())  # which also waits for a GPU
        seconds.append(time.perf_counter() - began)
    if volumes.is_cuda:
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = peak_bytes(resource.getrusage(resource.RUSAGE_SELF))
    return {"seconds": statistics.median(seconds[1:]), "peak_gb": peak / 1e9, "loss": losses[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=96)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one that is not")
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--version", choices=["dense", "medloom"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.version:
        return print(json.dumps(measure(options)))

    turns: dict[str, list[dict[str, float]]] = {"dense": [], "medloom": []}
    for _ in range(options.turns):
        for version, results in turns.items():
            results.append(
                json.loads(
                    subprocess.check_output([sys.executable, *sys.argv, "--version", version])
                )
            )
            print(
                f"{version:8}",
                "{seconds:6.2f} s {peak_gb:6.2f} GB   first loss {loss:.6f}".format(**results[-1]),
            )

    def ratio(name: str) -> float:
        ours, plain = (
            statistics.median(turn[name] for turn in turns[key]) for key in ("medloom", "dense")
        )
        return ours / plain

    print(f"{1 / ratio('seconds'):.2f} times as fast, with {1 - ratio('peak_gb'):.0%} less memory")


if __name__ == "__main__":
    main()
