"""Small checkpoints whose contents tell which save wrote them."""

from pathlib import Path

import numpy as np

from txl.config import load_config
from txl.data import Vocabulary
from txl.storage import open_run


def vocabulary(symbols=("32", "101", "116")):
    return Vocabulary.from_symbols(symbols, "enwik8")


def contents(step, *, best=None, edition=0, size=6, **settings):
    """The arguments of a save."""
    mark = step + edition / 4
    return {
        "config": load_config(**settings),
        "vocabulary": vocabulary(),
        "weights": {"word_emb.weight": np.full((3, size), mark, np.float32)},
        "state": {"adam.m": np.full(size, -mark, np.float32)},
        "progress": {"best_step": best, "edition": edition},
        "step": step,
    }


def identity(checkpoint):
    """(step, edition), once the weights are seen to be that save's."""
    edition = checkpoint.progress["edition"]
    assert (checkpoint.weights()["word_emb.weight"] == checkpoint.step + edition / 4).all()
    return checkpoint.step, edition


def resume(run, **settings):
    latest = run.latest()
    run.begin(load_config(**settings), latest.step if latest else 0)
    return latest


def train(place, losses, **settings):
    """Continue the run at `place`, saving at each step of `losses`, and validating where the loss is not None."""
    with open_run(place) as run:
        resume(run, **settings)
        for step, loss in losses.items():
            run.record({"event": "train", "step": step, "loss": 1 / step})
            if loss is not None:
                run.record({"event": "valid", "step": step, "loss": loss})
            scores = {row["step"]: row["loss"] for row in run.rows() if row["event"] == "valid"}
            run.save(**contents(step, best=min(scores, key=scores.get, default=None), **settings))
    return run.path


def at(run_folder, step):
    return Path(run_folder) / "checkpoints" / f"step-{step:08d}"


def steps(run_folder):
    """The step of everything in checkpoints/; litter fails to parse."""
    return sorted(int(path.name.removeprefix("step-")) for path in (Path(run_folder) / "checkpoints").iterdir())


def flip_a_bit(path, position=-2):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
