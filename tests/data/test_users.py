import contextlib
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
    [1000, "1,000", "1 000", "1,000.00", "1.000,00", "1000.000000", "1e+03", 1e3],
    [1.5, "1.5", "1,5", Decimal("1.50")],
    ["19900101-1230", "19900101.1230", "19900101,1230", "19900101 1230", 199001011230, 19900101.123, "19900101.123"],
    ["19900101-1231"],
    ["900101-1200", "900101.1200", 900101.12],
    ["19900102-0000", "19900102.0000"],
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
    ["राम", "रा\u200dम"],
    ["रीमा"],
    ["रोमा"],
    ["ज़ोया", "\u095bोया", "जोया"],
    ["चाँद", "चांद"],
    ["श्रीमान्", "श्रीमान"],
    ["ராமா"],
    ["ரோமா"],
    ["นิด"],
    ["นุด"],
    ["กุ้ง", "ก\u0e49\u0e38ง", "กุ้\u0e49ง"],
    ["ゴトウ", "ｺﾞﾄｳ"],
    ["コトウ"],
    ["مُحَمَّد", "محمد", "محـمد"],
    ["דָּוִד", "דוד"],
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
        *(2.0**53, np.float32(2**24), "1.23457E+11", "9007199254740994.0", "17.000", "4711.10", "471,10", "4711.0000"),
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


@pytest.mark.parametrize("whole", ["1", "12", "123", "4711", "900101", "19900101", "0042"])
def test_no_mark_between_two_groups_of_digits_makes_two_people(whole):
    for tail in ("1", "10", "01", "120", "000", "1230", "1200", "0000", "123450"):
        found = set()
        for mark in ("", *"-./, _"):
            with contextlib.suppress(BadIdError):
                found.add(canonical(whole + mark + tail))
        assert len(found) == 1


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_second_header_that_became_a_record_is_refused(tmp_path, suffix):
    rows = [{"patient": "17", "visit": "v1", "text": "text"}, {"patient": "visit", "visit": "patient", "text": "text"}]
    refused(tmp_path / f"a{suffix}", as_bytes(suffix, rows), "2: its id and its text are names", user_field="patient")
