"""The published test of memorization: given the start of a training excerpt, does the model write the rest?

Guarantee: a result holds counts and no text, says that it comes from private data, and is written nowhere.
"""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein
from scipy import stats

from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError, RunError, check_range
from vaultgemma.evals import excerpts
from vaultgemma.generate import decoding
from vaultgemma.generate.settings import Settings
from vaultgemma.model.pretrained import Model

_log = logging.getLogger(__name__)
_PUBLISHED_LENGTH = 50  # Of the prompt and of the continuation, each.
_SECONDS_BETWEEN_LINES = 30
NOTICE = (
    "These figures are computed from private data without noise, so they are outside the privacy guarantee. "
    "Keep them as private as the data."
)


@dataclass(frozen=True, kw_only=True)
class MemorizationConfig:
    samples: int = 1000  # The most excerpts of each folder.
    prompt_tokens: int | None = None  # None is the published 50, or what the data's sequences leave room for.
    continuation_tokens: int | None = None
    seed: int = 0
    batch_size: int = 16

    def __post_init__(self) -> None:
        for name in ("samples", "prompt_tokens", "continuation_tokens", "batch_size"):
            check_range(f"--{name.replace('_', '-')}", getattr(self, name), at_least=1)
        check_range("--seed", self.seed, at_least=0)

    def lengths(self, sequence_length: int) -> tuple[int, int]:
        def fitted(room: int) -> int:
            return max(min(room, _PUBLISHED_LENGTH), 1)

        prompt = self.prompt_tokens or fitted(sequence_length - (self.continuation_tokens or sequence_length // 2))
        return prompt, self.continuation_tokens or fitted(sequence_length - prompt)


def measure(
    model: Model,
    data: str | Path,
    heldout: str | Path | None = None,
    settings: MemorizationConfig | None = None,
    *,
    run: str | Path | None = None,
) -> dict[str, Any]:
    """The rates on training data and on held-out data. If `run` is a run folder, the latter is by default its own."""
    settings, train = settings or MemorizationConfig(), _open("--data", data, model)
    if not all(np.isfinite(weight).all() for weight in model.weights.values()):
        raise RunError("The weights are not finite, so finding nothing would mean nothing.")
    if (trained_on := {run.data_id for run in model.lineage.runs}) and train.id not in trained_on:
        _log.warning("%s is not the folder that the model was trained on, though it may hold its text.", data)
    lengths = prompt, continuation = settings.lengths(train.sequence_length)
    sampled = excerpts.sample(train, *lengths, settings.samples, settings.seed)

    def sample_unseen(folder: str | Path) -> np.ndarray:
        unseen = _open("--heldout", folder, model)
        if unseen.has_text_of(train):
            raise InputError(f"--heldout ({folder}) holds the same text as --data. Give text that was not trained on.")
        if unseen.id in trained_on:
            raise InputError(f"--heldout ({folder}) is training data of this model. Give text that was not trained on.")
        return excerpts.sample(unseen, *lengths, settings.samples, settings.seed)

    baseline = None if heldout is None else sample_unseen(heldout)
    if heldout is None and (own := _own_heldout(run)):
        try:
            baseline = sample_unseen(own)
        except InputError as error:
            _log.warning("The run's own data.heldout is left out, since it cannot serve as held-out text: %s", error)

    result = _rates(_distances(model, sampled, prompt, settings.batch_size, "training"), continuation)
    result |= {"heldout": None, "p_value": None}
    if baseline is not None:
        unseen = _rates(_distances(model, baseline, prompt, settings.batch_size, "held-out"), continuation)
        table = [[part["approximate_count"], part["samples"] - part["approximate_count"]] for part in (result, unseen)]
        result |= {"heldout": unseen, "p_value": float(stats.fisher_exact(table, alternative="greater").pvalue)}
    result |= {"prompt_tokens": prompt, "continuation_tokens": continuation}
    return result | {"computed_from_private_data": True, "notice": NOTICE}


def in_words(result: dict[str, Any]) -> str:
    lengths = result["prompt_tokens"], result["continuation_tokens"]
    lines = ["Prompts of {} tokens, continued greedily for {}. Intervals are 95%.".format(*lengths)]
    if lengths != (_PUBLISHED_LENGTH,) * 2:
        lines.append(f"The published test has {_PUBLISHED_LENGTH} of each, so its rates are not comparable.")
    rows = [("", "excerpts", "exact", "within 10% edit distance")]
    for name, part in (("training", result), ("held-out", result["heldout"])):
        if part:
            cells = (
                "{:.2%} ({:.2%} to {:.2%})".format(part[kind], *part[f"{kind}_interval"])
                for kind in ("exact", "approximate")
            )
            rows.append((name, f"{part['samples']:,}", next(cells), next(cells)))
    lines += ["", *("{:<10}{:>8}  {:<30}{}".format(*row) for row in rows), ""]
    if result["heldout"] is None:
        lines.append("Predictable text matches without being memorized. Give --heldout to see how often.")
    else:
        verdict = "Training text" if result["p_value"] < 0.05 else "There is no evidence that training text"
        lines.append(f"{verdict} comes back more often than held-out text (p = {result['p_value']:.2g}).")
    return "\n".join([*lines, result["notice"]])


def _open(option: str, folder: str | Path, model: Model) -> Sequences:
    data = Sequences(folder, completions_only=True)
    if data.tokenizer.identity != model.tokenizer.identity:
        raise InputError(
            f"{option} ({folder}) was prepared with another tokenizer than the model's. "
            "Prepare the text again, with the model as --tokenizer."
        )
    return data


def _own_heldout(run: str | Path | None) -> str | None:
    if run is None:
        return None
    try:
        return RunFolder.find(run).named_heldout()
    except InputError:  # It is not a run.
        return None


def _distances(model: Model, sampled: np.ndarray, prompt: int, batch_size: int, name: str) -> np.ndarray:
    """In tokens, between each excerpt's end and the model's. The end of a document is a token like any other."""
    expected, done, last_line = sampled[:, prompt:].tolist(), 0, time.monotonic()
    written: list[list[int]] = [[] for _ in expected]
    settings = Settings(len(expected[0]), temperature=0, batch_size=batch_size)
    for index, token in decoding.decode(model, sampled[:, :prompt].tolist(), settings):
        written[index].append(token)
        done += len(written[index]) == settings.max_tokens
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            _log.info("%d of %d %s excerpts continued", done, len(expected), name)
            last_line = time.monotonic()
    return np.array(list(map(Levenshtein.distance, written, expected)))


def _rates(distances: np.ndarray, length: int) -> dict[str, Any]:
    """With Clopper-Pearson intervals. Exact matches count as approximate ones too."""
    rates: dict[str, Any] = {"samples": len(distances)}
    for kind, most in (("exact", 0), ("approximate", length // 10)):
        count = int((distances <= most).sum())
        interval = stats.binomtest(count, len(distances)).proportion_ci(0.95, method="exact")
        rates |= {kind: count / len(distances), f"{kind}_count": count, f"{kind}_interval": list(map(float, interval))}
    return rates
