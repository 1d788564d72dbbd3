"""What the words in the name of a file or folder say: that it holds masks, scans, or a split."""

import re
from functools import lru_cache

from medloom.data.splits import split_name

_WORD = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[^\W\d_][^\W\d_A-Z]*|\d+")
_MASK_WORD = re.compile(
    r"(mask|label|d?seg|segmentation|annotation|contour|groundtruth|truth|gt|roi|reference)s?"
    r"|msk|lbl|manual"
)
_SCAN_WORD = re.compile(r"(image|img|scan|volume|vol)s?|imaging|data|input|orig(inal)?|raw|ground")
_FILLER = re.compile(r"(data)?sets?|split|list|cases|files|ids|folder|\w|\d+")
_SPLIT_WORD = re.compile(r"(train(?:ing)?|val(?:id|idation)?|test(?:ing)?)((?:data)?set|data)?")


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """Splits a name at separators, digits and capitals: `leftMask_01` is left, mask and 01."""
    return tuple(word.lower() for word in _WORD.findall(name))


def names_masks(name: str) -> bool:
    return any(map(_MASK_WORD.fullmatch, words_of(name)))


def names_scans(name: str) -> bool:
    return any(map(_SCAN_WORD.fullmatch, words_of(name))) and not names_masks(name)


def specific_words(name: str) -> tuple[str, ...]:
    """Drops the words for scans and masks, and leading zeros: `CT_image_07` is ct and 7."""
    return tuple(
        (word.lstrip("0") or "0") if word.isdecimal() else word
        for word in words_of(name)
        if not (_MASK_WORD.fullmatch(word) or _SCAN_WORD.fullmatch(word))
    )


def splits_in(name: str) -> set[str]:
    matches = filter(None, map(_SPLIT_WORD.fullmatch, words_of(name)))
    return {split for match in matches if (split := split_name(match[1]))}


def split_in(name: str) -> str | None:
    """Returns the split in a name such as `TestSet`. One such as `train_val` names none."""
    splits = splits_in(name)
    return splits.pop() if len(splits) == 1 else None


def only_names_splits(name: str) -> bool:
    """Is true for `TestSet` and `train_val_list`, but not for `stress_test`."""
    others = (word for word in specific_words(name) if not _SPLIT_WORD.fullmatch(word))
    return bool(splits_in(name)) and all(map(_FILLER.fullmatch, others))
