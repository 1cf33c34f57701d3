import mindspore as ms
import pytest


@pytest.fixture(autouse=True)
def step_by_step():
    """These models are too small to repay compiling."""
    mode = ms.get_context("mode")
    ms.set_context(mode=ms.PYNATIVE_MODE)
    yield
    ms.set_context(mode=mode)


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch", reason="needs the torch extra")


@pytest.fixture(scope="session")
def tf():
    return pytest.importorskip("tensorflow", reason="needs the tensorflow extra")
