"""`python eval.py ...` is `txl eval ...`, and needs no installation."""

import sys

if __name__ == "__main__":
    # Checked here because an older Python cannot even parse the package.
    if sys.version_info[:2] not in ((3, 10), (3, 11), (3, 12)):
        sys.stderr.write("error: txl needs Python 3.10, 3.11 or 3.12, and this is " + sys.version.split()[0] + ".\n")
        sys.exit(2)
    try:
        from txl.cli.main import main
    except ModuleNotFoundError as error:
        sys.exit("error: " + str(error) + ". Run: bash scripts/setup.sh && source .venv/bin/activate")

    sys.exit(main(["eval"] + sys.argv[1:]))  # noqa: RUF005 (Python 2 must reach the message above)
