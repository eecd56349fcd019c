"""A grid that is cut into tiles on several devices, and arrays over it whose tiles have halos."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from gpupool import _geometry as geometry
from gpupool._core import Communicator, Stream, View, as_stream, copy, device_count, empty, zeros


def _each_axis(name: str, value: Any, ndim: int | None) -> tuple[Any, ...]:
    """One value for each axis. A single value stands for all of them."""
    values = tuple(value) if np.iterable(value) else (value,) * (ndim or 1)
    if ndim is not None and len(values) != ndim:
        raise ValueError(f"{name} is {value!r}, but the domain has {ndim} axes")
    return values


def _integers(name: str, value: Any, least: int, ndim: int | None = None) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, _each_axis(name, value, ndim)))
    except TypeError:
        raise TypeError(f"{name} must be an integer or a sequence of them, not {value!r}") from None
    if any(number < least for number in numbers):
        raise ValueError(f"{name} must be at least {least} on every axis, not {value!r}")
    return numbers


def _layout(shape: Any, parts: Any, periodic: Any, tiles: int) -> geometry.Layout:
    lengths = _integers("shape", shape, 1)
    if not 1 <= len(lengths) <= 3:
        raise ValueError(f"shape must have 1, 2 or 3 axes, not {len(lengths)}")
    wraps = _each_axis("periodic", periodic, len(lengths))
    if not all(isinstance(wrap, bool | np.bool_) for wrap in wraps):
        raise TypeError(f"periodic must be a bool or a sequence of them, not {periodic!r}")
    cuts = geometry.choose_parts(lengths, tiles) if parts is None else _integers("parts", parts, 1, len(lengths))
    layout = geometry.Layout(lengths, cuts, tuple(map(bool, wraps)))
    if layout.tiles != tiles:
        raise ValueError(f"parts {cuts} makes {layout.tiles} tiles, but there are {tiles} streams or ranks")
    if any(cut > length for cut, length in zip(cuts, lengths, strict=True)):
        raise ValueError(f"parts {cuts} would leave a tile of shape {lengths} with no cells")
    return layout


def _streams(given: Iterable[Any] | None, comm: Communicator | None) -> tuple[Stream, ...]:
    if comm is not None and not isinstance(comm, Communicator):
        raise TypeError(f"comm must be a gpupool.Communicator, not {type(comm).__name__}; see Communicator.from_mpi")
    if given is None:
        return tuple(map(Stream, range(device_count()) if comm is None else [comm.device]))
    try:
        streams = tuple(map(as_stream, given))
    except TypeError as error:
        raise TypeError(f"streams must be a sequence of streams: {error}") from None
    if not streams:
        raise ValueError("streams is empty, and a domain needs a tile")
    if comm is not None and [stream.device for stream in streams] != [comm.device]:
        raise ValueError(f"with comm, streams must be one stream on its device, {comm.device}")
    return streams


@dataclass(frozen=True, eq=False)
class Tile:
    """One device's part of a `Domain`."""

    rank: int
    """Its place among all tiles, in row-major order."""
    slices: tuple[slice, ...]
    """Its cells, as an index into the whole grid."""
    stream: Stream
    """Where work on its cells belongs. Exchanges and host copies are ordered with this stream."""
    halo_stream: Stream
    """The stream of high priority on which an overlapped exchange runs."""


