"""The reports in a table: one column of whole texts, or the findings and the impression."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from medloom.data.layouts.class_columns import holds_marks
from medloom.data.settings import DataSettings, Role
from medloom.data.text import is_blank
from medloom.io.tables import Rows

WHOLE: tuple[Role, ...] = ("text",)
SECTIONS: tuple[Role, ...] = ("findings", "impression")


@dataclass(frozen=True)
class ReportColumns:
    ways: tuple[tuple[str, ...], ...]
    """Columns that together hold a report. A row's first way that is not empty counts."""

    @classmethod
    def find(
        cls, rows: Rows, column_of: Mapping[Role, str | None], settings: DataSettings
    ) -> "ReportColumns":
        def holds_reports(role: Role, column: str) -> bool:
            if role in settings.columns:
                return True
            # Under such a name, 0 and 1 are a finding, and single words a status or a number.
            if role in WHOLE:
                return any(re.search(r"[\s.]|\w{20}", row[column]) for row in rows.values())
            return not holds_marks(rows, column)

        named = [roles for roles in (WHOLE, SECTIONS) if settings.columns.keys() & roles]
        return cls(
            tuple(
                tuple(
                    own for role in roles if (own := column_of[role]) and holds_reports(role, own)
                )
                for roles in named or (WHOLE, SECTIONS)
            )
        )

    @property
    def taken(self) -> set[str]:
        return {column for way in self.ways for column in way}

    def report(self, row: Mapping[str, str]) -> str | None:
        for way in self.ways:
            if cells := [row[column] for column in way if not is_blank(row[column])]:
                return " ".join(cells)
        return None
