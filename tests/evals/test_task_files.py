import gzip

import pytest

from tests.evals.benchmark_rows import ROWS, write_all, write_rows
from vaultgemma.errors import InputError
from vaultgemma.evals import task_files


@pytest.fixture
def folder(tmp_path):
    return write_all(tmp_path)


def test_every_layout_gives_the_labels_that_its_task_expects(folder):
    rows = task_files.read(folder, list(ROWS))
    labels = {task: [row.get("label", row.get("answerKey")) for row in own] for task, own in rows.items()}
    assert labels["arc_easy"] == labels["arc_challenge"] == ["A", "2", "3"]
    assert (labels["hellaswag"], labels["social_iqa"]) == (["0", "1", "2"], ["1", "2", "3"])
    assert (labels["piqa"], labels["boolq"]) == ([0, 1, 0], [1, 0, 1])
    assert rows["triviaqa"][0] == {"question": "What melts in the sun", "answer": {"aliases": ["ice", "ICE"]}}


@pytest.mark.parametrize(
    ("task", "name", "labels"),
    [("piqa", "piqa", (0, 1, 0)), ("social_iqa", "siqa", "123"), ("boolq", "boolq", (1, 0, 1))],
)
def test_the_hugging_face_layout_equals_the_native_one(folder, task, name, labels):
    (other := folder / "other").mkdir()
    rows = [{key: value for key, value in row.items() if key != "answer"} for row in ROWS[task]]
    write_rows(other / f"{name}.jsonl", [row | {"label": label} for row, label in zip(rows, labels, strict=True)])
    assert task_files.read(other, [task]) == task_files.read(folder, [task])


def test_files_from_windows_and_packed_ones_read_the_same(folder):
    expected, path = task_files.read(folder, ["piqa"]), folder / "piqa.jsonl"
    (folder / "piqa.jsonl.gz").write_bytes(gzip.compress(path.read_text().replace("\n", "\r\n\r\n").encode("utf-16")))
    (folder / "piqa-labels.lst").write_bytes("0\r\n1 \r\n0".encode("utf-8-sig"))
    path.unlink()
    assert task_files.read(folder, ["piqa"]) == expected


@pytest.mark.parametrize(
    ("task", "change", "message"),
    [
        ("arc_easy", {"answerKey": "E"}, "'answerKey' is 'E', not one of 1, 2, 3"),
        ("arc_easy", {"choices": {"text": ["x", "y"], "label": ["2"]}}, "must name each"),
        ("arc_easy", {"choices": ["x", "y"]}, "'choices.text' is missing"),
        ("hellaswag", {"label": ""}, "split that has answers"),
        ("hellaswag", {"endings": ["x", " "]}, "'endings' is not a list of strings, or one is blank"),
        ("piqa", {"sol1": 3}, "'sol1' is blank or not a string"),
        ("boolq", {"answer": "maybe"}, "'answer' is 'maybe'"),
        ("triviaqa", {"answer": {"aliases": []}}, "'answer.aliases'"),
        ("triviaqa", {"question": "\ud83d"}, "not valid Unicode"),
    ],
)
def test_a_bad_row_is_refused_by_line_and_field(folder, task, change, message):
    first, second, third = ROWS[task]
    write_rows(folder / f"{task}.jsonl", [first, second | change, third])
    with pytest.raises(InputError, match=rf"{task}\.jsonl, line 2.*{message}"):
        task_files.read(folder, [task])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("piqa.jsonl", None, "has no piqa.jsonl.*`tasks` boolq"),
        ("piqa.jsonl", "\n", "is empty"),
        ("boolq.jsonl", '\n{"question": "cut sho', "line 2: not valid JSON"),
        ("boolq.jsonl", "\n7", "line 2: this is not a JSON object"),
        ("piqa-labels.lst", None, "'label' is missing.*-labels.lst"),
        ("piqa-labels.lst", "0\n1\n", "2 labels.*3 rows"),
        ("piqa-labels.lst", "1\n2\n1\n", "label 2 of piqa-labels.lst.*not one of 0, 1"),
    ],
)
def test_a_missing_or_broken_file_is_refused(folder, name, content, message):
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_text(content)
    with pytest.raises(InputError, match=message):
        task_files.read(folder, ["piqa", "boolq"])


def test_a_wrong_folder_or_task_is_refused(folder):
    with pytest.raises(InputError, match="is not a folder"):
        task_files.read(folder / "piqa.jsonl", ["piqa"])
    with pytest.raises(InputError, match=r"cannot supply the task 'mmlu'.*social_iqa"):
        task_files.read(folder, ["mmlu"])
