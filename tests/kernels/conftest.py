import pytest

from txl.kernels.library import BuildError, build, compiler


@pytest.fixture(scope="session")
def library(private_environment):
    """Only a missing compiler is a reason to skip: a build that fails is a failure."""
    try:
        compiler()
    except BuildError as error:
        pytest.skip(str(error))
    return build()
