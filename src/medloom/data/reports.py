"""A case's report, from its cell or its file to plain words."""

import html
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from medloom.core.errors import UserError, counted, listing
from medloom.data.cases import Case
from medloom.io.files import UnusableFile, absolute, read_text
from medloom.io.tables import MISSING

_KEPT = "findings?|impressions?|conclusions?"
_OTHER = (
    r"indications?|(?:clinical )?history|comparisons?|technique|exam(?:ination)?|notification"
    r"|recommendations?(?:\(s\))?"
)
# Only these, so that "Lungs: clear" stays among the findings.
_HEADING = re.compile(rf"\b(?:((?:{_KEPT})(?: and (?:{_KEPT}))?)|{_OTHER}) ?:", re.IGNORECASE)
_DOCUMENT = r"[^\n]{1,1000}\.(pdf|docx?|rtf|odt|xml|html?|json|dcm|hl7|md)"


def is_blank(text: str) -> bool:
    return text.strip().lower() in (*MISSING, "none") or not re.search(r"[^\W_]", text)


def cleaned(text: str) -> str:
    """As open_clip cleans a text for its tokenizer."""
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())


def findings_and_impression(text: str) -> str:
    """Those sections of a whole report, without their headings; all of it if it has neither."""
    _, *parts = _HEADING.split(text)
    kept = [body.strip() for heading, body in zip(parts[::2], parts[1::2], strict=True) if heading]
    return " ".join(filter(None, kept)) or text


def with_reports_read(cases: Sequence[Case]) -> list[Case]:
    """A cell that names a `.txt` file stands for that file's text."""
    read, faults = [], []
    for case in cases:
        if case.report and re.fullmatch(r"[^\n]{1,1000}\.txt", case.report, re.IGNORECASE):
            try:
                text = read_text(absolute(case.source.path.parent / case.report.replace("\\", "/")))
                case = replace(case, report=None if is_blank(text) else text)
            except UnusableFile as error:
                faults.append(str(error))
        elif case.report and re.fullmatch(_DOCUMENT, case.report, re.IGNORECASE):
            faults.append(f"{case.report} is a document. Save its text as a .txt file.")
        read.append(case)
    if faults:
        raise UserError(
            f"{counted(len(faults), 'report')} cannot be read\n{listing(faults)}\n"
            "Correct the paths, or empty those cells."
        )
    return read


def some_sentences(text: str, share: float, rng: np.random.Generator) -> str:
    """Each sentence with the chance `share`, and at least one, in a random order."""
    # A list's "1." is no sentence.
    sentences = [own for own in re.split(r"(?<=[.!?]) ", text) if re.search(r"[^\W\d_]", own)]
    count = max(1, rng.binomial(len(sentences), share))
    return " ".join(sentences[n] for n in rng.permutation(len(sentences))[:count]) or text
