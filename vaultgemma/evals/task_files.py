"""Benchmarks from local files, as rows in the schema that the harness's task expects. See docs/evaluation.md."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vaultgemma.data.sources import json_records
from vaultgemma.errors import InputError
from vaultgemma.storage import files
from vaultgemma.storage.text import PACKED_SUFFIXES, read_text

Row = dict[str, Any]
_SETTING = "--task-files"
_OTHER_NAMES = {"social_iqa": ("socialiqa", "siqa")}


class _BadRowError(ValueError):
    pass


def read(folder: str | Path, tasks: Sequence[str]) -> dict[str, list[Row]]:
    """The rows of each task, with only the fields that it uses."""
    folder = files.local_path(folder)
    if unknown := [task for task in tasks if task not in LAYOUTS]:
        raise InputError(f"{_SETTING} cannot supply the task {unknown[0]!r}. Choose from {', '.join(LAYOUTS)}.")
    if not folder.is_dir():
        raise InputError(f"{_SETTING}: {folder} is not a folder. Give the folder that holds {tasks[0]}.jsonl.")
    paths = {task: path for task in tasks if (path := _find(folder, task))}
    if missing := [f"{task}.jsonl" for task in tasks if task not in paths]:
        otherwise = f", or use --tasks {','.join(paths)}" if paths else ""
        raise InputError(f"{_SETTING}: {folder} has no {' and no '.join(missing)}. Add what is missing{otherwise}.")
    return {task: _rows(path, LAYOUTS[task]) for task, path in paths.items()}


def _find(folder: Path, task: str) -> Path | None:
    for stem in (task, *_OTHER_NAMES.get(task, ())):
        for suffix in ("", *PACKED_SUFFIXES):
            if (path := folder / f"{stem}.jsonl{suffix}").exists():
                return path
    return None


def _rows(path: Path, layout: Callable[[Row], Row]) -> list[Row]:
    name = f"{_SETTING}: {path}"
    records = list(json_records.values(read_text(path, name), name))
    if not records:
        raise InputError(f"{name} is empty. Copy it again.")
    labels_path = path.with_name(f"{path.name.partition('.')[0]}-labels.lst")
    labels = _labels(labels_path) if labels_path.exists() else None
    if labels is not None and len(labels) != len(records):
        raise InputError(
            f"{_SETTING}: {labels_path} has {len(labels)} labels, and {path} has {len(records)} rows. "
            "Use the two files of the same split."
        )
    rows = []
    for index, (line, record) in enumerate(records):
        place, label = f"{name}, line {line}", {}
        if labels:
            place += f" (with label {index + 1} of {labels_path.name})"
            label = {"label": labels[index]}
        try:
            rows.append(layout(_checked(record) | label))
        except _BadRowError as error:
            raise InputError(f"{place}: {error}") from None
    return rows


def _labels(path: Path) -> list[str]:
    """One from each line that is not blank. Files that were joined keep their byte-order marks."""
    lines = read_text(path, f"{_SETTING}: {path}").replace("\ufeff", "").split("\n")
    return [line.strip() for line in lines if line.strip()]


def _checked(record: Any) -> Row:
    if not isinstance(record, dict):
        raise _BadRowError("this is not a JSON object. Write one whole object on each line.")
    try:
        json.dumps(record, ensure_ascii=False).encode()  # JSON can escape half of a surrogate pair.
    except UnicodeError:
        raise _BadRowError("this is not valid Unicode. Correct the row.") from None
    return record


def _field(record: Any, name: str) -> Any:
    for part in name.split("."):
        if not isinstance(record, dict) or record.get(part) is None:
            fix = "Use a split that has answers, with its -labels.lst file if it has one."
            raise _BadRowError(f"the field {name!r} is missing. {fix if name == 'label' else 'Add it.'}")
        record = record[part]
    return record


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _text(record: Row, name: str, *, may_be_blank: bool = False) -> str:
    value = _field(record, name)
    if not (isinstance(value, str) if may_be_blank else _is_text(value)):
        raise _BadRowError(f"the field {name!r} is blank or not a string. Correct it.")
    return value


def _texts(record: Row, name: str) -> list[str]:
    values = _field(record, name)
    if not (values and isinstance(values, list) and all(map(_is_text, values))):
        raise _BadRowError(f"the field {name!r} is not a list of strings, or one is blank. Correct it.")
    return values


def _choice(record: Row, name: str, options: Sequence[Any]) -> int:
    """Which of the options a field holds. The layouts write the same label as 1 or as "1"."""
    value, spellings = str(_field(record, name)), [str(option) for option in options]
    if value not in spellings:
        raise _BadRowError(
            f"the field {name!r} is {value[:40]!r}, not one of {', '.join(spellings)}. Use a split that has answers."
        )
    return spellings.index(value)


def _arc(record: Row) -> Row:
    texts, labels = _texts(record, "choices.text"), _texts(record, "choices.label")
    if len(set(labels)) != len(labels) or len(labels) != len(texts):
        raise _BadRowError("'choices.label' must name each of 'choices.text' once. Correct it.")
    key = labels[_choice(record, "answerKey", labels)]
    return {"question": _text(record, "question"), "choices": {"text": texts, "label": labels}, "answerKey": key}


def _hellaswag(record: Row) -> Row:
    row, endings = {name: _text(record, name) for name in ("activity_label", "ctx_a")}, _texts(record, "endings")
    label = str(_choice(record, "label", range(len(endings))))
    return row | {"ctx_b": _text(record, "ctx_b", may_be_blank=True), "endings": endings, "label": label}


def _piqa(record: Row) -> Row:
    return {name: _text(record, name) for name in ("goal", "sol1", "sol2")} | {"label": _choice(record, "label", "01")}


def _social_iqa(record: Row) -> Row:
    row = {name: _text(record, name) for name in ("context", "question", "answerA", "answerB", "answerC")}
    return row | {"label": str(1 + _choice(record, "label", "123"))}


def _boolq(record: Row) -> Row:
    label = _choice(record, "answer" if "answer" in record else "label", (False, True, 0, 1)) % 2
    return {"passage": _text(record, "passage"), "question": _text(record, "question"), "label": label}


def _triviaqa(record: Row) -> Row:
    return {"question": _text(record, "question"), "answer": {"aliases": _texts(record, "answer.aliases")}}


LAYOUTS: dict[str, Callable[[Row], Row]] = {
    "arc_challenge": _arc,
    "arc_easy": _arc,
    "hellaswag": _hellaswag,
    "piqa": _piqa,
    "social_iqa": _social_iqa,
    "boolq": _boolq,
    "triviaqa": _triviaqa,
}
