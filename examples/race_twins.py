"""Race each form of the Jacobi and hydrodynamics examples against its C twin. Run it under `gpupool run`.

A twin launches the PTX that Numba made for the Python program, and must give the same bits. Each race is run with the
real kernels, and with kernels that only sleep for 50 µs, which ask of the host what a GPU's pace would. The exit
status is 1 if results differ, or if an example's best form has less than 95% of its best twin's speed.
"""

import argparse
import contextlib
import gc
import json
import math
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.core.errors import NumbaPerformanceWarning
from numba.cuda.dispatcher import CUDADispatcher

import hydro
import hydro_kernels
import jacobi
import jacobi_ladder

TARGET = 0.95
TWINS = {"C, streams": "streams", "C, graph": "graph"}


@dataclass(frozen=True)
class Example:
    """How to run one example at one size."""

    name: str
    module: ModuleType
    shape: tuple[int, int]
    batch: int
    forms: dict[str, Callable[[], Any]]
    # The starting fields with their boundary cells, and how to take a result from arrays of that shape.
    start: dict[str, np.ndarray]
    trim: Callable[[list[np.ndarray]], Any]
    # Waits for a batch, and gives the number that the twin prints.
    look: Callable[[Any], float]


def jacobi_example(shape: tuple[int, int], batch: int) -> Example:
    grid = np.random.default_rng(0).random((shape[0] + 2, shape[1] + 2))
    forms = {name: lambda rung=rung: rung(grid) for name, rung in jacobi_ladder.RUNGS.items()}
    return Example("jacobi", jacobi, shape, batch, forms, {"grid": grid}, lambda one: one[0], lambda it: it.norm())


def hydro_example(shape: tuple[int, int], batch: int) -> Example:
    gas, _ = hydro.problem("blast", *shape)
    forms = {name: lambda form=form: form(gas, math.inf) for name, form in hydro.FORMS.items()}
    start = dict(zip(hydro.STATE, hydro.padded(gas), strict=True))
    return Example("hydro", hydro_kernels, shape, batch, forms, start, hydro.unpadded, lambda it: it.time())


def kernels_of(module: ModuleType) -> dict[str, CUDADispatcher]:
    found = {name: value for name, value in vars(module).items() if isinstance(value, CUDADispatcher)}
    return {name: kernel for name, kernel in found.items() if not kernel.targetoptions.get("device")}


@contextlib.contextmanager
def timed_kernels(module: ModuleType) -> Iterator[None]:
    """Replace a module's kernels by ones with the same parameters, in which one thread sleeps for 50 µs."""
    real, scope = kernels_of(module), {"cuda": cuda, "__name__": "timed"}
    for name, kernel in real.items():
        # Numba needs a function with the right number of parameters, so it is made from text.
        body = "if cuda.grid(2) == (0, 0): cuda.nanosleep(50_000)"
        exec(f"def {name}{signature(kernel.py_func)}:\n    {body}", scope)
        setattr(module, name, cuda.jit(scope[name]))
    try:
        yield
    finally:
        vars(module).update(real)


def build_twin(name: str, folder: Path) -> Path:
    """Compile a twin with the headers of NVIDIA's wheels, against the driver that this process has loaded."""
    headers = next(Path(sysconfig.get_path("purelib"), "nvidia").glob("*/include/cuda.h"), None)
    if headers is None:
        sys.exit("cuda.h is missing: install the package nvidia-cuda-runtime")
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    driver = next(path for path in mapped if Path(path).name.startswith("libcuda.so"))
    sources = [Path(__file__).parent / "twins" / file for file in ("twin.c", f"{name}.c")]
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run([*compiler, "-O2", "-I", headers.parent, "-o", folder / name, *sources, driver, "-lm"], check=True)
    return folder / name


def run_python(example: Example, form: str, batches: int) -> tuple[float, float, Any]:
    """The seconds that `batches` take after a first one, the number that ends the last, and the result."""
    solver = example.forms[form]()
    # Earlier runners' arrays must not be freed in this one's time.
    gc.collect()
    for batch in range(batches + 1):
        if batch == 1:
            began = time.perf_counter()
        solver.advance(example.batch)
        number = example.look(solver)
    return time.perf_counter() - began, number, solver.result()


