"""Fine-tunes an ImageNet ResNet-18 with timm, with channels last and a fused optimiser.

python timm_skin.py PRECISION TABLE MINUTES OUT    writes OUT/predictions.csv for the `val` split
"""

import csv
import math
import sys
import time
from collections import Counter
from pathlib import Path
from random import choices, seed

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import create_transform

SIZE, BATCH = 128, 32


def main(precision: str, table: Path, seconds: float, out: Path) -> None:
    seed(0)
    torch.manual_seed(0)
    rows = [*csv.DictReader(table.read_text().splitlines())]
    train, val = ([row for row in rows if row["split"] == split] for split in ("train", "val"))
    counts = Counter(row["dx"] for row in train)
    classes, class_weights = sorted(counts), [1 / counts[row["dx"]] for row in train]
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(classes))
    network.to(memory_format=torch.channels_last)
    train_transform = create_transform(
        SIZE, is_training=True, scale=(0.5, 1), vflip=0.5, color_jitter=0.1
    )
    val_transform = create_transform(SIZE, crop_pct=1, crop_mode="squash")

    def logits_of(batch: list[dict[str, str]]) -> torch.Tensor:
        transform = train_transform if network.training else val_transform
        images = torch.stack([transform(Image.open(table.parent / row["image"])) for row in batch])
        with torch.autocast("cpu", enabled=precision == "bf16"):
            return network(images.contiguous(memory_format=torch.channels_last)).float()

    optimizer, start = torch.optim.AdamW(network.parameters(), fused=True), time.perf_counter()
    while (progress := (time.perf_counter() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 1e-3 * min(
            progress / 0.05, (1 + math.cos(math.pi * progress)) / 2
        )
        optimizer.zero_grad()
        batch = choices(train, class_weights, k=BATCH)
        targets = torch.tensor([classes.index(row["dx"]) for row in batch])
        F.cross_entropy(logits_of(batch), targets).backward()
        optimizer.step()

    network.eval()
    with torch.inference_mode():
        logits = torch.cat([logits_of(val[n : n + BATCH]) for n in range(0, len(val), BATCH)])
    out.mkdir(parents=True, exist_ok=True)
    with (out / "predictions.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "label", *classes])
        for row, scores in zip(val, logits.softmax(1), strict=True):
            writer.writerow(
                [table.parent / row["image"], classes[scores.argmax()], *scores.tolist()]
            )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), 60 * float(sys.argv[3]), Path(sys.argv[4]))
