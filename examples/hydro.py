"""Compressible gas in a box, on every visible GPU: a small explicit code in the manner of CloverLeaf.

A step is thirteen kernels on each GPU (hydro_kernels.py), a halo exchange of four fields, and a global reduction for
the time step. The naive and the tuned forms launch the same kernels. Each is checked against NumPy, for conservation
and, on Sod's shock tube, against the exact solution (hydro_reference.py).
"""

import argparse
import itertools
import math
import sys
import time
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.core.errors import NumbaPerformanceWarning

import gpupool
import hydro_kernels as kernels
import hydro_reference as reference
from hydro_kernels import BLOCK, HALO, TIME
from hydro_reference import Gas
from stepping import Replayer, Stepper

# numba-cuda 0.30 unloads a kernel at exit once for each GPU that ran it, and fails the second time. It does so only
# when it has more objects to free than this, which is 10 by default.
cuda.config.CUDA_DEALLOCS_COUNT = 1_000_000

STATE = Gas._fields
SCRATCH = ("pressure", "volume", "shift_x", "shift_y", "mass_flux", "energy_flux", "u2", "v2", "heat", "heat2")

# A kernel, its grid, its block and its arguments.
Launch = tuple[Any, tuple[int, ...], tuple[int, ...], tuple[Any, ...]]


def over_tile(kernel: Any, t: SimpleNamespace, *arguments: Any) -> Launch:
    return kernel, (math.ceil(t.u.shape[1] / BLOCK[0]), math.ceil(t.u.shape[0] / BLOCK[1])), BLOCK, arguments


def find_speed(t: SimpleNamespace) -> Launch:
    """The first kernel of a step on the tile `t`, which needs no halo."""
    return over_tile(kernels.signal_speed, t, t.fastest, t.energy, t.u, t.v)


def rest_of_step(t: SimpleNamespace, shape: tuple[int, ...], parity: int) -> Iterator[Launch]:
    """The other kernels, which need the halos and every tile's speed. The axes take turns to be remapped first."""
    yield kernels.time_step, (1,), (1,), (t.clock, t.speeds)
    yield over_tile(kernels.reflect, t, t.density, t.energy, t.u, t.v, t.first_row, 0, *shape)
    yield over_tile(kernels.predict, t, t.pressure, t.density, t.energy, t.u, t.v, t.clock)
    yield over_tile(kernels.accelerate, t, t.u, t.v, t.shift_x, t.shift_y, t.pressure, t.density, t.clock)
    yield over_tile(kernels.correct, t, t.energy, t.volume, t.shift_x, t.shift_y, t.pressure, t.density)
    cells, fluxes = (t.density, t.energy, t.volume), (t.mass_flux, t.energy_flux)
    for dj, nodes in ((parity, (t.u2, t.v2, t.heat, t.u, t.v)), (1 - parity, (t.u, t.v, t.heat2, t.u2, t.v2))):
        shift, axis = t.shift_y if dj else t.shift_x, (dj, 1 - dj)
        yield over_tile(kernels.cell_fluxes, t, *fluxes, *cells, shift, *axis)
        yield over_tile(kernels.remap_cells, t, *cells, *fluxes, shift, *axis)
        yield over_tile(kernels.remap_nodes, t, *nodes, t.density, t.mass_flux, *axis)
    yield over_tile(kernels.reheat, t, t.energy, t.density, t.heat, t.heat2)


def padded(gas: Gas) -> list[np.ndarray]:
    """Each field with HALO boundary cells all round. The last row and column of nodes lie among those."""
    rows = len(gas.density)
    return [np.pad(field, (HALO, HALO + rows - len(field))) for field in gas]


def unpadded(fields: list[np.ndarray]) -> Gas:
    return Gas(
        *(f[HALO:-HALO, HALO:-HALO] for f in fields[:2]), *(f[HALO : 1 - HALO, HALO : 1 - HALO] for f in fields[2:])
    )


