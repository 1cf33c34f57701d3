import subprocess
import sys
from pathlib import Path

from txl.config.schema import SETTINGS

COLLECT = """
import pytest

class Marks:
    def pytest_collection_finish(self, session):
        marks = [mark for item in session.items for mark in item.iter_markers("setting")]
        print("settings:", *{name for mark in marks for name in mark.args})

raise SystemExit(pytest.main(["--collect-only", "-qq", "-m", "setting", "-p", "no:cacheprovider"], plugins=[Marks()]))
"""


def test_every_setting_has_a_test_of_its_effect():
    """Mark such a test with `@pytest.mark.setting("name")`."""
    root = Path(__file__).parent.parent
    output = subprocess.run(
        [sys.executable, "-c", COLLECT], cwd=root, capture_output=True, text=True, check=True
    ).stdout
    (line,) = [line for line in output.splitlines() if line.startswith("settings:")]

    assert set(line.split()[1:]) == set(SETTINGS)
