"""What holds for every format: finding, decoding, unpacking and limits."""

import codecs
import gzip
import json
import os
import pickle
import traceback
import tracemalloc

import pytest
from backports import zstd

from tests.data.inputs import PACKERS, as_bytes, as_text, read, refused, short, texts
from vaultgemma.data.sources import plain_text
from vaultgemma.data.sources.inputs import find
from vaultgemma.data.sources.reading import documents, records
from vaultgemma.data.sources.record import Broken, ReadConfig, Record
from vaultgemma.errors import InputError

TEXT_FORMATS = [".jsonl", ".json", ".csv", ".tsv"]
FORMATS = [*TEXT_FORMATS, ".parquet", ".arrow", ".feather"]
ROWS = [{"user": 17, "text": ' 5 µg, "twice";\n\n\ta day € '}, {"user": 4, "text": ""}, {"user": 17, "text": "NA"}]
RECORDS = [Record(row["text"], str(row["user"])) for row in ROWS]


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_gives_the_same_records(tmp_path, suffix, packing):
    content = PACKERS[packing](as_bytes(suffix, ROWS))
    assert read(tmp_path / f"a{suffix}{packing}".upper(), content, user_field="user") == RECORDS


@pytest.mark.parametrize(
    ("mark", "encoding", "option"),
    [
        (codecs.BOM_UTF8, "utf-8", None),
        (codecs.BOM_UTF8, "utf-8", "cp1252"),
        (codecs.BOM_UTF16_LE, "utf-16-le", None),
        (codecs.BOM_UTF16_BE, "utf-16-be", None),
        (codecs.BOM_UTF32_LE, "utf-32-le", None),
        (b"", "utf-16-le", "utf-16-le"),
        (b"", "cp1252", "windows-1252"),
    ],
)
def test_encodings_and_line_ends_change_nothing(tmp_path, mark, encoding, option):
    for end in ("\r\n", "\r"):
        for suffix in TEXT_FORMATS:
            content = mark + as_text(suffix, ROWS).replace("\n", end).encode(encoding)
            assert read(tmp_path / f"a{suffix}", content, user_field="user", encoding=option) == RECORDS
        content = zstd.compress(mark + f"5 µg{end}{end}b".encode(encoding))
        assert texts(tmp_path / "a.txt.zst", content, encoding=option) == ["5 µg\n\nb"]


@pytest.mark.parametrize("suffix", [".txt", *TEXT_FORMATS])
def test_an_unmarked_encoding_is_named_and_not_guessed(tmp_path, suffix):
    path, text = tmp_path / f"a{suffix}", as_text(suffix.replace("txt", "csv"), [{"text": "SECRET"}, {"text": "µ"}])
    line = text.count("\n", 0, text.index("µ")) + 1
    refused(path, text.encode("cp1252"), f"line {line}: this is not UTF-8.*`reading.encoding=.windows-1252.`")
    refused(path, text.encode("utf-16-le"), "line 1: .*`reading.encoding=.utf-16-le.`")
    refused(path, text.encode("utf-16-be"), "line 1: .*`reading.encoding=.utf-16-le.`")
    refused(path, text.encode("utf-16-le"), "byte order", encoding="utf-16")
    refused(path, text.encode("utf-16")[:-1], "not UTF-8|not valid JSON")


@pytest.mark.parametrize("suffix", FORMATS)
def test_field_names_match_in_any_case_and_spacing(tmp_path, suffix):
    path, options = tmp_path / f"a{suffix}", {"text_field": "note_text", "user_field": "patient_id"}
    assert read(path, as_bytes(suffix, [{"Patient ID": 1, "NOTE_TEXT ": "a"}]), **options) == [Record("a", "1")]
    assert texts(path, as_bytes(suffix, [{"Text": "a", "text": "b"}])) == ["b"]
    refused(path, as_bytes(suffix, [{"Text": "SECRET", "TEXT": "SECRET"}]), "several fields")
    refused(path, as_bytes(suffix, [{"SECRET": "SECRET"}]), "`text_field`")
    refused(path, as_bytes(suffix, [{"SECRET": 1, "text": "SECRET"}]), "`user_field`", user_field="user")


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".arrow"])
def test_a_dot_reaches_into_a_record(tmp_path, suffix):
    content = as_bytes(suffix, [{"a.b": "x", "Meta": {"other": 1, "patient": {"ID": 7}}}])
    assert read(tmp_path / f"a{suffix}", content, text_field="a.b", user_field="meta.patient.id") == [Record("x", "7")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", b"SECRET", "cannot be read"),
        ("a.csv.zst", b"SECRET", "cannot be read"),
        ("a.txt.gz", gzip.compress(b"SECRET" * 99, mtime=0)[:-9], "cut short"),
        ("a.jsonl.zst", zstd.compress(b'{"text": "SECRET"}\n' * 99)[:-2], "cut short"),
        ("a.csv", gzip.compress(b"SECRET", mtime=0), r"Add \.gz"),
        ("a.csv", b"PK\x03\x04SECRET", "Office"),
        ("a.docx", b"SECRET", "not in a known format"),
    ],
    ids=short,
)
def test_a_broken_file_is_never_skipped(tmp_path, name, content, message):
    refused(tmp_path / name, content, message, skip_broken=True)


@pytest.mark.parametrize("packing", [".gz", ".zst"])
def test_joined_files_are_read_to_the_end(tmp_path, packing):
    for suffix in (".jsonl", ".csv"):
        part = PACKERS[packing](codecs.BOM_UTF8 + as_bytes(suffix, ROWS))
        assert read(tmp_path / f"a{suffix}{packing}", part * 2, user_field="user") == RECORDS * 2


