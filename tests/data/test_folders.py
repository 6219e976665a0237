"""Folders that are one data set: partitioned, saved by `datasets`, or with a file for each split."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.inputs import as_arrow, as_bytes, read_all, save_to_disk
from vaultgemma.data.sources.record import Record
from vaultgemma.errors import InputError


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def test_a_partitioned_table_has_its_users_in_its_folders(tmp_path):
    table = pa.table({"year": [1, 2, 2], "patient": ["José/7", "JOSE 7", "0018"], "text": ["a", "b", "c"]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["year", "patient"])
    write(tmp_path, {"_SUCCESS": b"", "_common_metadata": b"PAR1\0"})
    expected = [Record("a", "jose7"), Record("b", "jose7"), Record("c", "18")]
    assert sorted(read_all(tmp_path, user_field="patient")) == expected
    assert sorted(read_all(tmp_path.glob("*/*/*.parquet"), user_field="Patient")) == expected
    pq.write_to_dataset(pa.table({"patient": pa.nulls(1, pa.string()), "text": ["d"]}), tmp_path, ["patient"])
    with pytest.raises(InputError, match="has no value"):
        read_all(tmp_path, user_field="patient")


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet", ".arrow"])
def test_a_files_own_field_comes_before_its_folders(tmp_path, suffix):
    rows = {"a": {"text": "a"}, "b": {"User": 2, "text": "b"}}
    write(tmp_path / "user=1", {name + suffix: as_bytes(suffix, [row]) for name, row in rows.items()})
    assert read_all(tmp_path, user_field="user") == [Record("a", "1"), Record("b", "2")]


def test_a_saved_data_set_is_read_by_split_and_without_its_caches(tmp_path):
    for split in ("train", "test"):
        save_to_disk(tmp_path / split, [{"text": split}])
    write(
        tmp_path, {"dataset_dict.json": b'{"splits": ["train", "test"]}', "train/cache-1.arrow": as_arrow([{"a": 1}])}
    )
    assert read_all(tmp_path) == read_all(tmp_path / "train") == [Record("train")]
    assert read_all(tmp_path, split="test") == read_all(tmp_path / "test", split="test") == [Record("test")]
    with pytest.raises(InputError, match="one of train, test"):
        read_all(tmp_path, split="dev")
    with pytest.raises(InputError, match="not the split 'train'"):
        read_all(tmp_path / "test", split="train")
    (tmp_path / "train/state.json").write_text("[")
    with pytest.raises(InputError, match=r"state\.json is damaged"):
        read_all(tmp_path)


@pytest.mark.extras
def test_what_datasets_itself_writes_is_read(tmp_path):
    import datasets

    rows = {"train": [{"id": 7, "text": "a"}, {"id": 8, "text": "b"}], "test": [{"id": 9, "text": "c"}]}
    saved = datasets.DatasetDict({split: datasets.Dataset.from_list(part) for split, part in rows.items()})
    saved.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    loaded = datasets.load_from_disk(tmp_path).map(lambda row: {"text": "changed"})
    assert read_all(tmp_path, user_field="id") == [Record("a", "7"), Record("b", "8")]
    assert read_all(loaded["test"], user_field="id") == [Record("changed", "9")]


def test_a_cache_of_datasets_is_read_by_split(tmp_path):
    names = ["notes-train-00000-of-00001.arrow", "notes-test.arrow", "cache-1.arrow"]
    write(tmp_path, {"dataset_info.json": b"{}"} | {name: as_arrow([{"text": name}]) for name in names})
    assert (read_all(tmp_path), read_all(tmp_path, split="test")) == ([Record(names[0])], [Record(names[1])])


def test_a_split_is_the_files_that_are_named_for_it(tmp_path):
    names = ["README.md", "data/train-00-of-02.txt", "pretrain.txt", "test.txt", "train.txt", "train/a.txt"]
    write(folder := tmp_path / "train_data", {name: name.encode() for name in names})
    assert {record.text for record in read_all(folder, split="train")} == {names[1], *names[4:]}
    assert len(read_all(folder)) == len(names)
    assert len(read_all([folder / "train", folder / "train.txt"], split="train")) == 2
    for inputs, split in (([folder], "dev"), ([folder / "train.txt", folder / "test.txt"], "train")):
        with pytest.raises(InputError, match=f"{inputs[-1]} has no split"):
            read_all(inputs, split=split)
