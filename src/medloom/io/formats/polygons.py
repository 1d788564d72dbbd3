"""Converts between 2D binary masks and polygons, whose (N, 2) vertices are in pixel indices."""

from collections.abc import Sequence

import numpy as np

from medloom.io.volume import Array

INSET_PIXELS = 0.01
"""How far an outline lies inside the pixels' edges.

A reader that rounds each vertex to the nearest pixel then gets the same mask as one that tests the
pixels' centres, and no outline touches itself.
"""
_STEPS = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])
"""The four directions of a pixel's edges. Each is a left turn from the one before."""


def fill(polygons: Sequence[Array], shape: Sequence[int]) -> Array:
    """Returns the pixels whose centres lie inside an odd number of the polygons."""
    start, end = _edges(polygons)
    # An edge crosses the rows from its lower end up to, but without, its upper end, so that two
    # edges that meet on a row cross it once.
    first, last = np.sort(np.ceil([start[:, 0], end[:, 0]]).clip(0, shape[0]).astype(int), axis=0)
    edge, offset = _numbered(last - first)
    rows, (start, end) = first[edge] + offset, (start[edge], end[edge])
    slopes = (end[:, 1] - start[:, 1]) / (end[:, 0] - start[:, 0])
    columns = np.ceil(start[:, 1] + (rows - start[:, 0]) * slopes).clip(0, shape[1]).astype(int)
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (rows, columns), True)
    return np.logical_xor.accumulate(crossings, axis=1)[:, :-1]


def fill_with_boundary(polygons: Sequence[Array], shape: Sequence[int]) -> Array:
    """Fills polygons whose vertices are pixel centres, and adds the centres on their edges."""
    polygons = [np.rint(polygon).astype(int) for polygon in polygons]
    mask, (start, end) = fill(polygons, shape), _edges(polygons)
    counts = np.gcd(*(end - start).T).clip(1)
    edge, offset = _numbered(counts)
    points = start[edge] + (end - start)[edge] // counts[edge, None] * offset[:, None]
    mask[*points[((points >= 0) & (points < shape)).all(1)].T] = True
    return mask


def _edges(polygons: Sequence[Array]) -> tuple[Array, Array]:
    ends = [np.roll(polygon, -1, axis=0) for polygon in polygons]
    return np.concatenate(polygons), np.concatenate(ends)


def _numbered(counts: Array) -> tuple[Array, Array]:
    """Lists every pair (i, j) with j < counts[i]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def outlines(mask: Array) -> list[Array]:
    """Returns a polygon along the pixels' edges for each 4-connected component.

    A hole is joined to the outside by a narrow channel (DICOM's keyhole technique, C.8.8.6.3). No
    polygon then lies in another, so it does not matter how a reader combines them.
    """
    padded = np.pad(mask.astype(bool), 1)
    # The four pixels around each corner. The n-th is left of the edge that leaves in direction n.
    around = np.stack([padded[1:, 1:], padded[:-1, 1:], padded[:-1, :-1], padded[1:, :-1]])
    has_edge = around & ~np.roll(around, 1, axis=0)
    _cut_channels(padded, has_edge)
    edges = np.flatnonzero(has_edge)
    direction, *start = np.unravel_index(edges, has_edge.shape)
    end = np.column_stack(start) + _STEPS[direction]
    # Where several edges leave a corner, the left turn stays with the same pixel.
    turns = (direction + np.array([[1], [0], [-1]])) % 4
    turn = turns[has_edge[turns, *end.T].argmax(0), np.arange(len(edges))]
    following = np.searchsorted(edges, np.ravel_multi_index((turn, *end.T), has_edge.shape))
    vertices = end - 0.5 + INSET_PIXELS * (_STEPS[(direction + 1) % 4] + _STEPS[(turn + 1) % 4])
    is_vertex = turn != direction
    return [vertices[cycle[is_vertex[cycle]]] for cycle in _cycles(following)]


def _cut_channels(padded: Array, has_edge: Array) -> None:
    """Adds edges in both directions from each hole's first corner to the background before it."""
    from scipy import ndimage

    background, _ = ndimage.label(~padded, np.ones((3, 3)))
    for number, (rows, columns) in enumerate(ndimage.find_objects(background)[1:], start=2):
        row = rows.start
        column = columns.start + int((background[row, columns] == number).argmax())
        stop = np.flatnonzero(~padded[:row, column - 1 : column + 1].all(1))[-1]
        has_edge[0, stop : row - 1, column - 1] = has_edge[2, stop + 1 : row, column - 1] = True


def _cycles(permutation: Array) -> list[Array]:
    remaining, cycles = dict(enumerate(permutation.tolist())), []
    while remaining:
        first, index = remaining.popitem()
        cycle = [first]
        while index != first:
            cycle.append(index)
            index = remaining.pop(index)
        cycles.append(np.array(cycle))
    return cycles
