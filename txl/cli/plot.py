"""Draw the training and validation curves of one or more runs, finished or not.

examples:
  txl plot runs/a runs/b
  txl plot runs/a --column grad_norm --output norm.png
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder or URL")
    parser.add_argument("--output", "-o", default="curves.png", metavar="FILE", help=".png, .svg or .pdf [curves.png]")
    parser.add_argument("--column", metavar="NAME", help="what to draw, such as lr; unset: bpc, ppl or else loss")


def run(args: argparse.Namespace) -> int:
    from txl.storage.plot import plot_runs

    plot_runs(args.output, args.runs, args.column)
    print(f"Wrote {args.output}")
    return 0
