"""`python -m txl` is `txl`."""

from txl.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
