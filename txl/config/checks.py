"""Combinations of settings that have no meaning, refused before any work."""

from __future__ import annotations

from typing import TYPE_CHECKING

from txl.config.span import training_span, validation_span

if TYPE_CHECKING:
    from txl.config.schema import Config


def check_combinations(config: Config) -> None:
    training_span(config)
    validation_span(config)
