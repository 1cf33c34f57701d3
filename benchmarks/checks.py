"""The promises about memory and scaling. Each check prints one line and returns whether it holds."""

import json
import os
import time
from dataclasses import replace
from pathlib import Path

from jobs import ENWIK8_BASE, JOBS, Job
from sides import Bench

GIB = 2**30


def memory(bench: Bench) -> bool:
    job = Job("train", ENWIK8_BASE | dict(batch_size=4), dict(native=1, peer=1))
    ours, peer = (bench.measure(job, side).peak_bytes / GIB for side in ("native", "peer"))
    text = f"enwik8_base at batch 4 peaks at {ours:.2f} GiB, {ours / peer:.2f} of the peer's {peer:.2f} (at most 0.7)"
    return _report("memory", text, ours <= 0.7 * peer)


def preset(bench: Bench) -> bool:
    result = bench.measure(Job("train", dict(config="enwik8_base"), dict(native=1)), "native")
    text = f"enwik8_base as shipped trains at {result.rates[0]:,.0f} tokens/s in {result.peak_bytes / GIB:.1f} GiB"
    return _report("preset", text, True)  # had it not fitted, the benchmark would have stopped


def scaling(bench: Bench) -> bool:
    job, costs = JOBS["evaluate"], {}
    for factor, steps in ((1, 12), (3, 6), (10, 4)):
        longer = replace(
            job, settings=job.settings | dict(mem_len=factor * job.settings["mem_len"]), steps=dict(native=steps)
        )
        costs[factor] = 1 / bench.measure(longer, "native").rates[0]
    growth = {factor: cost / costs[1] for factor, cost in costs.items() if factor > 1}
    text = ", ".join(f"{factor} times the mem_len costs {cost:.1f} times as much" for factor, cost in growth.items())
    return _report("scaling", f"in evaluation, {text}", all(cost <= factor for factor, cost in growth.items()))


def compiling(bench: Bench) -> bool:
    seconds = {}
    for layers in (1, 4, 16):  # the first also prepares the corpus and builds the kernels
        began = time.perf_counter()
        bench.train(Job("train", dict(config="tiny", n_layer=layers, batch_size=1), dict(native=1)), "native")
        seconds[layers] = time.perf_counter() - began
    text = f"the first steps take {seconds[4]:.1f} s with 4 layers and {seconds[16]:.1f} with 16 (at most 4 times)"
    return _report("compiling", text, seconds[16] <= 4 * seconds[4])


def flat(bench: Bench) -> bool:
    settings = dict(config="tiny", batch_size=4, dropout=0.1, max_step=3000, log_interval=100, stop_step=2100)
    resident: dict[int, float] = {}  # MiB, by the last step logged

    def watch(pid: int, metrics: Path) -> None:
        rows = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        if rows:
            resident.setdefault(json.loads(rows[-1])["step"], pages * os.sysconf("SC_PAGE_SIZE") / 2**20)

    bench.train(Job("train", settings | dict(eval_interval=3000), dict(native=0)), "native", watch)
    first, last = min(resident), max(step for step in resident if step <= 2000)  # the closing save is not a step
    text = f"{resident[first]:.0f} MiB resident at step {first}, {resident[last]:.0f} at step {last} (at most 2% more)"
    return _report("flat", text, resident[last] <= 1.02 * resident[first])


def _report(name: str, text: str, holds: bool) -> bool:
    print(f"- {name}: {text}{'' if holds else ': MISSED'}", flush=True)
    return holds


CHECKS = {check.__name__: check for check in (memory, preset, scaling, compiling, flat)}
