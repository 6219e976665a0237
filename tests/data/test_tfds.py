import socket
from pathlib import Path

import numpy as np
import pytest

from vaultgemma.data.prepare import prepare
from vaultgemma.data.sources.inputs import find
from vaultgemma.data.sources.reading import documents, records
from vaultgemma.data.sources.record import ReadConfig, Record
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.errors import InputError


@pytest.fixture(scope="module")
def notes_class():
    import tensorflow_datasets as tfds

    class ClinicNotes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"Body": tfds.features.Text(), "patient": tfds.features.Scalar(dtype=np.int64)}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {"train": self._generate_examples(["5 µg", "b"]), "test": self._generate_examples(["c"])}

        def _generate_examples(self, texts):
            return ((index, {"Body": text, "patient": 17}) for index, text in enumerate(texts))

    return ClinicNotes


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch, notes_class):
    """TFDS swallows network errors, so each attempt is noted as well as stopped."""
    from tensorflow_datasets.core.utils import gcs_utils

    attempts = []

    def stop(*arguments):
        attempts.append(arguments)
        raise OSError

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(socket, "getaddrinfo", stop)
    monkeypatch.setattr(socket.socket, "connect", stop)
    monkeypatch.setattr(gcs_utils, "exists", stop)
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)
    yield
    assert not attempts


def test_a_data_set_is_built_once_and_read_by_name_or_folder(tmp_path, capsys):
    (source,) = find(["tfds:clinic_notes"])
    assert capsys.readouterr().out == ""
    assert str(source) == "tfds:clinic_notes" and source.size > 0
    assert find([Path("tfds:clinic_notes:1.0.0")])[0].stamp == find([source.path])[0].stamp == source.stamp
    config = ReadConfig(text_field="body", user_field="patient")
    assert sorted(records(source, config)) == [Record("5 µg", "17"), Record("b", "17")]
    assert list(documents(find([source.path]), "body", ReadConfig(split="test"))) == ["c"]
    with pytest.raises(InputError, match="named twice"):
        find(["tfds:clinic_notes", source.path])
    with pytest.raises(InputError, match=r"`reading\.split`"):
        list(documents([source], "body", ReadConfig(split="dev")))
    with pytest.raises(InputError, match=r"record 1: .*`text_field`"):
        list(documents([source]))
    for shard in source.path.glob("*train.array_record*"):
        shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(InputError, match=r"damaged|cannot be read"):
        list(documents([source], "body"))


@pytest.mark.slow
def test_a_built_data_set_trains_with_the_sequence_as_the_unit(tmp_path, run):
    prepared = prepare(
        ["tfds:clinic_notes"],
        tmp_path / "o",
        sequence_length=2,
        tokenizer=ByteTokenizer(),
        text_field="body",
        unit="sequence",
    )
    result = run.train(f"data.train={tmp_path}/o", "data.heldout=null", "privacy.batch_size=2", "train.stop_after=1")
    assert (prepared.sequences, result.step, result.private, run.report()["unit"]) == (4, 1, True, "sequence")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_such_notes", "TFDS_DATA_DIR"),
        ("", "not the name"),
        ("Zelda has HIV", "^What follows tfds: is not the name"),
        ("somebody:notes", "not the name"),
        ("clinic_notes/other", "cannot be built"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        find([f"tfds:{name}"])