@pytest.mark.parametrize("packing", PACKERS)
def test_a_name_is_never_taken_for_a_pattern(tmp_path, packing):
    assert texts(tmp_path / f"a[1]*::b.txt{packing}", PACKERS[packing](b"a")) == ["a"]


@pytest.mark.parametrize("suffix", TEXT_FORMATS)
def test_an_empty_file_has_no_records(tmp_path, caplog, suffix):
    assert read(tmp_path / f"a{suffix}", "") == read(tmp_path / f"a{suffix}", "\n \n") == []
    assert f"a{suffix} holds no records" in caplog.text


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.txt", b"", b"x"),
        ("a.jsonl", b'{"text": "', b"x"),
        ("a.json", b'[{"text": "', b"x"),
        ("a.json", b'[{"text": [', b"1,"),
        ("a.json", b"[", b" "),
        ("a.csv", b"", b"x"),
        ("a.csv", b'text\n"', b"x" * 99 + b"\n"),
        ("a.jsonl", b"", b" " * 99 + b"\n"),
    ],
    ids=short,
)
def test_a_bomb_is_refused_without_being_unpacked(tmp_path, name, start, filler):
    content = zstd.compress(start) + zstd.compress(filler * (2**20 // len(filler))) * 10_000
    path = tmp_path / f"{name}.zst"
    assert peak_bytes(lambda: refused(path, content, r"line \d.*limit", max_record_chars=100_000)) < 4e6


def test_endless_blank_lines_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(plain_text, "_MAX_BLANK_LINES", 100)
    refused(tmp_path / "a.jsonl", '{"text": "a"}' + "\n" * 200, "line 2: the blank space")


def test_the_limit_is_exact_and_a_long_line_can_be_skipped(tmp_path):
    line = '{"text": "µ"}'
    content = f'{line}\n{{"text": "{"x" * 200_000}"}}\n{line} \n{line}'
    found = read(tmp_path / "a.jsonl", content, max_record_chars=len(line), skip_broken=True)
    assert found == [Record("µ"), Broken("too_long"), Broken("too_long"), Record("µ")]
    assert texts(tmp_path / "a.txt", "µµµ", max_record_chars=3) == ["µµµ"]
    assert read(tmp_path / "a.txt", "µµµµ", max_record_chars=3, skip_broken=True) == [Broken("too_long")]


@pytest.mark.parametrize("suffix", TEXT_FORMATS)
def test_memory_does_not_grow_with_the_file(tmp_path, suffix):
    (path := tmp_path / f"a{suffix}").write_bytes(as_bytes(suffix, [{"text": "word " * 1000}] * 300))
    assert peak_bytes(lambda: all(records(find([path])[0], ReadConfig()))) < 1e6


def test_plain_text_has_no_user(tmp_path):
    refused(tmp_path / "a.txt", "SECRET", "plain text.*`user_field`", user_field="user", skip_broken=True)
    assert read(tmp_path / "_SUCCESS", "", user_field="user") == []


def test_folders_are_read_in_order_and_nothing_twice(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("b.txt", "a/c.md", ".DS_Store"):
        (tmp_path / name).write_text(name)
    assert list(documents(find([tmp_path]))) == ["a/c.md", "b.txt"]
    with pytest.raises(InputError, match="named twice"):
        find([tmp_path, tmp_path / "b.txt"])


def test_a_source_travels_to_a_worker_and_its_stamp_follows_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "a.txt").write_text("abc")
    source, config = pickle.loads(pickle.dumps((*find(["a.txt"]), ReadConfig())))
    monkeypatch.chdir(tmp_path.parent)
    assert (str(source), source.size, list(records(source, config))) == ("a.txt", 3, [Record("abc")])
    assert json.loads(json.dumps(source.stamp)) == find([path])[0].stamp
    os.utime(path, ns=(1, 1))
    assert source.stamp != find([path])[0].stamp


@pytest.mark.parametrize(
    ("name", "value"),
    [("encoding", "ansii"), ("encoding", "hex"), ("delimiter", ",,"), ("header_line", 0), ("user_field", "")],
)
def test_a_wrong_setting_names_its_argument(name, value):
    with pytest.raises(InputError, match=f"{name}`"):
        ReadConfig(**{name: value})


@pytest.mark.parametrize(
    "text",
    [
        "Patient SECRET is HIV positive.",
        "SECRET",
        "SECRET " * 2000,
        "SECRET\0",
        "SECRET/SECRET",
        "/tmp/SECRET is ill",
        "SECRET is in notes.txt",
        "患者SECRET.txt",
        "https://SECRET.example is his page",
        "",
    ],
    ids=short,
)
def test_an_input_that_is_no_path_is_not_quoted(text):
    with pytest.raises(InputError, match="Input 1") as caught:
        find([text])
    assert "SECRET" not in "".join(traceback.format_exception(caught.value.with_traceback(None)))


def test_an_input_that_is_plainly_a_path_is_named(tmp_path):
    for name in ("notes.csv.gz", tmp_path / "nowhere"):
        with pytest.raises(InputError, match=f"{name} does not exist"):
            find(name)


@pytest.mark.parametrize("suffix", FORMATS)
def test_prompt_fields_are_joined_and_a_null_one_is_empty(tmp_path, suffix):
    rows = [{"q": "a", "r": "b", "text": "c"}, {"q": "a", "r": None, "text": "c"}, {"q": None, "r": None, "text": "c"}]
    found = read(tmp_path / f"a{suffix}", as_bytes(suffix, rows), prompt_field=["q", "r"])
    assert found == [Record("a\nb\nc", None, 4), Record("a\nc", None, 2), Record("c")]
