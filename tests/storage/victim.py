"""`txl train` in a process that signals itself, so that no test races the run.

As a module it takes a signal's number, a step, a delay in seconds, and then the command's arguments.
"""

import os
import signal
import sys
import threading

from tests.storage.crashes import at_operation
from txl.cli.main import main
from txl.storage import Run


def signal_after(number, step, delay):
    """Send the signal `delay` after `step` is logged; three steps later, wait for it."""
    timer, record = threading.Timer(delay, os.kill, (os.getpid(), number)), Run.record

    def recording(run, row):
        record(run, row)
        if row["step"] >= step and timer.ident is None:
            timer.start()
        elif row["step"] >= step + 3:
            timer.join()

    Run.record = recording


def train_until_killed_in_a_save(arguments, operation, notes):
    """Die at a file operation of this process's second save, if it has that many. `notes` gets "(step" and ")"."""
    save, saves, inside = Run.save, [], threading.Event()

    def saving(run, **contents):
        saves.append(contents["step"])
        with open(notes, "ab", buffering=0) as file:
            file.write(b"(%d" % saves[-1])
            if len(saves) == 2:
                at_operation(operation, lambda *_: inside.is_set() and os.kill(os.getpid(), signal.SIGKILL))()
            inside.set()
            save(run, **contents)
            inside.clear()
            file.write(b")")
        if len(saves) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    Run.save = saving
    sys.exit(main(["train", *arguments]))


if __name__ == "__main__":
    signal_after(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
    sys.exit(main(["train", *sys.argv[4:]]))
