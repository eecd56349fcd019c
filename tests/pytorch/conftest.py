import pytest


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Keep what PyTorch compiles out of the caller's caches, and theirs out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTORCH_KERNEL_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("cache")))
        yield
