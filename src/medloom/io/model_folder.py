"""The model folder, which every recipe writes and every command reads."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import to_json

from medloom.core.errors import UserError
from medloom.io import hub
from medloom.io.calibration import LabelCalibration
from medloom.io.files import (
    PathLike,
    UnusableFile,
    absolute,
    read_json,
    read_text,
    write_json,
    write_text,
)
from medloom.io.formats.dicom.values import Intensities
from medloom.io.records import CaseRecord
from medloom.io.torch_files import read_safetensors, write_safetensors
from medloom.io.typical import TypicalFeatures, TypicalStructure
from medloom.io.upgrade import upgrade_model
from medloom.io.volume import RAS

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 4

GREY, COLOUR = ("grey",), ("red", "green", "blue")
"""The channels of 2D images, which are stored where a volume has its modalities."""

TOKENIZER = "tokenizer.json"
OPEN_CLIP_CONFIG = "open_clip_config.json"

TIMM = "timm:"
"""The prefix of a MODEL argument that names one of timm's pretrained encoders."""
TIMM_HUB, TIMM_FOLDER = f"{TIMM}hf-hub:", f"{TIMM}local-dir:"
HUB = "hf:"
"""The prefix of a MODEL argument that names a model on the Hugging Face Hub."""
FILES = ("config.json", "model.safetensors", TOKENIZER)


class ModelInfo(BaseModel):
    """The content of `config.json`. It holds no path, and no patient's name or id."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int = FORMAT_VERSION
    method: str | None
    """None for another library's encoder, which no method of medloom has trained."""
    recipe: str
    task: str
    encoder: str
    """The encoder family, one of `networks.encoders.families`."""
    preprocessor: str
    """The name of the preprocessor in `data.preprocessing.registry`."""
    is_base: bool = False
    """Whether these are pretrained weights that a method has yet to adapt."""
    modalities: tuple[tuple[str, ...], ...]
    """The kinds of scan that it was trained on, each with one modality for each channel."""
    channel_names: tuple[str, ...] = ()
    """The channels in the network's order, where the training data named several."""
    orientation: str = RAS
    """The orientation to which its volumes are reoriented."""
    dicom_intensities: Intensities = "standard"
    """How it reads DICOM values. A `config.json` without this key means `rescaled`."""
    labels: dict[int, str] = {}
    """Each class's value and name, in the network's order. A mask's background is not listed."""
    label_column: str | None = None
    """The column that its run was told to read as the label."""
    label_modalities: dict[int, tuple[str, ...]] = {}
    """The modalities in which a text-prompted model has seen each label."""
    label_protocols: dict[int, tuple[int, ...]] = {}
    """The same for its acquisition protocols, as indices into `preparation.protocols`."""
    nesting: dict[int, tuple[int, ...]] = {}
    """The labels that lie within each label. A label map shows the innermost."""
    settings: dict[str, Any]
    """The method's settings that rebuild the network and preprocess its input."""
    steps: int = 0
    planned_steps: int | None = None
    """The length of its run. It exceeds `steps` until the run has finished."""
    training_record: CaseRecord = CaseRecord()
    """The scans and patients that it was trained on."""
    init_record: CaseRecord = CaseRecord()
    """Those of the models that it was initialised from."""
    calibration: dict[str, LabelCalibration] = {}
    """The calibration and the operating threshold of each label that has one."""
    single_piece_labels: tuple[int, ...] = ()
    """The labels of which a predicted mask keeps only the largest component."""
    single_piece_foreground: bool = False
    """Whether it first keeps only the largest component of all labels together."""
    fitting_record: CaseRecord = CaseRecord()
    """The validation cases on which that postprocessing was fitted."""
    typical_features: TypicalFeatures | None = None
    """None for an imported model, an unfinished run, or too few training scans."""
    typical_structures: dict[int, TypicalStructure] = {}
    split_version: int = 2
    """The `data.split_version` of its run, by which `evaluate` finds the same splits."""
    bases: tuple[str, ...] = ()
    """The Hub's models whose weights, and therefore whose licences, it carries."""
    fold: str | None = None
    """The cross-validation fold that it held out, as `K/N`."""
    flipped_axes: tuple[int, ...] = ()
    """The axes along which its training volumes were randomly flipped."""

    @property
    def trained_on(self) -> frozenset[str]:
        """The checksums of the training scans."""
        return self.training_record.scans

    @property
    def channels(self) -> int:
        """The channels of the network's input."""
        return max(map(len, self.modalities), default=1)


