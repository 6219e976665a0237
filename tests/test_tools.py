import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FAULTS = runpy.run_path(str(ROOT / "tools" / "break_rules.py"))["FAULTS"]


def test_every_planted_fault_still_fits_the_code_and_names_a_test():
    for fault in FAULTS:
        file, words = fault.test.split(maxsplit=1)
        assert (ROOT / "vaultgemma" / fault.source).read_text(encoding="utf-8").count(fault.right) == 1, fault.name
        tests = (ROOT / "tests" / file).read_text(encoding="utf-8")
        assert all(word in tests for word in words.split(" and ")), fault.name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("", "name a command"), ("--extra gpu true", "Choose from: cuda"), ("--python nothing true", "--python")],
)
def test_run_explains_wrong_arguments(arguments, message):
    done = subprocess.run([sys.executable, ROOT / "tools" / "run", *arguments.split()], capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr
