"""Give the loss of each line of a file: the mean in nats, the number of tokens, and the text.

Each line is read alone, from empty memory, as if after a line end. Its own end is scored too.
A file named *.jsonl is read as JSON Lines, with one result for each record.
The table escapes control codes, quotation marks and spreadsheet formulas. --json has the exact text.

examples:
  txl score --ckpt_path runs/tiny sentences.txt
  echo "import os" | txl score --ckpt_path runs/tiny - --json --per_token
"""

import argparse

from txl.cli.flags import add_settings, given_settings
from txl.cli.using import add_checkpoint_flag, add_device_flags, add_vocabulary_flags, print_json
from txl.errors import InputError
from txl.inference.overrides import LENGTHS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --ckpt_path PATH FILE [--json] [options]"
    parser.add_argument("file", metavar="FILE", help="the text; - is stdin")
    add_checkpoint_flag(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each line")
    parser.add_argument("--context", action="store_true", help="read each line after those before it")
    parser.add_argument("--per_token", action="store_true", help="give each token's loss too")
    parser.add_argument("--encoding", metavar="NAME", help="the file's encoding [UTF-8, or what a BOM says]")
    parser.add_argument("--text_key", metavar="NAME", help="read JSON Lines, with the text in this field [text]")
    add_settings(parser.add_argument_group("Lengths; unset: those of `txl eval`"), (*LENGTHS, "batch_size"))
    add_vocabulary_flags(parser)
    add_device_flags(parser)


def run(args: argparse.Namespace) -> int:
    from txl.inference.texts import read_lines
    from txl.storage.cells import cell

    settings = given_settings(args)
    if args.context and settings.get("batch_size", 1) != 1:
        raise InputError("--context reads the lines as one stream, so batch_size has no effect. Leave it out.")
    if not (lines := read_lines(args.file, args.encoding, args.text_key)):
        raise InputError(f"{'stdin' if args.file == '-' else args.file} is empty. Give it one text on each line.")

    from txl.api import load

    model = load(args.ckpt_path, **settings)
    for score in model.iter_scores(lines, context=args.context):
        symbols = [model.vocabulary.symbol(id_) for id_ in score.ids] if args.per_token else []
        if args.json:
            facts = {name: getattr(score, name) for name in ("text", "tokens", "loss", "total", "unknown")}
            print_json(facts | {"symbols": symbols, "losses": score.losses.tolist()} if args.per_token else facts)
            continue
        print(f"{score.loss:.5f}", score.tokens, cell(score.text), sep="\t", flush=True)
        for symbol, loss in zip(symbols, score.losses, strict=False):
            print(f"\t{loss:.5f}\t{cell(symbol)}")
    return 0
