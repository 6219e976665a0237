"""Every name that docs/python.md calls stable is there, and takes every call that it took before."""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SIGNATURES = json.loads((ROOT / "tests/stored/signatures.json").read_text())


def documented():
    """The modules and the names in each row of the manual's table."""
    table = (ROOT / "docs/python.md").read_text(encoding="utf-8").partition("| Module | Names |")[2]
    for modules, names in re.findall(r"^\| (`vaultgemma.*?) \| (.*) \|$", table, re.MULTILINE):
        yield re.findall(r"`([\w.]+)`", modules), re.findall(r"`(\w+)`", names)


def described(function):
    """Each parameter's name, after a * if it is keyword-only and before a = if it has a default."""
    return [
        "*" * (parameter.kind == parameter.KEYWORD_ONLY) + name + "=" * (parameter.default is not parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def test_the_manual_lists_every_name_that_is_held_here():
    listed = {f"{module}.{name}" for modules, names in documented() for module in modules for name in names}
    assert set(SIGNATURES) <= listed


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_documented_name_keeps_its_signature(name):
    module, _, attribute = name.rpartition(".")
    if "harness" in module:
        pytest.importorskip("lm_eval")
    found, before = getattr(importlib.import_module(module), attribute), SIGNATURES[name]
    if before.get("fields"):  # A record that the library returns.
        assert set(before["fields"]) <= {field.strip("*=") for field in described(found)} | set(dir(found))
    elif "parameters" in before:
        now = described(found)
        for place, parameter in enumerate(before["parameters"]):
            rest = [other.lstrip("*") for other in now] if parameter.startswith("*") else now[place : place + 1]
            assert {parameter.lstrip("*"), parameter.lstrip("*") + "="} & set(rest), parameter
        known = {parameter.strip("*=") for parameter in before["parameters"]}
        assert [new for new in now if new.strip("*=") not in known and not new.endswith("=")] == []
