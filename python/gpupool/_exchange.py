"""Filling the halos of distributed arrays, in stream order.

Each tile pushes its own cells. Within a process it does so once its neighbours are `ready`, which means that they have
stopped reading their halos, and a tile goes on once it and its neighbours are `done`. Between processes, sends and
receives give the same order.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpupool import _geometry as geometry
from gpupool._core import (
    BoundCopy,
    BoundKernel,
    Communicator,
    Event,
    Stream,
    View,
    _refuse_in_group,
    bind_copy,
    empty,
    group,
)
from gpupool._distributed import DistributedArray, Tile

# A message goes to or from one rank, and holds that rank's pieces of every field of one type.
_Messages = dict[tuple[int, np.dtype[Any]], list[View]]


def _buffers(messages: _Messages) -> tuple[list[tuple[View, int]], list[tuple[View, View]]]:
    """Each message's contiguous buffer and peer, and each piece that must be staged, after its place in a buffer."""
    buffers, staged = [], []
    for (peer, dtype), pieces in messages.items():
        if len(pieces) == 1 and pieces[0].c_contiguous:
            buffers.append((pieces[0], peer))
            continue
        rest = empty(sum(piece.size for piece in pieces), dtype, pieces[0].device)
        buffers.append((rest, peer))
        for piece in pieces:
            staged.append((rest[: piece.size].reshape(piece.shape), piece))
            rest = rest[piece.size :]
    return buffers, staged


class _Route:
    """What one tile of this process copies, sends and receives, and which tiles of this process that concerns."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile
        self.ready, self.done = Event(tile.stream.device), Event(tile.stream.device)
        self.copies: list[tuple[View, View]] = []
        self.neighbours: list[_Route] = []
        self.outgoing: _Messages = defaultdict(list)
        self.incoming: _Messages = defaultdict(list)

    def meet(self, other: "_Route") -> None:
        if other is not self and other not in self.neighbours:
            self.neighbours.append(other)
            other.neighbours.append(self)


def _routes(fields: Sequence[DistributedArray]) -> list[_Route]:
    domain = fields[0].domain
    routes = {tile.rank: _Route(tile) for tile in domain.tiles}
    for field in fields:
        padded = {patch.tile.rank: patch.padded for patch in field.patches}
        for target in range(math.prod(domain.parts)):
            for source, _, source_box, target_box in geometry.pieces(domain._layout, target, field.halo):
                cells, halo = geometry.slices(source_box), geometry.slices(target_box)
                if source in routes and target in routes:
                    routes[source].copies.append((padded[target][halo], padded[source][cells]))
                    routes[source].meet(routes[target])
                elif source in routes:
                    routes[source].outgoing[target, field.dtype].append(padded[source][cells])
                elif target in routes:
                    routes[target].incoming[source, field.dtype].append(padded[target][halo])
    return list(routes.values())


class _Push:
    """A route, prepared for one stream."""

    def __init__(self, route: _Route, stream: Stream, comm: Communicator | None) -> None:
        self.stream, self.comm = stream, comm
        self.home, self.ready, self.done = route.tile.stream, route.ready, route.done
        self.before = [other.ready for other in route.neighbours]
        self.after = [other.done for other in route.neighbours]
        if stream is not self.home:
            self.after.insert(0, route.done)
        self.sends, packed = _buffers(route.outgoing)
        self.receives, unpacked = _buffers(route.incoming)
        self.copy = bind_copy(route.copies + packed, stream)
        self.unpack = bind_copy([(piece, place) for place, piece in unpacked], stream)

    def queue(self) -> None:
        self.stream.wait(*self.before)
        self.copy()
        if self.comm is not None and (self.sends or self.receives):
            with group():
                for buffer, peer in self.sends:
                    self.comm.send(buffer, peer, stream=self.stream)
                for buffer, peer in self.receives:
                    self.comm.recv(buffer, peer, stream=self.stream)
            self.unpack()
        self.done.record(self.stream)


class HaloExchange:
    """Fills the halos of `fields`, corners included, each time that it is called. The host never waits for it.

    It comes after the work that is queued on the tiles' streams, and before their later work. The fields share one
    domain, and may differ in type and halo.
    """

    def __init__(self, *fields: DistributedArray) -> None:
        if not fields:
            raise TypeError("HaloExchange needs at least one field")
        for index, field in enumerate(fields):
            if not isinstance(field, DistributedArray):
                raise TypeError(f"field {index} must be a gpupool.DistributedArray, not {type(field).__name__}")
            if field.domain is not fields[0].domain:
                raise ValueError(f"field {index} has another domain than field 0; give each domain its own exchange")
        routes, comm = _routes(fields), fields[0].domain._comm
        self._in_line = [_Push(route, route.tile.stream, comm) for route in routes]
        self._beside = [_Push(route, route.tile.halo_stream, comm) for route in routes]
        self._halo_streams = {push.stream for push in self._beside}
        self._overlapping = False

    def _check_startable(self) -> None:
        # An outer group would hold the receives back until after their unpacking.
        _refuse_in_group("an exchange")
        if self._overlapping:
            raise RuntimeError("this exchange is already under way, in a `with exchange.overlap()` block")

    def _start(self, pushes: list[_Push]) -> None:
        for push in pushes:
            push.ready.record(push.stream)
        for push in pushes:
            push.queue()

    def __call__(self) -> None:
        self._check_startable()
        self._start(self._in_line)
        for push in self._in_line:
            push.home.wait(*push.after)

    @contextlib.contextmanager
    def overlap(self, *first: Callable[[], object]) -> Iterator[None]:
        """Run the exchange on the tiles' halo streams, beside what the `with` block queues on their streams.

        That work must not write the fields' rims or boundary cells, nor touch their halos. Each of `first` is called
        to queue work on a halo stream, ahead of the copies: usually a bound kernel that computes part of a rim.
        """
        self._check_startable()
        for index, work in enumerate(first):
            if not callable(work):
                raise TypeError(f"first[{index}] must be callable, not {type(work).__name__}")
            if isinstance(work, BoundKernel | BoundCopy) and work.stream not in self._halo_streams:
                raise ValueError(f"first[{index}] must be bound to a tile's halo_stream, or the copies would not wait")
        for push in self._beside:
            push.stream.wait(push.home)
        for work in first:
            work()
        self._start(self._beside)
        self._overlapping = True
        try:
            yield
        finally:
            self._overlapping = False
            for push in self._beside:
                push.home.wait(*push.after)
