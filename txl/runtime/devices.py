"""Which device to run on, and why a card cannot be used."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from txl.errors import InputError


@dataclass(frozen=True)
class CardKind:
    device_files: str  # under /dev, one for each card that the driver shows
    visible_variable: str
    remedy: str


CARDS = {
    "Ascend": CardKind(
        "davinci[0-9]*",
        "ASCEND_RT_VISIBLE_DEVICES",
        "Install CANN and source its set_env.sh (usually in /usr/local/Ascend/ascend-toolkit)",
    ),
    "GPU": CardKind(
        "nvidia[0-9]*",
        "CUDA_VISIBLE_DEVICES",
        "MindSpore needs CUDA 11.6 (or 11.1) and cuDNN 8 on LD_LIBRARY_PATH; CUDA 12 will not do",
    ),
}


def card_present(device: str) -> bool:
    """Whether the driver shows a card that the user has not hidden, whatever MindSpore makes of it."""
    kind = CARDS[device]
    hidden = os.environ.get(kind.visible_variable) in ("", "-1")
    return not hidden and any(Path("/dev").glob(kind.device_files))


def why_not_loaded(device: str) -> str:
    """Why the device's plugin did not load: at best, every library that it lacks."""
    from txl.runtime import compat

    plugin = compat.plugin_file(device)
    if plugin is None:
        return "this build of MindSpore has none"
    linked = subprocess.run(["ldd", plugin], capture_output=True, text=True).stdout if shutil.which("ldd") else ""
    missing = sorted({name for name in re.findall(r"(\S+) => not found", linked) if "mindspore" not in name})
    if missing:
        return "not found: " + ", ".join(missing[:10]) + (", ..." if missing[10:] else "")
    return compat.plugin_error(device) or "MindSpore gives no reason; GLOG_v=1 shows its search"


def count_cards(device: str) -> int:
    """The number of usable cards, at least one; or an InputError that says what is missing."""
    from txl.runtime import compat

    kind = CARDS[device]
    if compat.plugin_loaded(device):
        try:
            if count := compat.card_count(device):
                return count
            cause = "it counts no card"
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[0]
        problem = f"MindSpore's {device} plugin loaded, but {cause}. Check the driver and {kind.visible_variable}"
    else:
        card = "There is a card, but" if card_present(device) else f"No {device} card is visible, and"
        problem = f"{card} MindSpore's {device} plugin did not load ({why_not_loaded(device)}). {kind.remedy}"
    raise InputError(f"{problem}. To run without a card, pass --device_target CPU.")


def choose_device(target: str) -> tuple[str, int]:
    """The device for a `device_target`, and its card count. `auto` never passes over a card that failed to load."""
    if target != "auto":
        return target, 0 if target == "CPU" else count_cards(target)
    from txl.runtime import compat

    failures = []
    for device in CARDS:
        if compat.plugin_loaded(device) or card_present(device):
            try:
                return device, count_cards(device)
            except InputError as failure:
                failures += [failure] if card_present(device) else []
    if failures:
        raise failures[0]
    return "CPU", 0
