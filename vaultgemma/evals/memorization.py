"""The published test of memorization: given the start of a training excerpt, does the model write the rest?

A result holds counts and no text, says that it comes from private data, and is written nowhere.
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
from vaultgemma.data.accounts import Accounts
from vaultgemma.data.example import Example
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError, RunError, check_range
from vaultgemma.generate import decoding
from vaultgemma.generate.sampling import Settings
from vaultgemma.model.pretrained import Model

_log = logging.getLogger(__name__)
_PUBLISHED_LENGTH = 50  # Of the prompt and of the continuation, each.
_TRIES_PER_EXCERPT = 100  # Or a huge folder of short documents would be read whole.
_SEQUENCES_AT_A_TIME = 256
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
        """The tokens of a prompt and of its continuation, for data with sequences of this length."""

        def fitted(room: int) -> int:
            return max(min(room, _PUBLISHED_LENGTH), 1)

        kept_for_continuation = self.continuation_tokens or sequence_length // 2
        prompt = self.prompt_tokens or fitted(sequence_length - kept_for_continuation)
        continuation = self.continuation_tokens or fitted(sequence_length - prompt)
        return prompt, continuation


def measure(
    model: Model,
    data: str | Path,
    heldout: str | Path | None = None,
    settings: MemorizationConfig | None = None,
    *,
    run: str | Path | None = None,
) -> dict[str, Any]:
    """How often the model continues excerpts of a text as the text does.

    Args:
        data: The prepared folder that the model was trained on.
        heldout: A prepared folder that it was not trained on, which shows how often text matches by chance.
        run: The model's run folder. Without `heldout`, that run's own held-out data is used.
    """
    settings = settings or MemorizationConfig()
    train = _open("--data", data, model)
    if any(Accounts(Sequences(folder)).is_capped for folder in filter(None, (data, heldout))):
        raise InputError(
            "This data has a cap on its total ε, which a test without noise would pass. Use `vaultgemma audit`, whose "
            "canaries need no private text."
        )
    if not all(np.isfinite(weight).all() for weight in model.weights.values()):
        raise RunError("The weights are not finite, so finding nothing would mean nothing.")
    trained_on = {data_id for earlier in model.lineage.runs for data_id in earlier.data_ids}
    if trained_on and not train.ids <= trained_on:
        _log.warning("%s is not the folder that the model was trained on, though it may hold its text.", data)
    prompt, continuation = settings.lengths(train.sequence_length)
    sampled = sample_excerpts(train, prompt, continuation, settings.samples, settings.seed)

    def sample_unseen(folder: str | Path) -> np.ndarray:
        unseen = _open("--heldout", folder, model)
        if unseen.has_text_of(train):
            raise InputError(f"--heldout ({folder}) holds the same text as --data. Give text that was not trained on.")
        if unseen.ids & trained_on:
            raise InputError(f"--heldout ({folder}) is training data of this model. Give text that was not trained on.")
        return sample_excerpts(unseen, prompt, continuation, settings.samples, settings.seed)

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
    """A result of `measure` as a table and a verdict."""

    def rate(rates: dict[str, Any], kind: str) -> str:
        low, high = rates[f"{kind}_interval"]
        return f"{rates[kind]:.2%} ({low:.2%} to {high:.2%})"

    def row(name: str, excerpts: str, exact: str, approximate: str) -> str:
        return f"{name:<10}{excerpts:>8}  {exact:<30}{approximate}"

    prompt, continuation = result["prompt_tokens"], result["continuation_tokens"]
    lines = [f"Prompts of {prompt} tokens, continued greedily for {continuation}. Intervals are 95%."]
    if not prompt == continuation == _PUBLISHED_LENGTH:
        lines.append(f"The published test has {_PUBLISHED_LENGTH} of each, so its rates are not comparable.")
    lines += ["", row("", "excerpts", "exact", "within 10% edit distance")]
    for name, rates in (("training", result), ("held-out", result["heldout"])):
        if rates:
            lines.append(row(name, f"{rates['samples']:,}", rate(rates, "exact"), rate(rates, "approximate")))
    lines.append("")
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


def sample_excerpts(data: Sequences, prompt: int, continuation: int, count: int, seed: int) -> np.ndarray:
    """Up to `count` rows of `prompt + continuation` tokens, each from one document of another random sequence.

    `data` is opened with `completions_only`.
    """
    fix = "Lower --prompt-tokens and --continuation-tokens."
    if prompt + continuation > data.sequence_length:
        raise InputError(
            f"{data.folder} has sequences of {data.sequence_length} tokens, too short for a prompt of {prompt} and a "
            f"continuation of {continuation}. {fix}"
        )
    order = np.random.default_rng(seed).choice(len(data), min(len(data), count * _TRIES_PER_EXCERPT), replace=False)
    found: list[np.ndarray] = []
    for first in range(0, len(order), _SEQUENCES_AT_A_TIME):
        rows = data.read(order[first : first + _SEQUENCES_AT_A_TIME])
        found += list(_first_excerpts(rows, prompt, continuation, data.tokenizer.eos_id))
        if len(found) >= count:
            break
    if not found:
        raise InputError(
            f"No sequence sampled from {data.folder} has {prompt + continuation} tokens of one document. {fix}"
        )
    return np.stack(found[:count])


def _first_excerpts(rows: Example, prompt: int, continuation: int, eos_id: int) -> np.ndarray:
    """The first excerpt of each row that has one: there, the model is given most nearly what it read in training.

    A continuation holds nothing of a document's own prompt, on which training may have taken no loss.
    """

    def windows(array: np.ndarray, length: int) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(array, length, axis=1)

    length = prompt + continuation
    leaves_its_document = windows(rows.is_padding | ((rows.tokens == eos_id) & ~rows.is_conversation), length).any(-1)
    is_scored = windows(rows.loss_mask[:, prompt:], continuation).all(-1)
    fits = np.asarray(is_scored & ~leaves_its_document)  # For each row and each place to start.
    having = np.flatnonzero(fits.any(1))
    return windows(rows.tokens, length)[having, fits[having].argmax(1)]


def _distances(model: Model, sampled: np.ndarray, prompt: int, batch_size: int, name: str) -> np.ndarray:
    """Edit distances in tokens between the excerpts' ends and the model's. An end of text counts like any token."""
    expected = sampled[:, prompt:].tolist()
    done, last_line = 0, time.monotonic()
    written: list[list[int]] = [[] for _ in expected]
    settings = Settings(len(expected[0]), temperature=0, batch_size=batch_size)
    for index, token in decoding.decode(model, sampled[:, :prompt].tolist(), settings):
        written[index].append(token)
        if len(written[index]) == settings.max_tokens:
            done += 1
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
