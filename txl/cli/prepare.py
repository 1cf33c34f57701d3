"""Download a corpus if it is missing, encode it into the cache, and show what was read.

Training does the same by itself. Run this first where the job will have no network.

examples:
  txl prepare --dataset enwik8 --datadir data/enwik8
  txl prepare --dataset text --datadir book.txt --tokenizer sentencepiece --vocab_size 8000
  txl prepare --dataset text --datadir corpus --train_files 'en/part-*' --test_files en/final.jsonl
"""

import argparse
import json
import logging
from dataclasses import fields

from txl.cli.flags import add_config_flag, add_foreign_flags, add_settings, given_flags
from txl.config import load_config
from txl.config.groups.data import DataSettings

logger = logging.getLogger(__name__)

MOST_NAMES = 1000  # in a line of the summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser, "take the data settings from this preset or YAML file")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_settings(parser.add_argument_group("Data"), (field.name for field in fields(DataSettings)), defaults=True)
    add_foreign_flags(parser, ["data"])


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config, **given_flags(args))

    from txl.data import open_corpus
    from txl.storage import stage_data

    corpus = open_corpus(stage_data(config), download=True)
    n_token = len(corpus.vocabulary)
    tokens = {split: len(corpus.split(split)) for split in ("train", "valid", "test")}
    summary = corpus.summary(most=MOST_NAMES)
    if args.json:
        logger.info("%s", summary)
        print(json.dumps({"n_token": n_token, "tokens": tokens}))
    else:
        sizes = ", ".join(f"{split} {count:,}" for split, count in tokens.items())
        print(f"{config.dataset}: {n_token:,} symbols; tokens: {sizes}\n{summary}")
    return 0
