import itertools
import logging
import os
import uuid

import pytest


@pytest.fixture(scope="session")
def s3_endpoint():
    """A real S3-compatible server on loopback."""
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_endpoint, monkeypatch, tmp_path):
    """A client of the test server. This process and its children can reach no other store and no real key."""
    import s3fs

    for name in list(os.environ):
        if name.startswith(("AWS_", "OBS_", "S3_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": s3_endpoint,
        "AWS_ACCESS_KEY_ID": "test-key",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "no-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "no-credentials"),
    }.items():
        monkeypatch.setenv(name, value)
    return s3fs.S3FileSystem(endpoint_url=s3_endpoint, use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    name = f"bucket-{uuid.uuid4().hex[:8]}"
    s3.mkdir(name)
    return name


@pytest.fixture
def memory_url():
    """A store that is not an object store, and costs nothing."""
    pytest.importorskip("fsspec")
    return f"memory://{uuid.uuid4().hex}/run"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Call it to move to a machine with an empty cache, or by name to one used before."""
    numbers = itertools.count()

    def move(name=None):
        monkeypatch.setenv("TXL_CACHE", str(tmp_path / f"machine-{name or next(numbers)}"))

    move("first")
    return move


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("txl.storage.remote.PAUSES", (0, 0, 0))
