"""Train a model in the folder --train_url. Repeat the command to resume it.

Later wins: the defaults (in brackets), the preset or file, then flags.
A switch takes --flag, --flag true or --flag false; a list takes --cutoffs 500,2000.

examples:
  txl train
  txl train --config enwik8 --datadir data/enwik8 --train_url runs/enwik8
  txl train --config text --datadir book.txt --max_step 2000
"""

import argparse
from dataclasses import fields

from txl.cli.flags import add_config_flag, add_foreign_flags, add_settings, given_flags
from txl.config import Config, load_config
from txl.config.files import presets
from txl.config.foreign import RENAMED, TRAIN_FLAGS
from txl.config.schema import GROUPS, SETTINGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--config NAME_OR_FILE] [--dry_run] [--KEY VALUE ...]"
    add_config_flag(parser, f"a YAML file, or a preset: {', '.join(presets())}")
    parser.add_argument("--dry_run", action="store_true", help="print the settings and the parameter count, and stop")
    for group in GROUPS:
        add_settings(parser.add_argument_group(group.__doc__), (field.name for field in fields(group)), defaults=True)
    add_foreign_flags(parser, TRAIN_FLAGS)


def resolve(args: argparse.Namespace) -> Config:
    """The command line's settings. One that describes no model, data or schedule means the `tiny` preset."""
    flags = given_flags(args)
    names = (RENAMED.get(flag, flag) for flag in flags)
    describes_nothing = all(name in SETTINGS and SETTINGS[name].rule.free for name in names)
    return load_config(args.config or ("tiny" if describes_nothing else None), **flags)


def run(args: argparse.Namespace) -> int:
    config = resolve(args)
    if args.dry_run:
        from txl.training.plan import dry_run

        print(dry_run(config))
        return 0

    from txl.training.run import train

    return int(train(config).status)
