"""The HTML report of `inspect --out`: problems, labels, cases and a contact sheet of thumbnails."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from medloom.core.console import map_in_threads
from medloom.core.errors import counted
from medloom.core.results import format_size
from medloom.data.cache import READER_THREADS
from medloom.data.cases import unique_names
from medloom.data.checks import CheckedCase, CheckedCases, labels_of, nesting_in
from medloom.data.labels import Labels, class_numbers, classes_of, label_key
from medloom.data.masks import classes_of_overlaps
from medloom.data.reading import load_case
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.volume import Array, Volume
from medloom.report.figures import COLOURS, ReportFigure, display_range, fullest_slice
from medloom.report.page import Section, write_page

TITLE = "Inspection of"
MAX_THUMBNAILS = 48
MAX_ROWS = 1000
SIDE = 200
"""The side of a thumbnail in pixels. Pillow draws them, which is fast enough for dozens."""
FILL_OPACITY = 0.3
CT_WINDOW_HU = (-400, 500)


def checked_page(path: Path) -> Path:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UnusableFile(path, "cannot hold the page. Give --out a file that ends in .html.")
    if path.exists() and f"<title>{TITLE}".encode() not in path.read_bytes():
        raise UnusableFile(path, "exists, and is not an earlier inspection. Choose another --out.")
    return path


def write_inspection(
    path: Path,
    sources: Sequence[str],
    checked: CheckedCases,
    facts: Mapping[str, str],
    labels: Mapping[str, int],
    command: str,
) -> None:
    cases, problems = checked.cases, checked.problems
    sections = [Section("Next", code=command)] if command else []
    if problems:
        shown = problems[:MAX_ROWS]
        rows = [{"Severity": problem.severity, "Problem": str(problem)} for problem in shown]
        about = "An error makes a case unusable; a warning does not." + _truncated(len(problems))
        sections.append(Section("Problems", about, rows, wraps=True))
    if labels:
        rows = [
            {"Label": name, "Cases": f"{count:,}", "Fraction": f"{count / len(cases):.1%}"}
            for name, count in labels.items()
        ]
        sections.append(Section("Labels", table=rows))
    if cases:
        rows = [*map(_row, cases[:MAX_ROWS])]
        sections.append(_contact_sheet(checked))
        sections.append(Section("Every case", _truncated(len(cases)), rows, folded=True))
    names = ", ".join(pretty_path(Path(source)) for source in sources)
    write_page(path, f"{TITLE} {names}", facts, sections)


def _truncated(count: int) -> str:
    return f" These are the first {MAX_ROWS:,} of {count:,}; --json has all." * (count > MAX_ROWS)


def _contact_sheet(checked: CheckedCases) -> Section:
    """Shows the cases with a warning first, and then an evenly spaced sample of all cases."""
    cases, flagged = checked.cases, {problem.path for problem in checked.problems}
    first = [n for n, entry in enumerate(cases) if flagged & {*entry.case.images, entry.case.mask}]
    first = first[: MAX_THUMBNAILS // 2]
    count = min(len(cases), MAX_THUMBNAILS - len(first))
    chosen = dict.fromkeys([*first, *(n * len(cases) // count for n in range(count))])
    labels = labels_of(cases)
    nesting, names = nesting_in(cases, labels), unique_names([entry.case for entry in cases])

    def draw(index: int) -> ReportFigure:
        name, entry = names[index], cases[index]
        loaded, table = load_case(entry.case), class_numbers(entry.labels, labels)
        table = classes_of_overlaps(table, loaded.overlaps, labels, nesting)
        classes = None if loaded.mask is None else table[loaded.mask]
        png = _thumbnail(loaded.image, classes, loaded.modalities[0] == "ct")
        about = [_size(entry), *classes_of(entry.case), entry.case.split]
        return ReportFigure(name, " · ".join(filter(None, about)), png, _legend(entry, labels))

    figures = map_in_threads("Drawing", draw, [*chosen], READER_THREADS)
    has_volumes = any(cases[n].case.dimensions == 3 for n in chosen)
    about = f"{len(figures):,} of {counted(len(cases), 'case')}, as medloom reads them." + (
        " A volume is shown axial, coronal and sagittal, with the patient's right, or front, on "
        "the right." * has_volumes
    )
    return Section("Contact sheet", about, figures=figures, figure_rem=28 if has_volumes else 11)


def _legend(case: CheckedCase, labels: Labels) -> dict[str, str]:
    present = {label_key(case.labels[value]) for value in case.stats.mask_values}
    names = enumerate(labels.values())
    return {name: COLOURS[n % len(COLOURS)] for n, name in names if label_key(name) in present}


def _size(case: CheckedCase) -> str:
    item = case.stats.items[0]
    return format_size(item.shape) + (f" of {format_size(item.spacing)} mm" if item.spacing else "")


def _row(entry: CheckedCase) -> dict[str, str]:
    low, high = entry.stats.items[0].intensity
    labels = [entry.labels[value] for value in entry.stats.mask_values]
    return {
        "Scan": pretty_path(entry.case.place),
        "Patient": entry.case.patient,
        "Split": entry.case.split or "",
        "Size": _size(entry),
        "Intensity": f"{low:,.6g} to {high:,.6g}",
        "Labels": ", ".join([*labels, *classes_of(entry.case)]),
    }


def _thumbnail(image: Volume, classes: Array | None, is_ct: bool) -> bytes:
    """Returns a PNG of an RAS scan's three planes, through its labels or else its centre."""
    from PIL import Image

    grid = image.grid
    axes = (2,) if grid.is_single_slice else (2, 1, 0)
    voxels = image.voxels[: 3 if grid.is_single_slice else 1]
    indices = [
        grid.shape[axis] // 2 if classes is None else fullest_slice(classes > 0, axis)
        for axis in axes
    ]
    planes = [voxels.take(index, axis + 1) for axis, index in zip(axes, indices, strict=True)]
    low, high = display_range(planes)
    if is_ct:
        low, high = CT_WINDOW_HU
    elif len(voxels) == 3:  # stretching from the minimum would change a photograph's colours
        low, high = 0, voxels.max()
    elif high <= low:
        low, high = voxels.min(), voxels.max()
    sheet = Image.new("RGB", (SIDE * len(axes), SIDE))
    for column, (axis, index, plane) in enumerate(zip(axes, indices, planes, strict=True)):
        extent = np.delete(np.multiply(grid.shape, grid.spacing_mm), axis)
        width, height = np.maximum(1, extent * (SIDE - 4) / extent.max()).astype(int).tolist()
        shades = (np.clip((plane.T[::-1] - low) / ((high - low) or 1), 0, 1) * 255).astype(np.uint8)
        shades = np.ascontiguousarray(np.broadcast_to(shades, (*shades.shape[:2], 3)))
        view = np.array(Image.fromarray(shades).resize((width, height), Image.Resampling.BILINEAR))
        if classes is not None:
            labels = Image.fromarray(classes.take(index, axis).T[::-1].astype(np.int32))
            labels = labels.resize((width, height), Image.Resampling.NEAREST)
            _draw_overlay(view, np.asarray(labels))
        corner = column * SIDE + (SIDE - width) // 2, (SIDE - height) // 2
        sheet.paste(Image.fromarray(view), corner)
    sheet.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _draw_overlay(view: Array, classes: Array) -> None:
    """Outlines each class, and fills it lightly so that the scan shows through."""
    palette = np.array([[*bytes.fromhex(colour[1:])] for colour in COLOURS])
    padded = np.pad(classes, 1)
    neighbours = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    is_edge = np.any([neighbour != classes for neighbour in neighbours], axis=0)
    opacity = (np.where(is_edge, 1, FILL_OPACITY) * (classes > 0))[..., None]
    view[:] = view * (1 - opacity) + palette[(classes - 1) % len(COLOURS)] * opacity
