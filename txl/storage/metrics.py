"""A run's metrics.jsonl: one JSON object a line, and one row for each event and step."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from txl.disk import to_json, write_file, writing
from txl.errors import InputError

METRICS = "metrics.jsonl"

Row = dict[str, Any]


def key(row: Mapping[str, Any]) -> tuple[str, int]:
    return row["event"], row["step"]


def read_rows(path: Path) -> list[Row]:
    try:
        return parse_rows(path.read_bytes())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from error


def parse_rows(content: bytes) -> list[Row]:
    """The rows in order. A torn line is skipped, and a later row replaces one of the same event and step."""
    rows = {}
    for line in content.splitlines():
        try:
            row = json.loads(line)
            if isinstance(row["step"], int):
                rows[key(row)] = row
        except (ValueError, KeyError, TypeError):
            continue
    return list(rows.values())


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_file(path, "".join(to_json(row) + "\n" for row in rows))


def append_row(path: Path, row: Mapping[str, Any]) -> None:
    with writing(path), path.open("a") as file:
        file.write(to_json(row) + "\n")
