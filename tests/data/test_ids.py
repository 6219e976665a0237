"""Inputs that are already tokenized, and fields that are named for one input."""

import numpy as np
import pyarrow as pa
import pytest

from tests.data.corpus import note, prepared, shards_of, units_of, write_notes
from tests.data.inputs import as_parquet
from tests.data.tokenized import write_examples, write_megatron, write_rows
from vaultgemma.data import public, tokenizer
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.sources import megatron, reading
from vaultgemma.data.sources.inputs import find
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.data.stages import read
from vaultgemma.errors import InputError

BYTES = tokenizer.ByteTokenizer()
TEXTS = [note(seed, 12 + seed % 5) for seed in range(12)]
SUFFIXES = [".jsonl", ".json", ".parquet", ".arrow", ".array_record", ".array_record-00000-of-00001"]


def as_megatron(prefix, texts=TEXTS, end=(1,), **options):
    return write_megatron(prefix, [[BYTES.encode(t[:9]), [*BYTES.encode(t[9:]), *end]] for t in texts], **options)


def as_rows(texts=TEXTS, **others):
    return [{"input_ids": BYTES.encode(text), **others} for text in texts]


@pytest.fixture
def from_text(tmp_path):
    def from_text(unit, texts=TEXTS):
        source = write_notes(tmp_path / "text.jsonl", [(place % 5, text) for place, text in enumerate(texts)])
        return prepared(source, tmp_path / f"text-{unit}", unit)

    return from_text


@pytest.mark.parametrize(("end", "dtype", "name"), [([1], "<u2", "a.bin"), ([], "<i4", "a"), ([1], "<u2", "a.idx")])
def test_megatrons_files_give_what_their_text_would(tmp_path, from_text, end, dtype, name):
    as_megatron(tmp_path / "a", end=end, dtype=dtype)
    assert prepared(tmp_path / name, tmp_path / "out", "document") == from_text("document")
    assert units_of(tmp_path / "out") == [[text] for text in TEXTS]


def test_the_pair_is_one_source_in_a_folder_or_a_pattern(tmp_path):
    path = as_megatron(tmp_path / "a")
    assert [source.path for source in find(tmp_path)] == [source.path for source in find(tmp_path.glob("*"))] == [path]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_field_of_ids_gives_what_its_text_would_with_users_too(tmp_path, from_text, suffix):
    rows = [{"user": place % 5, "input_ids": [2, *BYTES.encode(text), 1]} for place, text in enumerate(TEXTS)]
    source = write_rows(tmp_path / f"a{suffix}", rows)
    assert prepared(source, tmp_path / "out", "user", tokens_field="input_ids") == from_text("user")
    with pytest.raises(InputError, match=r"other fields \('user'\)"):
        prepared(source, tmp_path / "no", None, tokens_field="input_ids")
    with pytest.raises(InputError, match="name it with `tokens_field`"):
        prepared(source, tmp_path / "no")
    with pytest.raises(InputError, match="`tokens_field`"):
        prepared(source, tmp_path / "no", text_field="input_ids")


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".array_record"])
def test_padding_is_left_out_and_one_id_is_a_document(tmp_path, suffix):
    pairs = [([0, 0, 101], [0, 0, 1]), ([102, 1, 1], [1, 1, 0]), ([103], [1]), ([], [])]
    rows = [{"input_ids": ids, "attention_mask": mask, "labels": ids} for ids, mask in pairs]
    result = prepared(write_rows(tmp_path / f"a{suffix}", rows), tmp_path / "out", None, tokens_field="input_ids")
    assert units_of(tmp_path / "out") == [["a", "b", "c"]] and result.dropped == {"empty": 1}


def test_ids_in_memory_and_in_columns_of_fixed_length(tmp_path):
    import pandas as pd

    rows = [[101, 102], [103, 104]]
    (tmp_path / "a.parquet").write_bytes(as_parquet({"ids": pa.array(rows, pa.list_(pa.uint16(), 2))}))
    inputs = [tmp_path / "a.parquet", pd.DataFrame({"ids": rows}), [{"ids": np.array(row)} for row in rows]]
    prepared(inputs, tmp_path / "out", "document", tokens_field="ids")
    assert units_of(tmp_path / "out") == [["ab"], ["cd"]] * 3


def test_maxtexts_text_is_read_and_redacted(tmp_path):
    source = write_examples(tmp_path / "a.arrayrecord", [{"text": "5 µg to a@b.org"}, {"text": "b"}], "")
    prepared(source, tmp_path / "out", "document")
    assert units_of(tmp_path / "out") == [["5 µg to [EMAIL]"], ["b"]]


