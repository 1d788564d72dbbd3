"""Writes a self-contained HTML page of tables and figures."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from medloom.io.files import write_text
from medloom.report.figures import ReportFigure


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    table: Sequence[Mapping[str, str]] = ()
    figures: Sequence[ReportFigure] = ()
    code: str = ""
    folded: bool = False
    wraps: bool = False
    """Whether the table holds sentences, which may wrap."""
    figure_rem: int = 21
    """The minimum width of a figure, in rem."""

    def without_drawings(self) -> "Section":
        """Returns a copy that holds only text and PNG data, and can go to another process."""
        return replace(self, figures=[replace(figure, drawing=None) for figure in self.figures])


def write_page(
    path: Path,
    title: str,
    facts: Mapping[str, str],
    sections: Sequence[Section],
    warnings: Sequence[str] = (),
) -> None:
    write_text(path, render_page(title, facts, sections, warnings))


def render_page(
    title: str, facts: Mapping[str, str], sections: Sequence[Section], warnings: Sequence[str] = ()
) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("medloom.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: b64encode(data).decode()
    template = environment.get_template("page.html")
    return template.render(title=title, facts=facts, sections=sections, warnings=warnings)
