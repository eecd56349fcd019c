"""Pack the wheel, the conformance suite and a runner into one archive, for a GPU machine with only Python."""

import argparse
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import stage

NAME = "gpupool-bundle"
LIMIT_MIB = 60


def pack(archive: Path) -> None:
    """Build everything in the release profile, and write the archive."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, NAME)
        stage.build(list(stage.USUAL), release=True)
        stage.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", f"--wheel-dir={folder}", "."])
        for built, _ in stage.CONFORMANCE.values():
            stage.install(stage.target_dir() / "release" / built, folder / built)
        stage.install(stage.ROOT / "scripts/bundle_runner.py", folder / "run.py")
        for name in ("ranks.py", "smoke.py"):
            stage.install(stage.ROOT / "tests/collectives" / name, folder / "collectives" / name)
        for name in ("models.py", "train.py", "loader.py", "parallel.py"):
            stage.install(stage.ROOT / "tests/pytorch/programs" / name, folder / "pytorch" / name)

        packed = Path(temporary, archive.name)
        with tarfile.open(packed, "w:gz") as tar:
            tar.add(folder, NAME)
        if (mebibytes := packed.stat().st_size / 2**20) >= LIMIT_MIB:
            raise stage.BuildError(f"the archive has {mebibytes:.1f} MiB, and must stay under {LIMIT_MIB}")
        archive.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(packed, archive)
    print(f"{archive} ({mebibytes:.1f} MiB). On the GPU machine: tar xzf {archive.name} && python3 {NAME}/run.py")


def main() -> None:
    """Pack the archive that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=stage.ROOT / f"dist/{NAME}.tar.gz", help="default: %(default)s")
    try:
        pack(parser.parse_args().output)
    except stage.BuildError as error:
        sys.exit(f"bundle: {error}")


if __name__ == "__main__":
    main()
