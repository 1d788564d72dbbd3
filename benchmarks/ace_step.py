"""One training step of ACE-LoRA at the published size: medloom against the plain version.

Both take turns in one process, on the same weights, images and reports, in fp32 and without
dropout. A step is forward, backward and AdamW. The plain version runs every report at length 256.
Activation memory is what autograd keeps for the backward pass, without the weights.

    python benchmarks/ace_step.py TABLE [--batch 4] [--turns 4] [--device cpu]
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

import medloom
from medloom.data.discover import discover
from medloom.data.reports import cleaned
from medloom.data.settings import DataSettings
from medloom.data.tokens import Tokenizer
from medloom.engine.batches import spread_over
from medloom.io.model_folder import ModelFolder
from medloom.methods.ace_lora.loss import label_groups, label_guided_loss
from medloom.methods.ace_lora.method import AceTraining
from medloom.methods.pretrained import read_tokenizer

TESTS = Path(__file__).parents[1] / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "parity")]

import weights  # noqa: E402
from support import reports  # noqa: E402
from support.plain_ace import PlainAce  # noqa: E402

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
Version = tuple[Loss, list[Tensor]]


def own_version(device: str) -> Version:
    with TemporaryDirectory() as name:
        folder = Path(name)
        files = [
            reports.write_adapter(folder / "adapter.pt", "adapter-manifest.json"),
            reports.write_open_clip(folder / "base", tiny=False),
        ]
        masked = {"published_faults": False, "dropout": 0}
        model = ModelFolder.open(
            medloom.import_checkpoint("ace-lora", files, folder / "model", set=masked)
        )
        network = AceTraining.network_for(model.info)
        network.load_state_dict(model.weights())

    def loss(images: Tensor, ids: Tensor, groups: Tensor) -> Tensor:
        logits = network.scale * network(images) @ network.embed_texts(ids).T
        return label_guided_loss(logits, groups) / len(ids)

    return loss, list(network.to(device).parameters())


def plain_version(device: str) -> Version:
    base = {key: own.to(device) for key, own in reports.base_weights("manifest.json").items()}
    adapter = weights.state_dict(reports.PARITY / "adapter-manifest.json")
    adapter["logit_scale"] = torch.tensor(20.0)
    adapter = {key: own.to(device).requires_grad_() for key, own in adapter.items()}
    plain = PlainAce(base, adapter, heads=12, masks_pads=True)
    return lambda images, ids, groups: plain.loss(images, ids, groups[:, None]), [*plain.w.values()]


def step(version: Version, batch: Iterable[Tensor]) -> tuple[float, float, float]:
    """Seconds, MiB of activations, and the loss. The rate is 0, so the weights stay the same."""
    loss_of, parameters = version
    optimizer = torch.optim.AdamW([own for own in parameters if own.requires_grad], lr=0)
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    began = time.perf_counter()
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = loss_of(*batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    value = loss.item()  # which also waits for a GPU
    seconds = time.perf_counter() - began
    of_weights = {own.untyped_storage().data_ptr() for own in parameters}
    return seconds, sum(kept[place] for place in kept.keys() - of_weights) / 2**20, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="with a `text` column")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    size, device = options.batch, options.device

    cases = [case for case in discover(DataSettings(sources=(options.table,))).cases if case.report]
    cases = [cases[place] for place in spread_over(len(cases), size * (options.turns + 1))]
    description, pad_id = read_tokenizer(["google-bert/bert-base-uncased"])
    ids = Tokenizer(description, 256, pad_id)([cleaned(str(case.report)) for case in cases])
    ids, groups = torch.from_numpy(ids).to(device), torch.tensor(label_groups(cases), device=device)
    images = weights.sample_input("step", (size, 3, 224, 224)).to(device)
    versions = {"plain": plain_version(device), "medloom": own_version(device)}

    turns = [
        [step(version, (images, *own)) for version in versions.values()]
        for own in zip(ids.split(size), groups.split(size), strict=True)
    ][1:]  # the first also allocates memory and chooses kernels
    lengths = (ids[size:] != pad_id).sum(1)
    print(f"{size} pairs a step; reports of {lengths.float().mean():.0f} tokens on average")
    for number, name in enumerate(versions):
        seconds, memory, _ = map(statistics.mean, zip(*(own[number] for own in turns), strict=True))
        print(f"{name:8} {seconds:.2f} s, {memory:.0f} MiB of activations")
    print(f"speed:  {', '.join(f'{plain[0] / own[0]:.2f}' for plain, own in turns)} times")
    print(f"memory: {', '.join(f'{own[1] / plain[1]:.0%}' for plain, own in turns)}")
    print(f"the losses differ by at most {max(abs(plain[2] - own[2]) for plain, own in turns):.1e}")


if __name__ == "__main__":
    main()
