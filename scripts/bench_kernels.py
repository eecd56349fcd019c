"""Time the five kernels of `gpupool bench kernels` against PoCL on the same cores, and against Numba's simulator.

The exit status is 1 if the geometric mean of the software device's times is over twice PoCL's.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from stage import ROOT, target_dir

TARGET = 2.0
# The simulator has a Python thread for each CUDA thread, so it gets a small problem.
SIMULATED_SIZE = 64
# Each kernel's name in the report, and in its Numba source.
KERNELS = {
    "sweep": "sweep",
    "norm": "add_squared_change",
    "matmul": "matmul",
    "histogram": "histogram",
    "nbody": "nbody",
}

Array = NDArray[Any]


class Case:
    """One kernel's arguments, of which it writes the first, and what one launch must leave there."""

    def __init__(self, name: str, problem: dict[str, Any]) -> None:
        self.name, self.problem = name, problem
        random, size = np.random.default_rng(0), problem["size"]
        self.arrays: list[Array]
        self.expected: Array
        if name == "sweep":
            old = random.random((size, size))
            self.arrays, self.expected = [old.copy(), old], old.copy()
            self.expected[1:-1, 1:-1] = 0.25 * (old[1:-1, :-2] + old[1:-1, 2:] + old[:-2, 1:-1] + old[2:, 1:-1])
        elif name == "norm":
            new, old = random.random((2, size, size))
            self.arrays, self.expected = [np.zeros(1), new, old], np.sum((new - old)[1:-1, 1:-1] ** 2)
        elif name == "matmul":
            a, b = random.random((2, size, size), np.float32)
            self.arrays, self.expected = [np.zeros_like(a), a, b], a @ b
        elif name == "histogram":
            data = random.integers(256, size=size, dtype=np.uint8)
            self.arrays, self.expected = [np.zeros(256, np.int32), data], np.bincount(data, minlength=256)
        else:
            bodies = random.random((size, 4), np.float32)
            offsets = (bodies[:, :3] - place for place in bodies[:, :3].astype(float))
            pulls = [bodies[:, 3] * (np.sum(offset**2, axis=1) + 0.01) ** -1.5 @ offset for offset in offsets]
            self.arrays, self.expected = [np.zeros((size, 3), np.float32), bodies], 0.01 * np.array(pulls)

    def check(self, found: Array, who: str) -> None:
        """Stop unless the result is NumPy's, to within rounding."""
        tolerance = 1e-4 if found.dtype == np.float32 else 1e-9
        if not np.abs(found - self.expected).max() <= tolerance * np.abs(self.expected).max():
            sys.exit(f"`{self.name}` on {who} differs from NumPy")


class Pocl:
    """PoCL's CPU device, with its own defaults."""

    def __init__(self) -> None:
        platforms = [platform for platform in cl.get_platforms() if "Portable Computing Language" in platform.name]
        if not platforms:
            sys.exit("PoCL is not installed; `make bench-kernels` installs it")
        self.device = platforms[0].get_devices(cl.device_type.CPU)[0]
        self.version = platforms[0].version.split("PoCL")[-1].split()[0]
        self.context = cl.Context([self.device])
        self.queue = cl.CommandQueue(self.context)
        self.program = cl.Program(self.context, Path(__file__).with_suffix(".cl").read_text()).build()

    def milliseconds(self, case: Case, rounds: int) -> float:
        """The time of one launch in the best round, as `gpupool bench kernels` takes it."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        buffers = [cl.Buffer(self.context, flags, hostbuf=array) for array in case.arrays]
        kernel, block = cl.Kernel(self.program, case.name), case.problem["block"]
        kernel.set_args(*buffers, np.int32(case.problem["size"]))
        items = [blocks * threads for blocks, threads in zip(case.problem["grid"], block, strict=True)]

        def launch(repeats: int) -> float:
            began = time.perf_counter()
            for _ in range(repeats):
                cl.enqueue_nd_range_kernel(self.queue, kernel, items, block)
            self.queue.finish()
            return (time.perf_counter() - began) * 1000 / repeats

        launch(1)
        found = np.empty_like(case.arrays[0])
        cl.enqueue_copy(self.queue, found, buffers[0])
        case.check(found, "PoCL")
        return min(launch(case.problem["repeats"]) for _ in range(rounds))


def bench(gpupool: Path, size: int) -> dict[str, Any]:
    """The command's report, with its five kernels by name."""
    result = subprocess.run([gpupool, "bench", "kernels", f"--size={size}", "--json"], stdout=subprocess.PIPE)
    if result.returncode:
        sys.exit(result.returncode)
    report: dict[str, Any] = json.loads(result.stdout)
    return report | {"kernels": {row["name"]: row for row in report["kernels"] if row["name"] in KERNELS}}


