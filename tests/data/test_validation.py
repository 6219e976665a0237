"""Units that are set aside are in one folder and not the other, however often the call is stopped or repeated."""

import shutil

import numpy as np
import pytest

from tests.running import crash, snapshot
from vaultgemma.data import passages, public
from vaultgemma.data.accounts import Kept
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.stages import clean, read, write
from vaultgemma.data.validation import Split
from vaultgemma.errors import InputError
from vaultgemma.jobs import account

ROWS = [{"patient": number % 60, "text": f"<{number % 60}> visit <{number}>"} for number in range(180)]
ALL = sorted(row["text"] for row in ROWS)


@pytest.fixture
def split(tmp_path):
    def split(rows=ROWS, out="train", unit="user", **changes):
        options = {"sequence_length": 16, "tokenizer": "bytes", "filters": False, "workers": 1, "unit": unit}
        options |= {"user_field": "patient" if unit == "user" else None}
        options |= {"validation": 0.4, "validation_out": tmp_path / f"{out}-aside"}
        return prepare(iter(rows), tmp_path / out, **options | changes)

    return split


def texts(folder):
    data = Sequences(folder)
    tokens = np.concatenate(data.read_stored(np.arange(len(data))))
    documents = np.split(tokens, np.flatnonzero(tokens == data.tokenizer.eos_id) + 1)[:-1]
    return [data.tokenizer.decode(document[:-1].tolist()) for document in documents]


def patients(folder):
    return {text.split()[0] for text in texts(folder)}


def assert_partition(folder):
    assert sorted(texts(folder / "train") + texts(folder / "train-aside")) == ALL
    assert not patients(folder / "train") & patients(folder / "train-aside")


def test_a_user_is_whole_in_one_part(tmp_path, split, monkeypatch):
    monkeypatch.setattr(read, "_LEAST_PIECE", 20_000)
    prepared = split()
    assert_partition(tmp_path)
    assert prepared.units + prepared.validation.units == 60
    assert prepared.dropped == {"for_validation": prepared.validation.documents_kept}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["train", "train-aside"]


@pytest.mark.parametrize("unit", ["document", "sequence"])
def test_no_document_is_cut_in_two(tmp_path, split, unit):
    split(unit=unit)
    assert sorted(texts(tmp_path / "train") + texts(tmp_path / "train-aside")) == ALL


def test_copies_of_a_document_are_packed_into_one_part(tmp_path, split):
    split(ROWS + ROWS, unit="sequence")
    assert not set(texts(tmp_path / "train")) & set(texts(tmp_path / "train-aside"))


def test_one_long_text_is_split_by_its_sequences(tmp_path, split):
    text = "".join(f"{number:016d}" for number in range(100))
    split([{"text": text}], unit="sequence")
    parts = [Sequences(tmp_path / name) for name in ("train", "train-aside")]
    rows = [data.tokenizer.decode(row.tolist()) for data in parts for row in data.read_stored(np.arange(len(data)))]
    assert "".join(sorted(rows)) == text


def test_a_units_part_follows_from_the_key_and_that_unit_alone():
    def aside(key, unit, text):
        part = Split(part="validation", share=0.1, key=key)
        return np.array([part.takes(unit, owner, text) for owner in range(4000)])

    for unit in ("user", "document"):
        assert (aside("01", unit, "Some text.") == aside("01", unit, "")).all()
    assert aside("01", "user", "").mean() == pytest.approx(0.1, abs=0.015)
    assert (aside("01", "user", "") & aside("02", "user", "")).mean() == pytest.approx(0.01, abs=0.005)


def test_a_repeated_call_changes_nothing_and_another_is_refused(tmp_path, split):
    first, before = split(), snapshot(tmp_path)
    assert split() == first
    for changes in ({"validation": 0.3}, {"validation": None, "validation_out": None}):
        with pytest.raises(InputError, match="the same `validation`"):
            split(**changes)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("lost", ["train", "train-aside"])
def test_a_lost_part_is_made_again_of_the_same_units(tmp_path, split, lost):
    split()
    shutil.rmtree(tmp_path / lost)
    with pytest.raises(InputError, match="other records"):
        split(ROWS[1:])
    split()
    assert_partition(tmp_path)
    assert "prepared again" in account.read(tmp_path / lost).notes[0]


