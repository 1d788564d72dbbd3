"""Reads the manual's code blocks, and makes the commands in them run in a moment."""

import re
from pathlib import Path

from medloom.io.files import read_yaml

from support.phantoms import TINY
from support.reports import BASES

ROOT = Path(__file__).parents[2]
STAND_INS = {
    "timm:resnet18.a1_in1k": str(ROOT / "tests" / "stored" / "v1" / "byol"),
    "hf:facebook/dinov2-small": str(BASES / "dinov2"),
    "BiomedCLIP/": str(BASES / "clip"),
}
"""Local replacements for the models that would be downloaded."""


def all_blocks(page):
    """Returns the language and the text of each code block."""
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def blocks(page, language):
    return [text for kind, text in all_blocks(page) if kind == language]


def with_tiny_settings(train):
    def train_briefly(recipe, *arguments, minutes=None, set=(), **options):
        name = recipe if recipe in TINY else read_yaml(Path(recipe))["recipe"]
        tiny = TINY[name]
        if options.get("init"):  # the initial model defines the architecture
            inherited = "base" if name == "sat-small" else "backbone|unet.*s$"
            tiny = {key: value for key, value in tiny.items() if not re.match(inherited, key)}
        # Starting a process takes seconds, and multi-process training is tested elsewhere.
        options |= {"steps": 1, "devices": None, "set": tiny | dict(set)}
        return train(recipe, *arguments, **options)

    return train_briefly
