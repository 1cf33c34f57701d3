"""The `txl` command: arguments in, messages out. Each command is the module of its name."""
