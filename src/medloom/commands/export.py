"""`medloom export`"""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from medloom.core.errors import UserError, did_you_mean
from medloom.core.results import Result
from medloom.inference.model import LoadedModel
from medloom.io.drafts import NewFiles
from medloom.io.files import PathLike, absolute, pretty_path
from medloom.methods import registry
from medloom.methods.loading import load_model

FORMATS = ("onnx", "timm", "open-clip", "monai-bundle")


@dataclass(frozen=True)
class ExportResult(Result):
    path: Path
    """The ONNX file, or else the folder."""
    files: list[Path]
    usage: str
    """How to load it in the other tool."""

    def __str__(self) -> str:
        return f"Wrote {', '.join(map(pretty_path, self.files))}\n{self.usage}"


def export(model: PathLike, format: str, out: PathLike) -> ExportResult:
    """Write a model as `onnx`, `timm`, `open-clip` or `monai-bundle`, into the new folder `out`.

    `model` is a model or run folder, or a model from `medloom.load`.

    For `onnx`, `out` may be the file. A JSON file beside it describes the input and the output.
    """
    if format not in FORMATS:
        raise UserError(f"there is no format {format!r}. {did_you_mean(format, FORMATS)}")
    path = absolute(out)
    is_file = format == "onnx" and path.suffix.lower() == ".onnx"
    new = NewFiles(path.parent, [path.name, f"{path.stem}.json"]) if is_file else NewFiles(path)
    path = path / "model.onnx" if format == "onnx" and not is_file else path
    loaded = load_model(model, "cpu", "fp32")
    writer = _writer(loaded, format)
    with new.drafting() as draft:
        usage = writer.write(loaded, draft, path)
    return ExportResult(path, new.files, usage)


def _writer(model: LoadedModel, format: str) -> ModuleType:
    """A format that only one method's models have is written by that method's folder."""
    file, method = format.replace("-", "_"), model.info.method
    if find_spec(f"medloom.exporters.{file}"):
        return import_module(f"medloom.exporters.{file}")
    if method and (writer := registry.method(method).optional(f"export_{file}")):
        return writer
    raise UserError(f"{model} cannot be written as {format}. Try --format onnx.")
