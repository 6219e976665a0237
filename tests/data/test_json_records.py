import json

import pytest

from tests.data.inputs import read, refused, short, texts
from vaultgemma.data.sources import json_records, plain_text
from vaultgemma.data.sources.json_records import MAX_DEPTH
from vaultgemma.data.sources.record import Broken, ReadConfig, Record


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\ufeff{"text": "a\u2028"}\r\n \r\n{"id": NaN, "text": "b\\r"}'),
        ("a.json", '{"text": "a\u2028"}\n{"text": "b\\r"}\n'),
        ("a.jsonl", '[\n {"text": "a\u2028"},\n {"text": "b\\r"}\n]\n'),
        ("a.jsonl", '{\n  "text": "a\u2028"\n}\n{\n  "text": "b\\r"\n}\n'),
        ("a.json", '["a\u2028","b\\r"]'),
    ],
    ids=short,
)
def test_the_layout_does_not_depend_on_the_name(tmp_path, name, content):
    assert texts(tmp_path / name, content) == ["a\u2028", "b\r"]


@pytest.mark.parametrize("chunk", [1, 2, 3, 7, 19])
def test_an_array_is_the_same_wherever_the_chunks_end(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(plain_text, "CHUNK", chunk)
    rows = [{"n": [-1.5e300, None, True, float("-inf")], "text": "x" * size + '\\"]},🧪' * 3} for size in range(70)]
    for indent in (None, 1):
        assert texts(tmp_path / "a.json", json.dumps(rows, indent=indent)) == [row["text"] for row in rows]


@pytest.mark.parametrize(
    ("line", "reason", "message"),
    [
        (b'{"text": "SECRET', "syntax", "not valid JSON"),
        (b'{"text": "SECRET\\q"}', "syntax", "not valid JSON"),
        (b'{"n": ' + b"1" * 5000 + b"}", "syntax", "too long"),
        (b"```SECRET", "syntax", "code fence"),
        (b"// SECRET", "syntax", "a comment"),
        (b'{"text": "SECRET",}', "syntax", "comma"),
        (b"[" * 100_000, "too_deep", "nested deeper"),
        (b'"SECRET"', "not_an_object", "not an object"),
        (b'{"SECRET": "SECRET"}', "no_text_field", "`text_field`"),
        (b'{"text": ["SECRET"]}', "not_a_string", "not a string"),
        (b'{"text": null}', "not_a_string", "not a string"),
        (b'{"text": "SECRET\\ud800"}', "encoding", "not valid Unicode"),
        (b'{"text": "SECRET\xb5"}', "encoding", "not UTF-8"),
    ],
    ids=short,
)
def test_a_broken_line_stops_the_job_or_is_skipped(tmp_path, line, reason, message):
    content = b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}'
    refused(tmp_path / "a.jsonl", content, f"line 3: .*{message}.*`reading.skip_broken=True`")
    assert read(tmp_path / "a.jsonl", content, skip_broken=True) == [Record("a"), Broken(reason), Record("b")]


def test_an_array_skips_a_wrong_record(tmp_path):
    content = b'[{"text": "a"},\n7,\n{"text": "SECRET\xb5"},\n{"text": "b"}]'
    refused(tmp_path / "a.json", content, "line 2, record 2: not an object")
    found = read(tmp_path / "a.json", content, skip_broken=True)
    assert found == [Record("a"), Broken("not_an_object"), Broken("encoding"), Record("b")]


@pytest.mark.parametrize("rest", ["", ",", ",]", ',{"text": "SECRET', '{"text": "SECRET"}]', ",{SECRET}]", "] SECRET"])
def test_an_array_cannot_skip_a_syntax_error(tmp_path, rest):
    refused(tmp_path / "a.json", '[\n{"text": "a"}\n' + rest, "line 3: not valid JSON", skip_broken=True)


@pytest.mark.parametrize(("name", "layout"), [("a.jsonl", "{}"), ("a.json", "[{}]")])
def test_the_limit_on_nesting_is_exact(tmp_path, name, layout):
    def nested(depth):
        return layout.format('{"text": "[[{{", "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")

    assert texts(tmp_path / name, nested(MAX_DEPTH)) == ["[[{{"]
    for depth in (MAX_DEPTH + 1, 100_000):
        refused(tmp_path / name, nested(depth), f"line 1.*{MAX_DEPTH} levels")


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "wrapper",
    [
        {"data": [{"id": 7, "text": "a"}, {"id": 7, "text": "b"}]},
        {"tags": ["x"], "result": {"id": 7, "notes": [{"text": "a"}, {"text": "b"}]}},
        {"id": 8, "data": [{"ID": 7, "text": "a"}, {"ID": 7, "text": "b"}]},
    ],
)
def test_records_that_one_object_wraps_are_read_with_the_fields_around_them(tmp_path, wrapper, indent):
    found = read(tmp_path / "a.json", json.dumps(wrapper, indent=indent), user_field="id")
    assert found == [Record("a", "7"), Record("b", "7")]


@pytest.mark.parametrize(
    "content",
    [
        '{"train": [{"text": "SECRET"}], "test": [{"text": "SECRET"}]}',
        '{"turns": [{"text": "SECRET"}]}\n{"turns": [{"text": "SECRET"}]}',
        '{"text": {"0": "SECRET"}}',
        '{"text": ["SECRET"]}',
        '{"SECRET": {"text": "SECRET"}}',
        '{"columns": ["text"], "data": [["SECRET"]]}',
    ],
)
def test_any_other_layout_gets_advice_that_works(tmp_path, content):
    refused(tmp_path / "a.json", content, "line 1: .*one object for each record")


@pytest.mark.parametrize(("name", "layout"), [("a.jsonl", "{}"), ("a.json", "[{}, {{}}]")])
def test_a_record_of_too_many_values_is_refused_before_it_is_decoded(tmp_path, monkeypatch, name, layout):
    monkeypatch.setattr(ReadConfig, "max_record_parts", 50)
    monkeypatch.setattr(json_records, "_DECODER", None)
    refused(
        tmp_path / name, layout.format(json.dumps({"text": "a", "b": [{}] * 20})), "line 1.*brackets than the limit"
    )


def test_the_limit_on_values_counts_neither_text_nor_other_records(tmp_path, monkeypatch):
    monkeypatch.setattr(ReadConfig, "max_record_parts", 50)
    assert texts(tmp_path / "a.json", json.dumps([{"text": '",{[' * 99}] * 30)) == ['",{[' * 99] * 30
