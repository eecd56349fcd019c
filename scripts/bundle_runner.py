#!/usr/bin/env python3
"""Run gpupool's conformance suite on this machine's driver alone and on each route, and print the results.

This is the bundle's run.py. It needs only Python's standard library: no pip, no venv and no network.
"""

import argparse
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
SUITE = str(HERE / "gpupool-conformance")
ROUTES = ("direct", "shm", "tcp")
# Where the two ranks of a check of NCCL are, and how long it may take, since its likeliest failure is a hang.
LAYOUTS = ("group", "threads", "processes")
NCCL_SECONDS = 120
BENCHMARKS = ("collectives", "overlap")
BENCH_SECONDS = 240
# The arguments of Python for each of PyTorch's cases, which compare their own results with the CPU's.
PYTORCH_CASES = {
    "pytorch/mlp": ["train.py", "mlp"],
    "pytorch/cnn": ["train.py", "cnn"],
    "pytorch/transformer": ["train.py", "transformer"],
    "pytorch/loader": ["loader.py"],
    "pytorch/parallel": ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=gpu", "parallel.py"],
}
PYTORCH_SECONDS = 300


@dataclass
class Column:
    """What the suite printed for one way of reaching the driver."""

    name: str
    devices: list[str] = field(default_factory=list)
    verdicts: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    skips: list[str] = field(default_factory=list)


def unpack_wheel(prefix: Path) -> None:
    """Put the wheel's command and libraries where pip would."""
    wheels = list(HERE.glob("gpupool-*.whl"))
    if len(wheels) != 1:
        sys.exit(f"expected one gpupool wheel in {HERE}, and found {len(wheels)}; unpack the bundle in an empty folder")
    with zipfile.ZipFile(wheels[0]) as wheel:
        for name in wheel.namelist():
            if match := re.fullmatch(r"[^/]+\.data/(scripts|data)/(.*[^/])", name):
                path = (prefix / "bin" if match[1] == "scripts" else prefix) / match[2]
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(wheel.read(name))
                path.chmod(0o755)


def run_suite(column: Column, command: list[str], log: Path | None) -> None:
    """Run the suite once, and add what it prints to the column."""
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if log:
        log.write_text(result.stdout + result.stderr)
    known = len(column.failures)
    for line in result.stdout.splitlines():
        if match := re.fullmatch(r"(pass|FAIL|skip)  (\S+) *(.*)", line):
            verdict, case, reason = match.groups()
            column.verdicts[case] = verdict
            if verdict == "FAIL":
                column.failures.append(f"{case}: {reason}")
            elif verdict == "skip":
                column.skips.append(reason)
        elif re.match(r"device \d+: ", line) and line not in column.devices:
            column.devices.append(line)
    failed_cases_explain_it = result.returncode == 1 and len(column.failures) > known
    if result.returncode != 0 and not failed_cases_explain_it:
        last_words = " | ".join(result.stdout.splitlines()[-1:] + result.stderr.splitlines()[-3:])
        column.failures.append(f"the suite exited with {result.returncode}: {last_words}")


def measure(name: str, command: list[str], filters: list[str], logs: Path | None) -> Column:
    """Run the cases one way."""
    print(f"running: {name}", flush=True)
    column = Column(name)
    run_suite(column, [*command, *filters], logs and logs / f"{name}.txt")
    return column


def is_chosen(case: str, filters: list[str]) -> bool:
    """Whether the command line asks for a case."""
    return not filters or any(word in case for word in filters)


