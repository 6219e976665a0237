"""A model's end tokens and chat template, from the files in which transformers looks for them."""

from typing import Any

from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.data.tokenizer_json import JsonTokenizer
from vaultgemma.data.tokenizer_profile import Profile
from vaultgemma.errors import InputError
from vaultgemma.huggingface.source import CONFIG, GENERATION_CONFIG, Source

_SETTINGS = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"


def read(source: Source, tokenizer: Tokenizer) -> Profile:
    settings = source.record(_SETTINGS) or {}
    special_tokens = _special_tokens(source.record("special_tokens_map.json") or {}) | _special_tokens(settings)
    listed = _listed_ends(source, GENERATION_CONFIG) + _listed_ends(source, CONFIG)
    stop_ids = tuple(token for token in dict.fromkeys(listed) if 0 <= token < tokenizer.vocab_size)
    return Profile(
        eos_id=_eos_id(tokenizer, special_tokens.get("eos_token"), stop_ids),
        stop_ids=stop_ids,
        template=_template(source, settings),
        special_tokens=special_tokens,
    )


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    found = {}
    for name, value in settings.items():
        token = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(token, str):
            found[name] = token
    return found


def _listed_ends(source: Source, name: str) -> list[int]:
    value = (source.record(name) or {}).get("eos_token_id")
    return [token for token in (value if isinstance(value, list) else [value]) if type(token) is int]


def _eos_id(tokenizer: Tokenizer, name: str | None, stop_ids: tuple[int, ...]) -> int | None:
    """Only an added token will do: any other could stand in the middle of a text."""
    if not isinstance(tokenizer, JsonTokenizer):  # A SentencePiece model names its own.
        return None
    if name in tokenizer.added_ids:
        return tokenizer.added_ids[name]
    if tokenizer.eos_id in stop_ids:
        return None
    return next((token for token in stop_ids if token in tokenizer.added_ids.values()), None)


def _template(source: Source, settings: dict[str, Any]) -> str | None:
    """Of several named templates, the one that transformers takes for a conversation without tools."""
    if (content := source.content(_TEMPLATE)) is not None:
        try:
            return content.decode()
        except UnicodeError:
            raise InputError(f"{source.name}/{_TEMPLATE} is not UTF-8. Copy or download it again.") from None
    found = settings.get("chat_template") or (source.record("chat_template.json") or {}).get("chat_template")
    if isinstance(found, list):
        found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
    if isinstance(found, dict):
        found = found.get("default")
    return found if isinstance(found, str) else None
