import gzip

import pytest

from vaultgemma.data import sources
from vaultgemma.errors import InputError


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content)
    return list(sources.documents(sources.find([tmp_path / name]), **options))


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.txt", "5 µg\n\nb".encode(), ["5 µg\n\nb"]),
        ("a.TXT", "\ufeff5 µg\r\n\r\nb".encode(), ["5 µg\n\nb"]),
        ("a.jsonl", '\ufeff{"text": "a\u2028b"}\r\n\r\n{"id": 1, "text": "c\\r"}'.encode(), ["a\u2028b", "c\r"]),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n', mtime=0), ["a"]),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, documents):
    assert read(tmp_path, name, content) == documents


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "SECRET\nµ".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.txt", "SECRET".encode("utf-16"), "not UTF-8"),
        ("a.txt", "SECRET".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "SECRET', "line 2: not valid JSON"),
        ("a.jsonl", b"[" * 100_000, "line 1: not valid JSON"),
        ("a.jsonl", b'"SECRET"', "line 1: not an object"),
        ("a.jsonl", b'{"SECRET": "SECRET"}', "--text-field"),
        ("a.jsonl", b'{"text": ["SECRET"]}', "not a string"),
        ("a.jsonl", b'{"text": "SECRET\\ud800"}', "not valid Unicode"),
        ("a.jsonl.gz", b"SECRET", "cannot be read"),
        ("a.txt.gz", gzip.compress(b"SECRET" * 99, mtime=0)[:-9], "cannot be read"),
        ("a.docx", b"SECRET", "not in a known format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_and_not_quoted(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path, name, content)
    assert name in str(caught.value) and "SECRET" not in str(caught.value)


def test_folders_are_read_in_order_and_nothing_twice(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("b.txt", "a/c.md", ".DS_Store"):
        (tmp_path / name).write_text(name)
    assert list(sources.documents(sources.find([tmp_path]))) == ["a/c.md", "b.txt"]
    with pytest.raises(InputError, match="named twice"):
        sources.find([tmp_path, tmp_path / "b.txt"])


def test_a_built_tfds_data_set(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    class Notes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict({"body": tfds.features.Text()})
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from enumerate([{"body": "5 µg"}, {"body": "b"}])

    builder = Notes(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    assert sorted(sources.documents(sources.find([builder.data_dir]), "body")) == ["5 µg", "b"]
