"""A chat model's answer: the messages go through its template, and it samples as its generation settings say."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vaultgemma.data import chat
from vaultgemma.errors import InputError
from vaultgemma.generate import texts
from vaultgemma.generate.sampling import BATCH_SIZE, Settings
from vaultgemma.generate.texts import Completion, Piece
from vaultgemma.model.pretrained import Model

_log = logging.getLogger(__name__)
MAX_TOKENS = 512
Messages = Sequence[Mapping[str, Any]]
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": None}  # With transformers' defaults.
# Settings with which transformers would choose other tokens, and the value at which each does nothing.
_NOT_APPLIED: dict[str, float] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "exponential_decay_length_penalty", "stop_strings"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), 0),
}


def answer(
    model: Model,
    messages: Messages,
    *,
    max_tokens: int = MAX_TOKENS,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: Sequence[str] = (),
    seed: int | None = None,
) -> Completion:
    """The assistant's next turn, after messages such as `{"role": "user", "content": "Hello"}`.

    The arguments are those of `generate`. One that is None is taken from the model's generation_config.json.
    """
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": repetition_penalty}
    settings = settings_for(model, max_tokens=max_tokens, stop=stop, seed=seed, batch_size=BATCH_SIZE, **sampling)
    return texts.joined(pieces(model, [messages], settings), 1)[0]


def settings_for(model: Model, **asked: Any) -> Settings:
    """What was asked for, with the model's own settings in the place of None. Without any, it is greedy."""
    stated, given = model.packaging.generation, {key: value for key, value in asked.items() if value is not None}
    if unused := [key for key, idle in _NOT_APPLIED.items() if stated.get(key) and stated[key] != idle]:
        _log.warning("Of the model's generation settings, these are not applied: %s.", ", ".join(unused))
    own: dict[str, Any] = {"temperature": 1.0 if given.keys() & _SAMPLING else 0.0}
    if stated.get("do_sample"):
        own = {key: _number(stated, key, default) for key, default in _SAMPLING.items()}
        own["top_k"] = own["top_k"] or None
    own["repetition_penalty"] = _number(stated, "repetition_penalty", None)
    return Settings(**own | given)


def pieces(model: Model, conversations: Sequence[Messages], settings: Settings) -> Iterator[Piece]:
    """Bad input is refused at the call. Nothing is dropped from a conversation: an answer ends with the context."""
    prompts = [chat.encode(model.tokenizer, messages) for messages in conversations]
    if (longest := max(map(len, prompts), default=0)) >= model.config.window:
        raise InputError(
            f"The conversation has {longest:,} tokens, and the model reads {model.config.window:,}, its answer "
            "included. Shorten it."
        )
    ends = tuple(dict.fromkeys([*model.stop_ids, *chat.stop_ids(model.tokenizer)]))
    # A start token is the template's to write.
    return texts.pieces(dataclasses.replace(model, adds_bos=False, stop_ids=ends), prompts, settings, as_answers=True)


def _number(stated: dict[str, Any], key: str, default: float | None) -> float | None:
    value = stated.get(key)
    if value is None:
        return default
    least, most = (0, 2**31) if key in ("temperature", "top_k") else (1e-30, 1 if key == "top_p" else 1e30)
    if type(value) not in (int, float) or not least <= value <= most:
        raise InputError(f"The model's generation_config.json has a wrong {key}: {str(value)[:40]!r}. Mend it there.")
    return value