@pytest.mark.parametrize("kind", ["megatron", ".array_record", ".parquet"])
def test_a_large_file_is_read_in_parts_to_the_same_end(tmp_path, monkeypatch, kind):
    texts, options = [note(seed) for seed in range(60)], {"tokens_field": "input_ids"}
    if kind == "megatron":
        source, options = as_megatron(tmp_path / "a", texts), {}
    elif kind == ".parquet":
        (source := tmp_path / "a.parquet").write_bytes(as_parquet(as_rows(texts), row_group_size=7))
    else:
        source = write_rows(tmp_path / f"a{kind}", as_rows(texts))
    inputs = [source, as_megatron(tmp_path / "b")]
    whole = prepared(inputs, tmp_path / "whole", "document", weights=[2, 1], **options)
    monkeypatch.setattr(read, "_LEAST_PIECE", 1000)
    monkeypatch.setattr(megatron, "_DOCUMENTS_AT_A_TIME", 4)
    monkeypatch.setattr(megatron, "_BYTES_AT_A_TIME", 1200)
    assert len(reading.spans(find(source)[0], ReadConfig(), 8000)) > 2
    for out in ("parts", "whole"):
        assert prepared(inputs, tmp_path / out, "document", weights=[2, 1], **options) == whole
    assert whole.dropped["mixing"] and shards_of(tmp_path / "parts") == shards_of(tmp_path / "whole")


def test_the_card_lists_the_filters_that_could_not_run_and_the_others_do(tmp_path, caplog):
    texts = ["Write to a@b.org", "\x01" * 50, TEXTS[0], TEXTS[0], TEXTS[1], "It is forbidden.", TEXTS[2]]
    (tmp_path / "test.txt").write_text(TEXTS[1])
    (tmp_path / "words.txt").write_text("forbidden")
    inputs = [write_notes(tmp_path / "b.jsonl", [(0, TEXTS[2])]), as_megatron(tmp_path / "a", texts)]
    options = {"decontaminate": tmp_path / "test.txt", "filters": {"unsafe_words": tmp_path / "words.txt"}}
    result = prepared(inputs, tmp_path / "out", sequence_length=999, **options)
    assert result.dropped == {"benchmark": 1, "exact_duplicate": 2, "unsafe_words": 1}
    assert units_of(tmp_path / "out") == [[TEXTS[2], *texts[:3]]] and "without redaction" in caplog.text
    assert "could not run on them:** `quality`, `repetition`, `emails`" in (tmp_path / "out/DATA_CARD.md").read_text()


def test_ids_that_spell_no_text_are_not_taken_for_copies(tmp_path):
    source = write_megatron(tmp_path / "a", [[[200]], [[201]], [[0]], [[3]], [[201]]])
    assert prepared(source, tmp_path / "out").dropped == {"exact_duplicate": 1}


@pytest.mark.parametrize("packed", [False, True])
def test_heldout_text_is_found_among_ids(tmp_path, packed):
    documents = [[[*BYTES.encode(text), 1] for text in TEXTS]] if packed else [[BYTES.encode(t)] for t in TEXTS]
    prepared(write_megatron(tmp_path / "a", documents), tmp_path / "ids")
    for name, text, expected in (("same", TEXTS[3], True), ("other", note(99), False)):
        prepared([{"text": text}], tmp_path / name, public=True)
        assert public.shares_text(Sequences(tmp_path / name), Sequences(tmp_path / "ids")) == expected


def test_a_tokenizer_that_learnt_the_ids_text_is_refused_unless_that_is_public(tmp_path):
    pieces = tokenizer.train([{"text": text} for text in TEXTS], tmp_path / "t.model", 300, public=True)
    source = write_megatron(tmp_path / "a", [[pieces.encode(text)] for text in TEXTS])
    with pytest.raises(InputError, match=r"trained on text in .*a\.bin"):
        prepared(source, tmp_path / "out", tokenizer=pieces)
    prepared(source, tmp_path / "out", tokenizer=pieces, public=True)
    assert public.is_declared(Sequences(tmp_path / "out"))
    with pytest.raises(InputError, match="holds ids, and this needs text"):
        tokenizer.train(source, tmp_path / "other.model", 300, public=True)


def test_a_repeated_call_compares_the_ids(tmp_path):
    first = prepared(as_megatron(tmp_path / "a"), tmp_path / "out")
    assert prepared(write_rows(tmp_path / "a.jsonl", as_rows()), tmp_path / "b", tokens_field="input_ids") == first
    assert prepared(as_megatron(tmp_path / "a", dtype="<i4"), tmp_path / "out") == first
    with pytest.raises(InputError, match="other records"):
        prepared(as_megatron(tmp_path / "a", [text.upper() for text in TEXTS]), tmp_path / "out")
    with pytest.raises(InputError, match="already prepared"):
        prepared(tmp_path / "out", tmp_path / "again")


def cut(path, count=2):
    path.write_bytes(path.read_bytes()[:-count])


def index_from(texts):
    return lambda path: as_megatron(path.with_name("b"), texts).with_suffix(".idx").replace(path.with_suffix(".idx"))


