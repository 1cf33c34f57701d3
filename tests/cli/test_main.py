import errno
import json
import logging
import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from txl.cli import prepare, train
from txl.cli.main import COMMANDS, main
from txl.errors import InputError, TxlError


def python(*args, **options):
    options = {"stdout": subprocess.PIPE, "cwd": ROOT, **options}
    return subprocess.run([sys.executable, *map(str, args)], stderr=subprocess.PIPE, text=True, **options)


def test_help_and_bad_flags_need_no_mindspore():
    script = """if True:
        import sys
        from txl.cli.main import COMMANDS, main
        assert main([]) == main(["--help"]) == 0
        for name in COMMANDS:
            assert (main([name, "--help"]), main([name, "--no_such_flag"])) == (0, 2), name
        assert main(["train", "--n_layer", "0"]) == 2
        assert not {"mindspore", "torch", "tensorflow"} & set(sys.modules)
    """
    done = python("-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_has_an_example(command, capsys):
    assert main([command, "--help"]) == 0
    assert f"txl {command} " in capsys.readouterr().out.partition("\n\n")[2]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train --n-layr 2", "Did you mean --n_layer?"),
        ("train --max 2", "--max is not an option"),
        ("train --n_layer", "expected one argument"),
        ("train --cutoffs 500 2000", "a list as 500,2000"),
        ("train --fp16 perhaps", "true or false"),
        ("train --config absent.yaml", "neither a file nor a preset"),
    ],
)
def test_a_bad_command_line_gets_one_line_and_status_2(argv, message, capsys):
    assert main(argv.split()) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert (out, err.count("\n")) == ("", 1)


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("Cannot read s3://KEY:SECRET@bucket/a."), 2, "Cannot read s3://bucket/a."),
        (TxlError("The loss diverged."), 1, "The loss diverged."),
        (OSError(errno.ENOSPC, "No space left on device", "runs/a"), 1, "runs/a: No space left on device."),
        (KeyboardInterrupt(), 130, "Interrupted."),
        (
            ModuleNotFoundError("No module named 'mindspore'"),
            1,
            f"No module named 'mindspore' in {sys.executable}. Run: bash scripts/setup.sh && source .venv/bin/activate",
        ),
    ],
)
def test_expected_failures_have_a_status_and_no_traceback(error, status, message, monkeypatch, capsys):
    def run(args):
        raise error

    monkeypatch.setattr(train, "run", run)
    assert main(["train"]) == status
    assert capsys.readouterr().err == f"error: {message}\n"


def test_only_training_reports_progress_on_stdout(monkeypatch, capsys):
    def run(args):
        logging.getLogger("txl.any").info("progress")
        logging.getLogger("txl.any").warning("beware")
        return 75

    monkeypatch.setattr(train, "run", run)
    monkeypatch.setattr(prepare, "run", run)
    assert main(["train"]) == 75
    assert capsys.readouterr() == ("progress\n", "notice: beware\n")
    assert main(["prepare"]) == 75
    assert capsys.readouterr() == ("", "progress\nnotice: beware\n")


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = python("-m", "txl", "--help", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


def test_prepare_prints_only_json(tmp_path, capsys):
    for split, text in {"train": "a b a\nb c\n", "valid": "a b\n", "test": "c\n"}.items():
        (tmp_path / f"{split}.txt").write_text(text)
    assert main(["prepare", "--dataset", "wt2", "--data", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"n_token": 4, "tokens": {"train": 7, "valid": 3, "test": 2}}


@pytest.mark.parametrize("command", ["train", "eval"])
def test_entry_scripts_run_from_any_folder_and_name_the_supported_pythons(command, tmp_path):
    script = ROOT / f"{command}.py"
    assert python(script, "--help", cwd=tmp_path).stdout.startswith(f"usage: txl {command}")
    old = f"import runpy, sys; sys.version_info = (3, 9, 0); runpy.run_path({str(script)!r}, run_name='__main__')"
    done = python("-c", old)
    assert done.returncode == 2
    assert "3.10, 3.11 or 3.12" in done.stderr
