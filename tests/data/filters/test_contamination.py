import gzip
import json

import pytest

from tests.data.filters.prose import prose
from vaultgemma.data.filters.chain import Filters
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.errors import InputError

QUESTION = "Which of the following is an example of a slow landslide?"
LAYOUTS = {
    "arc.jsonl": json.dumps({"id": "1", "question": QUESTION, "choices": {"text": ["creep"], "label": ["A"]}}),
    "native.jsonl": json.dumps({"question": {"stem": QUESTION, "choices": [{"text": "creep", "label": "A"}]}}),
    "piqa.jsonl": json.dumps({"goal": QUESTION, "sol1": "creep", "sol2": "fall"}),
    "hellaswag.jsonl": json.dumps({"ind": 2, "ctx": QUESTION, "endings": ["creep"]}),
    "unknown.jsonl": json.dumps({"frage": QUESTION, "nummer": "7"}),
    "array.json": json.dumps([{"question": QUESTION}, {"question": "Why?"}], indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": [{"qas": [{"question": QUESTION}]}]}),
    "table.csv": f"id,Question,answer\r\n1,{QUESTION},creep\r\n",
    "headless.tsv": f"{QUESTION}\tcreep\tA\n",
    "plain.txt": f"\ufeffWhy?\n\n{QUESTION}\n",
}


def finder(folder, *records):
    (folder / "items.jsonl").write_text("\n".join(map(json.dumps, records)))
    filters = Filters(FilterConfig.none(), [folder])
    return lambda text: filters.apply(f"{prose(30, 8)}. {text} {prose(30, 9)}").dropped == "benchmark"


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_is_read_plain_or_gzipped(tmp_path, name):
    (tmp_path / name).write_bytes(LAYOUTS[name].encode())
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(LAYOUTS[name].encode()))
    for path in tmp_path.iterdir():
        filters = Filters(FilterConfig.none(), [path])
        assert filters.apply(f"Quiz 3 {QUESTION.upper()} Discuss.").dropped == "benchmark"
        assert filters.apply("Which of the following is an example of a virus?").dropped is None


def test_a_passage_needs_more_than_a_stock_phrase(tmp_path):
    short, long = prose(40, 1).split(), prose(200, 2).split()
    found = finder(tmp_path, {"question": " ".join(short), "passage": " ".join(long)})
    assert found(" ".join(short[5:25]))
    assert found(" ".join([*short[:10], "other", *short[11:21]]))
    assert found(" ".join(long[50:82]))
    assert not found(" ".join(short[5:24]))
    assert not found(" ".join(long[50:81] + short[:12]))
    assert not found(" ".join(short[:10] * 5))


def test_a_short_question_must_be_asked_or_answered(tmp_path):
    found = finder(
        tmp_path,
        {"question": "How to brush an old dog"},
        {"goal": "Eat a balanced diet"},
        {"goal": "hands", "sol1": "can fold a paper crane in a minute", "sol2": "can melt"},
        {"question": "Bees make", "choices": {"text": ["wax and honey", "silk", "paper nests"], "label": list("ABC")}},
    )
    assert found("How to brush an old dog.")
    assert found("So tell me how to brush an old dog?")
    assert found("Hands can fold a paper crane in a minute")
    assert found("Bees make (A) wax and honey (B) silk (C) paper nests")
    assert not found("Learn how to brush an old dog with care.")
    assert not found("Hands. Wash your hands, as soap can melt.")
    assert not found("Eat a balanced diet.")
    assert not found("Bees make wax and honey.")


def test_a_file_of_labels_matches_nothing_and_says_so_when_alone(tmp_path, caplog):
    (tmp_path / "labels.lst").write_text("0\n1\n")
    assert Filters(FilterConfig.none(), [tmp_path / "labels.lst"]).apply("0").dropped is None
    assert "nothing will match" in caplog.text


def test_a_cut_archive_is_refused(tmp_path):
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(LAYOUTS["arc.jsonl"].encode())[:-9])
    with pytest.raises(InputError, match=r"cut\.jsonl\.gz cannot be read: it is cut short"):
        Filters(FilterConfig.none(), [tmp_path])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"", "is empty"),
        (b'{"question": "a"}\n{"question": confidential}\n', "line 2"),
        (b"PAR1\x00\xff", "not UTF-8"),
        (b"\x1f\x8b\x08", r"Add \.gz"),
        (b"[" * 100_000, "nested deeper"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_at_once(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        Filters(FilterConfig.none(), [tmp_path / "bad.jsonl"])
    assert "bad.jsonl" in str(caught.value)
    assert "confidential" not in str(caught.value)
