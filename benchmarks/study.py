"""Test the paper's claims on a small enwik8 model.

Prints Markdown, and draws into --out. Repeat the command to continue it. See docs/evidence.md.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import study_report
from runs import trained
from study_plan import ARMS, SHARED, STEPS

from txl.errors import TxlError
from txl.extras import require


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--enwik8", type=Path, required=True, help="enwik8, or its first few megabytes")
    parser.add_argument("--out", type=Path, default=Path("runs/study"), help="for runs, scores and plots [runs/study]")
    parser.add_argument("--seeds", type=int, default=2, help="runs of each model in the claims [2]")
    parser.add_argument("--steps", type=int, help=f"of every run [{STEPS}]")
    args = parser.parse_args()
    if not args.enwik8.exists():
        parser.error(f"{args.enwik8} does not exist. `txl prepare --dataset enwik8` downloads it to data/enwik8")
    if args.seeds < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--seeds and --steps must be at least 1")
    return args


def claims(args: argparse.Namespace) -> None:
    steps = args.steps or STEPS
    schedule = dict(max_step=steps, warmup_step=steps // 15, eval_interval=max(steps // 6, 1))

    def run(name: str, seed: int) -> dict:
        arm = ARMS[name]
        own = dict(attn_type=arm.attn_type, mem_len=arm.mem_len, seed=seed, datadir=str(args.enwik8.resolve()))
        return trained(args.out / f"{name}_{seed}", SHARED | schedule | own, arm.scorings(), threads=1)

    # Small models go faster with a run on each core than with all cores on one run, and the results are the same.
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        pending = {name: [pool.submit(run, name, seed) for seed in range(1, args.seeds + 1)] for name in ARMS}
        results = {name: [future.result() for future in futures] for name, futures in pending.items()}
    finally:
        pool.shutdown(cancel_futures=True)
    print(study_report.claims_table(results), study_report.memory_table(results), sep="\n\n", end="\n\n", flush=True)
    study_report.draw(results, args.out)


def main() -> int:
    args = parse()
    try:
        require("matplotlib", "plot")
        claims(args)
    except TxlError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. Repeat the command to continue.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
