import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.evals.benchmark_rows import FACTS, ROWS, write_all, write_rows
from tests.evals.byte_model import MODEL, STORED
from vaultgemma import generate, runs
from vaultgemma.errors import InputError
from vaultgemma.evals import benchmarks
from vaultgemma.evals.benchmarks import Benchmarks

pytestmark = pytest.mark.extras
harness = pytest.importorskip("vaultgemma.evals.harness", exc_type=ImportError)
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
ALONE = """
import sys
from importlib.machinery import PathFinder
class WithoutTorch(PathFinder):
    @classmethod
    def find_spec(cls, name, *more):
        return None if name in ("torch", "transformers", "accelerate") else super().find_spec(name, *more)
sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutTorch
def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("NETWORK", file=sys.stderr)
        raise OSError(event)
sys.addaudithook(refuse_network)
from vaultgemma.cli.main import main
try:
    import torch
except ModuleNotFoundError:
    main()
"""


@pytest.fixture
def folder(tmp_path):
    return write_all(tmp_path)


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


class Oracle(harness.LM):
    """It knows the facts behind the rows, and keeps the prompts that it is given."""

    def loglikelihood(self, requests):
        def is_right(context, continuation):
            right = next(right for question, right, *_ in FACTS if question in context)
            return continuation.strip() in (right, "yes" if f"is it {right}" in context else "no")

        return [(-1.0 if is_right(*request.args) else -100.0, False) for request in requests]

    def generate_until(self, requests):
        self.prompts, answers = [request.args[0] for request in requests], {fact[0]: fact[1] for fact in FACTS}
        return [answers.get(prompt.rpartition("Question: ")[2].partition("?")[0], "") for prompt in self.prompts]

    loglikelihood_rolling = None


def test_right_answers_get_full_marks_in_every_task(folder):
    outcome = harness.run(Oracle(), Benchmarks(["vaultgemma"], task_files=folder, shots=0).tasks, None)["results"]
    marks = {task: benchmarks._metrics(values) for task, values in outcome.items()}
    assert {task: own.get("acc", own.get("exact_match")) for task, own in marks.items()} == dict.fromkeys(ROWS, 1)


def test_examples_never_hold_the_scored_question(folder):
    rows = [{"question": f"Number {index % 6}", "answer": {"aliases": [f"Answer {index}"]}} for index in range(18)]
    write_rows(folder / "triviaqa.jsonl", rows)
    harness.run(oracle := Oracle(), Benchmarks(["triviaqa"], task_files=folder, shots=15).tasks, None)
    counts = [
        (text.count(row["question"]), text.count("Answer ")) for row, text in zip(rows, oracle.prompts, strict=True)
    ]
    assert counts == [(1, 15)] * 18
    with pytest.raises(InputError, match=r"too few different questions.*`shots=15`"):
        Benchmarks(["triviaqa"], task_files=folder, shots=16)


@pytest.mark.slow
def test_the_preset_runs_with_no_pytorch_and_no_network(folder):
    rows = [{"question": f"Number {index}", "answer": {"aliases": [str(index)]}} for index in range(6)]
    write_rows(folder / "triviaqa.jsonl", rows)
    run = shutil.copytree(STORED / "adamw", folder / "run")
    arguments = ["eval", run, "--tasks", "vaultgemma", "--task-files", folder, "--limit", "2", "--json"]
    done = subprocess.run([sys.executable, "-c", ALONE, *arguments], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "NETWORK" not in done.stderr, done.stderr
    answer = json.loads(done.stdout)
    assert answer["rows"] == dict.fromkeys(ROWS, 2) and answer["shots"] == dict.fromkeys(ROWS, 0) | {"triviaqa": 5}
    assert set(answer["results"]["piqa"]) == {"acc", "acc_stderr", "acc_norm", "acc_norm_stderr"}
    assert answer["results"]["triviaqa"] == {"exact_match": 0, "exact_match_stderr": 0}


def test_the_command_prints_a_table(folder, call):
    shutil.copytree(STORED / "adamw", "run")
    status, output, errors = call("eval run --tasks boolq,social_iqa --shots 1 --task-files .")
    assert status == 0, errors
    lines = [line.split() for line in output.splitlines()]
    assert [line[:4] for line in lines[1:]] == [["boolq", "1", "3", "acc"], ["social_iqa", "1", "3", "acc"]]
    assert lines[1][5] == "±"


def test_generation_follows_each_request_s_own_settings():
    whole = generate.generate(MODEL, "Hello", max_tokens=12, temperature=0)
    greedy, stopped = {"until": [], "max_gen_toks": 12}, {"until": whole[-1], "max_new_tokens": 12, "do_sample": False}
    asked = requests(("Hello", greedy), ("Hello", stopped), ("Hello", greedy | {"do_sample": True}), ("Hello", greedy))
    first, second, sampled, last = harness.HarnessModel(MODEL).generate_until(asked)
    assert first == last == whole != sampled and second == whole.partition(whole[-1])[0]


def test_a_failed_download_names_the_way_without_one(monkeypatch):
    def unreachable(**_):
        raise ConnectionError("no route")

    monkeypatch.setattr(harness.datasets, "load_dataset", unreachable)
    with pytest.raises(InputError, match=r"piqa.*no route.*`task_files`"):
        Benchmarks(["piqa"])


def test_a_metric_keeps_its_filter_only_if_it_has_several():
    values = {"alias": "a", "sample_len": 3, "f1,none": 0.5, "f1_stderr,none": "N/A", "em,strict": 0, "em,loose": 1}
    assert benchmarks._metrics(values) == {"f1": 0.5, "em,strict": 0, "em,loose": 1}


@pytest.mark.slow
def test_smollm_agrees_with_the_hf_backend_of_the_harness(folder):
    pytest.importorskip("torch")
    from lm_eval.models.huggingface import HFLM

    ours = harness.HarnessModel(runs.load_model(SMOLLM, dtype="float32"))
    theirs = HFLM(SMOLLM, dtype="float32", device="cpu", batch_size=8)
    tasks = Benchmarks(["piqa", "arc_easy"], task_files=folder).tasks

    def answers(backend):
        samples = harness.run(backend, tasks, None, log_samples=True)["samples"]
        found = [answer for rows in samples.values() for row in rows for answer in row["filtered_resps"]]
        found += backend.loglikelihood(requests(("One, two, ", "three, four"), ("", "A start")))
        return found + [(total, None) for total in backend.loglikelihood_rolling(requests(("5 µg of 表.\n",)))]

    expected = answers(theirs)
    assert answers(ours) == [(pytest.approx(total, abs=1e-3), is_greedy) for total, is_greedy in expected]
    assert len(expected) == 18 and any(is_greedy for _, is_greedy in expected)
    asked = requests(("Question: What is the capital of France?\nAnswer:", {"until": ["\n", "."], "max_gen_toks": 10}))
    assert ours.generate_until(asked) == theirs.generate_until(asked) != [""]
