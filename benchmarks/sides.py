"""Runs one job on one side, in a process of its own: txl through its real commands, or the peer."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobs import Job

HERE = Path(__file__).resolve().parent
SKIPPED_STEPS = 2  # the first compiles, with empty memory; the second still allocates


@dataclass
class Result:
    rates: list[float]  # tokens a second
    peak_bytes: int


class Bench:
    """The corpora, the peer's Python, and a scratch folder."""

    def __init__(self, corpora: dict[str, Path], peer: Path | None, scratch: Path) -> None:
        self.corpora, self.peer, self.scratch = corpora, peer, scratch
        self._inputs: dict[str, dict[str, Any]] = {}

    def inputs(self, corpus: str) -> dict[str, Any]:
        if corpus not in self._inputs:
            (self.scratch / corpus).mkdir()
            self._inputs[corpus] = self._make(corpus, self.corpora[corpus].resolve(), self.scratch / corpus)
        return self._inputs[corpus]

    def product_rate(self) -> float:
        return self._make("rate")

    def measure(self, job: Job, side: str) -> Result:
        """`side` is peer, or txl's `kernels` setting."""
        return self._peer(job) if side == "peer" else getattr(self, job.kind)(job, side)

    def train(self, job: Job, side: str, watch: Callable[[int, Path], None] | None = None) -> Result:
        """`watch` is called now and then with the process's id and its metrics file."""
        inputs, folder = self.inputs(job.corpus), self.scratch / "run"
        settings = job.settings | {"dataset": job.corpus, "datadir": inputs["datadir"], "train_url": folder}
        if inputs["cutoffs"]:  # the checkpoint brings the whole vocabulary, which a short text would not have
            settings |= {"adaptive": True, "pretrained": inputs["checkpoint"]}
        settings = {"log_interval": 1, "stop_step": SKIPPED_STEPS + job.steps[side], "kernels": side} | settings
        with self._start(txl("train", settings)) as process:
            while watch and not process.finished():
                watch(process.pid, folder / "metrics.jsonl")
                time.sleep(0.2)
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        shutil.rmtree(folder)
        rates = [row["tokens_per_s"] for row in rows if row["event"] == "train" and row["step"] > SKIPPED_STEPS]
        return Result(rates, process.peak_bytes)

    def evaluate(self, job: Job, side: str) -> Result:
        settings = {
            name: job.settings[name] for name in ("tgt_len", "mem_len", "clamp_len", "same_length", "batch_size")
        }
        settings |= {
            "ckpt_path": self.inputs(job.corpus)["checkpoint"],
            "max_eval_steps": job.steps[side],
            "kernels": side,
        }
        return self._infer(txl("eval", settings))

    def generate(self, job: Job, side: str) -> Result:
        settings = {name: job.settings[name] for name in ("mem_len", "clamp_len", "same_length")}
        settings |= {"ckpt_path": self.inputs(job.corpus)["checkpoint"], "length": job.steps[side], "kernels": side}
        return self._infer(txl("generate", settings | {"prompt": "The"}))

    def _infer(self, command: list[str]) -> Result:
        with self._start([*command, "--json"]) as process:
            result = process.stdout.read()
        return Result([json.loads(result)["tokens_per_s"]], process.peak_bytes)

    def _peer(self, job: Job) -> Result:
        task = self.inputs(job.corpus) | {"kind": job.kind, "settings": job.settings, "steps": job.steps["peer"]}
        with self._start([self.peer, HERE / "peer.py", json.dumps(task)]) as process:
            rates = process.stdout.read()
        return Result(json.loads(rates), process.peak_bytes)

    def _make(self, *arguments: object) -> Any:
        with self._start([sys.executable, HERE / "inputs.py", *arguments]) as process:
            made = process.stdout.read()
        return json.loads(made)

    @contextmanager
    def _start(self, command: list[Any]) -> Iterator["Process"]:
        """Waits for the process at the end of the block, and stops the benchmark if it failed."""
        environment = txl_environment()
        with tempfile.TemporaryFile("w+") as errors:
            words = [str(word) for word in command]
            with Process(
                words, stdout=subprocess.PIPE, stderr=errors, cwd=self.scratch, env=environment, text=True
            ) as process:
                yield process
                process.finish()
            if process.returncode != 0:
                errors.seek(0)
                sys.exit(f"{' '.join(words)}\nended with status {process.returncode}:\n{errors.read()[-2000:]}")


class Process(subprocess.Popen):
    peak_bytes = 0

    def finished(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def finish(self) -> None:
        self.stdout.read()
        _, status, usage = os.wait4(self.pid, 0)
        self.returncode, self.peak_bytes = os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024


def txl(command: str, settings: dict[str, Any]) -> list[str]:
    flags = [
        word for name, value in (settings | {"device_target": "CPU"}).items() for word in (f"--{name}", str(value))
    ]
    return [sys.executable, "-m", "txl", command, *flags]


def txl_environment() -> dict[str, str]:
    """This checkout's txl, and no downloads."""
    path = os.pathsep.join(filter(None, (str(HERE.parent), os.environ.get("PYTHONPATH"))))
    return os.environ | {"PYTHONPATH": path, "TXL_OFFLINE": "1", "HF_HUB_OFFLINE": "1"}
