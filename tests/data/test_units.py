"""Documents and users as the unit: grouping, deduplication and mixing."""

import collections
import hashlib
import json
import shutil

import numpy as np
import pytest

from tests.data.corpus import note, prepared, shards_of, units_of, write_notes
from tests.data.inputs import as_bytes
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.data.stages import read, shuffle, write
from vaultgemma.errors import InputError, RunError
from vaultgemma.runtime.markup import in_markdown


@pytest.fixture
def many_parts(monkeypatch):
    """Several pieces, rounds of a shuffle and shards from a few notes."""
    monkeypatch.setattr(read, "_LEAST_PIECE", 4000)
    monkeypatch.setattr(read, "task_bytes", lambda _: 2000)
    monkeypatch.setattr(shuffle, "_FAN", 3)
    monkeypatch.setattr(write, "_RECORDS_PER_SHARD", 7)
    monkeypatch.setattr(write, "_TOKENS_AT_A_TIME", 100)


def test_a_user_is_one_unit_across_sources_and_spellings(tmp_path, many_parts):
    notes = [(seed % 9, note(seed, 3 + seed % 11)) for seed in range(150)]
    first = write_notes(tmp_path / "a.jsonl", notes[:70])
    (second := tmp_path / "b.csv").write_text("User;Text\n" + "".join(f" 00{u}.0;{text}\n" for u, text in notes[70:]))
    result = prepared([first, second], tmp_path / "out", "user")
    assert (result.units, result.documents_kept, Sequences(tmp_path / "out").unit) == (9, 150, "user")
    assert sorted(units_of(tmp_path / "out")) == sorted([text for u, text in notes if u == user] for user in range(9))


@pytest.mark.parametrize("count", [20, 60])
def test_data_that_is_prepared_again_while_it_is_read_is_not_mixed_in(tmp_path, many_parts, count):
    """Only a few shards are opened at the start, and the others could now hold the same documents again."""
    notes, out = [(seed, f"Note {seed}.") for seed in range(count)], tmp_path / "out"

    def prepare(ordered):
        source = write_notes(tmp_path / "a.jsonl", ordered)
        prepared([source], out, "document", filters=False)

    prepare(notes)
    data = Sequences(out)
    shutil.rmtree(out)
    prepare(notes[::-1])
    with pytest.raises(RunError, match=f"replaced while it was being read.*{data.id}"):
        data.read(np.array([8]))


@pytest.mark.parametrize("unit", ["document", "user"])
def test_units_are_counted_before_filtering_and_an_emptied_one_stays(tmp_path, many_parts, unit):
    texts = [" ", note(0), None, "\ufffd" * 50, note(1, 2), " "]
    source = write_notes(tmp_path / "a.jsonl", enumerate(texts))
    result = prepared([source], tmp_path / "out", unit, reading=ReadConfig(skip_broken=True))
    assert (result.units, result.empty_units) == (6, 4)
    assert result.dropped == {"broken_not_a_string": 1, "empty": 2, "garbled": 1}
    assert sorted(units_of(tmp_path / "out")) == sorted([[], [], [], [], [note(0)], [note(1, 2)]])


@pytest.mark.parametrize(
    ("unit", "dropped"),
    [
        ("sequence", {"exact_duplicate": 2, "near_duplicate": 2}),
        ("user", {"exact_duplicate": 1, "near_duplicate": 1}),
        ("document", {}),
    ],
)
def test_duplicates_are_found_across_pieces_and_only_within_a_unit(tmp_path, many_parts, unit, dropped):
    text = note(1000, 200)
    copies = [("a", text + "\n"), ("a", text + " signed"), ("b", text), ("c", "copied " + text)]
    source = write_notes(tmp_path / "a.jsonl", [("a", text), *(("z", note(seed)) for seed in range(20)), *copies])
    near = FilterConfig(near_duplicates=True) if unit == "user" else True
    assert prepared([source], tmp_path / "out", unit, filters=near).dropped == dropped
    off = FilterConfig(exact_duplicates=False, near_duplicates=False)
    assert not prepared([source], tmp_path / "all", unit, filters=off).dropped


