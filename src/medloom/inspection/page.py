"""The HTML report of `inspect --out`: problems, near-duplicates, labels, and thumbnails."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from medloom.core.console import map_in_threads
from medloom.core.errors import counted
from medloom.core.results import format_size
from medloom.data.cache import READER_THREADS
from medloom.data.cases import unique_names
from medloom.data.checks import CheckedCase, CheckedCases
from medloom.data.labels import classes_of
from medloom.inspection.copies import CopyGroup, copies_line
from medloom.inspection.thumbnails import Thumbnails
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.outputs import OutputFolder
from medloom.report.figures import ReportFigure
from medloom.report.page import Section, write_page

MAX_THUMBNAILS = 48
MAX_GROUPS, MAX_SCANS_OF_GROUP = 36, 4
MAX_ROWS = 1000


def checked_folder(page: Path) -> OutputFolder:
    """Returns the folder of the page, or refuses a page that could not be written."""
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise UnusableFile(page, "cannot hold the page. Give --out a file that ends in .html.")
    folder = OutputFolder(page.parent, "inspection")
    folder.check([page.name])
    return folder


def write_inspection(
    path: Path,
    sources: Sequence[str],
    checked: CheckedCases,
    groups: Sequence[CopyGroup],
    facts: Mapping[str, str],
    labels: Mapping[str, int],
    command: str,
) -> None:
    cases, problems = checked.cases, checked.problems
    thumbnails = Thumbnails(cases)
    sections = [Section("Next", code=command)] if command else []
    if problems:
        shown = problems[:MAX_ROWS]
        rows = [{"Severity": problem.severity, "Problem": str(problem)} for problem in shown]
        about = "An error makes a case unusable; a warning does not." + _truncated(len(problems))
        sections.append(Section("Problems", about, rows, wraps=True))
    if groups:
        sections.append(_side_by_side(groups, thumbnails))
    if labels:
        rows = [
            {"Label": name, "Cases": f"{count:,}", "Fraction": f"{count / len(cases):.1%}"}
            for name, count in labels.items()
        ]
        sections.append(Section("Labels", table=rows))
    if cases:
        rows = [*map(_row, cases[:MAX_ROWS])]
        sections.append(_contact_sheet(checked, groups, thumbnails))
        sections.append(Section("Every case", _truncated(len(cases)), rows, folded=True))
    names = ", ".join(pretty_path(Path(source)) for source in sources)
    write_page(path, f"Inspection of {names}", facts, sections)


def _truncated(count: int) -> str:
    return f" These are the first {MAX_ROWS:,} of {count:,}; --json has all." * (count > MAX_ROWS)


def _side_by_side(groups: Sequence[CopyGroup], thumbnails: Thumbnails) -> Section:
    def caption(entry: CheckedCase, group: CopyGroup) -> str:
        about = ", ".join(filter(None, [group.labels_of(entry), entry.case.split]))
        return pretty_path(entry.case.place) + f": {about}" * bool(about)

    def draw(group: CopyGroup) -> ReportFigure:
        entries = [group.original, *(copy.entry for copy in group.copies)]
        shown = entries[:MAX_SCANS_OF_GROUP]
        title = counted(len(entries), "scan") + " with conflicting labels" * group.has_conflict
        title += f", of which {len(shown)} are shown" * (len(shown) < len(entries))
        captions = " · ".join(caption(entry, group) for entry in shown)
        return ReportFigure(title, captions, thumbnails.png(*shown), thumbnails.legend(*shown))

    about = f"{copies_line(groups)}. The captions name the scans from left to right."
    about += f" These are the first {MAX_GROUPS} groups." * (len(groups) > MAX_GROUPS)
    figures = map_in_threads("Drawing", draw, groups[:MAX_GROUPS], READER_THREADS)
    return Section("Near-duplicates", about, figures=figures)


def _contact_sheet(
    checked: CheckedCases, groups: Sequence[CopyGroup], thumbnails: Thumbnails
) -> Section:
    """Shows the cases with a warning first, and then an evenly spaced sample of all cases."""
    cases, flagged = checked.cases, {problem.path for problem in checked.problems}
    flagged -= {copy.entry.case.images[0] for group in groups for copy in group.copies}
    first = [n for n, entry in enumerate(cases) if flagged & {*entry.case.images, entry.case.mask}]
    first = first[: MAX_THUMBNAILS // 2]
    count = min(len(cases), MAX_THUMBNAILS - len(first))
    chosen = dict.fromkeys([*first, *(n * len(cases) // count for n in range(count))])
    names = unique_names([entry.case for entry in cases])

    def draw(index: int) -> ReportFigure:
        entry = cases[index]
        about = " · ".join(filter(None, [_size(entry), *classes_of(entry.case), entry.case.split]))
        return ReportFigure(names[index], about, thumbnails.png(entry), thumbnails.legend(entry))

    figures = map_in_threads("Drawing", draw, [*chosen], READER_THREADS)
    has_volumes = any(cases[n].case.dimensions == 3 for n in chosen)
    about = f"{len(figures):,} of {counted(len(cases), 'case')}, as medloom reads them." + (
        " A volume is shown axial, coronal and sagittal, with the patient's right, or front, on "
        "the right." * has_volumes
    )
    return Section("Contact sheet", about, figures=figures, figure_rem=28 if has_volumes else 11)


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
