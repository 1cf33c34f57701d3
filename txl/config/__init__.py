"""Settings: their schema, their checks, and how they are read from files and flags."""

from txl.config.schema import Config
from txl.config.span import Span, testing_span, training_span, validation_span

__all__ = ["Config", "Span", "testing_span", "training_span", "validation_span"]
