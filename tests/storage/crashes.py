"""Break a run's saves in forked children, and check what each leaves. Run as a module, with a way and a folder.

It is a process of its own because forking one that has loaded MindSpore is unsafe.
"""

import errno
import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

from tests.storage.samples import contents, identity, resume, steps, train
from txl.errors import TxlError
from txl.storage import open_checkpoint, open_run

# A new best that prunes both earlier checkpoints, a replacement of the only one left, and a plain save.
SAVES = [(3, 0), (3, 1), (4, 0)]
BEFORE = (2, 0)
CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "open"}


def at_operation(number, strike, *, lasting=False):
    """Call `strike` just before this process's file operation `number`, and if `lasting` before all later ones."""
    counter = itertools.count()

    def hook(event, arguments):
        if event in CHANGES and ((count := next(counter)) == number or (lasting and count > number)):
            strike(event, arguments)

    return lambda: sys.addaudithook(hook)


def no_space(event, arguments):
    if event in ("os.mkdir", "os.rename") or (event == "open" and arguments[2] & os.O_CREAT):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def child(folder, saves, arm, pipe):
    try:
        with open_run(folder) as run:
            resume(run, keep_checkpoint_max=1)
            arm()
            for save in saves:
                os.write(pipe, b"(")
                run.save(**save)
                os.write(pipe, b")")
    except TxlError as error:
        os.write(pipe, b"!" if error.status == 1 and "is whole" in str(error) else b"?")
    except BaseException:
        traceback.print_exc()
        os.write(pipe, b"?")
    os._exit(0)


def trial(home, saves, arm=lambda: None, kill_after=None):
    """Whether the child was struck inside a save. Raises if anything was lost."""
    folder = shutil.copytree(home / "start", home / "trial")
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        child(folder, saves, arm, writer)
    os.close(writer)
    with open(reader, "rb", buffering=0) as pipe:
        marks = pipe.read(1)
        if kill_after is not None:
            time.sleep(kill_after)
            os.kill(pid, signal.SIGKILL)
        marks += pipe.read()
    os.waitpid(pid, 0)

    assert b"?" not in marks, "a failure was not a clear message"
    done = marks.count(b")")
    allowed = [BEFORE, *SAVES][done : done + 2]
    seen = open_checkpoint(folder)  # as a reader finds it, before any clearing up
    assert identity(seen)[0] in {1 if save == BEFORE else 3 for save in allowed}, marks
    with open_run(folder) as run:  # the dead run's lock must not block
        latest = resume(run, keep_checkpoint_max=1)
        assert identity(latest) in allowed, marks
        assert (latest.state()["adam.m"] == -latest.weights()["word_emb.weight"][0]).all()
        assert run.best().step == latest.best_step
        assert len(run.rows()) == 3
    assert steps(folder) == sorted({latest.best_step, latest.step})
    assert sorted(os.listdir(folder)) == [".lock", "checkpoints", "config.yaml", "metrics.jsonl", "run.json"]
    shutil.rmtree(folder)
    return marks.count(b"(") > done


def main(way, home):
    """How many children were struck inside a save."""
    train(home / "start", {1: 1.0, 2: None}, keep_checkpoint_max=1)
    size = 50_000 if way == "kill at random" else 1000
    saves = [contents(step, best=3, edition=edition, size=size, keep_checkpoint_max=1) for step, edition in SAVES]
    if way == "kill at random":  # these also land in the middle of a write
        draw, span, inside = random.Random(0), 0.03, 0
        while inside < 60:
            struck = trial(home, saves, kill_after=draw.uniform(0, span))
            inside, span = inside + struck, span * (1.05 if struck else 0.7)  # follows this disk's speed
        return inside
    if way == "limit file size":  # the kernel itself refuses the write
        limits = [(size, size) for size in (0, 50, 3000, 8000, 12000)]
        return sum(trial(home, saves, lambda at=at: resource.setrlimit(resource.RLIMIT_FSIZE, at)) for at in limits)
    strike, lasting = {
        "kill at every operation": (lambda *_: os.kill(os.getpid(), signal.SIGKILL), False),
        "fill the disk at every operation": (no_space, True),
    }[way]
    return next(n for n in itertools.count() if not trial(home, saves, at_operation(n, strike, lasting=lasting)))


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], Path(sys.argv[2]))))
