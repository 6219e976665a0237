import uuid
from decimal import Decimal

import numpy as np
import pytest

from tests.data.inputs import as_bytes, read, refused
from vaultgemma.data.sources.record import Broken
from vaultgemma.data.sources.users import BadIdError, canonical

KEY = uuid.UUID("0a1b2c3d-4e5f-4a6b-8c7d-9e0f1a2b3c4d")
PEOPLE = [
    [17, 17.0, np.int64(17), np.float32(17), Decimal("17.000"), b"17", b"17".ljust(16, b"\0"), "1.7E+01", "+17"],
    [18, " 18\t", "0018", "18.0", "18,00", "'0018", '="0018"', "１８", "١٨", "\ufeff18\u200b", "18\u00a0"],
    [170, "170.0", Decimal("1.7E+2")],
    [0, "000", -0.0, "0.0"],
    [1000, "1,000", "1 000", "1,000.00", "1.000,00", "1000.000", "1e+03", 1e3],
    [1.5, "1.50", "1,5"],
    [123456789, "123-45-6789", "123 45 6789", "123.456.789", "1.23456789E8"],
    [2**53 + 1, "9007199254740993"],
    [2**53],
    ["José Núñez", "Jose\u0301 Nu\u0301n\u0303ez", "JOSE  NUNEZ", "JosÃ© NÃºÃ±ez", "José Núñez".encode()],
    ["Işık", "IŞIK"],
    ["MRN-0042", "mrn 0042", "mrn_0042"],
    [KEY, KEY.bytes, KEY.hex, f"{{{KEY}}}".upper()],
    ["12e45"],
    ["Nan"],
    ["王伟"],
    ["王芳"],
    ["a/0000001_1.xml"],
    ["a/0000011.xml"],
]


@pytest.mark.parametrize("spellings", PEOPLE, ids=lambda spellings: ascii(spellings[0]))
def test_one_person_is_one_unit(spellings):
    assert len(set(map(canonical, spellings))) == 1


def test_different_people_stay_apart():
    assert len({canonical(spellings[0]) for spellings in PEOPLE}) == len(PEOPLE)
    assert len({canonical(f"{prefix}{number}") for prefix in ("", "p") for number in range(2000)}) == 4000


@pytest.mark.parametrize(
    "value",
    [
        *(None, "", " \u200b", "-", "NULL", "n/a", "NaN", "\\N", "#REF!", "None", float("nan"), True, [1], {"a": 1}),
        *(2.0**53, np.float32(2**24), "1.23457E+11", "9007199254740994.0", "17.000"),
    ],
    ids=ascii,
)
def test_an_id_that_names_nobody_for_certain_is_refused(value):
    with pytest.raises(BadIdError):
        canonical(value)


@pytest.mark.parametrize("missing", [None, " "])
@pytest.mark.parametrize(
    ("suffix", "place"), [(".jsonl", "line 2"), (".json", "line 6"), (".csv", "line 3"), (".parquet", "row 2")]
)
def test_a_missing_id_is_never_skipped(tmp_path, suffix, place, missing):
    content = as_bytes(suffix, [{"id": "SECRET", "text": "SECRET"}, {"id": missing, "text": "SECRET"}])
    refused(tmp_path / f"a{suffix}", content, f"{place}.*has no value", user_field="id", skip_broken=True)


def test_a_broken_text_keeps_its_owner_and_excuses_no_id(tmp_path):
    path, options = tmp_path / "a.jsonl", {"user_field": "id", "skip_broken": True}
    assert read(path, '{"id": 7, "text": 1}', **options) == [Broken("not_a_string", "7")]
    refused(path, '{"text": 1}', "line 1: there is no field 'id'", **options)
    refused(tmp_path / "a.csv", "text,id\nSECRET\n", "line 2: .*has no value", **options)
