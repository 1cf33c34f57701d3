"""Settings as runs and checkpoints store them: plain values, with no secrets."""

import re
from collections.abc import Mapping
from typing import Any

from txl.config.own_model import OwnModel
from txl.config.schema import SETTINGS, Config
from txl.config.values import typed
from txl.errors import InputError

# A password may hold "/" or "@", so it runs to the last "@".
USER_INFO = re.compile(r"(?<=://)(?:[^\s/:@]*:\S*|[^\s/]*)@")
QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*[^\s'\".,:;)]")


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    return QUERY.sub(r"\1", USER_INFO.sub("", text))


def config_to_dict(config: Config) -> dict[str, Any]:
    """Every setting, in the schema's order, as JSON and YAML can hold it."""

    def plain(value: Any) -> Any:
        if isinstance(value, str):
            return redact(value)
        return list(value) if isinstance(value, tuple) else value

    values = {name: getattr(config, name) for name in SETTINGS} | dict(config.own.settings)
    return {name: plain(value) for name, value in values.items()}


def config_from_dict(stored: Mapping[str, Any]) -> Config:
    """The inverse of `config_to_dict`. Settings added since the run was stored take their defaults."""
    own = {name: value for name, value in stored.items() if name not in SETTINGS}
    if own and not stored.get("model"):
        raise InputError(f"The stored settings have {', '.join(own)}, which this txl does not know. Upgrade txl.")
    ours = {name: typed(SETTINGS[name], value) for name, value in stored.items() if name in SETTINGS}
    return Config(**ours, own=OwnModel({name: tuple(v) if isinstance(v, list) else v for name, v in own.items()}))