class Domain:
    """A grid of 1, 2 or 3 axes, cut into a tile for each of `streams`, or for each rank of `comm`.

    With neither, each visible device gets one tile. `parts` is the number of tiles along each axis, and by default
    is the cut with the least surface.
    """

    def __init__(
        self,
        shape: SupportsIndex | Sequence[SupportsIndex],
        *,
        parts: Sequence[SupportsIndex] | None = None,
        periodic: bool | Sequence[bool] = False,
        streams: Iterable[Any] | None = None,
        comm: Communicator | None = None,
    ) -> None:
        own = _streams(streams, comm)
        self._comm = comm
        self._layout = _layout(shape, parts, periodic, len(own) if comm is None else comm.size)
        self._tiles = tuple(
            Tile(rank, geometry.slices(geometry.owned(self._layout, rank)), stream, _halo_stream(stream))
            for rank, stream in enumerate(own, 0 if comm is None else comm.rank)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def parts(self) -> tuple[int, ...]:
        return self._layout.parts

    @property
    def periodic(self) -> tuple[bool, ...]:
        return self._layout.periodic

    @property
    def tiles(self) -> tuple[Tile, ...]:
        """The tiles of this process."""
        return self._tiles

    @property
    def streams(self) -> tuple[Stream, ...]:
        """Each of those tiles' streams, as `capture` and another `Domain` take them."""
        return tuple(tile.stream for tile in self._tiles)

    def __repr__(self) -> str:
        return f"Domain({self.shape}, parts={self.parts}, periodic={self.periodic})"


def _halo_stream(stream: Stream) -> Stream:
    return Stream(stream.device, high_priority=True)


@dataclass(frozen=True, eq=False)
class Patch:
    """One tile's part of a `DistributedArray`, as views of one C-contiguous allocation."""

    tile: Tile
    padded: View
    """The tile's cells with their halo."""
    owned: View
    """The tile's cells alone."""
    rim: tuple[View, ...]
    """Boxes of the cells within a halo's width of a neighbour, each with a margin of that width all round."""
    interior: tuple[View, ...]
    """The box of the other cells, with the same margin, or nothing if the rim is the whole tile."""


class DistributedArray:
    """An array of zeros over a `Domain`. Each tile has `halo` more cells at both ends of each axis."""

    def __init__(
        self, domain: Domain, dtype: DTypeLike = "float64", *, halo: SupportsIndex | Sequence[SupportsIndex] = 1
    ) -> None:
        if not isinstance(domain, Domain):
            raise TypeError(f"domain must be a gpupool.Domain, not {type(domain).__name__}")
        self._domain = domain
        self._halo = _integers("halo", halo, 0, len(domain.shape))
        self._patches = tuple(self._allocate(tile, dtype) for tile in domain.tiles)

    def _allocate(self, tile: Tile, dtype: DTypeLike) -> Patch:
        layout, halo = self._domain._layout, self._halo
        owned = geometry.owned(layout, tile.rank)
        whole = geometry.grow(owned, halo)
        padded = zeros(geometry.extents(whole), dtype, tile.stream.device)
        interior, rim = (
            tuple(padded[geometry.slices(geometry.grow(box, halo))] for box in boxes)
            for boxes in geometry.interior_and_rim(layout, tile.rank, halo)
        )
        return Patch(tile, padded, padded[geometry.slices(geometry.relative(owned, whole))], rim, interior)

    @property
    def domain(self) -> Domain:
        return self._domain

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._patches[0].padded.dtype

    @property
    def halo(self) -> tuple[int, ...]:
        return self._halo

    @property
    def patches(self) -> tuple[Patch, ...]:
        """One for each of the domain's `tiles`."""
        return self._patches

    def _on_host(self, boundary: bool) -> tuple[geometry.Box, list[geometry.Box]]:
        """The cells that a host array covers, and those of them that each rank holds."""
        layout = self._domain._layout
        depths = geometry.boundary(layout, self._halo) if boundary else (0,) * len(self._halo)
        whole = geometry.grow(tuple(map(range, layout.shape)), depths)
        return whole, [geometry.held(layout, rank, depths) for rank in range(layout.tiles)]

    def _view(self, patch: Patch, cells: geometry.Box) -> View:
        padded = geometry.grow(geometry.owned(self._domain._layout, patch.tile.rank), self._halo)
        return patch.padded[geometry.slices(geometry.relative(cells, padded))]

    def copy_from_host(self, array: ArrayLike, *, boundary: bool = False) -> None:
        """Set this process's tiles from the whole grid, which has the boundary cells too if `boundary` is set.

        Halos are left to the next exchange.
        """
        source, is_typed = np.asanyarray(array), hasattr(array, "dtype")
        whole, held = self._on_host(boundary)
        if source.shape != geometry.extents(whole):
            kind = "with" if boundary else "without"
            raise ValueError(
                f"array has shape {source.shape}, but the grid {kind} its boundary cells has {geometry.extents(whole)}"
            )
        for patch in self._patches:
            cells = held[patch.tile.rank]
            part = source[geometry.slices(geometry.relative(cells, whole))]
            self._view(patch, cells).copy_from_host(part if is_typed else part.tolist(), patch.tile.stream)

    def to_host(self, *, boundary: bool = False) -> NDArray[Any]:
        """Wait for the tiles' streams, and give the whole grid. Across processes, every rank must call this."""
        whole, held = self._on_host(boundary)
        result = np.empty(geometry.extents(whole), self.dtype)
        comm = self._domain._comm
        for rank, cells in enumerate(held):
            patch = self._patches[rank if comm is None else 0]
            stream = patch.tile.stream
            if comm is None:
                part = self._view(patch, cells)
            else:
                part = empty(geometry.extents(cells), self.dtype, stream.device)
                if rank == comm.rank:
                    copy(part, self._view(patch, cells), stream)
                comm.broadcast(part, root=rank, stream=stream)
            result[geometry.slices(geometry.relative(cells, whole))] = part.to_host(stream)
        return result

    def __repr__(self) -> str:
        return f"DistributedArray({self._domain!r}, {self.dtype.name!r}, halo={self._halo})"
