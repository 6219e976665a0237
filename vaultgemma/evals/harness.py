"""lm-evaluation-harness: a model as its backend, and its tasks with downloaded or local data. Needs no PyTorch."""

import collections
import contextlib
import difflib
import logging
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval import evaluator
from lm_eval.api.model import LM
from lm_eval.api.samplers import ContextSampler
from lm_eval.models.utils import normalize_gen_kwargs

from vaultgemma import generate
from vaultgemma.errors import InputError
from vaultgemma.evals.likelihood import log_likelihoods
from vaultgemma.evals.task_files import LAYOUTS, Row
from vaultgemma.model.pretrained import Model
from vaultgemma.runtime import logs

_SEED = 1234  # The harness's own default, so that it and we choose the same examples.
_log = logging.getLogger(__name__)
# Where the harness defines the tasks of LAYOUTS. Reading all of its thousands of definitions is slow.
_FOLDERS = ("arc", "hellaswag", "piqa", "siqa", "super_glue/boolq", "triviaqa")


class HarnessModel(LM):
    """What `lm_eval.evaluate` and `lm_eval.simple_evaluate` take as their model."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return log_likelihoods(self._model, [request.args for request in requests])

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return [total for total, _ in log_likelihoods(self._model, [("", request.args[0]) for request in requests])]

    def generate_until(self, requests: list[Any]) -> list[str]:
        by_settings = collections.defaultdict(list)
        texts: dict[int, str] = {}
        for index, request in enumerate(requests):
            by_settings[repr(request.args[1])].append(index)
        for indices in by_settings.values():
            settings = normalize_gen_kwargs(requests[indices[0]].args[1])
            continuations = generate.generate_batch(
                self._model,
                self._fitted([requests[index].args[0] for index in indices], settings["max_gen_toks"]),
                max_tokens=settings["max_gen_toks"],
                temperature=settings.get("temperature", float(settings["do_sample"])),
                top_k=settings.get("top_k") or None,
                top_p=settings.get("top_p"),
                stop=[stop for stop in settings["until"] if stop],
                seed=_SEED,
            )
            texts |= dict(zip(indices, continuations, strict=True))
        return [texts[index] for index in range(len(requests))]

    def _fitted(self, prompts: list[str], max_tokens: int) -> list[str]:
        """The prompts, cut to leave room for the answer, or the context would fill and lose half of the prompt."""
        tokenizer, window = self._model.tokenizer, self._model.config.window
        room = max(window - int(self._model.adds_bos) - min(max_tokens, window // 2), 1)
        cut: dict[str, str] = {}
        for prompt in prompts:
            tokens = tokenizer.encode(prompt)
            if len(tokens) > room:
                cut[prompt] = tokenizer.decode(tokens[-room:])
        if cut:
            _log.warning("%d prompts lose their beginning, to leave the answer room in the model's context.", len(cut))
        return [cut.get(prompt, prompt) for prompt in prompts]


class _OtherQuestions(ContextSampler):
    """Examples from the scored file itself. The harness would let the same question through from another row."""

    def __init__(self, task: Any) -> None:
        super().__init__(list(task.eval_docs))
        self._question = task.doc_to_text
        self._copies = collections.Counter(map(self._question, self.df))
        self.most = len(self.df) - max(self._copies.values())

    def sample(self, n: int, eval_doc: Row, **_: Any) -> list[Row]:
        own = self._question(eval_doc)
        drawn = self.rnd.sample(self.df, n + self._copies[own])
        return [row for row in drawn if self._question(row) != own][:n]


def load(shots: dict[str, int | None], rows: dict[str, list[Row]] | None) -> dict[str, Any]:
    """The named tasks, groups and tags, each with so many examples or its own number. Without rows, they download."""
    folders = [Path(lm_eval.tasks.__file__).parent / folder for folder in _FOLDERS]
    if shots.keys() <= LAYOUTS.keys():
        manager = lm_eval.tasks.TaskManager(include_path=folders, include_defaults=False)
    else:
        manager = lm_eval.tasks.TaskManager()
    if unknown := [name for name in shots if name not in manager.all_tasks]:
        near = difflib.get_close_matches(unknown[0], manager.all_tasks, 1)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise InputError(f"--tasks: the harness has no task {unknown[0]!r}.{hint} `lm-eval ls tasks` lists them.")
    loaded: dict[str, Any] = {"tasks": {}, "groups": {}}
    for name, count in shots.items():
        with _without_warnings():
            found = _downloaded(manager, name) if rows is None else _local(manager, name, rows[name], count or 0)
        for task in found["tasks"].values():
            own = task.get_config("num_fewshot")
            if count is None or own == 0:  # As in the harness, a definition that fixes the number at 0 keeps it.
                task.set_config("num_fewshot", own or 0)
            else:
                task.set_config("num_fewshot", count)
        loaded["tasks"] |= found["tasks"]
        loaded["groups"] |= found.get("groups", {})
    return loaded


def run(backend: LM, tasks: dict[str, Any], limit: int | None, *, log_samples: bool = False) -> dict[str, Any]:
    for task in tasks["tasks"].values():
        task.set_fewshot_seed(_SEED)
    return evaluator.evaluate(lm=backend, task_dict=tasks, limit=limit, bootstrap_iters=1000, log_samples=log_samples)


def _local(manager: Any, name: str, rows: list[Row], shots: int) -> dict[str, Any]:
    data = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
    splits = {"training_split": None, "validation_split": None, "test_split": "test", "fewshot_split": "test"}
    # Only as a member of a group does a task keep the rest of its definition when some of it is replaced.
    member = {"task": name, "custom_dataset": lambda **_: data, **splits}
    task = manager.load([{"group": "local", "task": [member]}])["tasks"][name]
    if shots:
        task.sampler = _OtherQuestions(task)
        if shots > task.sampler.most:
            raise InputError(
                f"--task-files: {name} has too few different questions for {shots} examples beside the scored one. "
                f"Add rows, or use --shots {task.sampler.most}."
            )
    return {"tasks": {name: task}}


def _downloaded(manager: Any, name: str) -> dict[str, Any]:
    try:
        found = manager.load([name])
    except Exception as error:  # The hub's client, its HTTP library and each task's own code have types of their own.
        first_line = str(error).strip().partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line[:200]}"
        raise InputError(
            f"The harness could not load {name} or download its data ({cause}). With no network, pass --task-files "
            f"with a folder of local files; it serves {', '.join(LAYOUTS)}."
        ) from None
    for task in found["tasks"].values():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise InputError(f"--tasks: {name} runs generated code, or needs images or sound. Leave it out.")
    return found


def _without_warnings() -> contextlib.AbstractContextManager[None]:
    """The harness warns of the defaults in its own definitions, and offers flags that we do not have."""
    return logs.at_level("lm_eval", logging.ERROR)
