import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FAULTS = runpy.run_path(str(ROOT / "tools" / "break_rules.py"))["FAULTS"]


def test_every_planted_fault_still_fits_the_code_and_names_a_test():
    for fault in FAULTS:
        source = (ROOT / "vaultgemma" / fault.source).read_text(encoding="utf-8")
        assert source.count(fault.right) == 1, fault.name
        compile(source.replace(fault.right, fault.wrong), fault.name, "exec")  # Or any test would seem to catch it.
        file, words = fault.test.split(maxsplit=1)
        name, *cases = words.split(" and ")
        tests = (ROOT / "tests" / file).read_text(encoding="utf-8")
        assert re.search(rf"^def test_\w*{name}", tests, re.MULTILINE), fault.name
        assert all(case in tests for case in cases), fault.name


def test_no_planted_fault_uses_a_name_that_the_code_lacks(tmp_path):
    """Its test would fail with a NameError, and so seem to catch it."""
    for number, fault in enumerate(FAULTS):
        source = (ROOT / "vaultgemma" / fault.source).read_text(encoding="utf-8")
        (tmp_path / f"{number}.py").write_text(source.replace(fault.right, fault.wrong), encoding="utf-8")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F821", "."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert [FAULTS[int(number)].name for number in re.findall(r"(\d+)\.py:", done.stdout)] == []
    assert done.returncode == 0, done.stderr


def test_no_test_file_imports_another():
    imports = re.compile(r"^\s*(from|import) tests\b.*\b(test_\w+|conftest)\b", re.MULTILINE)
    assert [path.name for path in ROOT.glob("tests/**/*.py") if imports.search(path.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("", "name a command"), ("--extra gpu true", "Choose from: cuda"), ("--python nothing true", "--python")],
)
def test_run_explains_wrong_arguments(arguments, message):
    done = subprocess.run([sys.executable, ROOT / "tools" / "run", *arguments.split()], capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    ("extra", "gpus", "advice"),
    [
        ("cuda", "580.65.06, 9.0", None),
        ("cuda", "580.65.06, 6.1\n580.65.06, 12.0", None),
        ("cuda", "No devices were found", None),
        ("cuda", "550.54.15, 9.0", "has 550 and 9.0. Use the extra cuda12"),
        ("cuda", "580.65.06, 7.0", "Use the extra cuda12"),
        ("cuda12", "550.54.15, 7.0", None),
        ("cuda12", "520.61.05, 8.0", "needs driver 525"),
    ],
)
def test_run_checks_the_driver_before_it_installs(tmp_path, extra, gpus, advice):
    (tmp_path / "tools").mkdir()
    for name in ("tools/run", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpus}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    command = [sys.executable, tmp_path / "tools/run", "--extra", extra, "true"]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    # This copy has no pins, so it goes no further than making the folder for environments.
    assert (tmp_path / ".venv").exists() == (advice is None)
    assert advice is None or (done.returncode == 2 and advice in done.stderr)


def test_pytorch_does_not_hold_back_the_libraries_that_jax_gets():
    run = runpy.run_path(str(ROOT / "tools" / "run"))
    assert "nvidia-" not in "".join(path.read_text() for path in run["pins_for"](["compare"]))
    pins = "".join(path.read_text() for path in run["pins_for"](["cuda", "dev"]))
    (cublas,) = re.findall(r"nvidia-cublas==(\d+)\.(\d+)", pins)
    assert tuple(map(int, cublas)) >= (13, 2)  # XLA warns that earlier ones can corrupt data.
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    assert run["WITH_TORCH"] == {name for name, needs in extras.items() if any("torch" in need for need in needs)}
