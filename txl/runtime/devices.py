"""Which device to run on, and why a card cannot be used."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from txl.errors import InputError


@dataclass(frozen=True)
class CardKind:
    device_files: str  # under /dev, one for each card that the driver shows
    visible_variable: str
    plugin: str  # part of the plugin's file name
    remedy: str


CARDS = {
    "Ascend": CardKind(
        "davinci[0-9]*",
        "ASCEND_RT_VISIBLE_DEVICES",
        "ascend",
        "Install CANN and source its set_env.sh (usually in /usr/local/Ascend/ascend-toolkit)",
    ),
    "GPU": CardKind(
        "nvidia[0-9]*",
        "CUDA_VISIBLE_DEVICES",
        "gpu",
        "MindSpore needs CUDA 11.6 (or 11.1) and cuDNN 8 on LD_LIBRARY_PATH; CUDA 12 will not do",
    ),
}


def card_present(device: str) -> bool:
    """Whether the driver shows a card that the user has not hidden, whatever MindSpore makes of it."""
    kind = CARDS[device]
    hidden = os.environ.get(kind.visible_variable) in ("", "-1")
    return not hidden and any(Path("/dev").glob(kind.device_files))


def missing_libraries(device: str) -> list[str]:
    """The libraries for want of which the device's plugin did not load."""
    from txl.runtime import compat

    lines = [line for line in compat.plugin_error().splitlines() if CARDS[device].plugin in line.lower()]
    return sorted({name for line in lines for name in re.findall(r"(\S+): cannot open shared object", line)})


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
        missing = missing_libraries(device)
        cause = f"{', '.join(missing)} not found" if missing else compat.plugin_error().strip() or "this build has none"
        card = f"There is a card, but MindSpore's {device} plugin" if card_present(device) else ""
        subject = card or f"No {device} card is visible, and MindSpore's plugin"
        problem = f"{subject} did not load ({cause}). {kind.remedy}"
    raise InputError(f"{problem}. To run without a card, pass --device_target CPU.")


def choose_device(target: str) -> tuple[str, int]:
    """The device for a `device_target`, and its card count. `auto` never passes over a card that failed to load."""
    if target != "auto":
        return target, 0 if target == "CPU" else count_cards(target)
    failures = []
    for device in CARDS:
        try:
            return device, count_cards(device)
        except InputError as failure:
            if card_present(device):
                failures.append(failure)
    if failures:
        raise failures[0]
    return "CPU", 0
