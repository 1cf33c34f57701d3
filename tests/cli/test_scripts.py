"""The set-up scripts, in a copy of the checkout, with a pip that only records what it is asked."""

import os
import re
import shutil
import subprocess
import venv
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from tests.conftest import ROOT
from txl import extras

RECORDING_PIP = """
import os, pathlib, sys, sysconfig

site = pathlib.Path(sysconfig.get_path("purelib"))
words = sys.argv[1:]
if "--requirement" in words:
    words += pathlib.Path(words[-1]).read_text().splitlines()
elif "--no-deps" not in words:
    (site / "mindspore.py").touch()
with open(os.environ["PIP_CALLS"], "a") as calls:
    print(*words, file=calls)
(site / "txl-0.dist-info").mkdir(exist_ok=True)
needs = ["mindspore>=2.7", "tqdm", "pytest; extra == 'test'", "torch; extra == 'torch'"]
needs.append("nvidia-cudnn-cu11; extra == 'gpu'")
(site / "txl-0.dist-info/METADATA").write_text("".join(f"Requires-Dist: {need}\\n" for need in needs))
"""


class Machine:
    def __init__(self, folder):
        self.checkout = folder / "my checkout"
        self.calls = folder / "calls"
        self.python = folder / "active/bin/python"
        shutil.copytree(ROOT / "scripts", self.checkout / "scripts")
        for name in ("pyproject.toml", "constraints.txt"):
            shutil.copy(ROOT / name, self.checkout)
        venv.create(folder / "active", symlinks=True)
        stubs = folder / "stubs"
        stubs.mkdir()
        (stubs / "pip.py").write_text(RECORDING_PIP)
        # Giving a new environment the real pip takes seconds.
        (stubs / "sitecustomize.py").write_text("import venv; venv.EnvBuilder._setup_pip = lambda *_: None")
        path = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = {"PATH": path, "PYTHONPATH": str(stubs), "PIP_CALLS": str(self.calls)}

    def run(self, *command):
        return subprocess.run(command, cwd=self.checkout, env=self.environment, capture_output=True, text=True)

    def set_up(self, *extras):
        """What pip was asked to do."""
        self.calls.write_text("")
        done = self.run("bash", "scripts/setup.sh", *extras)
        assert done.returncode == 0, done.stderr
        return self.calls.read_text()

    def chosen_python(self):
        return Path(self.run("bash", "-c", 'source scripts/python.sh; printf %s "$PYTHON"').stdout)

    def install_mindspore(self):
        (site,) = self.python.parent.parent.glob("lib/python*/site-packages")
        (site / "mindspore.py").write_text("print('the active one')")


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())


def test_setup_installs_pinned_versions_once(machine):
    assert "--constraint constraints.txt --editable .[test]" in machine.set_up()
    assert machine.set_up() == ""
    assert machine.chosen_python() == machine.checkout / ".venv/bin/python"
    assert "torch" in machine.set_up("torch")
    assert machine.set_up("torch") == machine.set_up() == ""
    with open(machine.checkout / "constraints.txt", "a") as constraints:
        print("tqdm==1", file=constraints)
    assert "--editable" in machine.set_up()


def test_an_installed_mindspore_is_neither_replaced_nor_hidden_by_a_leftover_venv(machine):
    machine.set_up()
    machine.install_mindspore()
    assert machine.chosen_python() == machine.python
    first, second = machine.set_up().splitlines()
    assert "--no-deps" in first
    assert [name in second for name in ("tqdm", "pytest", "torch", "mindspore>")] == [True, True, False, False]
    assert machine.run(".venv/bin/python", "-c", "import mindspore").stdout == "the active one\n"
    assert machine.set_up() == ""


def test_setup_adds_cuda_only_for_a_visible_gpu_that_lacks_it(machine, tmp_path):
    def program(path, says):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\necho '{says}'\n")
        path.chmod(0o755)

    program(machine.python.with_name("uname"), "x86_64")
    program(machine.python.with_name("nvidia-smi"), "GPU 0: NVIDIA A100")
    program(tmp_path / "cuda/bin/nvcc", "Cuda compilation tools, release 11.6, V11.6.124")
    machine.environment |= {"CUDA_VISIBLE_DEVICES": "", "CUDA_HOME": str(tmp_path / "cuda")}
    assert "gpu" not in machine.set_up()

    machine.environment["CUDA_VISIBLE_DEVICES"] = "0"
    (tmp_path / "stubs/ctypes.py").write_text("CDLL = str")  # every library loads
    assert machine.set_up() == ""
    (tmp_path / "stubs/ctypes.py").write_text("CDLL = open")  # none does
    assert "nvidia-cudnn" in machine.set_up()
    assert machine.set_up() == ""


def test_the_advice_for_a_missing_extra_installs_it_where_it_is_then_used(machine, monkeypatch):
    machine.install_mindspore()
    (machine.checkout / "configs").mkdir()
    monkeypatch.setattr(extras, "CHECKOUT", machine.checkout)
    done = machine.run("bash", "-c", f"{extras.install_command('torch')} && command -v python")
    assert done.stdout.endswith(f"{machine.checkout}/.venv/bin/python\n"), done.stderr
    assert "torch" in machine.calls.read_text() and "mindspore" not in machine.calls.read_text()


@pytest.mark.parametrize(
    ("version", "fits"), [("2.6.0", False), ("2.7.0rc1", True), ("2.10.1", True), ("2.11.0rc1", False)]
)
def test_mindspore_is_bounded_at_both_ends(version, fits):
    bounds = re.search(r'"mindspore(.*?)"', (ROOT / "pyproject.toml").read_text())[1]
    assert SpecifierSet(bounds).contains(version, prereleases=True) == fits


def test_setup_keeps_a_venv_that_it_did_not_make(machine):
    (machine.checkout / ".venv").mkdir()
    (machine.checkout / ".venv/mine").touch()
    machine.set_up()
    assert list(machine.checkout.glob(".venv-old-*/mine"))


def test_setup_names_the_supported_pythons(machine, tmp_path):
    (tmp_path / "stubs/sitecustomize.py").write_text("import sys; sys.version_info = (3, 13, 0)")
    done = machine.run("bash", "scripts/setup.sh")
    assert done.returncode == 2
    assert "3.10, 3.11 or 3.12" in done.stderr
    assert not (machine.checkout / ".venv").exists()
