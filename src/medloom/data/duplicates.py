"""Finds near-duplicates among scans, from their signatures."""

from collections.abc import Sequence


def near_duplicate_pairs(signatures: Sequence[bytes]) -> list[tuple[int, int]]:
    """Returns pairs of indices, the lower first. They connect all copies of an image."""
    first: dict[bytes, int] = {}
    pairs = ((first.setdefault(entry, index), index) for index, entry in enumerate(signatures))
    return [(original, copy) for original, copy in pairs if original != copy]