@pytest.mark.parametrize("unit", ["user", "document"])
def test_two_notes_from_one_template_both_stay(tmp_path, unit):
    texts = [f"{note(0, 100)} HIV test: {result}." for result in ("negative", "POSITIVE")]
    source = write_notes(tmp_path / "a.jsonl", [(17, text) for text in texts])
    assert prepared([source], tmp_path / "out", unit).documents_kept == 2


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet", ".arrow"])
def test_records_with_other_fields_need_a_unit(tmp_path, suffix):
    rows = [{"patient": 17, "q": "Who?", "text": "Zelda", "Visit date": "Zelda"}]
    (source := tmp_path / f"a{suffix}").write_bytes(as_bytes(suffix, rows))
    with pytest.raises(InputError, match=r"other fields \('patient', 'Visit date'\).*`unit=.user.`") as caught:
        prepared([source], tmp_path / "out", None, reading=ReadConfig(prompt_field="q"))
    assert "Zelda" not in str(caught.value) and list(tmp_path.iterdir()) == [source]
    assert prepared([source], tmp_path / "public", None, public=True) == prepared([source], tmp_path / "chosen")
    source.write_bytes(as_bytes(suffix, [{"q": "Who?", "Text": "Zelda"}]))
    assert prepared([source], tmp_path / "out", None, reading=ReadConfig(prompt_field="q")).unit == "sequence"


@pytest.mark.parametrize(
    ("name", "content", "field", "listed"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "id": null}', "text", "'id'"),
        ("a.jsonl", '{"note": {"text": "a", "by": 1}}', "note.text", "'note.by'"),
        ("a.jsonl", f'{{"text": "a", "{"Zelda " * 9}": 1}}', "text", "1 not shown"),
        ("a.json", '{"patient": 17, "notes": [{"text": "a"}]}', "text", "'patient'"),
        ("a.csv", ",text,\n17,a,", "text", "'column 1'"),
        ("a.txt", "id\ttext\n17\ta", "text", "'id'"),
        ("patient=17/a.csv", "text\na", "text", "'patient'"),
    ],
)
def test_other_fields_are_found_wherever_they_are(tmp_path, name, content, field, listed):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=rf"other fields \({listed}\)"):
        prepared(tmp_path / name, tmp_path / "out", None, text_field=field)


def test_python_gives_records_and_fields_in_either_place(tmp_path):
    rows = [{"pid": pid, "text": "raw", "deid": text} for pid, text in ((1, "a"), (2, "b"), ("01", "c"))]
    options = {"sequence_length": 8, "tokenizer": "bytes", "workers": 1}
    options["reading"] = ReadConfig(text_field="deid", user_field="pid")
    with pytest.raises(InputError, match='Pass `unit="user"`'):
        prepare(rows, tmp_path / "out", **options)
    prepare(iter(rows), tmp_path / "out", unit="user", public_count=True, **options)
    assert sorted(units_of(tmp_path / "out")) == [["a", "c"], ["b"]]
    with pytest.raises(InputError, match=r"other fields \('pid', 'deid'\)"):
        prepare(rows, tmp_path / "other", sequence_length=8, tokenizer="bytes")


def test_names_stay_text_in_the_card(tmp_path):
    field = "`a`|<img src=x>\n# [a](b)"
    (source := tmp_path / f"{field}.jsonl").write_text(json.dumps({field: "text"}))
    prepared([source], tmp_path / "out", text_field=field)
    card = (tmp_path / "out/DATA_CARD.md").read_text()
    assert card.count(in_markdown(field)) == 2 and not any(mark in card for mark in ("<img", "[a](b)", "`|", "\n# "))


