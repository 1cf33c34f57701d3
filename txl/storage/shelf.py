"""A run's checkpoints/ folder: which checkpoint is the latest, which the best, and which may go."""

import logging
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from txl.disk import PARTIAL, discard, erase, sync, writing
from txl.errors import InputError
from txl.storage.checkpoint import Checkpoint, DamagedError, read_manifest
from txl.storage.metrics import METRICS, read_rows

logger = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
SET_ASIDE = "set-aside"
SPARE = ".spare"  # a folder cannot be replaced in one move, so a whole copy of that step stands by under this ending
NAME = re.compile(r"step-(\d{8,})(\.spare)?")


def name_of(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int:
    return int(name.removeprefix("step-").removesuffix(SPARE))


def newest_first(names: Iterable[str]) -> list[str]:
    """Those of `names` that are checkpoints'. A spare follows the folder that it stands by for."""
    return sorted(filter(NAME.fullmatch, names), key=lambda name: (-step_of(name), name))


class Shelf:
    """The checkpoints of the run in `run_folder`."""

    def __init__(self, run_folder: Path) -> None:
        self.run_folder = run_folder
        self.folder = run_folder / CHECKPOINTS
        self._named: set[str] = set()

    def names(self) -> list[str]:
        return newest_first(path.name for path in self.folder.glob("step-*"))

    def checked(self, name: str, *, with_state: bool = True) -> Checkpoint:
        return read_manifest(self.folder / name).verify(with_state=with_state)

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that training can continue from; None only if there are none at all."""
        names = self.names()
        return self._first(names, self.checked) if names else None

    def best(self) -> Checkpoint:
        """The checkpoint that validated best, or the latest if none was validated. Its state is not checked."""
        names = self.names()
        if not names:
            raise InputError(f"The run {self.run_folder} has no checkpoint yet. Let it train until it saves one.")
        wanted = self._first(names, lambda name: read_manifest(self.folder / name)).best_step
        if wanted is not None:
            rows = read_rows(self.run_folder / METRICS)
            losses = {row["step"]: row["loss"] for row in rows if row["event"] == "valid" and row.get("loss")}
            names.sort(key=lambda name: (step_of(name) != wanted, losses.get(step_of(name), float("inf"))))
        best = self._first(names, lambda name: self.checked(name, with_state=False))
        if wanted not in (None, best.step):
            logger.warning("The best checkpoint, %s, is missing or damaged. Using %s.", name_of(wanted), best.folder)
        return best

    def _first(self, names: list[str], read: Callable[[str], Checkpoint]) -> Checkpoint:
        faults = []
        for name in names:
            try:
                checkpoint = read(name)
            except DamagedError as error:
                faults.append(str(error))
                continue
            for fault in faults:
                if fault not in self._named:
                    logger.warning("%s Using %s instead.", fault, name)
            self._named.update(faults)
            return checkpoint
        advice = "No checkpoint of this run is whole. Restore one from a copy, or train in a new folder."
        raise InputError("\n".join([*faults, advice]))

    def put(self, name: str, write: Callable[[Path], object]) -> None:
        """Have `write` make the checkpoint `name`. One that it replaces stays readable until it has succeeded."""
        folder, spare = self.folder / name, self.folder / (name + SPARE)
        with writing(folder):
            if folder.exists():
                folder.rename(spare)
            try:
                write(folder)
            finally:
                self._drop_or_restore(spare)

    def _drop_or_restore(self, spare: Path) -> None:
        folder = spare.with_suffix("")
        if spare.exists() and folder.exists():
            discard(spare)
        elif spare.exists():
            spare.rename(folder)

    def recover(self) -> None:
        """Clear up after a kill. Only the holder of the run's lock may."""
        with writing(self.folder):
            for folder in (self.run_folder, self.folder):
                for partial in folder.glob(f".*{PARTIAL}"):
                    erase(partial)
            for name in self.names():
                if name.endswith(SPARE):
                    self._drop_or_restore(self.folder / name)

    def kept(self, count: int, tested: Collection[int] = ()) -> list[str]:
        """The last `count` checkpoints and the best as of each, which matters if the run must fall back to it.

        That is at most one more than `count`. The newest's best comes first, then the rest from the newest on,
        and last those of the steps `tested`.
        """
        names = self.names()
        last, bests = names[:count], []
        for name in last:
            with suppress(DamagedError):
                step = read_manifest(self.folder / name).best_step
                bests.append(None if step is None else name_of(step))
        wanted = dict.fromkeys([*bests[:1], *last, *bests, *map(name_of, sorted(tested))])
        return [name for name in wanted if name is not None and name in names]

    def prune(self, keep: Collection[str]) -> None:
        with writing(self.folder):
            for name in self.names():
                if name not in keep:
                    discard(self.folder / name)

    def set_aside(self, path: Path) -> Path:
        """Move something that the run has no more use for to where its user can still find it."""
        with writing(self.run_folder):
            home = self.run_folder / SET_ASIDE
            home.mkdir(exist_ok=True)
            target, copies = home / path.name, 1
            while target.exists():
                copies += 1
                target = home / f"{path.name}-{copies}"
            path.rename(target)
            sync(path.parent)
        logger.warning("Moved %s to %s.", path.name, target)
        return target