def check(column: Column, case: str, command: list[str], folder: Path, seconds: int) -> None:
    """Run a program that checks itself, and add it to the column as a case."""
    with subprocess.Popen(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            words = " | ".join(process.communicate(timeout=seconds)[1].splitlines()[-4:])
        except subprocess.TimeoutExpired:
            words = f"no end after {seconds} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    column.verdicts[case] = "FAIL" if process.returncode else "pass"
    if process.returncode:
        column.failures.append(f"{case}: {words}")


def check_nccl(column: Column, run: list[str], filters: list[str]) -> None:
    """Run gpupool's NCCL under `run`, and add a case to the column for each layout of its ranks."""
    for layout in LAYOUTS:
        if is_chosen(case := f"nccl/{layout}", filters):
            command = [*run, "--nccl", "--", sys.executable, "smoke.py", layout, "2"]
            check(column, case, command, HERE / "collectives", NCCL_SECONDS)


def check_pytorch(column: Column, run: list[str], filters: list[str]) -> None:
    """Run PyTorch's cases under `run`, or skip them if this Python lacks it."""
    for case, arguments in PYTORCH_CASES.items():
        if not is_chosen(case, filters):
            continue
        if importlib.util.find_spec("torch"):
            command = [*run, "--nccl", "--", sys.executable, *arguments]
            check(column, case, command, HERE / "pytorch", PYTORCH_SECONDS)
        else:
            column.verdicts[case] = "skip"
            column.skips.append("this Python has no PyTorch; run this script with one that has")


def benchmark(command: list[str], log: Path | None) -> tuple[bool, str]:
    """Run a benchmark, and return whether it succeeded and what it printed."""
    with subprocess.Popen(
        command,
        text=True,
        errors="replace",
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            words = process.communicate(timeout=BENCH_SECONDS)[0]
        except subprocess.TimeoutExpired:
            words = f"no end after {BENCH_SECONDS} s\n"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    if log:
        log.write_text(words)
    return process.returncode == 0, words


def print_table(title: str, columns: dict[str, dict[str, str]]) -> None:
    """Print the cells of each named column side by side."""
    rows = list(dict.fromkeys(row for cells in columns.values() for row in cells))
    width = max(map(len, [title, *rows]))
    print(f"\n{title:{width}}" + "".join(f"{name:>12}" for name in columns))
    for row in rows:
        print(f"{row:{width}}" + "".join(f"{cells.get(row, '-'):>12}" for cells in columns.values()))


def report(columns: list[Column]) -> None:
    """Print the tables, and then the reasons and totals, which are what a truncated log should keep."""
    print_table("Case", {column.name: column.verdicts for column in columns})
    for column in columns:
        counts = Counter(column.verdicts.values())
        print(f"\n{column.name}: {counts['pass']} passed, {counts['FAIL']} failed, {counts['skip']} skipped")
        skips = [f"skipped {count}: {reason}" for reason, count in Counter(column.skips).items()]
        for line in (*column.devices, *skips, *(f"FAIL {failure}" for failure in column.failures)):
            print(f"  {line}")


def main() -> None:
    """Exit with 0 only if `gpupool doctor`, the benchmarks and every case that ran have passed."""
    parser = argparse.ArgumentParser(
        description="Run gpupool's conformance suite on the driver alone and on each route."
    )
    parser.add_argument("filter", nargs="*", help="run only the cases whose names contain one of these")
    parser.add_argument("--soft", action="store_true", help="use software devices instead of NVIDIA's driver")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep each run's whole output in this folder")
    parser.add_argument("--nvidia-nccl", metavar="FILE", help="NVIDIA's libnccl.so.2, if the benchmarks do not find it")
    args = parser.parse_args()
    if args.logs:
        args.logs.mkdir(parents=True, exist_ok=True)
    # The suite must run something, since it tells which devices there are.
    own = [*PYTORCH_CASES, *(f"nccl/{layout}" for layout in LAYOUTS), *(f"bench/{name}" for name in BENCHMARKS)]
    if args.filter and any(is_chosen(case, args.filter) for case in own):
        args.filter.append("init/error_names")
    # The results are about this machine, whatever pool the caller uses.
    for name in ("GPUPOOL_URL", "GPUPOOL_TOKEN"):
        os.environ.pop(name, None)

    with tempfile.TemporaryDirectory(prefix="gpupool-bundle-") as prefix:
        unpack_wheel(Path(prefix))
        gpupool = f"{prefix}/bin/gpupool"
        healthy = subprocess.run([gpupool, "doctor", "--local"], stdin=subprocess.DEVNULL).returncode == 0

        driver = f"{prefix}/lib/gpupool/soft/libcuda.so.1" if args.soft else "libcuda.so.1"
        alone = measure("alone", [SUITE, "--driver", driver], args.filter, args.logs)
        if not alone.devices:
            # Going on would test software devices, which `gpupool run` takes where there is no driver.
            remedy = "" if args.soft or alone.verdicts else "\nOn a machine with no NVIDIA GPU, pass --soft."
            sys.exit("\n".join(alone.failures) + remedy)
        lease = ["--soft", "--gpus=2"] if args.soft else [f"--gpus={min(len(alone.devices), 2)}"]
        columns = [alone]
        for route in ROUTES:
            run = [gpupool, "run", "--local", *lease, f"--route={route}"]
            columns.append(measure(route, [*run, "--", SUITE], args.filter, args.logs))
            check_nccl(columns[-1], run, args.filter)
            check_pytorch(columns[-1], [*run, *(["--soft-model=sm120"] if args.soft else [])], args.filter)
        print("running: call costs", flush=True)
        bench = [gpupool, "bench", "calls", "--repeat=1", *(["--soft"] if args.soft else [])]
        costs = subprocess.run(bench, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        benchmarks = {}
        for name in BENCHMARKS:
            if is_chosen(f"bench/{name}", args.filter):
                print(f"running: bench {name}", flush=True)
                # Software devices only show that it works, so they get little to do.
                extent = ["--size=64KiB", "--repeat=1"] if args.soft else []
                rival = [f"--nvidia-nccl={args.nvidia_nccl}"] if args.nvidia_nccl else []
                command = [gpupool, "bench", name, "--local", "--route=direct", *lease, *extent, *rival]
                benchmarks[name] = benchmark(command, args.logs and args.logs / f"{name}.txt")

    for name, (_, words) in benchmarks.items():
        print(f"\nbench {name}: {words}", end="")
    report(columns)
    print(f"\nCall costs: {costs.stdout}{costs.stderr}", end="")
    passed = healthy and costs.returncode == 0 and not any(column.failures for column in columns)
    for name, (succeeded, _) in benchmarks.items():
        print(f"\nbench {name}: {'pass' if succeeded else 'FAIL'}", end="")
        passed &= succeeded
    print(f"\ndoctor: {'pass' if healthy else 'FAIL'}\nresult: {'pass' if passed else 'FAIL'}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
