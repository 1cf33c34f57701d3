import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.parametrize(
    ("way", "least"),
    [
        ("kill at every operation", 50),
        ("kill at random", 50),
        ("fill the disk at every operation", 50),
        ("limit file size", 5),
    ],
)
def test_nothing_is_lost_inside_a_save_a_replacement_or_a_prune(tmp_path, way, least):
    command = [sys.executable, "-m", "tests.storage.crashes", way, str(tmp_path)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    print(f"{way}: {int(result.stdout)} landed inside a save")
    assert int(result.stdout) >= least
