"""Distributed arrays and their halo exchange, against a padded NumPy array."""

import sys
from pathlib import Path

import numpy as np
import pytest

from gpupool import _geometry as geometry
from halos.cases import random_grid, random_halo, random_values, window
from pools import Pool


def random_layouts(count):
    for seed in range(count):
        random = np.random.default_rng(seed)
        layout = geometry.Layout(*random_grid(random))
        yield random, layout, random_halo(random, layout.shape)


def test_pieces_fill_each_halo_cell_once_from_cells_that_are_held():
    for random, layout, halo in random_layouts(200):
        _, padded = random_values(random, layout.shape, layout.periodic, halo)
        expected = [padded[window(layout.shape, layout.parts, rank, halo)] for rank in range(layout.tiles)]
        before = [np.zeros_like(tile) for tile in expected]
        for rank, tile in enumerate(before):
            whole = geometry.grow(geometry.owned(layout, rank), halo)
            held = geometry.slices(geometry.relative(geometry.held(layout, rank, halo), whole))
            tile[held] = expected[rank][held]
        for rank, tile in enumerate(before):
            after = tile.copy()
            for piece in geometry.pieces(layout, rank, halo):
                after[geometry.slices(piece.target_box)] += before[piece.source][geometry.slices(piece.source_box)]
            assert np.array_equal(after, expected[rank]), (layout, halo, rank)


def test_rim_and_interior_split_a_tile_and_the_interior_has_no_part_in_the_exchange():
    for _, layout, halo in random_layouts(100):
        pieces = [piece for rank in range(layout.tiles) for piece in geometry.pieces(layout, rank, halo)]
        for rank in range(layout.tiles):
            owned = geometry.extents(geometry.owned(layout, rank))
            expected = np.pad(np.ones(owned, int), [(width, width) for width in halo])
            covered, sent, received = (np.zeros_like(expected) for _ in range(3))
            for piece in pieces:
                sent[geometry.slices(piece.source_box)] += piece.source == rank
                received[geometry.slices(piece.target_box)] += piece.target == rank
            interior, rim = geometry.interior_and_rim(layout, rank, halo)
            for box in interior + rim:
                covered[geometry.slices(box)] += 1
            assert np.array_equal(covered, expected), (layout, halo, rank)
            assert all(sent[geometry.slices(box)].all() for box in rim)
            for box in interior:
                assert not sent[geometry.slices(box)].any()
                assert not received[geometry.slices(geometry.grow(box, halo))].any()


@pytest.mark.parametrize(
    ("shape", "count", "parts"),
    [
        ((64, 64), 2, (2, 1)),
        ((64, 64), 4, (2, 2)),
        ((8, 99), 4, (1, 4)),
        ((9, 9, 9), 8, (2, 2, 2)),
        ((3, 2), 6, (3, 2)),
    ],
)
def test_the_default_cut_has_the_least_surface(shape, count, parts):
    assert geometry.choose_parts(shape, count) == parts


@pytest.mark.parametrize(
    ("route", "cases", "processes"),
    [
        ("shm", 16, 0),
        ("shm", 4, 2),
        *(
            pytest.param(route, cases, processes, marks=pytest.mark.exhaustive)
            for route in ("direct", "shm", "tcp")
            for cases, processes in ((100, 0), (24, 3), (24, 4))
        ),
    ],
)
def test_exchanges_match_numpy(root, run_soft, route, cases, processes):
    command = (sys.executable, root / "tests/halos/exchanges.py", cases, processes)
    result = run_soft(*command, gpus=4, route=route, env={"GPUPOOL_SOFT_SETTINGS": "peer_link=10000000"})
    assert f"OK: {cases} cases" in result.stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [0, 4])
def test_exchanges_match_numpy_across_nodes_and_under_mpi(root, gpupool, execute, tmp_path, ranks):
    command = (sys.executable, root / "tests/halos/exchanges.py", 24)
    if ranks:
        command = (Path(sys.executable).with_name("mpiexec"), "-n", ranks, *command, "mpi")
    with Pool(gpupool, tmp_path) as pool:
        for name in "ab":
            pool.add_node(name, "--soft", 2)
        result = execute(*pool.run("--gpus", 4, "--route", "tcp"), *command, timeout=300)
    assert result.stdout.count("OK: 24 cases") == max(ranks, 1)


@pytest.mark.parametrize("flags", [(), pytest.param(("--numba",), marks=pytest.mark.exhaustive)])
def test_mistakes_are_refused(root, run_soft, flags):
    assert "OK" in run_soft(sys.executable, root / "tests/halos/mistakes.py", *flags, gpus=2).stdout