def test_a_capped_part_that_is_made_again_does_not_get_its_budget_again(tmp_path, split):
    split(budget=2)
    shutil.rmtree(tmp_path / "train-aside")
    split()
    with pytest.raises(InputError, match="missing or damaged"):
        account.read(tmp_path / "train-aside")
    assert account.change(tmp_path / "train-aside", recover=True).budget == 2


def test_a_stopped_calls_key_is_not_used_with_another_share(tmp_path, split, monkeypatch):
    seal = write.seal
    with monkeypatch.context() as patch:
        patch.setattr(write, "seal", lambda job, found: crash() if job.split.part == "training" else seal(job, found))
        with pytest.raises(OSError, match="power"):
            split()
    split(validation=0.1, validation_out=tmp_path / "smaller")
    assert public.shared_units(Sequences(tmp_path / "train-aside"), Sequences(tmp_path / "train"))


@pytest.mark.parametrize("part", ["validation", "training"])
def test_a_stopped_call_resumes_with_its_key(tmp_path, monkeypatch, part):
    source = tmp_path / "rows.csv"
    source.write_text("patient,text\n" + "".join(f"{row['patient']},{row['text']}\n" for row in ROWS))
    options = {"sequence_length": 16, "tokenizer": "bytes", "filters": False, "unit": "user", "user_field": "patient"}
    options |= {"validation": 0.4, "validation_out": tmp_path / "train-aside", "workers": 1}
    seal, cleaned, clean_one = write.seal, [], clean.clean
    with monkeypatch.context() as patch:
        patch.setattr(write, "seal", lambda job, manifest: crash() if job.split.part == part else seal(job, manifest))
        with pytest.raises(OSError, match="power"):
            prepare(source, tmp_path / "train", **options)

    def counted(job, *arguments):
        cleaned.append(job.split.part)
        return clean_one(job, *arguments)

    counted.__name__ = "clean"
    monkeypatch.setattr(clean, "clean", counted)
    prepare(source, tmp_path / "train", **options)
    assert part not in cleaned
    assert_partition(tmp_path)


@pytest.mark.slow
def test_workers_split_into_a_bucket(tmp_path, cloud, monkeypatch):
    monkeypatch.setattr(read, "_LEAST_PIECE", 12_000)
    names = [f"gs://bucket/{tmp_path.name}/{part}" for part in ("train", "aside")]
    options = {"sequence_length": 16, "tokenizer": "bytes", "filters": False, "unit": "user", "user_field": "patient"}
    options |= {"validation": 0.4, "validation_out": names[1], "workers": 2}
    assert prepare(ROWS, names[0], **options) == prepare(ROWS, names[0], **options)
    assert sorted(texts(names[0]) + texts(names[1])) == ALL
    assert not patients(names[0]) & patients(names[1])
    assert not [name for name in cloud.objects if name.startswith(tmp_path.name) and "preparing" in name]


def test_only_the_two_parts_of_one_split_count_as_other_people(tmp_path, split):
    split(), split(out="again"), split(out="whole", validation=None, validation_out=None)
    train, aside, *others = (Sequences(tmp_path / name) for name in ("train", "train-aside", "again-aside", "whole"))
    assert not aside.has_text_of(train)
    assert all(part.has_text_of(other) for part in (train, aside) for other in others)
    assert not passages.share_a_user(*(public.passages_of(part.sources[0]) for part in (train, aside)))


@pytest.mark.parametrize("later", [{}, {"validation": None, "validation_out": None}])
def test_the_parts_keep_two_accounts_until_another_folder_holds_people_of_both(tmp_path, split, later):
    def accounts(*names):
        return [Kept(Sequences(tmp_path / name).sources[0]).account for name in names]

    split(budget=3)
    first, second = accounts("train", "train-aside")
    assert first.id != second.id
    assert first.budget == second.budget == 3
    split(out="later", **later)
    assert len({account.id for account in accounts("train", "train-aside", "later")}) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"validation": 1}, "below 1"),
        ({"validation": None}, "go together"),
        ({"validation_out": None}, "go together"),
        ({"validation_out": "train/inside"}, "lies in the other"),
        ({"validation": 1e-12}, "is left for validation"),
    ],
)
def test_a_bad_split_is_refused_and_leaves_nothing(tmp_path, split, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        split(**changes)
    assert not [*tmp_path.iterdir()]
