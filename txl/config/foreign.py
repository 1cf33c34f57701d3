"""The keys and flags of ModelZoo's port and of the authors' code, in our terms."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from txl.config.schema import SETTINGS
from txl.config.values import BOOLEANS, typed
from txl.errors import InputError

logger = logging.getLogger(__name__)

RENAMED = {"data": "datadir", "work_dir": "train_url", "device": "device_target", "enable_profiling": "profile"}
NEGATED = {"not_tied": "tie_weight"}

# Keys with no meaning here, by the reason that the notice gives.
IGNORED_BECAUSE = {
    "a loss is reported as measured, with nothing subtracted": ("pos_loss",),
    "device_target chooses the device": ("cuda",),
    "`txl launch` starts several cards, and shares the batch evenly": ("multi_gpu", "gpu0_bsz"),
    "train_url holds all of a run's output": ("checkpoint_url", "output_path", "debug"),
    "a remote data_url or train_url needs no switch": ("enable_modelarts", "data_path"),
    "`txl eval` takes --ckpt_path, and training takes --pretrained": ("ckpt_path",),
    "`txl eval` writes no log": ("no_log",),
    "these serve ModelZoo's conversion and export scripts": ("result_path", "result_dir", "output_file", "pt_path"),
    "the authors' code ignores these too": ("emb_init", "emb_init_range", "clip_nonemb", "finetune_v2", "finetune_v3"),
}
IGNORED = {key: reason for reason, keys in IGNORED_BECAUSE.items() for key in keys}

# Flags of the other tools' train.py and eval.py. The rest of their flags are our settings' names.
TRAIN_FLAGS = (*RENAMED, *NEGATED, *(key for key in IGNORED if key != "no_log"))
EVAL_FLAGS = ("data", "device", "cuda", "no_log")

MODELZOO_MARKS = {"pos_loss", "enable_modelarts", "checkpoint_url"}


def translate(given: Mapping[str, Any], ignored: dict[str, str], *, is_file: bool = False) -> dict[str, Any]:
    """`given` under our names. Keys with no meaning here move to `ignored`, each with its reason."""
    entries = [(str(key).strip().replace("-", "_"), value) for key, value in given.items()]
    reasons = IGNORED | (_modelzoo_leftovers(dict(entries)) if is_file else {})
    ours: dict[str, Any] = {}
    for key, value in entries:
        if key in reasons:
            ignored[key] = reasons[key]
            continue
        name = RENAMED.get(key) or NEGATED.get(key) or key
        if name in ours:
            raise InputError(f"{name} is given twice, under two names. Keep one.")
        ours[name] = not typed(SETTINGS[name], value) if key in NEGATED else value
    if str(ours.get("d_embed")).strip() == "-1":
        ours["d_embed"] = None
    # 1 is the authors' default, which their dynamic scale overrides.
    if str(ours.get("static_loss_scale")) in ("1", "1.0") and BOOLEANS.get(str(ours.get("dynamic_loss_scale")).lower()):
        del ours["static_loss_scale"]
    return ours


def _modelzoo_leftovers(entries: Mapping[str, Any]) -> dict[str, str]:
    """Values in ModelZoo's files that its own training never reads, and that would break a run here."""
    if not MODELZOO_MARKS & entries.keys():
        return {}
    reasons = dict.fromkeys(("device", "device_id"), "ModelZoo's training does not read these from its file either")
    if not os.path.exists(os.path.expanduser(str(entries.get("datadir")))):
        reasons["datadir"] = "the file's path does not exist here"
    return reasons


def report_ignored(ignored: Mapping[str, str]) -> None:
    """One notice for all the keys that had no effect."""
    by_reason: dict[str, list[str]] = {}
    for key, reason in ignored.items():
        by_reason.setdefault(reason, []).append(key)
    if by_reason:
        parts = (f"{', '.join(keys)} ({reason})" for reason, keys in by_reason.items())
        logger.warning("Settings of other tools are ignored: %s.", "; ".join(parts))