def run_twin(example: Example, twin: Path, mode: str, batches: int) -> tuple[float, float, Any]:
    """The same of a twin, with the kernels that Python has just run."""
    folder = twin.parent
    for name, kernel in kernels_of(example.module).items():
        # Every form must have used one and the same specialisation.
        (ptx,) = kernel.inspect_asm().values()
        (folder / f"{name}.ptx").write_text(ptx)
    for name, field in example.start.items():
        field.tofile(folder / f"{name}.bin")
    command = [twin, folder, mode, *map(str, (*example.shape, example.batch, batches))]
    seconds, number = map(float, subprocess.check_output(command).split())
    fields = [np.fromfile(folder / f"{name}.out").reshape(like.shape) for name, like in example.start.items()]
    return seconds, number, example.trim(fields)


def race(example: Example, twin: Path, rounds: int, batches: int) -> dict[str, list[float]]:
    """Each runner's µs for a step in each round. They take turns, and all must give the first one's result."""
    times: dict[str, list[float]] = {}
    first = None
    for runner in [*example.forms, *TWINS] * rounds:
        if runner in TWINS:
            seconds, number, result = run_twin(example, twin, TWINS[runner], batches)
        else:
            seconds, number, result = run_python(example, runner, batches)
        # A sum by atomic additions has no fixed order, so the number may differ in its last bits.
        fields = [field.tobytes() for field in result]
        first = first or (number, fields)
        if not math.isclose(number, first[0], rel_tol=1e-12) or fields != first[1]:
            sys.exit(f"MISMATCH: {example.name}: the results of `{runner}` and `naive` differ")
        times.setdefault(runner, []).append(seconds / (batches * example.batch) * 1e6)
    return times


def summary(times: dict[str, list[float]]) -> dict[str, dict[str, float]]:
    """Medians over the rounds. A machine's speed drifts, so a share compares times of one round."""
    steps = {runner: float(np.median(each)) for runner, each in times.items()}
    fastest = times[min(TWINS, key=steps.__getitem__)]
    shares = {runner: float(np.median(np.divide(fastest, each))) for runner, each in times.items()}
    return {"step_us": steps, "share": shares}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--example", choices=("jacobi", "hydro"), action="append", help="race this one (default: both)")
    parser.add_argument("--kernels", choices=("real", "timed"), action="append", help="use these (default: both)")
    parser.add_argument("--rounds", type=int, default=15, help="turns for each runner (default: %(default)s)")
    parser.add_argument("--check", action="store_true", help="only compare results, on a few steps of small grids")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not cuda.is_available():
        sys.exit("no CUDA device is visible")
    warnings.simplefilter("ignore", NumbaPerformanceWarning)

    # Timed kernels get few blocks, so that the software device spends no time on starting them.
    gpus = len(cuda.gpus)
    sizes = {
        ("jacobi", "real"): (jacobi_example, (512, 512), 100),
        ("jacobi", "timed"): (jacobi_example, (6 * gpus, 30), 200),
        ("hydro", "real"): (hydro_example, (128, 128), 10),
        ("hydro", "timed"): (hydro_example, (12 * gpus, 20), 20),
    }
    races = []
    with tempfile.TemporaryDirectory() as folder:
        for name in args.example or ("jacobi", "hydro"):
            twin = build_twin(name, Path(folder))
            for kind in args.kernels or ("real", "timed"):
                make, shape, batch = sizes[name, kind]
                example = make((9 * gpus + 1, 13), 4) if args.check else make(shape, batch)
                with timed_kernels(example.module) if kind == "timed" else contextlib.nullcontext():
                    times = race(example, twin, *((1, 2) if args.check else (args.rounds, 4)))
                races.append({"example": name, "kernels": kind, "shape": example.shape, **summary(times)})

    if args.json:
        print(json.dumps({"format_version": 1, "devices": [gpu.name for gpu in cuda.gpus], "races": races}))
    elif not args.check:
        print(f"{gpus} x {cuda.gpus[0].name}: median µs for a step, and share of the faster twin's speed")
        for found in races:
            print(f"\n{found['example']}, {found['kernels']} kernels, {found['shape'][0]} x {found['shape'][1]} cells")
            for runner, step in found["step_us"].items():
                print(f"  {runner:<11} {step:9.1f} {found['share'][runner]:6.0%}")
    if not args.json:
        print("OK: every form and both twins give the same bits")
    best = [max(share for runner, share in found["share"].items() if runner not in TWINS) for found in races]
    return int(not args.check and min(best) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
