"""Train every combination of some settings. All other flags are `txl train`'s.

example:
  txl sweep runs/memory --vary mem_len=0,64 --vary seed=1,2 --config tiny
"""

import argparse
import subprocess
import sys
from itertools import product


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="gets one run folder for each combination")
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="--vary KEY=A,B ..., and `txl train`'s flags")


def run(args: argparse.Namespace) -> int:
    from txl.cli.flags import Parser

    parser = Parser(prog="txl sweep")
    parser.add_argument("--vary", action="append", required=True)
    own, flags = parser.parse_known_args(args.rest)
    axes = [[f"{key}={v}" for v in values.split(",")] for key, _, values in (text.partition("=") for text in own.vary)]
    statuses = []
    for choice in product(*axes):
        words = [*flags, *(f"--{pair}" for pair in choice), f"--train_url={args.folder}/{','.join(choice)}"]
        statuses.append(subprocess.run([sys.executable, "-m", "txl", "train", *words]).returncode)
    return int(any(statuses))
