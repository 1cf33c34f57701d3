"""Score a checkpoint on a corpus. The model, vocabulary, corpus and lengths are the checkpoint's; flags replace them."""

import argparse

from txl.cli.flags import add_foreign_eval_flags, add_settings, given_eval_settings
from txl.cli.using import add_checkpoint_flag, add_device_flags, print_json
from txl.inference.overrides import CORPUS, LENGTHS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_flag(parser)
    parser.add_argument("--split", choices=("test", "valid", "all"), default="test", help="[test]")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each score")
    add_foreign_eval_flags(parser)
    add_settings(parser.add_argument_group("Corpus"), CORPUS)
    add_settings(parser.add_argument_group("Lengths"), (*LENGTHS, "batch_size", "max_eval_steps"))
    add_device_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings = given_eval_settings(args)
    max_eval_steps = settings.pop("max_eval_steps", -1)

    from txl.api import load

    model = load(args.ckpt_path, **settings)
    for split in ("valid", "test") if args.split == "all" else (args.split,):
        result = model.evaluate(split, max_eval_steps=max_eval_steps)
        if model.runtime.ranks.rank == 0:
            print_json(result.to_dict()) if args.json else print(f"| {result.result()} | {result.conditions()}")
    return 0
