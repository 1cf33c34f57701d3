"""Test the paper's claims on a small enwik8 model, and set our best half hour beside xz and bzip2.

Prints Markdown, and draws into --out. Repeat the command to continue it. See docs/evidence.md.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import study_report
from compressors import compressed_bpc
from sides import txl, txl_environment
from study_plan import ARMS, SHARED, STEPS

from txl.disk import write_file
from txl.errors import TxlError
from txl.extras import require
from txl.storage import read_metrics

PARTS = ("claims", "best")
PRESET = "enwik8_30min"
DYNAMIC_RATES = "3e-4,1e-3,3e-3"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)}; default: both")
    parser.add_argument("--enwik8", type=Path, required=True, help="enwik8, or its first few megabytes")
    parser.add_argument("--out", type=Path, default=Path("runs/study"), help="for runs, scores and plots [runs/study]")
    parser.add_argument("--seeds", type=int, default=2, help="runs of each model in the claims [2]")
    parser.add_argument("--steps", type=int, help=f"of every run [{STEPS}, and the preset's]")
    args = parser.parse_args()
    args.parts = args.parts or PARTS
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"{unknown.pop()} is none of: {', '.join(PARTS)}")
    if not args.enwik8.exists():
        parser.error(f"{args.enwik8} does not exist. `txl prepare --dataset enwik8` downloads it to data/enwik8")
    if args.seeds < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--seeds and --steps must be at least 1")
    return args


def call(command: str, settings: dict[str, Any], *switches: str, threads: int | None = None) -> str:
    limits = dict.fromkeys(("TXL_THREADS", "OMP_NUM_THREADS"), str(threads)) if threads else {}
    words = [*txl(command, settings), *switches]
    done = subprocess.run(words, env=txl_environment() | limits, capture_output=True, text=True)
    if done.returncode != 0:
        raise TxlError(f"txl {' '.join(words[3:])}\nended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def trained(folder: Path, settings: dict[str, Any], scorings: dict[str, dict[str, Any]], threads: int | None) -> dict:
    """Train or resume one run, and score it. Scores are kept beside it, with the settings that gave them."""
    stored, asked = folder.with_suffix(".json"), {"settings": settings, "scorings": scorings}
    result = json.loads(stored.read_text()) if stored.exists() and folder.exists() else None
    if result and result["asked"] == asked:
        return result
    print(f"Training and scoring {folder}\n", end="", file=sys.stderr)  # one write, as threads share the stream
    if not result or result["asked"]["settings"] != settings:
        resumed, began = folder.exists(), time.monotonic()
        call("train", settings | {"train_url": folder}, threads=threads)
        result = {"minutes": {"train": None if resumed else (time.monotonic() - began) / 60}}
    result |= {"asked": asked, "scores": {}, "metrics": read_metrics(folder)}
    for name, flags in scorings.items():
        began = time.monotonic()
        lines = call("eval", flags | {"ckpt_path": folder}, "--json", threads=threads).splitlines()
        result["scores"][name] = [json.loads(line) for line in lines]
        result["minutes"][name] = (time.monotonic() - began) / 60
    write_file(stored, json.dumps(result))
    return result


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


def best(args: argparse.Namespace) -> None:
    settings = {"config": PRESET, "datadir": str(args.enwik8.resolve())}
    settings |= {"max_step": args.steps} if args.steps else {}
    result = trained(args.out / PRESET, settings, {"plain": {}, "dynamic": {"dynamic_lr": DYNAMIC_RATES}}, threads=None)
    print(study_report.best_table(result, compressed_bpc(args.enwik8)))


def main() -> int:
    args = parse()
    try:
        if "claims" in args.parts:
            require("matplotlib", "plot")
            claims(args)
        if "best" in args.parts:
            best(args)
    except TxlError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. Repeat the command to continue.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
