"""Reports and prompts: from a table's cell or a file to clean text, and then to tokens."""

import html
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.data.cases import Case, Discovered, Problem
from medloom.io.files import UnusableFile, absolute, read_text
from medloom.io.tables import MISSING
from medloom.io.volume import Array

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


def with_reports_read(found: Discovered) -> Discovered:
    """A cell that names a `.txt` file stands for that file's text."""
    read = Discovered(problems=[*found.problems])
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


class Tokenizer:
    def __init__(self, description: str, length: int, pad_id: int) -> None:
        """`description` is the JSON of the `tokenizers` library."""
        import tokenizers

        try:
            self._own = tokenizers.Tokenizer.from_str(description)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"the model's tokenizer is damaged ({error}). Copy it again.") from None
        self._arguments = description, length, pad_id
        self._own.encode_special_tokens = True  # a "[SEP]" in a report stays text
        self._own.enable_truncation(length)
        self._own.enable_padding(length=length, pad_id=pad_id)

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        # The library's own pickle forgets `encode_special_tokens`.
        return type(self), self._arguments

    def __call__(self, texts: Sequence[str]) -> Array:
        """(texts, length), cut at the end and padded there."""
        # One at a time: the library's threads do not survive the fork of a loader's workers.
        return np.array([self._own.encode(text).ids for text in texts], np.int64)

    def some_of(self, text: str, rng: np.random.Generator) -> Array:
        """Half of the time, too long a text is cut at a random place, inside its markers."""
        first = self._own.encode(text)
        ids = np.array(first.ids, np.int64)
        if first.overflowing and rng.random() < 0.5:
            parts = (first, *first.overflowing)
            pieces = [n for own in parts for n in own.ids[1 : sum(own.attention_mask) - 1]]
            start = rng.integers(len(pieces) - len(ids) + 2, endpoint=True)
            ids[1:-1] = pieces[start : start + len(ids) - 2]
        return ids

    def warn_of_truncation(self, texts: Sequence[str], what: str) -> None:
        if cut := sum(bool(self._own.encode(text).overflowing) for text in texts):
            warn(
                f"{cut:,} of {len(texts):,} {what} are longer than {self._arguments[1]} tokens, "
                "and are cut at the end."
            )
