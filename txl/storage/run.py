"""A run folder, as the one process that trains in it sees it."""

import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from txl.config import Config, config_to_dict, redact
from txl.disk import building, locked, sync, write_file, writing
from txl.errors import InputError, TxlError
from txl.storage.checkpoint import MANIFEST, Checkpoint, DamagedError, read_manifest, write_checkpoint
from txl.storage.locate import located
from txl.storage.marker import MARKER, is_run, local_run_id, new_marker, refuse_strangers
from txl.storage.metrics import METRICS, Row, append_row, key, read_rows, write_rows
from txl.storage.mirror import Mirror, TakenOverError
from txl.storage.remote import Remote, is_remote, local_path
from txl.storage.shelf import CHECKPOINTS, Shelf, name_of, step_of

logger = logging.getLogger(__name__)


class Run:
    """A locked run folder, from `open_run`. Call `begin` before `record` or `save`."""

    def __init__(self, path: Path, mirror: Mirror | None = None) -> None:
        self.path = path
        self.log_path = path / "log.txt"
        self.tensorboard_path = path / "tensorboard"
        self._metrics = path / METRICS
        self._shelf = Shelf(path)
        self._mirror = mirror
        self._recorded: set[tuple[str, int]] = set()
        self._tested: set[int] = set()
        self._keep: int | None = None  # known once the run has begun
        self._shelf.recover()

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint. If there are checkpoints and none is whole, it refuses to start over."""
        return self._shelf.latest()

    def best(self) -> Checkpoint:
        return self._shelf.best()

    def adopt(self, source: str | Path) -> None:
        """Take over another run's, or one checkpoint's, history, unless this run already has its own."""
        if self._shelf.names():
            return
        with located(source, with_state=True) as found:
            latest = found.latest() if isinstance(found, Shelf) else found
            if latest is None or not latest.progress:
                raise InputError(
                    f"{redact(str(source))} has no training state to continue. To start from weights, use --pretrained."
                )
            chosen = [latest]
            if latest.folder.parent.name == CHECKPOINTS:
                shelf = found if isinstance(found, Shelf) else Shelf(latest.folder.parent.parent)
                rows = read_rows(shelf.run_folder / METRICS)
                write_rows(self._metrics, rows)
                tested = _tested_steps(row for row in rows if row["step"] <= latest.step)
                for step in sorted({latest.best_step or latest.step, *tested} - {latest.step}):
                    try:
                        chosen.append(shelf.checked(name_of(step)))
                    except DamagedError as error:
                        lost = "its best checkpoint" if step == latest.best_step else "the checkpoint of a test score"
                        logger.warning("%s The run continues without %s.", error, lost)
            with building(self._shelf.folder) as partial:  # all at once, or a kill could leave only the older one
                for checkpoint in chosen:
                    _copy(checkpoint, partial / name_of(checkpoint.step))

    def begin(self, config: Config, step: int) -> None:
        """Make the folder that of a run which has just finished `step`."""
        if self._mirror:
            self._mirror.claim()
        rows = self.rows()
        if rows and not self._shelf.names():
            self._shelf.set_aside(self._metrics)
        for name in self._shelf.names():
            if step_of(name) > step or not self._is_usable(name):
                self._shelf.set_aside(self._shelf.folder / name)
        rows = [row for row in rows if row["step"] <= step] if self._shelf.names() else []
        write_rows(self._metrics, rows)
        write_file(self.path / "config.yaml", yaml.safe_dump(config_to_dict(config), sort_keys=False))
        self._recorded, self._tested = set(map(key, rows)), _tested_steps(rows)
        self._keep = config.keep_checkpoint_max
        self._publish()

    def _is_usable(self, name: str) -> bool:
        try:
            self._shelf.checked(name, with_state=False)
        except DamagedError as error:
            logger.warning("%s", error)
            return False
        return True

    def rows(self) -> list[Row]:
        return read_rows(self._metrics)

    def record(self, row: Mapping[str, Any]) -> None:
        """Add a row of metrics, in place of any that has the same event and step."""
        append_row(self._metrics, row)
        if key(row) in self._recorded:
            write_rows(self._metrics, self.rows())
        self._recorded.add(key(row))
        self._tested |= _tested_steps([row])

    def save(self, *, config: Config, step: int, **contents: Any) -> Checkpoint:
        """Write this step's checkpoint, with `write_checkpoint`'s arguments; then prune, and queue the upload."""
        name = name_of(step)
        if self._mirror and name in self._shelf.names():
            self._mirror.wait()  # the thread may be reading the folder that is about to be replaced
        if self._metrics.exists():
            with writing(self._metrics):
                sync(self._metrics)  # a checkpoint must never outlive the rows that led to it
        self._shelf.put(name, lambda folder: write_checkpoint(folder, config=config, step=step, **contents))
        if self._mirror and isinstance(self._mirror.failure, TakenOverError):
            raise TxlError(f"{self._mirror.failure} Its own copy lies in {self.path}.")
        self._keep = config.keep_checkpoint_max
        self._publish()
        return read_manifest(self._shelf.folder / name)

    def _publish(self) -> None:
        kept = self._shelf.kept(self._keep or len(self._shelf.names()), self._tested)
        self._shelf.prune(self._mirror.push(kept) if self._mirror else kept)

    def _finish_uploads(self, mirror: Mirror) -> None:
        # A run that only looked, such as a finished one, still sends what its last attempt could not.
        if self._keep is None and not (self._shelf.names() and mirror.is_owner()):
            return
        mirror.wait()
        self._publish()
        mirror.wait()
        if mirror.failure:
            raise TxlError(
                f"The run is not fully uploaded. {mirror.failure}\n"
                f"It is whole in {self.path}. The same command on this machine uploads it."
            )


def _tested_steps(rows: Iterable[Mapping[str, Any]]) -> set[int]:
    """The steps of the checkpoints behind test scores. Such a score may have been published, so they always stay."""
    return {row["best_step"] for row in rows if row["event"] == "test" and isinstance(row.get("best_step"), int)}


def _copy(checkpoint: Checkpoint, folder: Path) -> None:
    for name in (*checkpoint.file_names(), MANIFEST):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint.folder / name, folder / name)


@contextmanager
def open_run(train_url: str | Path) -> Iterator[Run]:
    """Lock the run at `train_url`, making it if it is new. Leaving the block finishes a remote run's uploads."""
    busy = f"Another run is training in {redact(str(train_url))}. Stop it, or choose another folder with --train_url."
    if not is_remote(train_url):
        path = local_path(train_url).absolute()
        with writing(path):
            if path.exists() and not is_run(path):
                refuse_strangers((entry.name for entry in path.iterdir()), path)
        with locked(path, busy):
            if local_run_id(path) is None:
                write_file(path / MARKER, new_marker())
            yield Run(path)
        return
    remote = Remote(str(train_url))
    with locked(remote.cache("runs"), busy), closing(Mirror(remote, remote.cache("runs"))) as mirror:
        Shelf(mirror.folder).recover()
        mirror.pull()
        run = Run(mirror.folder, mirror)
        try:
            yield run
        except BaseException:
            with suppress(TxlError):  # the thread has logged it, and the first failure is the one to show
                run._finish_uploads(mirror)
            raise
        run._finish_uploads(mirror)
