"""Trains MONAI's residual U-Net, with a cached data set, channels last and a fused optimiser.

python monai_unet.py PRECISION FOLDER train DATA MINUTES
python monai_unet.py PRECISION FOLDER predict SCANS OUT

DATA has nnU-Net's layout. MONAI plans nothing, so each task has the settings that its user would
choose.
"""

import json
import math
import sys
import time
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from monai import transforms as t
from monai.data import CacheDataset, DataLoader
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.utils import set_determinism

KEYS = ("image", "label")


class Task(NamedTuple):
    patch_size: tuple[int, ...]
    strides: tuple
    rotation: tuple[float, ...]
    """In radians, about each axis."""
    batch_size: int = 2
    window_hu: tuple[int, int] | None = None


TASKS = {
    "hippocampus": Task((32, 48, 32), (2, 2, 2), (0.2, 0.2, 0.2)),
    "heart": Task((96, 96, 8), ((2, 2, 1),) * 3, (0, 0, 0.4)),
    "head-neck": Task((48, 48, 48), (2, 2, 2), (0.2, 0.2, 0.2), window_hu=(-500, 1000)),
    "breast": Task((192, 192), (2, 2, 2, 2), (0.2,), batch_size=8),
}


def build(task: Task, classes: int) -> UNet:
    dimensions, widths = len(task.patch_size), (32, 64, 128, 256, 256)[: len(task.strides) + 1]
    layout = torch.channels_last_3d if dimensions == 3 else torch.channels_last
    network = UNet(dimensions, 1, classes, widths, task.strides, num_res_units=2)
    return network.to(memory_format=layout)


def normalisation(task: Task) -> t.Transform:
    if task.window_hu:
        return t.ScaleIntensityRanged("image", *task.window_hu, -2, 4, clip=True)
    return t.NormalizeIntensityd("image")


def train(data: Path, seconds: float) -> None:
    description = json.loads((data / "dataset.json").read_text())
    task, ending = TASKS[description["name"]], description["file_ending"]
    files = [
        {"image": data / "imagesTr" / mask.name.replace(ending, f"_0000{ending}"), "label": mask}
        for mask in sorted((data / "labelsTr").iterdir())
    ]
    size, classes = task.patch_size, len(description["labels"])
    zoom, modes = [0.1] * len(size), ("bilinear", "nearest")
    transforms = [
        t.LoadImaged(KEYS, ensure_channel_first=True),
        normalisation(task),
        t.SpatialPadd(KEYS, size),
        t.EnsureTyped(KEYS, track_meta=False),
        t.FgBgToIndicesd("label"),
        t.RandCropByPosNegLabeld(
            KEYS, "label", size, 2, 1, fg_indices_key="label_fg_indices",
            bg_indices_key="label_bg_indices",
        ),
        t.RandAffined(KEYS, size, 0.3, task.rotation, scale_range=zoom, mode=modes),
        t.RandFlipd(KEYS, 0.5 * (len(size) == 2), spatial_axis=0),
        t.RandScaleIntensityd("image", 0.1, prob=0.3),
        t.RandShiftIntensityd("image", 0.1, prob=0.3),
        t.EnsureTyped(KEYS, track_meta=False),
        t.SelectItemsd(KEYS),
    ]  # fmt: skip
    cases = CacheDataset(files, t.Compose(transforms), progress=False, copy_cache=False)
    network = build(task, classes)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    criterion, start = DiceCELoss(to_onehot_y=True, softmax=True, batch=True), time.perf_counter()
    batches = chain.from_iterable(
        repeat(DataLoader(cases, batch_size=task.batch_size, shuffle=True))
    )
    for step, batch in enumerate(batches):
        if (progress := (time.perf_counter() - start) / seconds) >= 1:
            print(f"MONAI took {step} steps")
            break
        optimizer.param_groups[0]["lr"] = 2e-3 * min(
            progress / 0.02, (1 + math.cos(math.pi * progress)) / 2
        )
        optimizer.zero_grad()
        with autocast:
            logits = network(batch["image"])
        criterion(logits.float().contiguous(), batch["label"]).backward()
        optimizer.step()
    home.mkdir(parents=True, exist_ok=True)
    torch.save({"weights": network.state_dict(), **description}, home / "model.pt")


@torch.inference_mode()
def predict(scans: Path, out: Path) -> None:
    saved = torch.load(home / "model.pt")
    task, ending = TASKS[saved["name"]], saved["file_ending"]
    network = build(task, len(saved["labels"])).eval()
    network.load_state_dict(saved["weights"])
    read = t.Compose([t.LoadImaged("image", ensure_channel_first=True), normalisation(task)])
    save = t.SaveImage(output_ext=ending, output_dtype=np.uint8, scale=None, print_log=False)
    out.mkdir(exist_ok=True)
    for path in sorted(scans.iterdir()):
        image = read({"image": path})["image"]
        with autocast:
            logits = sliding_window_inference(
                image.as_tensor()[None], task.patch_size, 4, network, 0.5, "gaussian"
            )
        name = path.name.removesuffix(f"_0000{ending}")
        save(logits[0].max(0, keepdim=True).indices, image.meta, out / name)


if __name__ == "__main__":
    precision, home_path, verb, folder, last = sys.argv[1:]
    home = Path(home_path)
    set_determinism(0)
    autocast = torch.autocast("cpu", enabled=precision == "bf16")
    if verb == "train":
        train(Path(folder), 60 * float(last))
    else:
        predict(Path(folder), Path(last))
