"""Reading remote checkpoints, through copies in the local cache."""

import logging
from contextlib import suppress
from pathlib import Path

from txl.disk import checksum, erase, write_file
from txl.errors import InputError
from txl.storage.checkpoint import MANIFEST, Checkpoint, read_manifest
from txl.storage.marker import MARKER, run_id
from txl.storage.metrics import METRICS
from txl.storage.remote import AbsentError, Remote
from txl.storage.shelf import CHECKPOINTS, Shelf, newest_first

logger = logging.getLogger(__name__)


def remote_manifests(remote: Remote) -> dict[str, bytes]:
    """The manifests of a remote run's checkpoints. A folder without one is an upload that did not finish."""
    found = {name: remote.read(f"{CHECKPOINTS}/{name}/{MANIFEST}") for name in newest_first(remote.names(CHECKPOINTS))}
    return {name: manifest for name, manifest in found.items() if manifest is not None}


def fetch(remote: Remote, prefix: str, folder: Path, *, with_state: bool = True) -> Checkpoint:
    """Give the manifest in `folder` the files that it lacks, from under `prefix`, and check the result."""
    checkpoint = read_manifest(folder)
    for name in checkpoint.file_names(with_state=with_state):
        if not (folder / name).is_file() or checksum(folder / name) != checkpoint.manifest["files"][name]:
            logger.info("Downloading %s/%s%s", remote, prefix, name)
            with suppress(AbsentError):  # named below, as damage
                remote.download(prefix + name, folder / name)
    return checkpoint.verify(with_state=with_state)


class RemoteShelf(Shelf):
    """A remote run's checkpoints, each downloaded only when it is wanted."""

    def __init__(self, remote: Remote, cache: Path) -> None:
        super().__init__(cache)
        self._remote = remote
        run_id(remote.read(MARKER), remote)  # refuses a newer format
        manifests = remote_manifests(remote)
        if not manifests:
            raise InputError(f"There is no checkpoint at {remote}. Give a run's or a checkpoint's URL.")
        for name in set(self.names()) - set(manifests):
            erase(self.folder / name)
        for name, manifest in manifests.items():
            write_file(self.folder / name / MANIFEST, manifest)
        write_file(cache / METRICS, remote.read(METRICS) or b"")

    def checked(self, name: str, *, with_state: bool = True) -> Checkpoint:
        return fetch(self._remote, f"{CHECKPOINTS}/{name}/", self.folder / name, with_state=with_state)
