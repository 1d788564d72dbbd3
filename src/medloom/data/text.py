"""Reading, cleaning and tokenizing reports and prompts."""

import html
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from medloom.core.console import warn
from medloom.core.errors import UserError, counted
from medloom.data.cases import Case, Discovered, Problem
from medloom.io.files import UnusableFile, absolute, collecting_encoding_warnings, read_text
from medloom.io.tables import MISSING
from medloom.io.volume import Array

_KEPT_SECTIONS = "findings?|impressions?|conclusions?"
_OTHER_SECTIONS = (
    r"indications?|(?:clinical )?history|comparisons?|technique|exam(?:ination)?|notification"
    r"|recommendations?(?:\(s\))?"
)
# Only these words count as headings, so that "Lungs: clear" stays part of the findings.
_HEADING = re.compile(
    rf"\b(?:((?:{_KEPT_SECTIONS})(?: and (?:{_KEPT_SECTIONS}))?)|{_OTHER_SECTIONS}) ?:",
    re.IGNORECASE,
)
_FILE_NAME = r"[^\n]{1,250}\.(txt|pdf|docx?|rtf|odt|xml|html?|json|dcm|hl7)"


def is_blank(text: str) -> bool:
    return text.strip().lower() in (*MISSING, "none") or not re.search(r"[^\W_]", text)


def clean_text(text: str) -> str:
    """Cleans a text as open_clip does before tokenizing."""
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())


def findings_and_impression(text: str) -> str:
    """Returns these two sections without their headings, or the whole text if it has neither."""
    _, *parts = _HEADING.split(text)
    kept = [body.strip() for heading, body in zip(parts[::2], parts[1::2], strict=True) if heading]
    return " ".join(filter(None, kept)) or text


def read_report_files(discovered: Discovered) -> Discovered:
    """Replaces each report that names a `.txt` file with the text of that file."""
    result = Discovered(problems=[*discovered.problems])
    with collecting_encoding_warnings() as encodings:
        for case in discovered.cases:
            try:
                result.cases.append(replace(case, report=_report_text(case)))
            except UnusableFile as error:
                message = f"{error.reason} Or empty its cell in {case.source.path.name}."
                result.problems.append(Problem(error.path, "error", message))
    if encodings:
        (path, message), *others = encodings.items()
        more = f" The same holds for {counted(len(others), 'more report')}." if others else ""
        result.problems.append(Problem(path, "warning", message + more))
    return result


def _report_text(case: Case) -> str | None:
    if not (match := re.fullmatch(_FILE_NAME, case.report or "", re.IGNORECASE)):
        return case.report
    path = absolute(case.source.path.parent / match[0].replace("\\", "/"))
    if path.suffix.lower() != ".txt":
        raise UnusableFile(path, "is a document. Save its text as a .txt file.")
    if not path.exists():
        raise UnusableFile(path, "does not exist. Correct the path.")
    return None if is_blank(text := read_text(path)) else text


def sample_sentences(text: str, probability: float, rng: np.random.Generator) -> str:
    """Keeps each sentence with the given probability, but at least one, and shuffles them."""
    # The "1." of a numbered list is not a sentence.
    sentences = [part for part in re.split(r"(?<=[.!?]) ", text) if re.search(r"[^\W\d_]", part)]
    count = max(1, rng.binomial(len(sentences), probability))
    return " ".join(sentences[n] for n in rng.permutation(len(sentences))[:count]) or text


class Tokenizer:
    def __init__(self, description: str, length: int, pad_id: int) -> None:
        """`description` is a tokenizer in the JSON format of the `tokenizers` library."""
        import tokenizers

        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(description)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"the model's tokenizer is damaged ({error}). Copy it again.") from None
        self._arguments = description, length, pad_id
        self._tokenizer.encode_special_tokens = True  # a "[SEP]" in a report stays text
        self._tokenizer.enable_truncation(length)
        self._tokenizer.enable_padding(length=length, pad_id=pad_id)

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        # Pickling the library's tokenizer would lose `encode_special_tokens`.
        return type(self), self._arguments

    def __call__(self, texts: Sequence[str]) -> Array:
        """Returns (texts, length) token ids, truncated or padded at the end."""
        # Not batched, because the library's threads do not survive a data loader's fork.
        return np.array([self._tokenizer.encode(text).ids for text in texts], np.int64)

    def encode_random_span(self, text: str, rng: np.random.Generator) -> Array:
        """Encodes a text. If it is too long, a random span is taken with probability 0.5.

        The span is put between the start and end tokens.
        """
        first = self._tokenizer.encode(text)
        ids = np.array(first.ids, np.int64)
        if first.overflowing and rng.random() < 0.5:
            parts = (first, *first.overflowing)
            tokens = [n for part in parts for n in part.ids[1 : sum(part.attention_mask) - 1]]
            start = rng.integers(len(tokens) - len(ids) + 2, endpoint=True)
            ids[1:-1] = tokens[start : start + len(ids) - 2]
        return ids

    def warn_of_truncation(self, texts: Sequence[str], what: str) -> None:
        if truncated := sum(bool(self._tokenizer.encode(text).overflowing) for text in texts):
            warn(
                f"{truncated:,} of {len(texts):,} {what} are longer than {self._arguments[1]} "
                "tokens, and are truncated."
            )