@pytest.mark.parametrize(("unit", "filters"), [("document", True), ("user", True), ("user", False)])
def test_blanking_a_unit_changes_no_other(tmp_path, many_parts, unit, filters):
    """Not its text, its place or its choice by the mix, though the blanked one held the first copy of everything."""
    others = [(seed % 20 + 1, note(seed % 7)) for seed in range(40)]
    units = []
    for name, own in (("with", " ".join(map(note, range(7)))), ("without", "")):
        first = write_notes(tmp_path / f"{name}.jsonl", [(0, own), *[(0, own and note(0))] * (unit == "user"), *others])
        second = write_notes(tmp_path / "second.jsonl", [(seed, note(seed)) for seed in range(10, 90)])
        prepared([first, second], tmp_path / name, unit, weights=[1, 1], filters=filters)
        units.append(units_of(tmp_path / name))
    assert [blanked for whole, blanked in zip(*units, strict=True) if whole != blanked] == [[]]


@pytest.mark.parametrize(
    ("name", "unit", "content"),
    [
        ("a.csv", "user", b"user,text\n1,a\n2,caf\xe9\n"),
        ("a.jsonl", "user", b'{"user": 1, "text": "a"}\n{"user": 2, "text": "caf\xe9"}'),
        ("a.json", "user", b'[{"user": 1, "text": "a"}, {"user": 2, "text": "caf\xe9"}]'),
        ("a.csv", "document", b'text\n""\n\na\n'),
    ],
)
def test_neither_a_bad_byte_nor_a_blank_in_a_units_text_changes_n(tmp_path, name, unit, content):
    (tmp_path / name).write_bytes(content)
    assert prepared([tmp_path / name], tmp_path / "out", unit, reading=ReadConfig(skip_broken=True)).units == 2


def test_a_note_that_spills_out_of_its_row_is_never_skipped(tmp_path):
    (tmp_path / "a.csv").write_text("user,text\n17,Seen today\npositive, told wife, and son\n")
    with pytest.raises(InputError, match="line 3"):
        prepared([tmp_path / "a.csv"], tmp_path / "out", "user", reading=ReadConfig(skip_broken=True))


def test_the_training_text_is_refused_as_heldout_data_under_another_unit(tmp_path, run):
    source = write_notes(tmp_path / "a.jsonl", [(seed % 30, note(seed)) for seed in range(60)])
    for unit in ("user", "sequence"):
        prepared([source], tmp_path / unit, unit)
    with pytest.raises(InputError, match="same text"):
        run.train(f"data.train={tmp_path}/user", f"data.heldout={tmp_path}/sequence")


@pytest.mark.parametrize("unit", ["sequence", "document", "user"])
def test_mixing_has_the_weights_proportions_and_repeats_nothing(tmp_path, unit):
    small = write_notes(tmp_path / "a.jsonl", [(f"a{seed // 2}", "a" + note(seed, 2)) for seed in range(1200)])
    large = write_notes(tmp_path / "b.jsonl", [(f"b{seed // 2}", "b" + note(seed, 2)) for seed in range(3000)])
    result = prepared([small, large], tmp_path / "out", unit, weights=[3, 1], filters=False, sequence_length=2**15)
    units = units_of(tmp_path / "out")
    texts = [text for documents in units for text in documents]
    counts = collections.Counter(text[0] for text in texts)
    assert len(set(texts)) == len(texts) and counts["a"] == 1200 and counts["b"] == pytest.approx(400, rel=0.2)
    assert result.dropped == {"mixing": 3000 - counts["b"]}
    assert unit != "user" or {len(documents) for documents in units} == {2}


