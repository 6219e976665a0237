"""Three rows of each benchmark, written for these tests, in the layouts that the benchmarks are published in."""

import json

FACTS = [
    ("What melts in the sun", "ice", "granite stone", "iron"),
    ("What do bees make", "honey", "wool", "a café au lait"),
    ("Which of these can fly", "a sparrow", "a cow", "a sofa"),
]


def _choices(index):
    """The right one is at `index`."""
    right, *wrong = FACTS[index][1:]
    return [*wrong[:index], right, *wrong[index:]]


def _rows_of(index):
    question, right, wrong, _ = FACTS[index]
    labels, pair = list("123" if index else "ABC"), (wrong, right) if index % 2 else (right, wrong)
    arc = {
        "question": f"{question}?",
        "choices": {"text": _choices(index), "label": labels},
        "answerKey": labels[index],
    }
    start = {"activity_label": "A quiz", "ctx_a": f"She asks: {question}?", "ctx_b": "he says" * index}
    answers = dict(zip(("answerA", "answerB", "answerC"), _choices(index), strict=True))
    return {
        "arc_challenge": arc,
        "arc_easy": arc | {"id": index},
        "hellaswag": start | {"endings": _choices(index), "label": str(index)},
        "piqa": {"goal": question, "sol1": pair[0], "sol2": pair[1]},
        "social_iqa": {"context": "Robin sets a quiz.", "question": f"{question}?", **answers},
        "boolq": {"question": f"is it {pair[0]}", "passage": f"{question}? It is {right}.", "answer": index != 1},
        "triviaqa": {"question": question, "answer": {"aliases": [right, right.upper()], "value": right}},
    }


ROWS = {task: [_rows_of(index)[task] for index in range(len(FACTS))] for task in _rows_of(0)}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_all(folder):
    for task, rows in ROWS.items():
        write_rows(folder / f"{task}.jsonl", rows)
    (folder / "piqa-labels.lst").write_text("0\n1\n0\n")
    (folder / "social_iqa-labels.lst").write_text("1\n2\n3\n")
    return folder
