import gzip
import random

import pyarrow as pa
import pytest

from tests.data.inputs import as_arrow, as_parquet, read, read_all, refused, texts
from vaultgemma.data.sources.inputs import find
from vaultgemma.data.sources.reading import records
from vaultgemma.data.sources.record import Broken, ReadConfig, Record
from vaultgemma.errors import InputError


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())])
def test_each_kind_of_text_column_across_row_groups(tmp_path, kind):
    content = as_parquet({"text": pa.array(["µ", None, "b\r\n"], kind)}, row_group_size=2)
    assert texts(tmp_path / "a.parquet", content) == ["µ", "", "b\r\n"]


def test_a_name_that_only_describes_the_pages(tmp_path):
    assert texts(tmp_path / "a.parquet.gz", as_parquet({"text": ["a"]}, compression="gzip")) == ["a"]


def test_a_value_that_is_not_utf8_is_one_broken_record(tmp_path):
    content = as_parquet({"text": pa.array([b"a", b"SECRET\xb5", b"b"]).view(pa.string())})
    refused(tmp_path / "a.parquet", content, "row 2: .*not valid Unicode")
    assert read(tmp_path / "a.parquet", content, skip_broken=True) == [Record("a"), Broken("encoding"), Record("b")]


def test_a_wrong_column_or_file_is_refused(tmp_path):
    path, whole = tmp_path / "a.parquet", as_parquet({"text": ["SECRET"]}, write_page_checksum=True, compression=None)
    refused(path, as_parquet({"text": [["SECRET"]]}), "holds lists")
    refused(path, as_parquet({"text": [7]}), "row 1: .*not a string")
    for content in (b"", b"SECRET", whole[:-3], whole.replace(b"SECRET", b"SECRES", 1)):
        refused(path, content, "cannot be read", skip_broken=True)
    rounded = as_parquet({"text": ["a"], "id": pa.array([2**24 + 1.0], pa.float32())})
    refused(path, rounded, "lost digits", user_field="id")


def test_damaged_metadata_never_ends_the_process(tmp_path):
    whole = as_parquet({"text": ["SECRET"]}, store_schema=False)
    for index in range(len(whole) - 8 - int.from_bytes(whole[-8:-4], "little"), len(whole)):
        try:
            read(tmp_path / "a.parquet", whole[:index] + b"\0" + whole[index + 1 :])
        except InputError as error:
            assert "SECRET" not in str(error)


def test_a_giant_value_is_refused_by_the_metadata(tmp_path):
    giant, path = "x" * 3_000_000, tmp_path / "a.parquet"
    refused(path, as_parquet({"text": [giant]}), "row 1 or a later one.*limit", max_record_chars=99)
    refused(path, as_parquet({"text": ["a"] * 9 + [giant]}, compression="zstd"), "unpacks", max_record_chars=99)
    refused(tmp_path / "a.parquet.gz", gzip.compress(b"PAR1" + giant.encode()), "unpacks", max_record_chars=99)


def test_a_row_group_is_not_held_whole(tmp_path):
    generator = random.Random(0)
    rows = [generator.randbytes(500).hex() for _ in range(20_000)]
    (path := tmp_path / "a.parquet").write_bytes(as_parquet({"text": rows}))
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() for _ in records(find([path])[0], ReadConfig())) - before < 10e6


@pytest.mark.parametrize("compression", ["lz4", "zstd"])
def test_a_giant_arrow_buffer_is_refused_before_it_is_unpacked(tmp_path, monkeypatch, compression):
    content = as_arrow([{"text": "x" * 3_000_000}], compression=compression)
    monkeypatch.setattr(pa.ipc, "open_stream", None)
    refused(tmp_path / "a.arrow", content, "unpacks", max_record_chars=99)


def test_a_damaged_arrow_file_never_ends_the_process(tmp_path):
    whole = as_arrow([{"text": "SECRET"}, {"text": "b"}])
    refused(tmp_path / "a.arrow", whole[:-12], "cannot be read")
    for index in range(len(whole)):
        try:
            read(tmp_path / "a.arrow", whole[:index] + b"\x7f" + whole[index + 1 :])
        except InputError as error:
            assert "SECRET" not in str(error)


def test_categories_as_polars_keeps_them():
    column = pa.DictionaryArray.from_arrays(pa.array([1, None, 0], pa.uint32()), pa.array(["a", "b"], pa.string_view()))
    assert read_all(pa.table({"text": column})) == [Record("b"), Record(""), Record("a")]
