from pathlib import Path

import pytest

from txl.runtime import quiet_framework

ROOT = Path(__file__).resolve().parent.parent

quiet_framework()  # before any test module imports MindSpore


@pytest.fixture(scope="session")
def shared():
    """The folder of real corpora, parity values and foreign checkpoints, beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "parity").is_dir():
        pytest.skip("../shared, with the real corpora and reference values, is absent")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TXL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TXL_OFFLINE", "1")
        # The models are tiny, and MindSpore's idle threads spin, which starves the other test workers.
        patch.setenv("TXL_THREADS", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
