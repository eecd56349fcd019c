"""Random grids, and what a padded NumPy array says that their tiles must hold."""

import math

import numpy as np


def random_grid(random, tiles=None):
    """A shape, parts that seldom divide it, and periodic flags."""
    while True:
        parts = tuple(random.integers(1, 5, random.integers(1, 4)).tolist())
        if math.prod(parts) == tiles or (tiles is None and math.prod(parts) <= 8):
            shape = tuple(int(part + random.integers(0, 8)) for part in parts)
            return shape, parts, tuple(bool(random.integers(2)) for _ in parts)


def random_halo(random, shape):
    """Mostly thin, but at times wider than a tile, and than the grid."""
    widest = {1: 25, 2: 8, 3: 3}[len(shape)] if random.integers(4) == 0 else 2
    return tuple(random.integers(0, widest + 1, len(shape)).tolist())


def random_values(random, shape, periodic, halo, dtype="float64"):
    """The grid with its boundary cells, and the same padded on its periodic axes too."""
    lengths = [length + (0 if wraps else 2 * width) for length, wraps, width in zip(shape, periodic, halo, strict=True)]
    values = random.integers(1, 250 if dtype == "uint8" else 30_000, lengths).astype(dtype)
    return values, np.pad(values, [(width * wraps,) * 2 for wraps, width in zip(periodic, halo, strict=True)], "wrap")


def window(shape, parts, rank, halo):
    """A tile with its halo, as an index into the padded grid."""
    position = np.unravel_index(rank, parts)
    cells = [np.array_split(np.arange(n), count)[at] for n, count, at in zip(shape, parts, position, strict=True)]
    return tuple(slice(own[0], own[-1] + 1 + 2 * width) for own, width in zip(cells, halo, strict=True))
