"""From texts to a text encoder's token numbers."""

from collections.abc import Sequence

import numpy as np

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.io.volume import Array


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

    def warn_of_cuts(self, texts: Sequence[str], what: str) -> None:
        if cut := sum(bool(self._own.encode(text).overflowing) for text in texts):
            warn(
                f"{cut:,} of {len(texts):,} {what} are longer than {self._arguments[1]} tokens, "
                "and are cut at the end."
            )
