"""Pictures of runs' metrics, and of any other few lines."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from txl.config import redact
from txl.disk import building
from txl.errors import InputError
from txl.extras import require
from txl.storage.locate import read_metrics
from txl.storage.metrics import Row

_FORMATS = (".png", ".svg", ".pdf")
_PANELS = {"train": "training", "valid": "validation"}
_LABELS = {"loss": "loss (nats per token)", "bpc": "bits per character", "ppl": "perplexity"}


def check_target(path: str | Path) -> Path:
    """Refuse now, before slow work, a picture that could not be made."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise InputError(f"Cannot draw to {path}. Give a file's name that ends in {', '.join(_FORMATS)}.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot draw to {path}: the folder {path.parent} does not exist.")
    require("matplotlib", "plot")
    return path


def plot_lines(
    path: str | Path,
    lines: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    *,
    x_label: str,
    y_label: str,
    log_x: bool = False,
) -> None:
    """Draw each label's (xs, ys), such as a score against the length of the context."""
    with _panels(path, 1) as (axes,):
        handles = [axes.plot(xs, ys, marker="o")[0] for xs, ys in lines.values()]
        ticks = sorted({x for xs, _ in lines.values() for x in xs})
        if log_x:  # symlog, as a context of 0 is a fair point
            axes.set_xscale("symlog", base=2, linthresh=min((x for x in ticks if x > 0), default=1))
        if log_x or len(ticks) <= 12:
            axes.set_xticks(ticks, [f"{x:g}" for x in ticks])
        axes.set(xlabel=x_label, ylabel=_LABELS.get(y_label, y_label))
        axes.legend(handles, map(_literal, lines))


def plot_runs(path: str | Path, places: Sequence[str], column: str | None = None) -> None:
    """Draw a column of the runs' metrics against the step: by default bpc or ppl if all have it, else the loss."""
    check_target(path)
    runs = {redact(place).rstrip("/"): read_metrics(place) for place in places}
    for name, rows in runs.items():
        if not any(row["event"] in _PANELS for row in rows):
            raise InputError(f"The run {name} has no metrics yet. Let it train until it logs some.")
    curves = [row for rows in runs.values() for row in rows if row["event"] in _PANELS]
    column = column or next((unit for unit in ("bpc", "ppl") if all(unit in row for row in curves)), "loss")
    for name, rows in runs.items():
        if not any(_points(rows, event, column)[0] for event in _PANELS):
            known = sorted({key for row in rows for key in row if _is_number(row[key])} - {"step"})
            raise InputError(f"The run {name} has no curve of {column}. Choose one of: {', '.join(known)}.")

    events = [event for event in _PANELS if _points(curves, event, column)[0]]
    with _panels(path, len(events)) as panels:
        handles, labels = [], []
        for index, (name, rows) in enumerate(runs.items()):
            style = {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
            for event, axes in zip(events, panels, strict=True):
                steps, values = _points(rows, event, column)
                (line,) = axes.plot(steps, values, marker="." if len(steps) < 60 else "", **style)
            tests = _points(rows, "test", column)[1]
            handles.append(line)
            labels.append(_literal(name) + (f" (test {tests[-1]:.4g})" if tests else ""))
        for event, axes in zip(events, panels, strict=True):
            axes.set(title=_PANELS[event], xlabel="step", yscale="log" if column == "ppl" else "linear")
        panels[0].set_ylabel(_LABELS.get(column, column))
        panels[-1].legend(handles, labels)


def _points(rows: Sequence[Row], event: str, column: str) -> tuple[list[int], list[float]]:
    chosen = [row for row in rows if row["event"] == event and _is_number(row.get(column))]
    return [row["step"] for row in chosen], [row[column] for row in chosen]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _literal(label: str) -> str:
    return label.replace("$", r"\$")  # or matplotlib reads it as mathematics


@contextmanager
def _panels(path: str | Path, count: int) -> Iterator[Sequence[Any]]:
    """Panels side by side, saved when the block ends. It avoids pyplot, so it needs no display and keeps no state."""
    path = check_target(path)
    figure = require("matplotlib.figure", "plot").Figure(figsize=(2 + 4.5 * count, 4.2), layout="constrained")
    panels = figure.subplots(1, count, sharex=True, sharey=True, squeeze=False)[0]
    for axes in panels:
        axes.grid(which="both", alpha=0.3)
    yield panels
    with building(path) as partial:
        figure.savefig(partial, format=path.suffix.lower().lstrip("."), dpi=130)
