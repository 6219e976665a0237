import re
import runpy
import subprocess
import sys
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