class Naive(Stepper):
    """Plain Numba: launches and slices in the loop, waits between the stages, and the reduction on the host."""

    def __init__(self, start: Gas, end: float) -> None:
        self.shape, self.tiles = start.density.shape, []
        fields = padded(start)
        for gpu, rows in zip(cuda.gpus, np.array_split(np.arange(self.shape[0]), len(cuda.gpus)), strict=True):
            band = [field[rows[0] : rows[-1] + 1 + 2 * HALO] for field in fields]
            with gpu:
                arrays = {name: cuda.to_device(part) for name, part in zip(STATE, band, strict=True)}
                arrays |= {name: cuda.to_device(np.zeros_like(band[0])) for name in SCRATCH}
                clock, speeds = cuda.to_device(np.array([0, 0, end], float)), cuda.to_device(np.zeros(1))
            own = {"gpu": gpu, "first_row": int(rows[0]), "clock": clock, "speeds": speeds, "fastest": speeds}
            self.tiles.append(SimpleNamespace(**arrays, **own))

    def step(self, parity: int) -> None:
        for (upper, lower), name in itertools.product(itertools.pairwise(self.tiles), STATE):
            with upper.gpu:
                getattr(upper, name)[-HALO:].copy_to_device(getattr(lower, name)[HALO : 2 * HALO])
            with lower.gpu:
                getattr(lower, name)[:HALO].copy_to_device(getattr(upper, name)[-2 * HALO : -HALO])
        fastest = 0.0
        for tile in self.tiles:
            with tile.gpu:
                kernel, grid, block, arguments = find_speed(tile)
                kernel[grid, block](*arguments)
                fastest = max(fastest, tile.fastest[0])
        for tile in self.tiles:
            with tile.gpu:
                tile.speeds.copy_to_device(np.array([fastest]))
                for kernel, grid, block, arguments in rest_of_step(tile, self.shape, parity):
                    kernel[grid, block](*arguments)
        for tile in self.tiles:
            with tile.gpu:
                cuda.synchronize()

    def time(self) -> float:
        with self.tiles[0].gpu:
            return float(self.tiles[0].clock[TIME])

    def result(self) -> Gas:
        fields = [np.empty((self.shape[0] + 2 * HALO, self.shape[1] + 2 * HALO)) for _ in STATE]
        for tile, (name, field) in itertools.product(self.tiles, zip(STATE, fields, strict=True)):
            with tile.gpu:
                band = getattr(tile, name).copy_to_host()
            field[tile.first_row + HALO : tile.first_row + len(band)] = band[HALO:]
        return unpadded(fields)


