"""Predicts and writes the masks that an output folder still lacks."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from medloom.core import ranks
from medloom.core.console import note
from medloom.core.errors import counted, listing
from medloom.data.cases import Case, Discovered, Problem
from medloom.data.labels import Labels
from medloom.data.preprocessing.base import ScanInput
from medloom.inference.background import WriteQueue
from medloom.io import names
from medloom.io.file_manifest import Status
from medloom.io.files import PathLike, UnusableFile, absolute, pretty_path
from medloom.io.mask_folder import MaskFolder
from medloom.io.outputs import OutputFolder, locked
from medloom.io.predictions import ManifestEntry, digest_of
from medloom.report.figures import colours_of
from medloom.report.thumbnails import as_png, thumbnail
from medloom.tasks.base import PredictionTask, input_state
from medloom.tasks.results import PredictResult
from medloom.tasks.review import REVIEW_FILES, Reviewer, write_review
from medloom.tasks.segmentation.outputs import (
    MaskFiles,
    SavedMask,
    Sizes,
    case_names,
    check_source,
    manifest_key,
    suffix_for,
)
from medloom.tasks.segmentation.structures import structure_flags


def write_masks(
    task: PredictionTask[Any, ScanInput, Any, Any],
    labels: Labels,
    save: Callable[[ScanInput, Any, MaskFiles], SavedMask],
    discovered: Discovered,
    folder: Path,
    sources: Sequence[str],
) -> PredictResult:
    options, is_2d = task.options, task.model.preprocessor.spatial_dims == 2
    suffix = suffix_for(options.format, is_2d, options.probabilities)
    if names.has_suffix(folder, (*names.NIFTI, ".png", ".dcm")):
        raise UnusableFile(folder, "is a file name. Choose a folder for --out.")
    request = digest_of(task.request(), options.separate, options.probabilities, options.format)
    with locked(folder):
        inputs = _input_files(discovered.cases, sources)
        files = OutputFolder(folder, "prediction", options.overwrite, inputs)
        out = MaskFolder(files, labels, suffix)
        queue = WriteQueue(in_background=task.has_accelerator)
        writer = _MaskWriter(task, save, out, request, colours_of(labels.values()), queue)
        named = zip(discovered.cases, case_names(discovered.cases, out.manifest), strict=True)
        cases = [replace(case, name=name) for case, name in named]
        out.check(name for case in cases for name in writer.files_of(case, labels.values()))
        files.check(REVIEW_FILES)
        sizes, missing = writer.already_written(cases, discovered.problems)
        kept = len(sizes)
        ranks.wait_for_all()  # every process has seen the folder as it was
        try:
            written: Iterator[tuple[Case, ManifestEntry]]
            written = task.each(writer.write, missing, discovered.problems, "Predicting")
            for case, entry in written:
                out.manifest.add(entry, writes=False)
                sizes[case.name] = entry.result
        finally:  # after a Ctrl-C, the finished cases still get their rows
            queue.shutdown()
            if ranks.is_first() and (sizes or writer.has_written):
                out.write_labels()
                out.write_volumes([case.name for case in cases], is_2d)
                finished = [entry for entry in out.manifest.entries.values() if entry.request]
                write_review(files, finished, task.model_references, writer.colours)
    sizes = {case.name: sizes[case.name] for case in cases if case.name in sizes}
    masks = {name: folder / out.label_map(name) for name in sizes}
    volumes_ml, pixels = ({}, sizes) if is_2d else (sizes, {})
    return PredictResult(folder, masks, volumes_ml, pixels=pixels, kept=kept)


def _input_files(cases: Sequence[Case], sources: Sequence[str]) -> Iterator[PathLike]:
    yield from map(absolute, sources)
    for case in cases:
        yield from case.images
        yield from (file for series in case.series for file in series.files)


@dataclass
class _MaskWriter:
    """A case's `name` must already be its name in the output folder."""

    task: PredictionTask[Any, ScanInput, Any, Any]
    save: Callable[[ScanInput, Any, MaskFiles], SavedMask]
    out: MaskFolder
    request: str
    colours: dict[str, str]
    queue: WriteQueue
    has_written: bool = False
    reviewer: Reviewer = field(default_factory=Reviewer)

    def files_of(self, case: Case, labels: Collection[str]) -> list[str]:
        out, options = self.out, self.task.options
        files = [out.label_map(case.name)]
        files += (out.separate(case.name, label) for label in labels if options.separate)
        files += (out.probability(case.name, label) for label in labels if options.probabilities)
        return files

    def already_written(
        self, cases: Sequence[Case], problems: list[Problem]
    ) -> tuple[dict[str, Sizes], list[Case]]:
        """Returns the sizes of the cases that an earlier call finished, and the other cases."""
        finished, missing, edited, out = {}, [], list[str](), self.out
        for case in cases:
            try:
                case = self.task.with_modality(case)
                check_source(case, self.task.options.format)
            except UnusableFile as error:
                problems.append(Problem.of(error))
                continue
            sizes = out.manifest.result(manifest_key(case), self.request, input_state(case))
            files = self.files_of(case, sizes or ())
            if sizes is not None and all(map(self._can_stay, files)):
                finished[case.name] = sizes
                edited += (n for n in files if out.files.status(n, quick=True) is Status.EDITED)
            else:
                missing.append(case)
        if edited:
            paths = [pretty_path(out.path / name) for name in edited]
            note(f"Keeping {counted(len(paths), 'edited mask')}\n{listing(paths)}")
        return finished, missing

    def _can_stay(self, name: str) -> bool:
        if self.task.options.overwrite:
            return self.out.files.status(name) is Status.UNCHANGED
        return (path := self.out.path / name).is_file() and path.stat().st_size > 0

    def write(self, scan: ScanInput, output: Any) -> Future[ManifestEntry]:
        """Runs the network in this thread, and leaves all writing to the queue."""
        case, out, queue = scan.case, self.out, self.queue
        key, state = manifest_key(case), input_state(case)
        format = self.task.options.format
        files = MaskFiles(out, case, scan.original, scan.problems, format, self.colours, queue)
        if ranks.is_first() and not self.has_written:
            files.writes.append(queue.put(out.write_labels))  # in case this call is killed
        self.has_written = True
        files.writes.append(queue.put(partial(out.manifest.add, ManifestEntry(key, case.name))))
        saved, novelty = self.save(scan, output, files), self.task.novelty_of(scan)

        def finish() -> ManifestEntry:
            for write in files.writes:
                write.result()
            out.remove_stale(case.name)
            models, review = self.task.model_references, self._review(scan, saved, novelty)
            entry = ManifestEntry(
                key, case.name, self.request, state, saved.sizes, out.suffix, models, review
            )
            out.manifest.add(entry)
            return entry

        return queue.put(finish)

    def _review(self, scan: ScanInput, saved: SavedMask, novelty: float | None) -> dict[str, Any]:
        image, is_ct = scan.original.image, scan.original.modalities[0] == "ct"
        return self.reviewer.review(
            saved.confidence,
            novelty,
            structure_flags(saved.classes, image.grid, self.task.model.info),
            lambda: as_png(thumbnail(image, saved.classes, is_ct)),
        )
