import pytest

from tests.inference.support import ADAPTIVE, Command, save


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="session")
def adaptive(tmp_path_factory):
    return save(tmp_path_factory.mktemp("adaptive"), n_layer=2, **ADAPTIVE)


@pytest.fixture
def command(capsys):
    return Command(capsys)
