"""Prints byol-pytorch's seconds for a SimSiam step of DenseNet-121, including JPEG decoding.

python byol_pytorch_simsiam.py PRECISION IMAGES BATCH STEPS
"""

import sys
import time
from pathlib import Path

import torch
from byol_pytorch import BYOL
from PIL import Image
from torchvision import models
from torchvision.transforms.functional import to_tensor


def main(precision: str, folder: Path, batch: int, steps: int) -> None:
    backbone = models.densenet121()
    backbone.classifier = torch.nn.Identity()
    trainer = BYOL(backbone, 224, -1, use_momentum=False, use_simplicial_embeddings=False)
    trainer.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(trainer.parameters(), 5e-5, fused=True)
    paths, ends = sorted(folder.glob("*.jpg")), []
    for step in range(1 + steps):
        chosen = paths[step * batch :][:batch]
        images = torch.stack([to_tensor(Image.open(path).resize((224, 224))) for path in chosen])
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=precision == "bf16"):
            loss = trainer(images)
        loss.backward()
        optimizer.step()
        ends.append(time.perf_counter())
    print((ends[-1] - ends[0]) / steps)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
