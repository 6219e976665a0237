"""How likely a model finds a text after another, whatever their lengths."""

import itertools
import logging
from collections.abc import Sequence

from vaultgemma.evals import scoring
from vaultgemma.model.pretrained import Model

_log = logging.getLogger(__name__)


def log_likelihoods(model: Model, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
    """For each context and continuation, the log-probability of the latter, and whether it is the greedy one."""
    encoded = [_encode(model, *pair) for pair in pairs]
    room = model.config.window + 1 - model.adds_bos
    if cut := sum(bool(context) and len(context) + len(continuation) > room for context, continuation in encoded):
        _log.warning(
            "%d of %d prompts do not fit the model's %d tokens, and lose their beginning.",
            *(cut, len(pairs), model.config.window),
        )
    windows = [_windows(model, *pair) for pair in encoded]
    scores = iter(scoring.score(model.config, model.weights, list(itertools.chain.from_iterable(windows))))
    parts = (list(itertools.islice(scores, len(own))) for own in windows)
    return [(sum((total for total, _ in own), 0.0), all(greedy for _, greedy in own)) for own in parts]


def _encode(model: Model, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """As the harness does: the two are encoded as one text, and blank space between them goes with the second."""
    encode = model.tokenizer.encode
    before = encode(context.rstrip())
    # A continuation that merges into the context's last token would otherwise have no tokens, and probability 1.
    return before, encode(context + continuation)[len(before) :] or encode(continuation)


def _windows(model: Model, context: list[int], continuation: list[int]) -> list[scoring.Request]:
    """Requests that fit the model and score each token once, each with as much earlier text as it has room for."""
    bos = [model.config.bos_id]
    # A model that was trained with BOS gets it in every window. Any other needs it only to predict a first token.
    head, context = (bos, context) if model.adds_bos else ([], context or bos)
    text, room = context + continuation, max(model.config.window - len(head), 1)
    spans = ((start, min(start + room, len(text))) for start in range(len(context), len(text), room))
    return [scoring.Request(head + text[max(end - 1 - room, 0) : start], text[start:end]) for start, end in spans]
