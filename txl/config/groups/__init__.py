"""The settings, by concern. Each file declares its own, the conditions under which they act, and their checks."""
