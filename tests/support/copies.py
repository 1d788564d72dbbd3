"""Textured images, and the changes that turn an image into a near-duplicate of itself."""

import io

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter


def tissue(seed, shape=(120, 150), grain=1.5):
    """Returns 8-bit values: a texture of their own on an anatomy that all seeds share."""
    anatomy = gaussian_filter(np.random.default_rng(2**40).normal(size=shape), 5 * grain)
    texture = gaussian_filter(np.random.default_rng(seed).normal(size=shape), grain)
    values = 120 + 30 * anatomy / anatomy.std() + 10 * texture / texture.std()
    return values.clip(0, 255).astype(np.uint8)


def rescaled(image, rng):
    factor = rng.uniform(0.4, 1.6)
    return image.resize([round(side * factor) for side in image.size], Image.Resampling.BILINEAR)


def recompressed(image, rng):
    image.save(buffer := io.BytesIO(), "JPEG", quality=int(rng.integers(30, 80)))
    return Image.open(buffer)


def brightened(image, rng):
    gain, gamma, offset = rng.uniform(0.7, 1.1), rng.uniform(0.7, 1.4), rng.uniform(-15, 15)
    return image.point(lambda level: 255 * gain * (level / 255) ** gamma + offset)


def shifted(image, rng):
    shift = rng.uniform(-0.05, 0.05, 2) * image.size
    return image.rotate(0, translate=shift.round().tolist())


def cropped(image, rng):
    left, top, right, bottom = rng.uniform(0, 0.05, 4) * (image.size * 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


def annotated(image, rng):
    draw = ImageDraw.Draw(image := image.copy())
    x, y = rng.uniform(0.2, 0.5, 2) * image.size
    width, height = rng.uniform(0.15, 0.3, 2) * image.size
    if rng.random() < 0.5:
        draw.rectangle((x, y, x + width, y + height), outline="white")
    else:
        for end in ((x, y), (x + width, y), (x, y + height), (x + width, y + height)):
            draw.text(end, "+", "white", anchor="mm", font_size=image.height / 12)
    corner = rng.uniform((0.02, 0.8), (0.5, 0.9)) * image.size
    draw.text(corner.tolist(), "LT 12.4 mm", "white", font_size=image.height / 18)
    return image


def all_at_once(image, rng):
    for change in (annotated, cropped, brightened, rescaled, recompressed):
        image = change(image, rng)
    return image


CHANGES = (rescaled, recompressed, brightened, shifted, cropped, annotated, all_at_once)
