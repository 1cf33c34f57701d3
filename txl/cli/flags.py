"""What every command's parser shares: flag spelling, errors, and settings as flags."""

import argparse
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from txl.config import load_config, stated_settings, testing_span
from txl.config.foreign import EVAL_FLAGS
from txl.config.schema import SETTINGS
from txl.config.setting import Setting
from txl.config.values import nearest_hint, shown
from txl.errors import InputError
from txl.inference.overrides import LENGTHS

PREFIX = "setting:"  # keeps settings apart from a command's own flags in the parsed namespace
PLACEHOLDERS = {bool: "BOOL", int: "N", float: "X", str: "TEXT"}


class Parser(argparse.ArgumentParser):
    """Takes `-` and `_` alike in a flag's name, guesses no abbreviations, and raises InputError."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"allow_abbrev": False, "formatter_class": _Help, **options})
        # Given what was parsed, the further settings that it brings: those of a user's model.
        self.more_settings: Callable[[argparse.Namespace], Iterable[Setting]] = lambda parsed: ()

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        spellings = {flag.replace("-", "_"): flag for flag in self._option_string_actions}
        words = list(args or ())
        end = words.index("--") if "--" in words else len(words)
        for index, word in enumerate(words[:end]):
            flag, equals, value = word.partition("=")
            if flag.startswith("--"):
                words[index] = spellings.get(flag.replace("-", "_"), flag) + equals + value
        return super().parse_known_args(words, namespace)

    def parse_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        parsed, extra = self.parse_known_args(args, namespace)
        if extra and (
            more := [
                found for found in self.more_settings(parsed) if f"--{found.name}" not in self._option_string_actions
            ]
        ):
            _add_flags(self, more)
            parsed, extra = self.parse_known_args(args, namespace)
        for flag in (word.partition("=")[0] for word in extra if word.startswith("-")):
            self.error(f"{flag} is not an option.{nearest_hint(flag, self._option_string_actions)}")
        if extra:
            self.error(f"{extra[0]!r} follows no option. Write `--key value`, and a list as 500,2000.")
        return parsed

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}{'' if message[-1] in '.?' else '.'} See `{self.prog} --help`.")


class _Help(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=32)


def add_settings(parser: argparse._ActionsContainer, names: Iterable[str], *, defaults: bool = False) -> None:
    """Add the named settings as flags of a parser or group. `defaults` shows the schema's defaults in the help."""
    _add_flags(parser, (SETTINGS[name] for name in names), defaults)


def _add_flags(parser: argparse._ActionsContainer, settings: Iterable[Setting], defaults: bool = False) -> None:
    for setting in settings:
        choices = ", ".join(map(str, setting.rule.choices))
        default = f" [{shown(setting.default)}]" if defaults and setting.default not in (None, ()) else ""
        parser.add_argument(
            f"--{setting.name}",
            dest=PREFIX + setting.name,
            default=argparse.SUPPRESS,
            help=setting.rule.help + (f" ({choices})" if choices and setting.kind is str else "") + default,
            **_value_options(setting),
        )


def _value_options(setting: Setting) -> dict[str, Any]:
    placeholder = PLACEHOLDERS[setting.kind]
    if setting.is_list:
        return {"metavar": f"{placeholder},{placeholder}"}
    return {"metavar": placeholder, **({"nargs": "?", "const": True} if setting.kind is bool else {})}


def add_foreign_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Accept other tools' flags, unlisted in the help."""
    for name in names:
        parser.add_argument(
            f"--{name}", dest=PREFIX + name, default=argparse.SUPPRESS, nargs="?", const=True, help=argparse.SUPPRESS
        )


def add_config_flag(parser: argparse._ActionsContainer, help: str) -> None:
    """Add --config, under ModelZoo's name and environment variable too."""
    default = os.environ.get("CONFIG_PATH") or None
    parser.add_argument("--config", "--config_path", default=default, metavar="NAME_OR_FILE", help=help)


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The settings on the command line as they were written, for `load_config`."""
    return {key.removeprefix(PREFIX): value for key, value in vars(args).items() if key.startswith(PREFIX)}


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Only the settings on the command line: under our names, typed, and each within its bounds."""
    return stated_settings(**given_flags(args))


def add_foreign_eval_flags(parser: argparse.ArgumentParser) -> None:
    """Accept the flags of the authors' and ModelZoo's eval.py, but for --work_dir, which is --ckpt_path."""
    add_foreign_flags(parser, EVAL_FLAGS)
    add_config_flag(parser, "take the lengths and batch size that this preset or file tests with")


def given_eval_settings(args: argparse.Namespace) -> dict[str, Any]:
    """`given_settings`, over the lengths and batch size of --config."""
    if not args.config:
        return given_settings(args)
    config = load_config(args.config)
    lengths = {name: getattr(testing_span(config), name) for name in LENGTHS}
    return lengths | {"batch_size": config.test_batch_size or config.eval_batch_size} | given_settings(args)
