import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies

from tests.data.filters.prose import prose
from vaultgemma import config
from vaultgemma.data.filters import duplicates
from vaultgemma.data.filters.chain import Filters, Verdict
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.errors import InputError

FLAWED = [
    ("empty", " \n\u3000", {"empty": False}),
    ("garbled", "Seen \ufffd\ufffd\x00\x01\x02 today", {"max_garbled": 1}),
    ("symbols", "#$%& {}<> a " * 30, {"max_symbols": 1}),
    ("unbroken", "See " + prose(200).replace(" ", "/"), {"max_unbroken": 1}),
    ("repeated_lines", "".join(f"{prose(30)}\n{i}\n" for i in range(12)), {"repetition": False}),
    ("repeated_phrases", "buy cheap pills now " * 50, {"max_repeated_phrases": 1}),
    ("repeated_phrases", "点击这里购买" * 50, {"repetition": False}),
]
HOSTILE = [
    *"1|a@| |a|1 |1.|1-|a.|1:|+1 |0|(|@a.|%40|\n|\u0301\u0316|\ud800|sk-|eyJ|://a:|MRN |MRN 1|tel 1 |AB12 ".split("|"),
    *["password=", 'password="', "token", "bearer ", "-----BEGIN " + "PRIVATE KEY-----", " at a dot ", "how to go on "],
    *["密码", "密码：a", "รหัสผ่านของ", "电话号1", "1ー"],
]


@pytest.mark.parametrize(("reason", "text", "off"), FLAWED, ids=[reason for reason, *_ in FLAWED])
def test_each_rule_gives_its_reason_and_can_be_lifted(reason, text, off):
    assert Filters(FilterConfig()).apply(text) == Verdict(text="", dropped=reason)
    assert Filters(FilterConfig(**off)).apply(text) == Verdict(text=text)
    assert Filters(FilterConfig.none()).apply(text) == Verdict(text=text)


def test_length_limits():
    filters = Filters(FilterConfig(min_characters=2, max_characters=3))
    assert [filters.apply("a" * n).dropped for n in (1, 2, 3, 4)] == ["too_short", None, None, "too_long"]


def test_none_switches_everything_off():
    assert True not in [value for value in dataclasses.astuple(FilterConfig.none()) if isinstance(value, bool)]


def test_settings_survive_the_config_parser(tmp_path):
    (tmp_path / "filters.yaml").write_text(config.dump(FilterConfig()))
    loaded = config.load(FilterConfig, tmp_path / "filters.yaml", ["emails=off", "near_similarity=0.8"])
    assert loaded == FilterConfig(emails=False, near_similarity=0.8)


@pytest.mark.parametrize(
    "setting",
    [
        {"max_symbols": 1.5},
        {"near_similarity": 0.2},
        {"max_characters": 3, "min_characters": 5},
        {"classifier": "no_function"},
        {"classifier": "no_such_module_anywhere:score"},
        {"classifier": "math:pi"},
        {"unsafe_words": "no/such/list.txt"},
        {"phone_regions": "UK"},
    ],
)
def test_a_bad_setting_is_named_at_once(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Filters(FilterConfig(**setting))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    strategies.lists(strategies.sampled_from(HOSTILE) | strategies.integers(0, sys.maxunicode).map(chr)).map("".join)
)
def test_any_text_has_a_verdict_and_changes_only_by_a_counted_redaction(text):
    verdict = Filters(FilterConfig()).apply(text)
    assert verdict.dropped or verdict.redactions or verdict.text == text
    assert len(duplicates.exact_key(text)) == 16
    assert duplicates.sketch(text).shape == (duplicates.SKETCH_BYTES,)


def test_another_process_agrees():
    program = """
from vaultgemma.data.filters import chain, duplicates, settings
text = chain.Filters(settings.FilterConfig()).apply(" ".join(map(str, range(50))) + " a@example.com").text
print(text, duplicates.exact_key(text), duplicates.band_keys(duplicates.sketch(text)[None]).tolist())
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], cwd=Path(__file__).parents[3], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(outputs) == 1


def test_no_rule_is_quadratic(tmp_path):
    """tools/bench_filters.py does the same with 10 MB."""
    (tmp_path / "questions.txt").write_text("how to go on a trip\nto go on how\n")
    lenient = FilterConfig(max_garbled=1, max_symbols=1, max_unbroken=1, max_repeated_lines=1, max_repeated_phrases=1)
    filters = Filters(lenient, [tmp_path / "questions.txt"])

    def cost(piece, length):
        text, start = "x" + piece * (length // len(piece)), time.thread_time()
        assert filters.apply(text).dropped is None
        duplicates.sketch(text)
        return time.thread_time() - start

    for piece in HOSTILE:
        # The same amount of text. In one piece it costs a linear rule the same, and a quadratic one 50 times as much.
        in_parts = sum(cost(piece, 1000) for _ in range(50))
        assert any(cost(piece, 50_000) < 5 * in_parts for _ in range(3)), ascii(piece)
