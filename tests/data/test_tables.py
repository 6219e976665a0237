import gzip

import pytest

from tests.data.inputs import read, refused, short, texts
from vaultgemma.data.sources import tables
from vaultgemma.data.sources.record import Broken, Record


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"a, b; c"\n2,d',
        'id;text\n1;"a, b; c"\n2;d\n',
        "id\ttext\n1\ta, b; c\n2\td\n",
        "sep=~\nid~text\n1~a, b; c\n2~d\n",
        '"text"|"id"\n"a, b; c"|"1"\n"d"|"2"\n',
        'id, text\n1, "a, b; c"\n2, d\n',
        'Clinic notes,\n,\n# Exported: May 1, 2024\nid,text\n1,"a, b; c"\n2,d\n',
        'Text\n\nid,text\n1,"a, b; c"\n2,d\n',
        'Notes, May 2024\nid;text\n1;"a, b; c"\n2;d\n',
        '\nid,text\n\n1,"a, b; c"\n   \n2,d\n,\n,\n',
        'id,text,\n1,"a, b; c",\n2,d,\n',
        'id,text\n1,"a, b; c",\n2,d,\n',
        'id,text,\n1,"a, b; c"\n2,d\n',
        ',id,"wrapped\nname",text\n0,1,,"a, b; c"\n1,2,,d\n',
        'id,text\r\r\n1,"a, b; c"\r\r\n2,d\r\r\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert read(tmp_path / "a.csv", content, user_field="id") == [Record("a, b; c", "1"), Record("d", "2")]


def test_cells_are_kept_as_they_are(tmp_path):
    content = f'id,text\n1, a 5" cut \n2,\n3,007\n4,"x\n\n# y"\n5,{"z" * 200_000}\n6,text'
    assert texts(tmp_path / "a.csv", content) == [' a 5" cut ', "", "007", "x\n\n# y", "z" * 200_000, "text"]
    assert texts(tmp_path / "a.csv", 'Title\n\ntext\na; b\n"c, d"\n') == ["a; b", "c, d"]


@pytest.mark.parametrize(
    ("content", "message", "fix"),
    [
        ("SECRET,SECRET\nid,text\n1,a", "line 2.*`reading.header_line=2`", {"header_line": 2}),
        ("SECRET\n" * 60 + "id,text\n1,a", "`reading.header_line`", {"header_line": 61}),
        ("id:text\nSECRET:a", "`reading.delimiter`", {"delimiter": ":"}),
        ('id\ttext\n"SECRET" one\ta', "line 2.*`reading.quotes=False`", {"quotes": False}),
        ("id,kind,body\nSECRET,text,a", "`text_field`", {"text_field": "body"}),
    ],
    ids=short,
)
def test_an_ambiguous_table_names_the_flag_that_settles_it(tmp_path, content, message, fix):
    refused(tmp_path / "a.csv", content, message)
    assert texts(tmp_path / "a.csv", content, **fix) == ["a"]


def test_a_row_may_span_only_so_many_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_MAX_ROW_LINES", 3)
    assert texts(tmp_path / "a.csv", 'text\n"a\nb\nc"\nd') == ["a\nb\nc", "d"]
    refused(tmp_path / "a.csv", 'text\n"a\nb\nc\nd"', "line 2: .*limit of 3 lines")


def test_a_missing_or_repeated_header_is_refused(tmp_path):
    refused(tmp_path / "a.csv", "1,SECRET\n2,SECRET\n", "no column 'text'.*add a header")
    refused(tmp_path / "a.csv", "text,text\nSECRET,SECRET\n", "several fields")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (b"2,SECRET, more,x", "cell_count"),
        (b"2,SECRET, more,", "cell_count"),
        (b"2,SECRET", "cell_count"),
        (b'2,"SECRET" more,x', "syntax"),
        (b"2,SECRET\xb5,x", "encoding"),
        (b"2,SECRET\0,x", "encoding"),
    ],
)
def test_a_broken_row_stops_the_job_or_is_skipped(tmp_path, row, reason):
    content = b'Title\nid,text,note\n1,"a\nb",x\n' + row + b"\n3,c,x\n"
    refused(tmp_path / "a.csv", content, "line 5: .*`reading.skip_broken=True`")
    assert read(tmp_path / "a.csv", content, skip_broken=True) == [Record("a\nb"), Broken(reason), Record("c")]


