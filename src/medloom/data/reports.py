"""A case's report, from its cell or its file to plain words."""

import html
import re
from dataclasses import replace

import numpy as np

from medloom.data.cases import Case, Found, Problem
from medloom.io.files import UnusableFile, absolute, read_text
from medloom.io.tables import MISSING

_KEPT = "findings?|impressions?|conclusions?"
_OTHER = (
    r"indications?|(?:clinical )?history|comparisons?|technique|exam(?:ination)?|notification"
    r"|recommendations?(?:\(s\))?"
)
# Only these, so that "Lungs: clear" stays among the findings.
_HEADING = re.compile(rf"\b(?:((?:{_KEPT})(?: and (?:{_KEPT}))?)|{_OTHER}) ?:", re.IGNORECASE)
_FILE_NAME = r"[^\n]{1,250}\.(txt|pdf|docx?|rtf|odt|xml|html?|json|dcm|hl7)"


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


def with_reports_read(found: Found) -> Found:
    """A cell that names a `.txt` file stands for that file's text."""
    read = Found(problems=[*found.problems])
    for case in found.cases:
        try:
            read.cases.append(replace(case, report=_text_of(case)))
        except UnusableFile as error:
            message = f"{error.reason} Or empty its cell in {case.source.path.name}."
            read.problems.append(Problem(error.path, "error", message))
    return read


def _text_of(case: Case) -> str | None:
    if not (named := re.fullmatch(_FILE_NAME, case.report or "", re.IGNORECASE)):
        return case.report
    path = absolute(case.source.path.parent / named[0].replace("\\", "/"))
    if path.suffix.lower() != ".txt":
        raise UnusableFile(path, "is a document. Save its text as a .txt file.")
    if not path.exists():
        raise UnusableFile(path, "does not exist. Correct the path.")
    return None if is_blank(text := read_text(path)) else text


def some_sentences(text: str, share: float, rng: np.random.Generator) -> str:
    """Each sentence with the chance `share`, and at least one, in a random order."""
    # A list's "1." is no sentence.
    sentences = [own for own in re.split(r"(?<=[.!?]) ", text) if re.search(r"[^\W\d_]", own)]
    count = max(1, rng.binomial(len(sentences), share))
    return " ".join(sentences[n] for n in rng.permutation(len(sentences))[:count]) or text
