"""How a grid is cut into tiles, and which cells each tile's halo copies. Pure functions: no device is involved.

Every axis is treated alone, and a box is the product of one range on each. Past either end of an axis that is not
periodic lie *boundary cells*. They belong to the tile beside them, so every halo cell has exactly one source.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

Box = tuple[range, ...]
Extents = tuple[int, ...]

MAX_PIECES = 4096


@dataclass(frozen=True)
class Layout:
    """A grid of `shape` cells, cut into `parts` along each axis. Tiles are ranked in row-major order."""

    shape: Extents
    parts: Extents
    periodic: tuple[bool, ...]

    @property
    def tiles(self) -> int:
        return math.prod(self.parts)

    def position(self, rank: int) -> Extents:
        """A tile's index along each axis."""
        return tuple(rank // math.prod(self.parts[axis + 1 :]) % parts for axis, parts in enumerate(self.parts))

    def rank(self, position: Extents) -> int:
        return sum(index * math.prod(self.parts[axis + 1 :]) for axis, index in enumerate(position))

    def axes(self, rank: int) -> Iterator[tuple[int, int, bool, int]]:
        """For each axis: its length, its parts, whether it is periodic, and the tile's index on it."""
        return zip(self.shape, self.parts, self.periodic, self.position(rank), strict=True)


class Piece(NamedTuple):
    """A box of one tile's padded array that is copied to a box of another's, or of its own."""

    source: int
    target: int
    source_box: Box
    target_box: Box


class _Run(NamedTuple):
    """A piece along one axis."""

    owner: int
    source: range
    target: range


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(cells.start, cells.stop) for cells in box)


def extents(box: Box) -> Extents:
    return tuple(map(len, box))


def grow(box: Box, widths: Extents) -> Box:
    return tuple(range(cells.start - width, cells.stop + width) for cells, width in zip(box, widths, strict=True))


def share(length: int, parts: int, index: int) -> range:
    """One part's cells. The first parts take one more than the rest, as in `numpy.array_split`."""
    each, extra = divmod(length, parts)
    return range(index * each + min(index, extra), (index + 1) * each + min(index + 1, extra))


def _factorings(count: int, shape: Extents) -> Iterator[Extents]:
    if not shape:
        if count == 1:
            yield ()
        return
    for first in range(min(count, shape[0]), 0, -1):
        if count % first == 0:
            yield from ((first, *rest) for rest in _factorings(count // first, shape[1:]))


def choose_parts(shape: Extents, count: int) -> Extents:
    """The cut into `count` tiles with the least surface. Ties go to the leading axes, whose faces are contiguous."""

    def surface(parts: Extents) -> int:
        return sum((cuts - 1) * math.prod(shape) // length for cuts, length in zip(parts, shape, strict=True))

    best = min(_factorings(count, shape), key=surface, default=None)
    if best is None:
        raise ValueError(f"shape {shape} cannot be cut into {count} tiles of at least one cell each")
    return best


def owned(layout: Layout, rank: int) -> Box:
    """A tile's cells, in the grid's coordinates."""
    return tuple(share(length, parts, index) for length, parts, _, index in layout.axes(rank))


def boundary(layout: Layout, halo: Extents) -> Extents:
    """The depth of the boundary cells on each axis."""
    return tuple(0 if periodic else width for periodic, width in zip(layout.periodic, halo, strict=True))


def _held(length: int, parts: int, index: int, depth: int) -> range:
    cells = share(length, parts, index)
    return range(cells.start - (depth if index == 0 else 0), cells.stop + (depth if index == parts - 1 else 0))


def held(layout: Layout, rank: int, halo: Extents) -> Box:
    """A tile's cells with its boundary cells, in the grid's coordinates."""
    depths = boundary(layout, halo)
    return tuple(
        _held(length, parts, index, depth)
        for (length, parts, _, index), depth in zip(layout.axes(rank), depths, strict=True)
    )


def relative(box: Box, outer: Box) -> Box:
    """`box` in the coordinates of an array that covers `outer`."""
    return tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


def _runs(length: int, parts: int, periodic: bool, index: int, width: int) -> Iterator[_Run]:
    """Walk a tile's padded extent along one axis, and say who holds each stretch of it."""
    own = share(length, parts, index)
    first, end = own.start - width, own.stop + width
    at = first
    while at < end:
        cell = at % length if periodic else at
        owner = max(bisect.bisect_right(range(parts), cell, key=lambda part: share(length, parts, part).start) - 1, 0)
        count = min(_held(length, parts, owner, 0 if periodic else width).stop - cell, end - at)
        start = cell - share(length, parts, owner).start + width
        yield _Run(owner, range(start, start + count), range(at - first, at - first + count))
        at += count


def pieces(layout: Layout, target: int, halo: Extents) -> list[Piece]:
    """The copies that fill a tile's halo, corners included. None reads a cell that any tile's pieces write."""
    runs = [
        list(itertools.islice(_runs(*axis, width), MAX_PIECES + 2))
        for axis, width in zip(layout.axes(target), halo, strict=True)
    ]
    if math.prod(map(len, runs)) - 1 > MAX_PIECES:
        raise ValueError(f"halo {halo} takes over {MAX_PIECES} copies for one tile of shape {layout.shape}")
    found = []
    for combination in itertools.product(*runs):
        owners, source_box, target_box = zip(*combination, strict=True)
        source = layout.rank(owners)
        if (source, source_box) != (target, target_box):
            found.append(Piece(source, target, source_box, target_box))
    return found


def interior_and_rim(layout: Layout, rank: int, halo: Extents) -> tuple[list[Box], list[Box]]:
    """Split a tile's cells into disjoint boxes, in the coordinates of its padded array.

    The rim is within a halo's width of a neighbour: its cells are sent, and a stencil on them reads cells that are
    received. The interior is the rest, and is one box or none.
    """
    inner = [range(width, width + len(cells)) for cells, width in zip(owned(layout, rank), halo, strict=True)]
    rim = []
    for axis, (_, parts, periodic, index) in enumerate(layout.axes(rank)):
        cells = inner[axis]
        low = cells[: halo[axis] if periodic or index > 0 else 0]
        rest = cells[len(low) :]
        high = rest[max(len(rest) - halo[axis], 0) :] if periodic or index < parts - 1 else rest[:0]
        rim += [(*inner[:axis], side, *inner[axis + 1 :]) for side in (low, high)]
        inner[axis] = rest[: len(rest) - len(high)]
    return [tuple(inner)] if all(inner) else [], [box for box in rim if all(box)]
