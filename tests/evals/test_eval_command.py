import shutil
import sys

import pytest

from tests.evals.byte_model import STORED


def test_the_command_scores_a_run_and_says_when_the_data_trained_it(call, ask):
    shutil.copytree(STORED, "stored")
    answer = ask("eval stored/adamw --data stored/heldout --limit 8")
    assert answer["loss"] > answer["bits_per_byte"] / 8 > 0 and not answer["training_data"]
    status, output, errors = call("eval stored/adamw --data stored/train --limit 8")
    assert status == 0 and "bits per byte" in output and "outside its guarantee" in output and "warning: " in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "either --data"),
        ("--data a --tasks b", "either --data"),
        ("--data a --shots 0", "go with --tasks"),
        ("--tasks piqa --loss-on completions", "goes with --data"),
        ("--tasks piqa --limit 0", "--limit is 0"),
        ("--tasks piqa --shots -1", "--shots is -1"),
        ("--tasks ,", "names no task"),
    ],
)
def test_the_command_refuses_wrong_options_before_it_loads_a_model(call, arguments, message):
    status, _, errors = call(f"eval nothing {arguments}")
    assert status == 2 and message in errors


def test_a_missing_extra_is_named(call, monkeypatch):
    for name in ("datasets", "lm_eval"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "vaultgemma.evals.harness", raising=False)
    monkeypatch.delattr("vaultgemma.evals.harness", raising=False)
    status, _, errors = call("eval nothing --tasks piqa")
    assert status == 2 and "vaultgemma[eval]" in errors
