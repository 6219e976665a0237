"""Every flag of `prepare`, with every format, is used or refused."""

import itertools
import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import typer

from tests.data.corpus import note
from tests.data.inputs import as_bytes, as_table, save_to_disk
from vaultgemma.cli import main as cli
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data.sources.inputs import find
from vaultgemma.data.stages.workers import Workers
from vaultgemma.errors import InputError, naming_flags
from vaultgemma.privacy.account import Account

COMMAND = typer.main.get_command(cli.app).commands["prepare"]
TABLES = {".csv", ".tsv", "table.txt"}
ENCODED = {*TABLES, ".txt", ".jsonl", ".json"}
FORMATS = {*ENCODED, ".parquet", ".arrow", "partitioned", "saved", "tfds"}
RECORDS = FORMATS - {".txt"}
TEXTS = [f'Ask: 5" µg, a@b.org {note(0, 30)}', *(f"Ask: {note(seed, 2)}" for seed in range(1, 6))]
ROWS = [{"text": text, "body": "Other.", "user": "17", "ids": [70, 71]} for text in TEXTS]
BASE = {"--seq-len": "64", "--tokenizer": "bytes", "--unit": "sequence", "--workers": "1"}


class Case(NamedTuple):
    value: str | None  # None for a switch.
    used_with: set[str] = FORMATS  # With any other format it is refused, by a message that names it.
    beside: str = ""  # Other flags, on both sides of the comparison.
    form: str = "plain"  # Of the input.