class ImportedModel(NamedTuple):
    """A published model, with its tensors renamed to medloom's keys."""

    info: ModelInfo
    weights: dict[str, "Tensor"]
    tokenizer: str | None = None


def check_format(path: Path, version: object, newest: int) -> None:
    """Refuses a format version that this release cannot read. Every stored format has one."""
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
        folder = absolute(model)
        path = folder / "model" if (folder / "model" / "config.json").is_file() else folder
        if not (path / "config.json").is_file() or (path / OPEN_CLIP_CONFIG).is_file():
            raise UnusableFile(folder, _why_no_model(folder))
        config = read_json(path / "config.json")
        try:
            check_format(path, config["format_version"], FORMAT_VERSION)
            return cls(path, ModelInfo.model_validate(upgrade_model(config)))
        except (KeyError, TypeError, ValidationError):
            raise UnusableFile(
                path / "config.json",
                "does not describe a medloom model. Give a folder that medloom wrote.",
            ) from None

    def weights(self) -> dict[str, "Tensor"]:
        return read_safetensors(self.path / "model.safetensors")

    def tokenizer(self) -> str:
        """Returns the tokenizer as JSON, in the format of the `tokenizers` library."""
        return read_text(self.path / TOKENIZER)

    def digest(self) -> str:
        return digest_of_weights(self.weights())

    def file_digest(self) -> str:
        """Returns a checksum of the settings and the stored weights, without loading them."""
        with (self.path / "model.safetensors").open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        # Hash the stored file, so that a format upgrade does not invalidate earlier predictions.
        digest.update(to_json(read_json(self.path / "config.json")))
        return digest.hexdigest()

    def write(self, weights: dict[str, "Tensor"], card: str, tokenizer: str | None = None) -> None:
        write_safetensors(self.path / "model.safetensors", weights)
        if tokenizer:
            write_text(self.path / TOKENIZER, tokenizer)
        write_text(self.path / "README.md", card)
        # This is written last, because it marks the folder as a model.
        write_json(self.path / "config.json", self.info.model_dump(mode="json"))


def digest_of_weights(weights: Mapping[str, "Tensor"]) -> str:
    digest = hashlib.sha256()
    for key, weight in sorted(weights.items()):
        digest.update(key.encode() + weight.numpy(force=True).tobytes())
    return digest.hexdigest()


def is_name(model: object) -> bool:
    """Returns whether a MODEL argument is a timm or Hub name, and not a path."""
    return str(model).startswith((TIMM, HUB))


def holds_model(path: PathLike) -> bool:
    """Returns whether an argument is a model, a run or a folder of folds, and not predictions."""
    if is_name(path):
        return True
    folder = absolute(path)
    markers = ("model.safetensors", "model/model.safetensors", "inputs.json")
    return any((folder / name).is_file() for name in markers) or bool(folds_in(folder))


def folds_in(folder: Path) -> list[ModelFolder]:
    """Returns the models of the cross-validation folds whose runs are in this folder."""
    if (folder / "config.json").exists() or (folder / "config.yaml").exists():
        return []
    # A hidden folder may be the draft of an export.
    files = [*folder.glob("[!.]*/model/config.json"), *folder.glob("[!.]*/config.json")]
    folders = {file.parent for file in files if "fold" in read_json(file)}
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
    problem = "holds no model" if path.is_dir() else "does not exist"
    return (
        f"{problem}. Give the --out folder of `medloom train` or `medloom import`, "
        f"{TIMM}NAME or {HUB}OWNER/NAME."
    )
