"""The wheel, the sdist, installation from git and the GPU bundle, each used from outside the checkout."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
import tarfile
import urllib.parse
import zipfile

import pytest

BUILD_TIMEOUT = 1800
EXTENSION = "gpupool/_core.abi3.so"
FILES = {
    "scripts/gpupool",
    "data/lib/gpupool/gpupool-worker",
    "data/lib/gpupool/client/libcuda.so.1",
    "data/lib/gpupool/client/libgpupool-math.so",
    "data/lib/gpupool/client/libnvidia-ml.so.1",
    "data/lib/gpupool/nccl/libnccl.so.2",
    "data/lib/gpupool/runtime/libgpupool-runtime.so",
    "data/lib/gpupool/runtime/libcudart.so.12",
    "data/lib/gpupool/runtime/libcudart.so.13",
    "data/lib/gpupool/soft/libcuda.so.1",
    "data/lib/gpupool/soft/libgpupool-softmath.so",
    "data/lib/gpupool/nvjitlink/libnvJitLink.so.12",
    "data/lib/gpupool/nvjitlink/libnvJitLink.so.13",
    "data/lib/gpupool/nvrtc/libgpupool-nvrtc.so",
}


@pytest.fixture(autouse=True)
def no_checkout_on_the_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module", params=["dev", pytest.param("release", marks=pytest.mark.release)])
def profile(request):
    """What the packages hold: the binaries that the other tests use, or those of a real release build."""
    return request.param


@pytest.fixture(scope="module")
def prebuilt(target, tmp_path_factory):
    """An environment in which cargo builds nothing, and the dev build passes for its output."""
    folder = tmp_path_factory.mktemp("prebuilt")
    (folder / "release").symlink_to(target / "debug")
    (folder / "cargo").write_text(f'#!/bin/sh\n[ "$1" = build ] || exec {shlex.quote(shutil.which("cargo"))} "$@"\n')
    (folder / "cargo").chmod(0o755)
    return {"CARGO_TARGET_DIR": folder, "PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def archive(root, execute, profile, prebuilt, tmp_path_factory):
    """The bundle. Making it is the one release build of the checkout."""
    path, env = tmp_path_factory.mktemp("bundle") / "bundle.tar.gz", prebuilt if profile == "dev" else None
    execute(sys.executable, root / "scripts/bundle.py", "--output", path, env=env, timeout=BUILD_TIMEOUT)
    return path


@pytest.fixture(scope="module")
def bundle(archive, execute):
    execute("tar", "xzf", archive, cwd=archive.parent)
    return archive.with_name("gpupool-bundle")


@pytest.fixture(scope="module")
def wheel(bundle):
    (path,) = bundle.glob("*.whl")
    return path


@pytest.fixture
def scratch(tmp_path):
    """A folder that is removed even though pytest keeps its own, because it grows to gigabytes."""
    folder = tmp_path / "a folder"
    folder.mkdir()
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def warm_target(archive, profile, prebuilt, target, scratch):
    """An environment in which cargo reuses the release build. It gets a copy, so it cannot confuse the checkout's."""
    if profile == "dev":
        return prebuilt
    shutil.copytree(target / "release", scratch / "target/release", symlinks=True)
    return {"CARGO_TARGET_DIR": scratch / "target"}


@pytest.fixture
def venv(execute, scratch):
    execute(sys.executable, "-m", "venv", scratch / "venv")
    return scratch / "venv/bin"


@pytest.fixture
def check_example(root, execute, scratch):
    def check(gpupool, python):
        example = shutil.copy(root / "examples/jacobi.py", scratch)
        result = execute(gpupool, "run", "--soft", "--gpus", 2, "--", python, example, cwd=scratch)
        assert "on 2 GPU(s)" in result.stdout
        assert "OK: matches NumPy" in result.stdout

    return check


def names_in(wheel):
    with zipfile.ZipFile(wheel) as contents:
        return set(contents.namelist())


def test_the_wheel_holds_the_layout_the_package_and_the_licences(wheel):
    names = names_in(wheel)
    assert {name.partition(".data/")[2] for name in names if ".data/" in name} == FILES
    assert {"gpupool/__init__.py", "gpupool/py.typed", "gpupool/_core.pyi"} <= names
    assert [name for name in names if name.endswith(".so") and ".data/" not in name] == [EXTENSION]
    assert {name.rpartition("/")[2] for name in names if "/licenses/" in name} == {"LICENSE-MIT", "LICENSE-APACHE"}
    with zipfile.ZipFile(wheel) as contents:
        notices = contents.read("gpupool/THIRD-PARTY-NOTICES.txt").decode()
    assert all(text in notices for text in ("cranelift-codegen 0.", "LLVM Exceptions", "For Zstandard software"))
    assert "proptest" not in notices


