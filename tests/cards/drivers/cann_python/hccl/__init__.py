"""MindSpore's `init()` asks only for the version."""
