"""Training and scoring through txl's real commands. Results are kept, so that a repeated benchmark continues."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any

from sides import txl, txl_environment

from txl.disk import write_file
from txl.errors import TxlError
from txl.storage import read_metrics


def call(command: str, settings: dict[str, Any], *switches: str, threads: int | None = None) -> str:
    limits = dict.fromkeys(("TXL_THREADS", "OMP_NUM_THREADS"), str(threads)) if threads else {}
    words = [*txl(command, settings), *switches]
    done = subprocess.run(words, env=txl_environment() | limits, capture_output=True, text=True)
    if done.returncode != 0:
        raise TxlError(f"txl {' '.join(words[3:])}\nended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def trained(folder: Path, settings: dict[str, Any], scorings: dict[str, dict[str, Any]], threads: int | None) -> dict:
    """Train or resume one run, and score it. Scores are kept beside it, with the settings that gave them."""
    stored = folder.with_suffix(".json")
    result = json.loads(stored.read_text()) if stored.exists() and folder.exists() else None
    if not result or result["settings"] != settings:
        print(f"Training {folder}\n", end="", file=sys.stderr)  # one write, as threads share the stream
        resumed, began = folder.exists(), time.monotonic()
        call("train", settings | {"train_url": folder}, threads=threads)
        minutes = {"train": None if resumed else (time.monotonic() - began) / 60}
        facts = json.loads(next(folder.glob("provenance/*/start.json")).read_text())
        result = {"settings": settings, "minutes": minutes, "scorings": {}, "scores": {}}
        result |= {"metrics": read_metrics(folder), "parameters": facts["parameters"]}
        write_file(stored, json.dumps(result))
    for name, flags in scorings.items():
        if result["scorings"].get(name) != flags:
            began = time.monotonic()
            lines = call("eval", flags | {"ckpt_path": folder}, "--json", threads=threads).splitlines()
            result["scores"][name], result["scorings"][name] = [json.loads(line) for line in lines], flags
            result["minutes"][name] = (time.monotonic() - began) / 60
            write_file(stored, json.dumps(result))
    return result


def tokens_per_second(folder: Path, settings: dict[str, Any], steps: int) -> float:
    """The median over a run's first steps, on all cores."""
    stored = folder.with_suffix(".json")
    if not stored.exists():
        shutil.rmtree(folder, ignore_errors=True)
        call("train", settings | {"train_url": folder, "stop_step": steps, "log_interval": 2})
        write_file(stored, json.dumps(median(row["tokens_per_s"] for row in read_metrics(folder))))
        shutil.rmtree(folder)
    return json.loads(stored.read_text())


def closing(result: dict, event: str) -> dict:
    return [row for row in result["metrics"] if row["event"] == event][-1]


def spread(values: list[float]) -> str:
    return f"{mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rule = ("---", *["--:"] * (len(heads) - 1))
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (heads, rule, *rows))
