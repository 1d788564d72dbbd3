"""`medloom embed`"""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from medloom.core import ranks
from medloom.core.console import warn
from medloom.core.errors import UserError, counted
from medloom.core.results import Result, Rows
from medloom.core.settings import flatten
from medloom.data.checks import stop_at_errors
from medloom.data.settings import as_sources, data_settings
from medloom.engine.launch import on_all_devices
from medloom.inference.predictor import Embedder, find_inputs
from medloom.io.file_manifest import Status
from medloom.io.files import PathLike, UnusableFile, absolute, pretty_path
from medloom.io.outputs import OutputFolder
from medloom.io.volume import Array
from medloom.methods.loading import load_model
from medloom.tasks.embedding.probes import is_collapsed

COLLAPSE_CHECK_ROWS = 256


@dataclass(frozen=True)
class EmbedResult(Result):
    file: Path
    paths: list[str] = field(repr=False)
    """The file or the text of each row; for a scan of several files, the first."""
    width: int

    @property
    def embeddings(self) -> Array:
        """The (N, width) embeddings, read from the file."""
        with np.load(self.file) as arrays:
            return arrays["embeddings"]

    def _rows(self) -> dict[str, Rows]:
        pairs = zip(self.paths, self.embeddings, strict=True)
        return {"embeddings": [{"path": path, "embedding": vector} for path, vector in pairs]}

    def __str__(self) -> str:
        rows = counted(len(self.paths), "embedding")
        return f"Wrote {rows} of {self.width:,} numbers to {pretty_path(self.file)}"


@on_all_devices
def embed(
    model: PathLike,
    inputs: PathLike | Sequence[PathLike] = (),
    out: PathLike | None = None,
    *,
    text: str | Sequence[str] | None = None,
    modality: str | None = None,
    devices: int | None = None,
    nodes: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    set: Mapping[str, Any] | None = None,
) -> EmbedResult:
    """Write the embedding of each scan in `inputs`, or of each `text`, to `out`, an `.npz` file.

    `model` is a model or run folder, `timm:NAME`, `hf:OWNER/NAME`, or a model from `medloom.load`.
    `inputs` is a file, a folder, a table or a pandas DataFrame, or a list of those.

    A broken scan does not stop the others; it is named in the error at the end. `set` takes
    the data's settings, and `images.size` for a 2D encoder.
    """
    texts = [text] if isinstance(text, str) else [*(() if text is None else text)]
    if bool(as_sources(inputs)) == bool(texts):
        raise UserError("give either scans to embed, or texts with --text.")
    if out is None:
        raise UserError("the embeddings have no file. Name one with --out, as in --out scans.npz.")
    file = absolute(out)
    if file.suffix != ".npz":
        raise UnusableFile(file, "cannot hold the arrays. Give --out a file that ends in .npz.")
    folder = OutputFolder(file.parent, "embedding")
    folder.check([file.name])
    overrides = flatten(set or {})
    loaded = load_model(model, device, precision, overrides.pop("images.size", None))
    if texts:
        vectors = loaded.embed_texts(texts, modality).astype(np.float32)
        ranks.on_first(lambda: _write(folder, file.name, vectors, texts))
        return EmbedResult(file, texts, vectors.shape[1])
    discovered = find_inputs(data_settings(inputs, overrides), loaded)
    paths, width, problems = [], 0, discovered.problems
    embedder = Embedder(loaded, modality)
    # The rows are buffered on disk, so that memory does not grow with their number.
    with tempfile.TemporaryFile(dir=next(filter(Path.exists, file.parents))) as rows:
        for case, vector in embedder.embeddings(discovered.cases, problems, "Embedding"):
            if ranks.is_first():
                rows.write(vector.astype(np.float32).tobytes())
            paths.append(str(case.images[0]))
            width = len(vector)
        if paths and ranks.is_first():
            rows.flush()
            embeddings = np.memmap(rows, np.float32, "r", shape=(len(paths), width))
            _write(folder, file.name, embeddings, paths)
            if len(paths) > 2 and is_collapsed(embeddings[:COLLAPSE_CHECK_ROWS]):
                warn(
                    "the embeddings are all alike: so are the scans, or the encoder has collapsed."
                )
    ranks.wait_for_all()  # no process may exit with an error until everything is written
    result = EmbedResult(file, paths, width)
    stop_at_errors(problems, f"The rest is done. {result}." if paths else "Nothing was written.")
    return result


def _write(folder: OutputFolder, name: str, embeddings: Array, paths: Sequence[str]) -> None:
    with folder.writing(name) as partial, partial.open("wb") as archive:
        np.savez(archive, embeddings=embeddings, paths=np.array(paths))
        # The result reads its embeddings from this file, so an edited one cannot stay.
        if folder.status(name) is Status.EDITED:
            folder.back_up(name, "was edited after medloom wrote it")
