"""What keeps a restart the same command as the first start, though days have passed and files were edited."""

import time
from pathlib import Path

import yaml

from txl.config import Config
from txl.config.files import find_settings, read_settings
from txl.errors import TxlError


class Restart:
    """Make it at the first start. `folder` must be private, as a settings file may hold keys."""

    def __init__(self, config: Config, settings_file: str | None, folder: Path) -> None:
        self._minutes, self._began = config.max_minutes, time.monotonic()
        self._flags = [f"--config={_copy_settings(find_settings(settings_file), folder)}"] if settings_file else []

    def flags(self) -> list[str]:
        """To follow the first start's flags."""
        if self._minutes is None:
            return self._flags
        left = self._minutes - (time.monotonic() - self._began) / 60
        if left <= 0:
            raise TxlError("max_minutes have passed.")
        return [*self._flags, f"--max_minutes={left}"]


def _copy_settings(path: Path, folder: Path) -> Path:
    """A copy of the file and of its bases. It keeps the file's name, which the run folder's default takes."""
    entries = read_settings(path)
    if entries.get("base"):
        entries["base"] = str(_copy_settings(find_settings(entries["base"], beside=path.parent), folder / "base"))
    copy = folder / "file" / path.name
    copy.parent.mkdir(parents=True)
    copy.write_text(yaml.safe_dump(entries, sort_keys=False), encoding="utf-8")
    return copy
