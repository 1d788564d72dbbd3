"""Draws small views of scans with their masks, for the page of `inspect`."""

from collections.abc import Sequence

from PIL import Image

from medloom.data.checks import CheckedCase, labels_of, nesting_in
from medloom.data.labels import class_numbers, label_key
from medloom.data.masks import classes_of_overlaps
from medloom.data.reading import load_case
from medloom.report.figures import COLOURS
from medloom.report.thumbnails import SIDE, as_png, thumbnail


class Thumbnails:
    """Gives each label one colour throughout the cases."""

    def __init__(self, cases: Sequence[CheckedCase]) -> None:
        self._labels = labels_of(cases)
        self._nesting = nesting_in(cases, self._labels)

    def png(self, *entries: CheckedCase) -> bytes:
        """Draws one scan in all its planes, or several scans two abreast, in one plane each."""
        views = [*map(self._view, entries)]
        sheet = views[0]
        if len(views) > 1:
            sheet = Image.new("RGB", (2 * SIDE, (len(views) + 1) // 2 * SIDE))
            for index, view in enumerate(views):
                sheet.paste(view.crop((0, 0, SIDE, SIDE)), (index % 2 * SIDE, index // 2 * SIDE))
        return as_png(sheet)

    def legend(self, *entries: CheckedCase) -> dict[str, str]:
        present = {label_key(e.labels[value]) for e in entries for value in e.stats.mask_values}
        names = enumerate(self._labels.values())
        return {name: COLOURS[n % len(COLOURS)] for n, name in names if label_key(name) in present}

    def _view(self, entry: CheckedCase) -> Image.Image:
        loaded, table = load_case(entry.case), class_numbers(entry.labels, self._labels)
        table = classes_of_overlaps(table, loaded.overlaps, self._labels, self._nesting)
        classes = None if loaded.mask is None else table[loaded.mask]
        return thumbnail(loaded.image, classes, loaded.modalities[0] == "ct")
