import random
import runpy
import shutil

import pytest

from tests.conftest import ROOT


@pytest.fixture
def benchmark():
    return runpy.run_path(str(ROOT / "benchmarks/compressors.py"))


@pytest.mark.parametrize("program", ["zpaq", "7zz"])
def test_a_program_finds_little_new_in_a_text_that_it_has_read(benchmark, program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    (compress,) = (compress for name, compress in benchmark["compressors"]().items() if program in name)
    text = bytes(random.Random(0).choices(b"abcdefghijklmnop", k=8000))  # four bits a letter
    assert len(text) / 2 < len(compress(text)) < len(compress(text + text)) < 1.6 * len(compress(text))


def test_an_absent_program_is_left_out_with_a_notice(benchmark, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert list(benchmark["compressors"]()) == ["`xz -9`", "`bzip2 -9`"]
    assert "zpaq is not installed" in capsys.readouterr().err