def compare_with_pocl(gpupool: Path, size: int, turns: int) -> float:
    """Print the table, and give the geometric mean of the ratios. The two take turns, and each one's best counts."""
    pocl, cases = Pocl(), dict[str, Case]()
    best = {name: np.full(3, np.inf) for name in KERNELS}
    for _ in range(turns):
        report = bench(gpupool, size)
        for name, row in report["kernels"].items():
            cases[name] = cases.get(name) or Case(name, row["problem"])
            times = [row["device_ms"], pocl.milliseconds(cases[name], report["rounds"]), row["rust_ms"]]
            best[name] = np.minimum(best[name], times)
    print(f"{report['device']}, {report['threads']} thread(s)")
    print(f"PoCL {pocl.version} on {pocl.device.name}, {pocl.device.max_compute_units} thread(s)\n")
    print("| Kernel | Size | Device ms | PoCL ms | Ratio to PoCL | Rust ms | Ratio to Rust |\n" + "|---" * 7 + "|")
    for name, (ours, theirs, rust) in best.items():
        figures = " | ".join(f"{figure:.2f}" for figure in (ours, theirs, ours / theirs, rust, ours / rust))
        print(f"| `{name}` | {cases[name].problem['size']:,} | {figures} |")
    mean = statistics.geometric_mean(ours / theirs for ours, theirs, _ in best.values())
    print(f"\nThe software device takes {mean:.2f} times as long as PoCL, by the geometric mean.\n")
    return mean


def compare_with_simulator(gpupool: Path) -> None:
    """Print the table. The simulator runs the very source of the device's PTX, once."""
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    source = runpy.run_path(str(ROOT / "crates/cli/src/bench/kernels/source.py"))
    print("| Kernel | Size | Device ms | Simulator ms | Times faster |\n" + "|---" * 5 + "|")
    gains = []
    for name, row in bench(gpupool, SIMULATED_SIZE)["kernels"].items():
        problem = row["problem"]
        case, began = Case(name, problem), time.perf_counter()
        source[KERNELS[name]][tuple(problem["grid"]), tuple(problem["block"])](*case.arrays)
        simulated = (time.perf_counter() - began) * 1000
        case.check(case.arrays[0], "Numba's simulator")
        gains.append(simulated / row["device_ms"])
        print(f"| `{name}` | {problem['size']:,} | {row['device_ms']:.3f} | {simulated:,.0f} | {gains[-1]:,.0f} |")
    print(
        f"\nIt is {statistics.geometric_mean(gains):,.0f} times faster than Numba's simulator, by the geometric mean."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048, help="as for `gpupool bench kernels`")
    parser.add_argument("--turns", type=int, default=2, choices=range(1, 10), help="how often each side is timed")
    parser.add_argument("--gpupool", type=Path, default=target_dir() / "stage/bin/gpupool", help="the command")
    args = parser.parse_args()
    mean = compare_with_pocl(args.gpupool, args.size, args.turns)
    compare_with_simulator(args.gpupool)
    return int(mean > TARGET)


if __name__ == "__main__":
    sys.exit(main())
