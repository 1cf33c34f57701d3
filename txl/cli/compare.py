"""Show runs' test losses.

example:
  txl compare runs/a runs/b
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a run's folder")


def run(args: argparse.Namespace) -> int:
    from txl.storage import read_metrics

    for path in args.paths:
        print(path, *(row["loss"] for row in read_metrics(path) if row["event"] == "test"))
    return 0
