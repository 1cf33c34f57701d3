"""What each part of the modern recipe earns, in equal time. It prints Markdown, and continues when repeated.

Each variant's speed is measured first, on an idle machine. It then gets the steps that fit half of `tiny`'s time.
The two candidates have no kernels, so they get `tiny_modern`'s steps, as if they cost nothing.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runs import closing, spread, table, tokens_per_second, trained

from txl.errors import TxlError

CANDIDATES = Path(__file__).resolve().with_name("candidates.py")
MODERN = {"config": "tiny_modern"}
VARIANTS = {
    "`tiny`": {"config": "tiny"},
    "`tiny_modern`": MODERN,
    "without n-grams": MODERN | {"ngrams": "none"},
    "with the paper's block": MODERN | {"block": "paper"},
    "with AdamW": MODERN | {"optim": "adamw", "lr": 0.003},
    "with a short convolution": MODERN | {"model": f"{CANDIDATES}:ConvolvedLM"},
    "with a value residual": MODERN | {"model": f"{CANDIDATES}:ValueResidualLM"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--enwik8", type=Path, required=True, help="enwik8, or its first few megabytes")
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"), help="for runs and scores [runs/ablation]")
    parser.add_argument("--seeds", type=int, default=2, help="runs of each variant [2]")
    parser.add_argument("--steps", type=int, default=500, help="of `tiny`, whose time the others get [500]")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    corpus = {"dataset": "enwik8", "datadir": str(args.enwik8.resolve()), "eval_interval": 10**6}
    variants = [own | corpus for own in VARIANTS.values()]
    speeds = [
        tokens_per_second(args.out / f"speed_{n}", own, 80) for n, own in enumerate(variants) if "model" not in own
    ]
    speeds += [speeds[1]] * (len(variants) - len(speeds))
    steps = [round(args.steps * speed / speeds[0]) for speed in speeds]

    def run(n: int, seed: int) -> dict:
        return trained(args.out / f"{n}_{seed}", variants[n] | {"seed": seed, "max_step": steps[n]}, {}, threads=1)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        by_seed = [[pool.submit(run, n, seed) for n in range(len(variants))] for seed in range(1, args.seeds + 1)]
    rows = []
    for label, count, futures in zip(VARIANTS, steps, zip(*by_seed, strict=True), strict=True):
        results = [future.result() for future in futures]
        scores = [spread([closing(result, event)["bpc"] for result in results]) for event in ("valid", "test")]
        rows.append((label, f"{results[0]['parameters']:,}", count, *scores))
    print(table(("variant", "parameters", "steps", "validation bpc", "test bpc"), rows))


if __name__ == "__main__":
    try:
        main()
    except TxlError as error:
        sys.exit(f"error: {error}")