CASES = {
    "--out": Case("elsewhere"),
    "--seq-len": Case("32"),
    "--tokenizer": Case("{root}/other.model"),
    "--unit": Case("document"),
    "--user-field": Case("user", RECORDS, "--unit user"),
    "--public": Case(None),
    "--declared-units": Case("9", beside="--unit document"),
    "--count-epsilon": Case("0.5", beside="--unit document"),
    "--public-count": Case(None, beside="--unit document"),
    "--budget": Case("3"),
    "--budget-delta": Case("1e-7", beside="--budget 3"),
    "--account": Case("apart"),
    "--validation": Case("0.5", set()),  # test_validation.py uses the two together.
    "--validation-out": Case("aside", set()),
    "--chat": Case(None, set()),  # Bytes have no template. test_chat.py uses a model.
    "--overflow": Case("truncate", beside="--prompt-end Ask:"),
    "--prompt-field": Case("body", RECORDS),
    "--prompt-end": Case("Ask:"),
    "--filter": Case("emails=false"),
    "--no-filters": Case(None),
    "--decontaminate": Case("{root}/benchmark.txt"),
    "--weight": Case("1", beside="{root}/benchmark.txt --weight 99"),
    "--allow-private-tokenizer": Case(None, beside="--tokenizer {root}/own.model"),
    "--workers": Case("97"),
    "--ray": Case("local", set()),  # test_workers.py uses a cluster.
    "--scratch": Case("work"),
    "--text-field": Case("body", RECORDS),
    "--tokens-field": Case("ids", {".jsonl", ".json", ".parquet", ".arrow", "partitioned", "saved", "tfds"}),
    "--encoding": Case("windows-1252", ENCODED),
    "--skip-broken": Case(None, form="broken"),
    "--delimiter": Case("~", TABLES, form="tilde"),
    "--header-line": Case("2", TABLES, form="titled"),
    "--no-quotes": Case(None, TABLES, form="unquoted"),
    "--split": Case("test", {"saved", "tfds"}),
    "--max-record-chars": Case("99", set()),
    "--json": Case(None),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("flags")
    (root / "benchmark.txt").write_text(note(0, 30))
    for name, text in (("own", TEXTS[0]), ("other", note(9, 30))):
        tokenizers.train([{"text": text}], root / f"{name}.model", 300, public=True)
    return root


def build_tfds(folder, monkeypatch):
    import tensorflow_datasets as tfds

    class FlagNotes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {name: tfds.features.Text() for name in ROWS[0]} | {"ids": tfds.features.Sequence(np.int32)}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {"train": self._generate_examples(ROWS), "test": self._generate_examples(ROWS[:1])}

        def _generate_examples(self, rows):
            return enumerate(rows)

    monkeypatch.setenv("TFDS_DATA_DIR", str(folder))
    return find("tfds:flag_notes")[0].path


def write(folder, kind, form):
    """The rows in that format, and in that form if it has one."""
    if kind == "saved":
        save_to_disk(folder / "train", ROWS)
        save_to_disk(folder / "test", ROWS[:1])
        contents = {"dataset_dict.json": b'{"splits": ["train", "test"]}'}
    elif kind == "partitioned":
        rows = [{name: value for name, value in row.items() if name != "user"} for row in ROWS]
        contents = {"user=17/0.parquet": as_bytes(".parquet", rows)}
    elif kind == ".txt":
        contents = {f"{number}.txt": text.encode() for number, text in enumerate(TEXTS)}
    elif kind in TABLES:
        delimiter = "~" if form == "tilde" else "," if kind == ".csv" else "\t"
        rows = [row | {"ids": 70} for row in ROWS]
        if form == "unquoted":
            rows = [row | {"text": row["text"].replace(",", "")} for row in rows]
        title = delimiter.join("abcd") + "\n" if form == "titled" else ""
        contents = {f"a{kind}": (title + as_table(rows, delimiter=delimiter)).encode()}
    else:
        contents = {f"a{kind}": as_bytes(kind, ROWS)}
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        is_broken = form == "broken" and kind in ENCODED
        (folder / name).write_bytes(content.replace("µ".encode(), b"\xb5") if is_broken else content)
    return folder


@pytest.fixture
def outcome(tmp_path, monkeypatch, capsys):
    """All that a command line leads to but the data card, which would repeat even a flag that is ignored."""
    numbers, counts, close = itertools.count(), [], Workers.close
    monkeypatch.setattr(Workers, "close", lambda workers: counts.append(workers._count) or close(workers))
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def outcome(*words):
        (folder := tmp_path / f"run{next(numbers)}").mkdir()
        monkeypatch.chdir(folder)
        defaults = [word for pair in {**BASE, "--out": "out"}.items() if pair[0] not in words for word in pair]
        capsys.readouterr()
        try:
            COMMAND.main([*map(str, words), *defaults], standalone_mode=False)
        except InputError as error:
            return str(error)
        stored = {str(path): path.suffix == ".array_record" and path.read_bytes() for path in Path().rglob("*")}
        kept = Account(Path("out/account")).refresh()
        return capsys.readouterr().out, stored, counts[-1], kept.budget, kept.delta

    with naming_flags():
        yield outcome


def test_every_flag_has_a_case():
    assert {param.opts[0] for param in COMMAND.params} == {"inputs", *CASES}


@pytest.mark.parametrize("kind", sorted(FORMATS))
def test_every_flag_is_used_or_refused(tmp_path, monkeypatch, root, outcome, kind):
    built = build_tfds(tmp_path, monkeypatch) if kind == "tfds" else None
    sources = {form: built or write(tmp_path / form, kind, form) for form in {case.form for case in CASES.values()}}
    plain = outcome(sources["plain"])
    assert isinstance(plain, tuple) and plain == outcome(sources["plain"])
    for flag, case in CASES.items():
        line = [sources[case.form], *case.beside.format(root=root).split()]
        if case.form == "broken" and kind not in ENCODED:
            line += ["--max-record-chars", "99"]
        found = outcome(*line, flag, *([case.value.format(root=root)] if case.value else []))
        if kind in case.used_with:
            without = plain if line == [sources["plain"]] else outcome(*line)
            assert isinstance(found, tuple) and found != without, (flag, found)
        else:
            assert isinstance(found, str) and flag in found, flag


@pytest.mark.parametrize("flag", [flag for flag, case in CASES.items() if case.value])
def test_a_flag_with_two_values_uses_both_or_is_refused(tmp_path, root, outcome, flag):
    (tmp_path / "other.txt").write_text(note(99, 30))
    pairs = {
        "--prompt-field": ["body", "user"],
        "--filter": ["emails=false", "phones=false"],
        "--decontaminate": [root / "benchmark.txt", tmp_path / "other.txt"],
        "--weight": ["1", "2"],
    }
    first, second = pairs.get(flag, ["other", "local"])
    source = write(tmp_path / "in", ".jsonl", "plain")
    both = outcome(source, flag, first, flag, second)
    if flag in pairs:
        assert both != outcome(source, flag, second)
    else:
        assert both.startswith(f"{flag} is given more than once")


def test_only_two_different_values_are_refused(tmp_path, outcome):
    source = write(tmp_path / "in", ".jsonl", "plain")
    assert "emails more than one value" in outcome(source, "--filter", "emails=false", "--filter", "emails=true")
    assert json.loads(outcome(source, "--unit", "document", "--unit=document", "--json")[0])["units"] == len(ROWS)
