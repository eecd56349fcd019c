"""Exchange the halos of random arrays and compare them with NumPy: `exchanges.py CASES [PROCESSES | mpi]`.

The last device has no tile. Copies to it hold a stream back, if the links between devices are slow.
"""

import contextlib
import functools
import multiprocessing
import sys

import numpy as np
from cases import random_grid, random_halo, random_values, window

import gpupool

WAYS = ("call", "overlap", "call in a graph", "overlap in a graph")
ROUNDS = 3


def inside(box, halo):
    return box[tuple(slice(width, length - width) for length, width in zip(box.shape, halo, strict=True))]


def prepare_step(fields, updates, overlap):
    """A step that copies each update's cells into its field, and exchanges the halos."""
    exchange, rims, interiors = gpupool.HaloExchange(*fields), [], []
    for field, update in zip(fields, updates, strict=True):
        for new, old in zip(field.patches, update.patches, strict=True):
            rim, interior = (
                [(inside(a, field.halo), inside(b, field.halo)) for a, b in zip(*boxes, strict=True)]
                for boxes in ((new.rim, old.rim), (new.interior, old.interior))
            )
            rims.append(gpupool.bind_copy(rim, new.tile.halo_stream if overlap else new.tile.stream))
            interiors.append(gpupool.bind_copy(interior, new.tile.stream))

    def step():
        if overlap:
            with exchange.overlap(*rims):
                for work in interiors:
                    work()
        else:
            for work in rims + interiors:
                work()
            exchange()

    return step


def check(seed, comm, streams, ballast):
    random = np.random.default_rng(seed)
    shape, parts, periodic = random_grid(random, comm and comm.size)
    own = [streams[index] for index in random.permutation(len(streams))[: np.prod(parts)]]
    domain = gpupool.Domain(shape, parts=parts, periodic=periodic, streams=own, comm=comm)
    kinds = [
        (str(random.choice(["uint8", "int16", "float32", "float64", "complex128"])), random_halo(random, shape))
        for _ in range(random.integers(1, 4))
    ]
    fields, updates = ([gpupool.DistributedArray(domain, dtype, halo=halo) for dtype, halo in kinds] for _ in range(2))
    way = WAYS[seed % len(WAYS)]
    step = prepare_step(fields, updates, "overlap" in way)
    if "graph" in way:
        with gpupool.capture(*domain.streams) as graph:
            step()
        step = graph

    # All that allocates or waits comes first, so that only the exchange orders the tiles in the rounds that follow.
    rounds, expected = [], []
    for field in fields:
        values, _ = random_values(random, shape, periodic, field.halo, field.dtype)
        field.copy_from_host(values, boundary=True)
        cells = inside(values, [0 if wraps else width for wraps, width in zip(periodic, field.halo, strict=True)])
        for index in range(ROUNDS):
            cells[...] = random.integers(1, 250, shape)
            padded = np.pad(values, [(w * wraps,) * 2 for wraps, w in zip(periodic, field.halo, strict=True)], "wrap")
            for patch, update in zip(field.patches, updates[fields.index(field)].patches, strict=True):
                stream = patch.tile.stream
                seen = gpupool.zeros(patch.padded.shape, field.dtype, stream.device)
                load = gpupool.bind_copy(
                    [(update.owned, gpupool.to_device(cells[patch.tile.slices], stream.device))], stream
                )
                rounds.append((index, load, gpupool.bind_copy([(seen, patch.padded)], stream)))
                expected.append((seen, stream, padded[window(shape, parts, patch.tile.rank, field.halo)]))
    last = values

    for index in range(ROUNDS):
        for stage in (1, 2):
            # One tile lags, first in writing its cells and then in reading its halo.
            late = own[random.integers(1 << 30) % len(own)]
            gpupool.copy(*ballast[late.device], late)
            for work in rounds:
                if work[0] == index:
                    work[stage]()
            if stage == 1:
                step()

    case = f"seed {seed}, {way}: {fields}"
    for seen, stream, padded in expected:
        np.testing.assert_array_equal(seen.to_host(stream), padded, case)
    np.testing.assert_array_equal(fields[-1].to_host(boundary=True), last, case)
    np.testing.assert_array_equal(fields[-1].to_host(), cells, case)


def check_all(cases, join=None, rank=0):
    """`join` makes this rank's communicator on a device."""
    devices = gpupool.device_count() - 1
    with join(rank % devices) if join else contextlib.nullcontext() as comm:
        places = [comm.device] if comm else [index % devices for index in range(8)]
        streams = [gpupool.Stream(device) for device in places]
        ballast = {place: [gpupool.zeros(1 << 15, device=end) for end in (devices, place)] for place in set(places)}
        for seed in range(cases):
            check(seed, comm, streams, ballast)


def check_as_rank(cases, name, rank, size):
    check_all(cases, functools.partial(gpupool.Communicator, name, rank, size), rank)


if __name__ == "__main__":
    cases, processes = int(sys.argv[1]), sys.argv[2] if sys.argv[2:] else "0"
    if processes == "mpi":
        from mpi4py.MPI import COMM_WORLD

        check_all(cases, functools.partial(gpupool.Communicator.from_mpi, COMM_WORLD), COMM_WORLD.rank)
    elif size := int(processes):
        name, spawn = gpupool.Communicator.unique_id(), multiprocessing.get_context("spawn")
        others = [spawn.Process(target=check_as_rank, args=(cases, name, rank, size)) for rank in range(1, size)]
        for process in others:
            process.start()
        check_as_rank(cases, name, 0, size)
        for process in others:
            process.join()
        assert [process.exitcode for process in others] == [0] * len(others)
    else:
        check_all(cases)
    print(f"OK: {cases} cases")
