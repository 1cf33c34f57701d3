"""Running a plan to its end: signals go to the ranks, a failure stops them all, and nothing is left behind."""

import logging
import os
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from txl.errors import SAVED_BUT_UNFINISHED, InputError, TxlError
from txl.launch.peers import Peers
from txl.launch.plan import Plan
from txl.launch.processes import Processes, title
from txl.launch.worker import SCHEDULER

log = logging.getLogger(__name__)

NO_FAILURE = (0, SAVED_BUT_UNFINISHED)
POLL_SECONDS = 0.1
GRACE_SECONDS = 5  # after a failure, for ranks that are ending by themselves to say why
SCHEDULER_SECONDS = 30  # after the last local rank, for those on other machines to sign off


def supervise(plan: Plan, arguments: list[str], log_dir: Path, stop_deadline: float) -> int:
    """Run `txl ARGUMENTS` on this machine's ranks, and return their status. It takes over this process's signals."""
    if plan.ranks == 1:
        command = plan.command(arguments, log_dir)
        os.execve(command[0], command, os.environ | plan.environment)

    peers, stop = Peers(plan.machines), StopRequest()
    with tempfile.TemporaryDirectory(prefix="txl-launch-") as folder:
        processes = Processes(plan, log_dir, Path(folder))
        try:
            processes.start(arguments)
            status = _watch(processes, peers, stop, stop_deadline)
            peers.hang_up(None if status in NO_FAILURE else "its launcher was stopped.")
            if status in NO_FAILURE and SCHEDULER in processes.pids:
                _wait(processes, lambda: SCHEDULER in processes.statuses, SCHEDULER_SECONDS)
            return status
        except TxlError as error:
            peers.hang_up(str(error))
            raise
        finally:
            processes.kill()


class StopRequest:
    """Notes SIGTERM, Ctrl-C and the loss of the terminal."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.since = 0.0
        self.insistent = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores it
                signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        if self.signal is None:
            self.signal, self.since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self.since + 2:  # wrappers may deliver one press twice
            self.insistent = True


def _watch(processes: Processes, peers: Peers, stop: StopRequest, stop_deadline: float) -> int:
    asked = False
    while True:
        processes.poll()
        failed = [name for name, status in processes.statuses.items() if status not in NO_FAILURE]
        if stop.signal and (stop.insistent or any(processes.statuses[name] == -signal.SIGTERM for name in failed)):
            log.warning("Stopped with nothing new saved.")
            return 128 + stop.signal
        if not processes.running() and failed in ([], [SCHEDULER]):
            return max(processes.statuses[name] for name in processes.ranks)
        if failed:
            raise _failure(processes, failed)
        if message := peers.failure():
            raise TxlError(f"On another machine: {message}")
        if stop.signal and not asked:
            log.info("Asking the ranks to save and stop. Ctrl-C again ends them at once.")
            processes.ask_to_stop()
            asked = True
        if stop.signal and time.monotonic() > stop.since + stop_deadline + GRACE_SECONDS:
            raise TxlError(f"The ranks did not save within stop_deadline ({stop_deadline:g} s), and were killed.")
        time.sleep(POLL_SECONDS)


def _failure(processes: Processes, failed: list[str]) -> TxlError:
    """The error of the process that failed first. Among those seen together, one that was killed is the cause."""
    name = min(failed, key=lambda name: (name == SCHEDULER, processes.statuses[name] > 0))
    status = processes.statuses[name]
    _wait(processes, lambda: not processes.running(), GRACE_SECONDS)
    how = (
        f"exited with status {status}" if status > 0 else f"was ended by signal {-status} ({signal.strsignal(-status)})"
    )
    already_shown = name == "0" or (status > 0 and processes.statuses.get("0") == status == InputError.status)
    details = f"The logs are in {processes.log_dir}." if already_shown else processes.last_words(name)
    kind = InputError if status == InputError.status else TxlError
    return kind(f"{title(name)} {how}, so all ranks were stopped. {details}")


def _wait(processes: Processes, is_over: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_over() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        processes.poll()
