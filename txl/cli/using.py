"""What the commands that use a trained model share."""

import argparse
import json
import math
from collections.abc import Mapping
from typing import Any

from txl.cli.flags import add_foreign_flags, add_settings
from txl.inference.overrides import DEVICE


def add_checkpoint_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ckpt_path",
        "--work_dir",
        required=True,
        metavar="PATH",
        help="a run folder (its best checkpoint), a checkpoint folder, their URL, or another tool's model",
    )
    add_settings(parser, ["model"])


def add_vocabulary_flags(parser: argparse.ArgumentParser) -> None:
    add_settings(parser.add_argument_group("The corpus of a foreign model with no vocabulary"), ["dataset", "datadir"])
    add_foreign_flags(parser, ["data"])


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    add_settings(parser.add_argument_group("Device; of the checkpoint's, only fp16 is kept"), DEVICE)


def print_json(facts: Mapping[str, Any]) -> None:
    """One object on one line. JSON has no NaN or infinity, so they become null."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps({name: plain(value) for name, value in facts.items()}, allow_nan=False), flush=True)