class Overlapped(Stepper):
    """Bound launches on distributed arrays. The time step stays on the devices, so the host never waits for it."""

    def __init__(self, start: Gas, end: float) -> None:
        count = gpupool.device_count()
        self.domain = domain = gpupool.Domain(start.density.shape, parts=(count, 1))
        self.fields = {name: gpupool.DistributedArray(domain, halo=HALO) for name in STATE + SCRATCH}
        for name, field in zip(STATE, padded(start), strict=True):
            self.fields[name].copy_from_host(field, boundary=True)
        self.share_halos = gpupool.HaloExchange(*(self.fields[name] for name in STATE))

        # A ring with a cell for each tile, and a halo that reaches all the way round, shows each tile every speed.
        speeds = gpupool.DistributedArray(gpupool.Domain(count, periodic=True, streams=domain.streams), halo=count // 2)
        self.share_speeds = gpupool.HaloExchange(speeds)

        self.clocks = [gpupool.to_device(np.array([0, 0, end], float), stream.device) for stream in domain.streams]
        self.find_speeds, steps = [], ([], [])
        for index, (tile, ring) in enumerate(zip(domain.tiles, speeds.patches, strict=True)):
            t = SimpleNamespace(**{name: field.patches[index].padded for name, field in self.fields.items()})
            t.first_row, t.clock, t.speeds, t.fastest = (
                tile.slices[0].start,
                self.clocks[index],
                ring.padded,
                ring.owned,
            )
            self.find_speeds.append(gpupool.bind(*find_speed(t), tile.stream))
            for parity in (0, 1):
                steps[parity].append([gpupool.bind(*it, tile.stream) for it in rest_of_step(t, domain.shape, parity)])
        # The tiles take turns, so that none is left idle while another's kernels are queued.
        self.rests = [list(itertools.chain(*zip(*tiles, strict=True))) for tiles in steps]

    def step(self, parity: int) -> None:
        with self.share_halos.overlap():
            for launch in self.find_speeds:
                launch()
        self.share_speeds()
        for launch in self.rests[parity]:
            launch()

    def time(self) -> float:
        times = [clock.to_host(stream)[TIME] for clock, stream in zip(self.clocks, self.domain.streams, strict=True)]
        return float(times[0])

    def result(self) -> Gas:
        return unpadded([self.fields[name].to_host(boundary=True) for name in STATE])


class Graphed(Replayer, Overlapped):
    """The same steps, captured once."""

    def __init__(self, start: Gas, end: float) -> None:
        super().__init__(start, end)
        self.capture(self.domain.streams)


FORMS = {"naive": Naive, "overlapped": Overlapped, "graph": Graphed}


def problem(name: str, rows: int, columns: int) -> tuple[Gas, float]:
    """The gas at the start, and the time at which to stop."""
    if name == "sod":
        return reference.at_rest((rows, columns), np.s_[: rows // 2, :]), 0.2 * rows
    # A block of dense gas in one corner. Its shock crosses the tiles at an angle, and comes back from the walls.
    return reference.at_rest((rows, columns), np.s_[: rows // 2, : columns // 2]), 0.4 * rows


def check(name: str, start: Gas, gas: Gas, end: float, steps: int) -> list[tuple[str, float, float]]:
    """What was checked, with its error and the most that it may be."""
    expected = reference.solve(start, end, steps)
    before, after = reference.totals(start), reference.totals(gas)
    found = [("difference from NumPy", np.max([abs(a - b).max() for a, b in zip(gas, expected, strict=True)]), 1e-9)]
    found += [(f"change of {total}", abs(after[total] / before[total] - 1), 1e-12) for total in ("mass", "energy")]
    if name == "sod":
        rows, columns = start.density.shape
        # No wave has reached the walls, which still push with pressures of 1 and 0.1.
        found.append(("error of momentum", abs(after["momentum"] / (0.9 * columns * end) - 1), 1e-6))
        # The error at a contact shrinks as the cells' size to the power 2/3.
        errors = reference.sod_errors(gas, end)
        found += [(f"error of {field}", error, 0.4 / rows ** (2 / 3)) for field, error in errors.items()]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--form", choices=FORMS, action="append", help="run this form (default: all)")
    parser.add_argument("--problem", choices=("sod", "blast"), action="append", help="run this one (default: both)")
    parser.add_argument("--rows", type=int, default=100, help="cells along the tube (default: %(default)s)")
    parser.add_argument("--columns", type=int, default=40, help="cells across it (default: %(default)s)")
    parser.add_argument("--look-every", type=int, default=20, help="steps between looks at the time (default: 20)")
    args = parser.parse_args()
    if not cuda.is_available():
        sys.exit("no CUDA device is visible")
    least = max(32, HALO * len(cuda.gpus))
    if args.rows < least or args.columns < HALO or args.look_every < 1:
        parser.error(f"--rows must be at least {least}, --columns at least {HALO} and --look-every at least 1")
    warnings.simplefilter("ignore", NumbaPerformanceWarning)

    for gpu in cuda.gpus:
        print(f"GPU {gpu.id}: {gpu.name}")
    for name, form in itertools.product(args.problem or ("sod", "blast"), args.form or FORMS):
        start, end = problem(name, args.rows, args.columns)
        solver, paces, now = FORMS[form](start, end), [], 0.0
        while now < end:
            began = time.perf_counter()
            solver.advance(args.look_every)
            before, now = now, solver.time()
            paces.append((time.perf_counter() - began) / args.look_every)
            if not now > before:
                sys.exit(f"MISMATCH in {name}, {form}: the time went from {before} to {now}")
        found = check(name, start, solver.result(), end, solver.done)
        print(f"{name}, {form}: {solver.done} steps, {min(paces) * 1e6:.0f} µs a step")
        for what, error, limit in found:
            print(f"    {what:<22} {error:.1e}")
            if not error <= limit:
                sys.exit(f"MISMATCH in {name}, {form}: the {what} is {error:.3e}, which is over {limit:.1e}")
    print("OK: matches NumPy, and conserves mass and energy")


if __name__ == "__main__":
    main()
