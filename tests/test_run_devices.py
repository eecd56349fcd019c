"""Which devices a program gets: finding NVIDIA's driver, CUDA_VISIBLE_DEVICES, and `doctor`.

The software library plays NVIDIA's driver here, under NVIDIA's file names on the library path.
"""

import ctypes.util
import shutil

import pytest

from harness import NO_DEVICE, OWN_FAILURE, PUPPET, Background, Node, answers

NAMES = ("libcuda.so.1", "libnvidia-ml.so.1")
without_a_real_driver = pytest.mark.skipif(
    any(map(ctypes.util.find_library, ("cuda", "nvidia-ml"))), reason="NVIDIA's driver is installed"
)


@pytest.fixture
def nvidia(prefix, tmp_path):
    """The environment of a machine that has three GPUs."""
    folder = tmp_path / "driver"
    folder.mkdir()
    for name in NAMES:
        shutil.copy(prefix / "lib/gpupool/soft/libcuda.so.1", folder / name)
    (folder / "config").write_text("version=1\ndevices=3\nmodel=h100\nseed=5\n")
    (folder / "accounts").touch()
    return {"LD_LIBRARY_PATH": folder, "GPUPOOL_SOFT_CONFIG": folder / "config"}


@pytest.fixture
def uuids(execute):
    def seen(*run, env=None, choice=None):
        (found,) = answers(execute(*run, *PUPPET, "uuids", env=(env or {}) | {"CUDA_VISIBLE_DEVICES": choice}))
        return found

    return seen


def test_the_choice_picks_among_a_leases_devices(gpupool, uuids, tmp_path, route):
    with Node(gpupool, tmp_path, "--soft", 4, "--allow-direct") as node:
        everything = uuids(*node.run("--gpus", 4))
        with node.job() as neighbour:
            assert neighbour.ask("uuids") == everything[:1]
            run, lease = node.run("--gpus", 3, "--route", route), everything[1:]
            assert uuids(*run) == lease
            assert uuids(*run, choice="2,0") == [lease[2], lease[0]]
            assert uuids(*run, choice="1,3,0") == [lease[1]]
            assert uuids(*run, choice=f"GPU-{lease[1][:8]}") == [lease[1]]
            assert uuids(*run, choice=f"GPU-{everything[0][:8]}") == NO_DEVICE
            assert uuids(*run, choice="") == NO_DEVICE


def test_a_launcher_can_give_each_process_one_device(run_soft, route):
    script = '"$@"; CUDA_VISIBLE_DEVICES=1 "$@"; CUDA_VISIBLE_DEVICES=0 "$@"'
    both, second, first = answers(run_soft("sh", "-c", script, "sh", *PUPPET, "uuids", gpus=2, route=route))
    assert first + second == both


def test_a_choice_that_hides_everything_is_pointed_out(run_soft):
    assert "hides every device" in run_soft("true", env={"CUDA_VISIBLE_DEVICES": "5"}).stderr


def test_the_callers_choice_picks_the_gpus_to_lease(gpupool, uuids, nvidia, route):
    installed = uuids(env=nvidia)
    run = (gpupool, "run", "--route", route, "--gpus")
    assert uuids(*run, 2, "--", env=nvidia) == installed[:2]
    assert uuids(*run, 2, "--", env=nvidia, choice="2,1") == [installed[2], installed[1]]
    assert uuids(*run, 1, "--", env=nvidia, choice="2,1") == [installed[2]]


def test_auto_is_direct_on_gpus_and_adds_no_library(gpupool, nvidia):
    script = 'echo "[$LD_PRELOAD$GPUPOOL_LEASE]"; exec "$@"'
    with Background(gpupool, "run", "--", "sh", "-c", script, "sh", *PUPPET, env=nvidia) as job:
        assert job.line() == "[]"
        assert job.ask("init") == "ok"
        assert (job.workers(), job.stderr()) == ([], "")


@pytest.mark.parametrize(("choice", "cause"), [("0", "more than the 1 visible"), ("7", "none of this machine's 3")])
def test_too_few_gpus_is_an_error(gpupool, execute, nvidia, choice, cause):
    env = nvidia | {"CUDA_VISIBLE_DEVICES": choice}
    result = execute(gpupool, "run", "--gpus", 2, "--", "true", env=env, check=False)
    assert result.returncode == OWN_FAILURE
    assert cause in result.stderr