@pytest.mark.parametrize("rows", ['1,"SECRET\n2,b\n', '1,"SECRET "said" so\nSECRET, too"\n', '1,"SECRET\n2,"b"\n'])
def test_a_row_whose_end_is_unknown_cannot_be_skipped(tmp_path, rows):
    refused(tmp_path / "a.csv", "id,text\n" + rows, "line 2: a quoted cell", user_field="id", skip_broken=True)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "second",
    [
        "visit,patient,text",
        "Visit,PATIENT ,Text",
        '\ufeff"visit","patient","text"',
        "patient,text,visit",
        "visit,patient,text,2024",
        "site,patient,text",
        "visit,patient,note",
        "encounter,mrn,text",
        "patient,text",
    ],
)
def test_a_second_header_with_other_columns_is_never_read_past(tmp_path, second, delimiter):
    content = f"patient,visit,text\n17,v1,SECRET\n{second}\nv2,17,SECRET\n".replace(",", delimiter)
    refused(tmp_path / "a.csv", content, "line 3: this is a second header", user_field="patient", skip_broken=True)


def test_a_second_header_is_refused_without_users_too(tmp_path):
    refused(tmp_path / "a.tsv", "id\ttext\n1\ta\ntext\tid\nb\tSECRET", "line 3: this is a second header")


@pytest.mark.parametrize("second", ["Patient ID,TEXT", '\ufeff"patient_id","text"', "patient_id, text,"])
def test_a_second_header_in_another_spelling_is_nobodys_record(tmp_path, second):
    found = read(tmp_path / "a.csv", f"patient_id,text\n17,a\n{second}\n17,b", user_field="patient_id")
    assert found == [Record("a", "17"), Record("b", "17")]


@pytest.mark.parametrize("user", ["17", "p17", "ann"])
def test_data_may_hold_the_names_of_columns(tmp_path, user):
    content = f"patient,sender,kind,text\n{user},doctor,call,a\n{user},patient,text,b"
    assert texts(tmp_path / "a.csv", content, user_field="patient") == ["a", "b"]


@pytest.mark.parametrize("options", [{}, {"delimiter": "tab"}, {"header_line": 1}])
def test_excels_unicode_text_is_a_table(tmp_path, options):
    assert texts(tmp_path / "a.txt", "id\tText\r\n17\ta\r\n18\tb\r\n".encode("utf-16"), **options) == ["a", "b"]


def test_a_text_file_is_a_table_only_if_it_has_the_header(tmp_path):
    assert texts(tmp_path / "a.txt", "id,text\n17,a") == ["a"]
    for options in ({"delimiter": ";"}, {"user_field": "id"}):
        assert texts(tmp_path / "a.txt", "Title\nid;text\n17;a", **options) == ["a"]
    for content in ("text\nmore", "Prose, text, more\na, b, c", "\ttext\n"):
        assert texts(tmp_path / "a.txt", content) == [content]


@pytest.mark.parametrize(
    ("start", "message"),
    [(b"", "line 1: .*header's limit"), (b"id,text\n", "line 2: .*more delimiters than the limit")],
)
def test_a_row_of_commas_is_refused_before_it_is_split(tmp_path, monkeypatch, start, message):
    widths, reader = [0], tables._reader

    def measured(lines, *arguments, **options):
        return reader((widths.append(len(each)) or each for each in lines), *arguments, **options)

    monkeypatch.setattr(tables, "_reader", measured)
    refused(tmp_path / "a.csv.gz", gzip.compress(start + b"," * 5_000_000), message)
    assert max(widths) < 100


def test_endless_rows_of_empty_cells_are_refused(tmp_path):
    refused(tmp_path / "a.csv", "id,text\n1,a\n" + ",\n" * 100, "line 3: the blank space", max_record_chars=99)
