"""Time PyTorch's first CUDA work on a software device, and weigh the worker once three models have trained.

Run it with a Python that has conda-forge's PyTorch. The exit status is 1 if, with a warm compile cache, a route's first
operation takes 5 s or more from the end of the import, or its worker holds 2 GB or more besides tensors.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from stage import ROOT, target_dir

TARGET_SECONDS = 5
TARGET_BYTES = 2e9
FIRST = """
import time, torch
began = time.perf_counter()
torch.ones(1024, device="cuda")
torch.cuda.synchronize()
print(time.perf_counter() - began)
import models
model, optimiser, [(inputs, labels), *_] = models.build("mlp", "cuda")
began = time.perf_counter()
models.step(model, optimiser, inputs.cuda(), labels.cuda()).item()
print(time.perf_counter() - began)
"""
# It lingers, so that its worker can be weighed.
TRAIN = """
import sys, models
for name in models.MODELS:
    model, optimiser, batches = models.build(name, "cuda")
    for inputs, labels in batches * 5:
        models.step(model, optimiser, inputs.cuda(), labels.cuda()).item()
print("trained", flush=True)
sys.stdin.read()
"""


@dataclass
class Runner:
    """Starts programs on one route, with a compile cache in `folder`."""

    gpupool: Path
    route: str
    folder: Path

    def start(self, source: str) -> subprocess.Popen[str]:
        run = [str(self.gpupool), "run", "--local", "--soft", "--soft-model=sm120", f"--route={self.route}"]
        with (self.folder / "stderr").open("w") as log:
            return subprocess.Popen(
                [*run, "--", sys.executable, "-c", source],
                cwd=ROOT / "tests/pytorch/programs",
                env=os.environ | {"GPUPOOL_CACHE_DIR": str(self.folder / "cache")},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def finish(self, process: subprocess.Popen[str]) -> str:
        output = process.communicate()[0]
        if process.returncode:
            sys.exit(f"the program failed on {self.route}:\n{(self.folder / 'stderr').read_text()}")
        return output

    def first_times(self) -> list[float]:
        """The seconds from the end of the import to that of one operation, and those of a first training step."""
        return [float(line) for line in self.finish(self.start(FIRST)).split()]

    def worker_bytes(self) -> int:
        """The worker's peak resident size, tensors included, which are a few megabytes."""
        process = self.start(TRAIN)
        peak = peak_of_workers(process.pid) if process.stdout and process.stdout.readline() else 0
        self.finish(process)
        return peak or sys.exit("found no worker to weigh")


def peak_of_workers(pid: int) -> int:
    """The sum of the peak resident sizes of the workers below a process."""
    table = []
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            lines = (line.partition(":") for line in path.read_text(errors="replace").splitlines())
            table.append({name: value.strip() for name, _, value in lines})
    family = [str(pid)]
    for parent in family:
        family.extend(fields["Pid"] for fields in table if fields["PPid"] == parent)
    workers = (fields for fields in table if fields["Pid"] in family and fields["Name"] == "gpupool-worker")
    return sum(int(fields["VmHWM"].split()[0]) << 10 for fields in workers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3, help="how many warm runs to take the median of")
    parser.add_argument("--gpupool", type=Path, default=target_dir() / "stage/bin/gpupool", help="the command")
    args = parser.parse_args()
    print("gpupool's software device, sm120; seconds with a cold and a warm compile cache")
    print(f"{'':8}{'FIRST OPERATION':>18}{'FIRST STEP':>18}{'WARM STEP':>12}{'WORKER':>10}")
    print(f"{'ROUTE':8}" + f"{'COLD':>9}{'WARM':>9}" * 2 + f"{'OF DIRECT':>12}{'PEAK':>10}")
    passed, baseline = True, 0.0
    for route in ("direct", "shm", "tcp"):
        with tempfile.TemporaryDirectory() as folder:
            runner = Runner(args.gpupool.resolve(), route, Path(folder))
            cold = runner.first_times()
            runs = [runner.first_times() for _ in range(max(args.repeat, 1))]
            warm = [statistics.median(times) for times in zip(*runs, strict=True)]
            peak = 0 if route == "direct" else runner.worker_bytes()
        baseline = baseline or warm[1]
        weight = f"{peak / 1e9:.2f} GB" if peak else "-"
        times = "".join(f"{before:9.2f}{after:9.2f}" for before, after in zip(cold, warm, strict=True))
        print(f"{route:8}{times}{warm[1] / baseline:12.2f}{weight:>10}", flush=True)
        passed &= warm[0] < TARGET_SECONDS and peak < TARGET_BYTES
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