def test_a_node_serves_gpus_and_does_not_pass_them_off_as_software(gpupool, execute, uuids, nvidia, tmp_path):
    with Node(gpupool, tmp_path / "state", env=nvidia) as node:
        assert uuids(*node.run("--gpus", 3)) == uuids(env=nvidia)
        assert "devices are real" in execute(*node.run("--soft"), "true", check=False).stderr


def test_a_run_inside_another_finds_the_driver_and_not_the_client(gpupool, uuids, nvidia, route):
    outer = (gpupool, "run", "--gpus", 2, "--route", route, "--")
    assert uuids(*outer, gpupool, "run", "--route", "shm", "--", env=nvidia) == uuids(env=nvidia)[:1]
    assert len(uuids(*outer, gpupool, "run", "--soft", "--gpus", 4, "--", env=nvidia)) == 4


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("damage", ["corrupt", pytest.param("missing", marks=without_a_real_driver)])
def test_a_broken_driver_is_an_error_and_not_a_fallback(gpupool, execute, nvidia, name, damage):
    library = nvidia["LD_LIBRARY_PATH"] / name
    library.unlink()
    if damage == "corrupt":
        library.write_text("not a library\n" * 20)
    result = execute(gpupool, "run", "--", "echo", "ran", env=nvidia, check=False)
    assert (result.returncode, result.stdout) == (OWN_FAILURE, "")
    assert name in result.stderr
    assert execute(gpupool, "run", "--soft", "--", "echo", "ran", env=nvidia).stdout == "ran\n"
    report = execute(gpupool, "doctor", env=nvidia, check=False)
    failures = [line for line in report.stdout.splitlines() if line.startswith("FAIL")]
    assert (report.returncode, len(failures)) == (1, 1)
    assert name in failures[0]
    assert "remedy" in report.stdout


def test_our_client_is_never_taken_for_the_driver(gpupool, execute, prefix):
    result = execute(gpupool, "run", "--", "true", env={"LD_LIBRARY_PATH": prefix / "lib/gpupool/client"}, check=False)
    assert result.returncode == OWN_FAILURE
    assert "gpupool's client" in result.stderr


@without_a_real_driver
def test_with_no_driver_run_uses_software_and_a_node_asks_first(gpupool, execute, tmp_path):
    result = execute(gpupool, "run", "--gpus", 2, "--", gpupool, "run", "--", *PUPPET, "init")
    assert answers(result) == ["ok"]
    assert result.stderr.count("no NVIDIA driver is installed, so using software devices") == 2
    assert "--soft N" in execute(gpupool, "node", "--state", tmp_path, check=False).stderr


def test_doctor_runs_kernels_on_gpus_and_on_software(gpupool, execute, nvidia):
    lines = execute(gpupool, "doctor", env=nvidia).stdout.splitlines()
    assert not any(line.startswith("FAIL") for line in lines)
    assert [("H100" in line.upper()) for line in lines if "right on" in line] == [True, False, False]


def test_nvidias_math_libraries_are_found_and_a_missing_one_has_a_remedy(gpupool, execute, prefix, nvidia):
    for name in ("libcublas.so.12", "libcublasLt.so.12"):
        shutil.copy(prefix / "lib/gpupool/soft/libgpupool-softmath.so", nvidia["LD_LIBRARY_PATH"] / name)
    report = execute(gpupool, "doctor", env=nvidia).stdout
    if "cuDNN 9" in report:
        pytest.skip("this machine has a cuDNN")
    remedy = "pip install -U nvidia-cudnn-cu13"
    assert ", cuBLAS 1" in report
    assert remedy in report
    run = (gpupool, "run", "--local", "--route=shm")
    result = execute(*run, "--", PUPPET[0], PUPPET[1].with_name("blas_user.py"), "steps", "created", env=nvidia)
    assert answers(result) == [5050, [0, 1001]]
    assert remedy in result.stderr
    assert remedy in execute(*run, "--needs=cudnn", "--", "true", env=nvidia, check=False).stderr


def test_doctor_checks_a_node(gpupool, execute, tmp_path):
    with Node(gpupool, tmp_path, "--soft", 1, "--name", "oak") as node:
        doctor = (gpupool, "doctor", "--node", node.address)
        report = execute(*doctor, env={"GPUPOOL_TOKEN": node.token}).stdout
        assert "oak has 1 x" in report
        assert "ok    versions: CUDA 13." in report
        assert "kernel on the node: right on" in report
        result = execute(*doctor, check=False)
        assert result.returncode == 1
        assert "GPUPOOL_TOKEN" in result.stdout