@pytest.mark.parametrize("unit", ["sequence", "user"])
def test_the_result_does_not_depend_on_how_the_work_is_cut_up(tmp_path, request, unit):
    source = write_notes(tmp_path / "a.jsonl", [(seed % 9, note(seed % 50)) for seed in range(80)])
    whole = prepared([source], tmp_path / "whole", unit)
    request.getfixturevalue("many_parts")
    assert prepared([source], tmp_path / "parts", unit) == whole and len(shards_of(tmp_path / "parts")) > 20
    rows = Sequences(tmp_path / "parts").read_stored(np.arange(whole.sequences))
    described = [np.array([len(row), *row], "<u4").tobytes() for row in rows]
    assert whole.fingerprint == hashlib.sha256(b"".join(described)).hexdigest()


def test_a_huge_folders_fingerprint_is_a_digest_of_digests(tmp_path, many_parts, monkeypatch):
    monkeypatch.setattr(write, "_SEQUENCES_PER_DIGEST", 50)
    result = prepared(write_notes(tmp_path / "a.jsonl", enumerate(map(note, range(20)))), tmp_path / "out", "document")
    rows = Sequences(tmp_path / "out").read_stored(np.arange(result.sequences))
    described = [np.array([len(row), *row], "<u4").tobytes() for row in rows]
    digests = [hashlib.sha256(b"".join(described[start : start + 50])).digest() for start in range(0, len(rows), 50)]
    assert len(digests) == 4 and result.fingerprint == hashlib.sha256(b"".join(digests)).hexdigest()


def test_the_folder_holds_no_id_and_its_card_no_text(tmp_path):
    source = write_notes(tmp_path / "a.jsonl", [("patient4711", f"{note(0)} write to x.y@example.org")])
    assert prepared([source], tmp_path / "out", "user").redactions == {"email": 1}
    assert units_of(tmp_path / "out") == [[f"{note(0)} write to [EMAIL]"]]
    stored = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert b"| email | 1 |" in stored and not any(word in stored for word in (b"patient4711", note(0, 1).encode()))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "out"]


def test_a_tokenizer_that_was_trained_on_the_inputs_is_refused_or_ends_the_guarantee(tmp_path, run):
    source = write_notes(tmp_path / "a.jsonl", [(0, note(seed)) for seed in range(30)])
    tokenizer = tokenizers.train([source], tmp_path / "t.model", 300, public=True)
    with pytest.raises(InputError, match=r"trained on text in .*a\.jsonl"):
        prepared([source], tmp_path / "out", tokenizer=tokenizer)
    prepared([source], tmp_path / "out", tokenizer=tokenizer, allow_private_tokenizer=True)
    assert not run.train(f"data.train={tmp_path}/out", "data.heldout=null", "train.stop_after=0").private
    assert "tokenizer" in run.report()["not_private_because"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": "user"}, "line 2: the user id"),
        ({"weights": [1, 2]}, "1 inputs and 2 weights"),
        ({"weights": [0]}, "`weights` is 0"),
        ({"weights": [3]}, "only one input"),
        ({"unit": "document", "filters": FilterConfig(exact_duplicates=True)}, "does not apply to `unit=.document.`"),
        ({"filters": FilterConfig(quality=False, max_symbols=0.5)}, "max_symbols has no effect without quality"),
        ({"filters": FilterConfig(benchmark_ngram=9)}, "no effect without `decontaminate`"),
        ({"unit": "user", "filters": FilterConfig(near_similarity=0.8)}, "no effect without near_duplicates"),
        ({"text_field": "a", "reading": ReadConfig(text_field="b")}, "Give only one"),
        ({"workers": 2, "ray_address": "local"}, "`workers` does not apply with `ray_address`"),
        ({"decontaminate": ["nowhere"]}, "nowhere"),
        ({"filters": FilterConfig(min_characters=99)}, "2 as too_short"),
    ],
)
def test_bad_input_is_explained_and_leaves_nothing(tmp_path, options, message):
    source = write_notes(tmp_path / "a.jsonl", [(1, "a"), (None, "b")])
    with pytest.raises(InputError, match=message):
        prepared([source], tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == [source]
