"""Segments a CT with MONAI's usual sliding-window pipeline and the network of a medloom model.

python monai_whole_ct.py PRECISION MODEL SCAN OUT
"""

import json
import sys
from pathlib import Path

import torch
from monai import transforms as t
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference

import medloom


@torch.inference_mode()
def main(precision: str, model: str, scan: str, out: str) -> None:
    settings = json.loads(Path(model, "config.json").read_text())["settings"]
    spacing = settings["preparation"]["modalities"]["ct"]["spacing_mm"]
    network = medloom.load(model, device="cpu", precision=precision)
    preprocess = t.Compose(
        [
            t.LoadImaged("image", ensure_channel_first=True),
            t.Orientationd("image", "RAS", labels=None),
            t.Spacingd("image", spacing, dtype=torch.float32),
            t.ScaleIntensityRanged("image", -1000, 1000, -1, 1, clip=True),
        ]
    )
    case = preprocess({"image": scan})
    with torch.autocast("cpu", enabled=precision == "bf16"):
        batch, window = case["image"].as_tensor()[None], settings["window"]
        logits = sliding_window_inference(
            batch, settings["crop"], window["batch"], network, window["overlap"], "gaussian"
        )[0]
    case["logits"] = MetaTensor(logits, meta=case["image"].meta)
    del logits
    logits = t.Invertd("logits", preprocess, "image", nearest_interp=False)(case)["logits"]
    assert logits.shape[1:] == tuple(logits.meta["spatial_shape"].tolist())
    save = t.SaveImage(out, "", output_dtype="uint8", separate_folder=False, print_log=False)
    save(logits.as_tensor().max(0, keepdim=True).indices, logits.meta)


if __name__ == "__main__":
    main(*sys.argv[1:])
