"""Trains MONAI's residual U-Net, with a cached data set, channels last and a fused optimiser.

python monai_hippocampus.py PRECISION WEIGHTS train DATA MINUTES
python monai_hippocampus.py PRECISION WEIGHTS predict SCANS OUT
"""

import csv
import math
import sys
import time
from itertools import chain, repeat
from pathlib import Path

import torch
from monai import transforms as t
from monai.data import CacheDataset, DataLoader
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.utils import set_determinism

PATCH_SIZE = (32, 48, 32)
KEYS = ("image", "label")


def train(data: Path, seconds: float) -> None:
    rows = csv.DictReader((data / "cases.csv").read_text().splitlines())
    names = [f"{row['case']}.nii.gz" for row in rows if row["split"] == "train"]
    files = [
        {"image": data / "imagesTr" / name, "label": data / "labelsTr" / name} for name in names
    ]
    transforms = [
        t.LoadImaged(KEYS, ensure_channel_first=True),
        t.NormalizeIntensityd("image"),
        t.SpatialPadd(KEYS, PATCH_SIZE),
        t.EnsureTyped(KEYS, track_meta=False),
        t.RandSpatialCropd(KEYS, PATCH_SIZE),
        t.RandAffined(
            KEYS, PATCH_SIZE, 0.3, [0.2] * 3, scale_range=[0.1] * 3, mode=("bilinear", "nearest")
        ),
        t.RandScaleIntensityd("image", 0.1, prob=0.3),
        t.RandShiftIntensityd("image", 0.1, prob=0.3),
        t.EnsureTyped(KEYS, track_meta=False),
    ]
    cases = CacheDataset(files, t.Compose(transforms), progress=False)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    criterion, start = DiceCELoss(to_onehot_y=True, softmax=True), time.perf_counter()
    batches = chain.from_iterable(repeat(DataLoader(cases, batch_size=2, shuffle=True)))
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
    torch.save(network.state_dict(), weights)


@torch.inference_mode()
def predict(scans: Path, out: Path) -> None:
    network.eval().load_state_dict(torch.load(weights))
    read = t.Compose([t.LoadImage(ensure_channel_first=True), t.NormalizeIntensity()])
    save = t.SaveImage(out, "", output_dtype="uint8", separate_folder=False, print_log=False)
    for path in sorted(scans.iterdir()):
        image = read(path)
        with autocast:
            logits = sliding_window_inference(
                image.as_tensor()[None], PATCH_SIZE, 4, network, 0.5, "gaussian"
            )
        save(logits[0].max(0, keepdim=True).indices, image.meta)


if __name__ == "__main__":
    precision, weights, verb, folder, last = sys.argv[1:]
    set_determinism(0)
    autocast = torch.autocast("cpu", enabled=precision == "bf16")
    network = UNet(3, 1, 3, (32, 64, 128, 256), (2, 2, 2), num_res_units=2)
    network.to(memory_format=torch.channels_last_3d)
    if verb == "train":
        train(Path(folder), 60 * float(last))
    else:
        predict(Path(folder), Path(last))