def overwrite(offset, content):
    def harm(path):
        with path.with_suffix(".idx").open("r+b") as file:
            file.seek(offset)
            file.write(content)

    return harm


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (cut, "cut short"),
        (lambda path: cut(path.with_suffix(".idx")), r"a\.idx is cut short"),
        (lambda path: path.with_suffix(".idx").write_bytes(b""), "not an index"),
        (lambda path: path.with_suffix(".idx").unlink(), r"a\.idx is not beside it"),
        (index_from(TEXTS[:5]), "another file's"),
        (index_from(TEXTS[::-1]), "another file's"),
        (overwrite(34 + 4, b"\x01"), "is damaged"),
        (overwrite(34 + 12 * 24 + 8, b"\x63"), "is damaged"),
        (overwrite(18, b"\xff" * 8), "cut short or damaged"),
        (lambda path: as_megatron(path, dtype="<f4"), "not ids"),
        (lambda path: write_megatron(path, [[[5]], [[260]]]), "document 2: an id is not among the tokenizer's"),
        (lambda path: write_megatron(path, [[[-100]]], "<i4"), "document 1: an id is not among"),
    ],
)
def test_a_bad_pair_is_never_skipped_and_leaves_nothing(tmp_path, harm, message):
    harm(path := as_megatron(tmp_path / "a"))
    with pytest.raises(InputError, match=rf"a\.bin.*{message}"):
        prepared(path, tmp_path / "out", "document", reading={"skip_broken": True})
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize(
    "ids", ["70 71", [70.5], [float("inf")], [[70]], [[70], 71], [70, None], [True], 70, [2**70], {"a": 1}]
)
def test_what_is_no_list_of_ids_is_a_broken_record(tmp_path, ids):
    source = write_rows(tmp_path / "a.jsonl", [{"ids": [70, 71.0]}, {"ids": ids}])
    with pytest.raises(InputError, match=r"line 2: .*not a list of whole numbers"):
        prepared(source, tmp_path / "out", tokens_field="ids")
    result = prepared(source, tmp_path / "out", "document", tokens_field="ids", reading={"skip_broken": True})
    assert (result.dropped, result.units) == ({"broken_not_ids": 1}, 2)


def test_a_bad_array_record_file_is_named(tmp_path):
    from vaultgemma.data.shards import write_shard

    write_shard(path := tmp_path / "a.array_record", [b"Zelda"])
    with pytest.raises(InputError, match=r"record 1: not a tf\.train\.Example"):
        prepared(path, tmp_path / "out")
    content = write_examples(path, [{"text": text} for text in TEXTS]).read_bytes()
    for damaged in (content[:900], b"", content[:200] + bytes(50) + content[250:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"a\.array_record cannot be read"):
            prepared(path, tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": "user"}, "holds only ids"),
        ({"reading": {"prompt_end": ":"}}, "apply to text"),
        ({"text_field": "body"}, "`text_field` applies to no input"),
        ({"tokens_field": "ids"}, "`tokens_field` does not apply"),
        ({"filters": {"names": True}}, "names needs text"),
        ({"filters": {"max_symbols": 0.5}}, "max_symbols needs text"),
        ({"fields": {2: {"text_field": "a"}}}, "no input"),
        ({"fields": {1: {"text": "a"}}}, "keys among"),
        ({"fields": {1: {"text_field": "a"}}}, "applies to no input"),
    ],
)
def test_a_setting_that_ids_cannot_use_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        prepared(as_megatron(tmp_path / "a"), tmp_path / "out", **options)


def test_each_input_can_name_its_own_fields(tmp_path, call, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k=1").mkdir()
    write_rows(tmp_path / "k=1/a.jsonl", [{"content": "a", "author": 7}])
    write_rows(tmp_path / "b.parquet", as_rows(["b"], patient="007"))
    (tmp_path / "c.csv").write_text("patient,body\n7,c\n8,d\n")
    line = (
        "prepare k=1/ b.parquet c.csv --out out --seq-len 8 --tokenizer bytes --unit user --workers 1 --json "
        "--public-count --tokens-field input_ids --text-field body --text-field k=1=content --user-field k=1/=author"
    )
    assert "Input 2 has no --user-field" in call(line)[2]
    status, output, errors = call(f"{line} --user-field patient")
    assert status == 0, errors
    assert sorted(units_of(tmp_path / "out")) == [["a", "b", "c"], ["d"]]
    assert call(f"{line} --user-field patient")[1] == output
    assert "fields for each input" in call(f"{line} --user-field patient --user-field c.csv=body")[2]
    assert "`text_field of input 1` | content" in (tmp_path / "out/DATA_CARD.md").read_text()


@pytest.mark.extras
def test_megatrons_own_writer_makes_the_same_files(tmp_path):
    indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    for dtype in ("<u2", "<i4"):
        builder = indexed.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), np.dtype(dtype).type)
        for text in TEXTS:
            builder.add_document([*BYTES.encode(text), 1], [9, len(text) - 8])
        builder.finalize(str(tmp_path / "theirs.idx"))
        as_megatron(tmp_path / "ours", dtype=dtype)
        for suffix in (".bin", ".idx"):
            assert (tmp_path / f"theirs{suffix}").read_bytes() == (tmp_path / f"ours{suffix}").read_bytes()
