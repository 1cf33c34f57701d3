import pytest

from tests.launch.jobs import Jobs
from tests.runtime.conftest import plain_environment  # noqa: F401


@pytest.fixture
def jobs(tmp_path, plain_environment):  # noqa: F811
    """Fails the test if it leaves a process behind."""
    with Jobs(tmp_path) as started:
        yield started
