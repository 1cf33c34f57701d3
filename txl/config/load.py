"""From presets, files, mappings and overrides to one checked Config. Later layers win."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from txl.config.checks import idle_settings
from txl.config.files import find_settings, read_settings
from txl.config.foreign import report_ignored, translate
from txl.config.schema import SETTINGS, Config
from txl.config.values import nearest_hint, typed
from txl.errors import InputError

MOST_BASES = 20

Layer = dict[str, Any]
Source = Config | Mapping[str, Any] | str | Path | None


def load_config(source: Source = None, **overrides: Any) -> Config:
    """The defaults, then `source` (a preset's name, a YAML file, a mapping or a Config), then `overrides`."""
    ignored: dict[str, str] = {}
    values = {name: setting.default for name, setting in SETTINGS.items()}
    if isinstance(source, str | Path):
        values["train_url"] = f"runs/{find_settings(os.fspath(source)).stem}"
    for layer in (*_layers(source, ignored), _typed_layer(translate(overrides, ignored))):
        values = _apply(values, layer)
    config = Config(**values)
    report_ignored(ignored)
    return config


def stated_settings(source: Source = None, **overrides: Any) -> Layer:
    """Only the settings that `load_config`'s arguments state: typed, but with no defaults and not checked together."""
    ignored: dict[str, str] = {}
    layers = (*_layers(source, ignored), _typed_layer(translate(overrides, ignored)))
    report_ignored(ignored)
    return {name: value for layer in layers for name, value in layer.items()}


def _typed_layer(given: Mapping[str, Any]) -> Layer:
    """Each value in its setting's type, and within its bounds."""
    layer = {}
    for name, value in given.items():
        if name not in SETTINGS:
            raise InputError(f"{name[:80]!r} is not a setting.{_hint(name)}")
        layer[name] = typed(SETTINGS[name], value)
        SETTINGS[name].check(layer[name])
    return layer


def _hint(name: str) -> str:
    if name == "n_token":
        return " It always comes from the corpus: leave it out."
    return nearest_hint(name, SETTINGS) or " `txl train --help` lists them."


def _layers(source: object, ignored: dict[str, str]) -> list[Layer]:
    if source is None:
        return []
    if isinstance(source, Config):
        return [{name: getattr(source, name) for name in SETTINGS}]
    if isinstance(source, Mapping):
        given = translate(source, ignored)
        return [*_layers(given.pop("base", None), ignored), _typed_layer(given)]
    if isinstance(source, str | Path):
        return _file_layers(find_settings(os.fspath(source)), ignored, ())
    raise InputError(f"Settings come from a preset's name, a path, a mapping or a Config, not {type(source).__name__}.")


def _file_layers(path: Path, ignored: dict[str, str], children: tuple[Path, ...]) -> list[Layer]:
    if path.resolve() in children:
        raise InputError(f"{path} is its own base, directly or through other files. Remove one `base` line.")
    if len(children) > MOST_BASES:
        raise InputError(f"{path} ends a chain of over {MOST_BASES} `base` files. Merge some.")
    entries = read_settings(path)
    try:
        given = translate(entries, ignored, is_file=True)
        base = given.pop("base", None)
        if base == "" or isinstance(base, list):
            raise InputError("base must name one preset or file.")
        layer = _typed_layer(given)
        base_path = find_settings(base, beside=path.parent) if base else None
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return [*_file_layers(base_path, ignored, (*children, path.resolve())), layer] if base_path else [layer]


def _apply(values: Layer, layer: Layer) -> Layer:
    """`layer` over `values`. What it leaves without effect, such as a preset's `mom` under a new `optim`, is reset."""
    merged = values | layer
    if layer.get("cutoffs") and "adaptive" not in layer:
        merged["adaptive"] = True
    stale = idle_settings(SimpleNamespace(**merged)).keys() - idle_settings(SimpleNamespace(**values)).keys()
    if "test_mem_len" in stale:
        stale |= {"test_tgt_len", "test_clamp_len"}  # they were chosen for a model with memory
    reclustered = (merged["adaptive"], merged["cutoffs"]) != (values["adaptive"], values["cutoffs"])
    if reclustered and not (merged["cutoffs"] and len(merged["tie_projs"]) == len(merged["cutoffs"]) + 1):
        stale.add("tie_projs")
    return merged | {name: SETTINGS[name].default for name in stale - layer.keys()}
