"""The model folder: what every recipe writes and every command reads."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from medloom.core.errors import UserError
from medloom.io import hub
from medloom.io.files import (
    PathLike,
    UnusableFile,
    absolute,
    read_json,
    read_text,
    write_json,
    write_text,
)
from medloom.io.torch_files import read_safetensors, write_safetensors
from medloom.io.volume import RAS

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1

GREY, COLOUR = ("grey",), ("red", "green", "blue")
"""The channels of 2D images, in the place of a volume's modalities."""

TOKENIZER = "tokenizer.json"
OPEN_CLIP_CONFIG = "open_clip_config.json"

TIMM = "timm:"
"""Begins the name of one of timm's pretrained encoders, where a model is asked for."""
HUB = "hf:"
"""Begins the name of a model folder on the Hugging Face Hub."""
FILES = ("config.json", "model.safetensors", TOKENIZER)

Task = Literal["encoder", "masks", "labels", "reports", "terms"]
"""A model of `reports` embeds images and texts alike, and gives labels from prompts.
One of `terms` is the text encoder for a model that gives masks from prompts."""


class ModelInfo(BaseModel):
    """The content of `config.json`. It holds no path and no patient's name."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int = FORMAT_VERSION
    method: str
    recipe: str
    task: Task
    modalities: tuple[tuple[str, ...], ...]
    """The kinds of scan that it was trained on, each with a modality a channel."""
    channel_names: tuple[str, ...] = ()
    """In the network's order, where there are several and the training data named them."""
    orientation: str = RAS
    """Where the axes of its scans are turned to point."""
    labels: dict[int, str] = {}
    """Each class's value and name, in the network's order. A mask's background is not listed."""
    label_modalities: dict[int, tuple[str, ...]] = {}
    """Those in which a model that reads terms has seen each."""
    nesting: dict[int, tuple[int, ...]] = {}
    """The labels that lie within each label. A label map shows the innermost."""
    flat: bool = False
    """Whether it takes 2D images as volumes of one slice, as `segment` does."""
    settings: dict[str, Any]
    """The method's settings that rebuild the network and prepare its input."""
    steps: int = 0
    trained_on: tuple[str, ...] = ()
    """Digests of the scans that it learnt from."""
    init_trained_on: tuple[str, ...] = ()
    """The same for the models that it started from."""
    bases: tuple[str, ...] = ()
    """The hub's models whose weights, and so whose licences, it carries."""
    fold: str | None = None
    """The part of a cross-validation that it did not learn from, as `K/N`."""
    mirrored_axes: tuple[int, ...] = ()
    """Those along which its training volumes were mirrored."""

    @property
    def channels(self) -> int:
        return 1 if self.reads_terms else len(self.modalities[0])

    @property
    def channel_order(self) -> tuple[str, ...] | None:
        """None where each channel is taken as a scan of its own."""
        return None if self.reads_terms else self.channel_names

    @property
    def reads_terms(self) -> bool:
        return "terms" in self.settings

    @property
    def has_backbone(self) -> bool:
        """Whether it takes squares of 2D images, through one of timm's networks."""
        return "images" in self.settings

    @property
    def sideways_axis(self) -> int:
        """That of a prepared input which runs between left and right, not counting channels."""
        return 1 if self.has_backbone else self.orientation.replace("L", "R").index("R")

    @property
    def dimensions(self) -> int:
        return 2 if self.has_backbone or self.flat else 3


class ImportedModel(NamedTuple):
    """A published model, under medloom's names."""

    info: ModelInfo
    weights: dict[str, "Tensor"]
    tokenizer: str | None = None


def check_format(path: Path, version: object, newest: int) -> None:
    """Every stored format is opened through here."""
    if str(version) not in map(str, range(1, newest + 1)):
        raise UnusableFile(
            path,
            f"has format version {version}, and this medloom reads up to {newest}. "
            "Upgrade medloom.",
        )


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    info: ModelInfo

    @classmethod
    def open(cls, model: PathLike) -> "ModelFolder":
        """`model` is a model folder, a run folder that holds one, or `hf:OWNER/NAME`."""
        if str(model).startswith(HUB):
            files = hub.download(str(model).removeprefix(HUB), FILES)
            if not (files / "config.json").is_file():
                raise UserError(f"{model} holds no medloom model. Check the name.")
            model = files
        given = absolute(model)
        path = given / "model" if (given / "model" / "config.json").is_file() else given
        if not (path / "config.json").is_file() or (path / OPEN_CLIP_CONFIG).is_file():
            raise UnusableFile(given, _why_no_model(given))
        config = read_json(path / "config.json")
        try:
            check_format(path, config["format_version"], FORMAT_VERSION)
            return cls(path, ModelInfo.model_validate(config))
        except (KeyError, ValidationError):
            raise UnusableFile(
                path / "config.json",
                "does not describe a medloom model. Give a folder that medloom wrote.",
            ) from None

    def weights(self) -> dict[str, "Tensor"]:
        return read_safetensors(self.path / "model.safetensors")

    def tokenizer(self) -> str:
        """As JSON, in the format of the `tokenizers` library."""
        return read_text(self.path / TOKENIZER)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for key, weight in sorted(self.weights().items()):
            digest.update(key.encode() + weight.numpy().tobytes())
        return digest.hexdigest()

    def file_digest(self) -> str:
        """Of the settings and the stored weights, which it does not load."""
        with (self.path / "model.safetensors").open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(self.info.model_dump_json().encode())
        return digest.hexdigest()

    def write(self, weights: dict[str, "Tensor"], card: str, tokenizer: str | None = None) -> None:
        write_safetensors(self.path / "model.safetensors", weights)
        if tokenizer:
            write_text(self.path / TOKENIZER, tokenizer)
        write_text(self.path / "README.md", card)
        # Last, because it is what makes the folder a model.
        write_json(self.path / "config.json", self.info.model_dump(mode="json"))


def is_name(model: object) -> bool:
    """Whether a MODEL argument is no path."""
    return str(model).startswith((TIMM, HUB))


def folds_in(folder: Path) -> list[ModelFolder]:
    """The models of a cross-validation whose runs lie side by side in this folder."""
    if (folder / "config.json").exists() or (folder / "config.yaml").exists():
        return []
    files = [*folder.glob("*/model/config.json"), *folder.glob("*/config.json")]
    folders = {own.parent for own in files if "fold" in read_json(own)}
    return [model for model in map(ModelFolder.open, sorted(folders)) if model.info.fold]


def _why_no_model(path: Path) -> str:
    if folds_in(path):
        return "holds several folds, which only `predict` and `evaluate` take together. Give one."
    if (path / "config.yaml").is_file():
        return "is a run that has not saved a model yet. Run its `medloom train` command again."
    if path.is_file() and (path.parent / "config.json").is_file():
        return "is one file of a model. Give its folder."
    if path.is_file():
        return "is a file, not a model folder. `medloom import` converts a published checkpoint."
    if (path / OPEN_CLIP_CONFIG).is_file():
        return "holds an open_clip model. Convert it first, with `medloom import open-clip`."
    if any(path.glob("*.nii*")):
        return "holds scans or masks, not a model. To score masks, pass it as --predictions."
    fault = "holds no model" if path.is_dir() else "does not exist"
    return f"{fault}. Give the --out folder of `medloom train` or `medloom import`, or {TIMM}NAME."