def test_the_tag_names_the_glibc_that_the_binaries_need(wheel, execute, tmp_path):
    tag = re.fullmatch(r"gpupool-[^-]+-cp310-abi3-manylinux_2_(\d+)_(?:x86_64|aarch64)\.whl", wheel.name)
    assert tag, wheel.name
    with zipfile.ZipFile(wheel) as contents:
        binaries = [contents.extract(name, tmp_path) for name in contents.namelist() if ".data/" in name]
        binaries.append(contents.extract(EXTENSION, tmp_path))
    needed = re.findall(r"GLIBC_2\.(\d+)", execute("readelf", "--version-info", *binaries).stdout)
    assert int(tag[1]) == max(17, *map(int, needed))


def test_the_installed_wheel_runs_the_example_and_uninstalls(wheel, venv, execute, check_example, scratch):
    execute(venv / "pip", "install", "--no-index", "--no-deps", wheel)
    # The new environment borrows NumPy and Numba.
    (site,) = venv.parent.glob("lib/*/site-packages")
    lender = sysconfig.get_path("purelib")
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({lender!r})")
    # Numba looks for NVIDIA's compiler only in its own environment.
    (site / "nvidia").symlink_to(f"{lender}/nvidia")
    program = "import gpupool; print(gpupool.__version__, gpupool.to_device([1, 2, 3])[::-1].to_host())"
    output = execute(venv / "gpupool", "run", "--soft", "--", venv / "python", "-c", program, cwd=scratch).stdout
    assert f"gpupool {output}" == execute(venv / "gpupool", "--version").stdout.strip() + " [3 2 1]\n"
    check_example(venv / "gpupool", venv / "python")

    # pipx reaches the command through a link.
    (scratch / "link").symlink_to(venv / "gpupool")
    check_example(scratch / "link", venv / "python")

    execute(venv / "pip", "uninstall", "--yes", "gpupool")
    assert [path for path in venv.parent.rglob("*") if path.is_file() and "gpupool" in path.parts[-3:]] == []


def test_the_sdist_builds_the_same_files(root, wheel, execute, warm_target, scratch):
    # With no flag, `build` makes the sdist and then makes the wheel from it.
    execute(sys.executable, "-m", "build", "--outdir", scratch / "dist", root, env=warm_target, timeout=BUILD_TIMEOUT)
    assert names_in(scratch / "dist" / wheel.name) == names_in(wheel)
    (sdist,) = (scratch / "dist").glob("*.tar.gz")
    with tarfile.open(sdist) as contents:
        top = {name.split("/")[1] for name in contents.getnames()}
    assert "Cargo.lock" in top
    assert not top & {"target", ".venv", "dist"}


@pytest.mark.release
def test_installation_from_git_with_numba_runs_the_example(root, venv, execute, warm_target, check_example, scratch):
    # A repository of the files as they are now, committed or not.
    repository = scratch / "repository"
    execute("git", "init", "--quiet", repository)
    git = ("git", f"--git-dir={repository}/.git", f"--work-tree={root}", "-c", "user.name=t", "-c", "user.email=t")
    execute(*git, "add", "--all", cwd=root)
    execute(*git, "commit", "--quiet", "--no-verify", "--no-gpg-sign", "--message=Snapshot", cwd=root)

    # Older versions of pip, such as Python 3.11's, refuse a URL that names no host.
    requirement = f"gpupool[numba] @ git+file://localhost{urllib.parse.quote(str(repository))}"
    execute(venv / "pip", "install", "--no-compile", requirement, env=warm_target, cwd=scratch, timeout=BUILD_TIMEOUT)
    shutil.rmtree(repository)
    shutil.rmtree(scratch / "target", ignore_errors=True)
    check_example(venv / "gpupool", venv / "python")


def run_bundle(execute, bundle, *arguments, **options):
    """Run the bundle with the standard library alone, and no tool on the path."""
    command = (sys.executable, "-I", "-S", bundle / "run.py", *arguments)
    return execute(*command, env={"PATH": "/nonexistent"}, cwd=bundle.parent, timeout=600, **options)


def test_the_bundle_prints_its_tables(archive, bundle, execute, tmp_path):
    assert archive.stat().st_size < 60 * 2**20
    output = run_bundle(
        execute, bundle, "--soft", "--logs", tmp_path, "launches/", "peers/", "bench/", "nccl/processes"
    ).stdout
    assert re.search(r"^Case +alone +direct +shm +tcp$", output, re.M)
    assert re.search(r"^launches/packed_arguments( +pass){4}$", output, re.M)
    assert re.search(r"^peers/plain_copies +skip( +pass){3}$", output, re.M)
    assert re.search(r"^nccl/processes +-( +pass){3}$", output, re.M)
    assert re.search(r"^launch and wait( +[\d.]+){3} µs ", output, re.M)
    assert re.search(r"^on the engines( +-?[\d.]+){6}%", output, re.M)
    assert output.endswith("bench collectives: pass\nbench overlap: pass\ndoctor: pass\nresult: pass\n")
    assert "0 failed" in (tmp_path / "tcp.txt").read_text()


def test_the_bundle_never_takes_software_devices_for_a_gpu(bundle, execute):
    if execute(sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')", check=False).returncode == 0:
        pytest.skip("this machine has a CUDA driver")
    result = run_bundle(execute, bundle, check=False)
    assert result.returncode == 1
    assert "pass --soft" in result.stderr
