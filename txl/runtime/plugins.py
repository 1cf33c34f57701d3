"""The files of MindSpore's plugins for cards, examined without importing MindSpore."""

import re
import shutil
import subprocess
from importlib import util
from pathlib import Path


def plugin_file(device: str) -> Path | None:
    """The newest of this build's plugins for the device."""
    package = util.find_spec("mindspore")
    if package is None or package.origin is None:
        return None
    return max(Path(package.origin).parent.glob(f"lib/plugin/libmindspore_{device.lower()}.so*"), default=None)


def missing_libraries(device: str) -> list[str]:
    """The vendor's libraries that the device's plugin links, and that the loader cannot find."""
    plugin = plugin_file(device)
    if plugin is None or not shutil.which("ldd"):
        return []
    linked = subprocess.run(["ldd", plugin], capture_output=True, text=True).stdout
    return sorted({name for name in re.findall(r"(\S+) => not found", linked) if "mindspore" not in name})
