"""Measure txl beside Hugging Face's Transformer-XL, on the same shapes and cores. See docs/performance.md.

Prints Markdown. The exit status is 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from checks import CHECKS, GIB
from jobs import JOBS, Job
from sides import Bench

SIDES = ("native", "graph", "peer")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join([*JOBS, *CHECKS])}; default: all")
    parser.add_argument("--peer", type=Path, help="a Python with transformers==4.37.2 and CPU torch")
    parser.add_argument("--enwik8", type=Path, help="enwik8, or its first few megabytes")
    parser.add_argument(
        "--wt103", type=Path, help="WikiText-103's folder; dict.txt may stand in for the training split"
    )
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="who runs the jobs")
    parser.add_argument("--rounds", type=int, default=2, help="turns for each side [2]")
    args = parser.parse_args()
    args.names = args.names or [*JOBS, *CHECKS]
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in args.names:
        if name not in JOBS and name not in CHECKS:
            parser.error(f"{name} is none of: {', '.join([*JOBS, *CHECKS])}")
        needs = [JOBS[name].corpus if name in JOBS else "enwik8"]
        needs += ["peer"] if name == "memory" or (name in JOBS and "peer" in args.sides) else []
        for flag in needs:
            if getattr(args, flag) is None or not getattr(args, flag).exists():
                parser.error(f"{name} needs --{flag}, a path that exists")
    return args


def compare(bench: Bench, name: str, job: Job, sides: list[str], rounds: int) -> bool:
    """The sides take turns, so that a change in the machine's speed touches them all."""
    rates: dict[str, list[float]] = {side: [] for side in sides}
    peaks = dict.fromkeys(sides, 0)
    product_rate = bench.product_rate()
    for _ in range(rounds):
        for side in sides:
            result = bench.measure(job, side)
            rates[side] += result.rates
            peaks[side] = max(peaks[side], result.peak_bytes)
        product_rate = max(product_rate, bench.product_rate())
    flops, met = job.flops_per_token(bench.inputs(job.corpus)["softmax_rows"]), True
    for side in sides:
        rate, ratio = median(rates[side]), ""
        if side != "peer" and "peer" in sides:
            times, target = rate / median(rates["peer"]), job.targets.get(side)
            ratio = f"{times:.2f}" + (f" ({target:g}{'' if times >= target else ', MISSED'})" if target else "")
            met = met and times >= (target or 0)
        spread = f"{min(rates[side]):,.0f} to {max(rates[side]):,.0f}"
        cells = (
            name,
            side,
            f"{rate:,.1f}".removesuffix(".0") if rate < 100 else f"{rate:,.0f}",
            spread,
            ratio,
            f"{peaks[side] / GIB:.2f}",
            f"{rate * flops / product_rate:.0%} of {product_rate / 1e9:.0f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    return met


def main() -> int:
    args = parse()
    cores = len(os.sched_getaffinity(0))
    os.environ["OMP_NUM_THREADS"] = str(cores)  # to use fewer, start this under taskset, which binds every side alike
    with tempfile.TemporaryDirectory(prefix="txl-benchmark-") as scratch:
        peer = args.peer.absolute() if args.peer else None
        bench, met = Bench({"enwik8": args.enwik8, "wt103": args.wt103}, peer, Path(scratch)), []
        if jobs := [name for name in args.names if name in JOBS]:
            print(f"On {cores} cores:\n")
            print("| job | side | tokens/s | range | times the peer (target) | peak GiB | share of GFLOP/s |")
            print("| --- | --- | --: | --: | --: | --: | --: |", flush=True)
            met += [
                compare(bench, name, JOBS[name], [side for side in args.sides if side in JOBS[name].steps], args.rounds)
                for name in jobs
            ]
            print()
        met += [CHECKS[name](bench) for name in args.names if name in CHECKS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
