"""The page of `inspect --out`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from medloom.core.console import map_in_threads
from medloom.core.errors import counted
from medloom.core.results import sides
from medloom.data.cache import READER_THREADS
from medloom.data.cases import unique_names
from medloom.data.checks import CheckedCase, CheckedCases, labels_of, nesting_in
from medloom.data.labels import Labels, class_numbers, classes_of, label_key
from medloom.data.masks import classes_of_overlaps
from medloom.data.reading import load_case
from medloom.io.files import UnusableFile, pretty_path
from medloom.report.figures import COLOURS, ReportFigure
from medloom.report.page import Section, write_page
from medloom.report.thumbnails import thumbnail

TITLE = "Inspection of"
MOST_PICTURES = 48
MOST_ROWS = 1000


def checked_page(path: Path) -> Path:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UnusableFile(path, "cannot hold the page. Give --out a file that ends in .html.")
    if path.exists() and f"<title>{TITLE}".encode() not in path.read_bytes():
        raise UnusableFile(path, "exists, and is no earlier inspection. Choose another --out.")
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
        rows = [{"Severity": own.severity, "Problem": str(own)} for own in problems[:MOST_ROWS]]
        about = "An error makes a case unusable; a warning does not." + _more(len(problems))
        sections.append(Section("Problems", about, rows, wraps=True))
    if labels:
        rows = [
            {"Label": name, "Cases": f"{count:,}", "Share": f"{count / len(cases):.1%}"}
            for name, count in labels.items()
        ]
        sections.append(Section("Labels", table=rows))
    if cases:
        rows = [_row(own) for own in cases[:MOST_ROWS]]
        sections += (
            _contact_sheet(checked),
            Section("Every case", _more(len(cases)), rows, folded=True),
        )
    write_page(
        path, f"{TITLE} {', '.join(pretty_path(Path(own)) for own in sources)}", facts, sections
    )


def _more(count: int) -> str:
    return f" These are the first {MOST_ROWS:,} of {count:,}; --json has all." * (count > MOST_ROWS)


def _contact_sheet(checked: CheckedCases) -> Section:
    """Cases with a warning first, then others spread evenly over the rest."""
    cases, doubted = checked.cases, {own.path for own in checked.problems}
    first = [n for n, own in enumerate(cases) if doubted & {*own.case.images, own.case.mask}]
    first = first[: MOST_PICTURES // 2]
    count = min(len(cases), MOST_PICTURES - len(first))
    chosen = dict.fromkeys([*first, *(n * len(cases) // count for n in range(count))])
    labels = labels_of(cases)
    nesting = nesting_in(cases, labels)

    def picture(named: tuple[str, CheckedCase]) -> ReportFigure:
        name, own = named
        loaded, table = load_case(own.case), class_numbers(own.labels, labels)
        table = classes_of_overlaps(table, loaded.overlaps, labels, nesting)
        png = thumbnail(
            loaded.image,
            None if loaded.mask is None else table[loaded.mask],
            loaded.modalities[0] == "ct",
        )
        about = [_size(own), *classes_of(own.case), own.case.split]
        return ReportFigure(name, " · ".join(filter(None, about)), png, _legend(own, labels))

    names = unique_names([own.case for own in cases])
    figures = map_in_threads(
        "Drawing", picture, [(names[n], cases[n]) for n in chosen], READER_THREADS
    )
    has_volumes = any(cases[n].case.dimensions == 3 for n in chosen)
    about = f"{len(figures):,} of {counted(len(cases), 'case')}, as medloom reads them." + (
        " A volume is shown axial, coronal and sagittal, with the patient's right, or front, on "
        "the right." * has_volumes
    )
    return Section("Contact sheet", about, figures=figures, figure_rem=28 if has_volumes else 11)


def _legend(case: CheckedCase, labels: Labels) -> dict[str, str]:
    held = {label_key(case.labels[value]) for value in case.stats.mask_values}
    names = enumerate(labels.values())
    return {name: COLOURS[n % len(COLOURS)] for n, name in names if label_key(name) in held}


def _size(case: CheckedCase) -> str:
    item = case.stats.items[0]
    return sides(item.shape) + (f" of {sides(item.spacing)} mm" if item.spacing else "")


def _row(own: CheckedCase) -> dict[str, str]:
    low, high = own.stats.items[0].intensity
    return {
        "Scan": pretty_path(own.case.place),
        "Patient": own.case.patient,
        "Split": own.case.split or "",
        "Size": _size(own),
        "Intensity": f"{low:,.6g} to {high:,.6g}",
        "Labels": ", ".join(
            [*map(own.labels.__getitem__, own.stats.mask_values), *classes_of(own.case)]
        ),
    }
