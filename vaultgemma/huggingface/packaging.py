"""What a Hugging Face folder says beside the computation, and an export passes on: above all, generation settings."""

import json
from typing import Any

from vaultgemma.data import chat
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.huggingface.source import GENERATION_CONFIG, Source
from vaultgemma.model import families
from vaultgemma.model.pretrained import Model, Packaging

_EOS, _PAD = "eos_token_id", "pad_token_id"
# The others describe a pipeline that tokenizer.json already holds, or name code, or paths on somebody's machine.
_TOKENIZER_KEYS = (
    *("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens"),
    *("add_prefix_space", "padding_side"),
)
_OTHER_TEMPLATES = ("tool_use", "rag")  # The customary names. A folder on the hub is never listed.


def read(source: Source, record: dict[str, Any], family: str, dtype: str) -> Packaging:
    """`record` is the content of config.json."""
    settings = (source.record("special_tokens_map.json") or {}) | (source.record("tokenizer_config.json") or {})
    return Packaging(
        dtype=dtype,
        ids=_writable({key: record[key] for key in (_EOS, _PAD) if record.get(key) is not None}),
        generation=read_generation(source),
        tokenizer_settings=_writable({key: settings[key] for key in _TOKENIZER_KEYS if key in settings}),
        other_templates=_writable(_other_templates(source, settings.get("chat_template"))),
        pieces=source.content(tokenizers.FILE_NAME) or b"",
        is_multimodal=record["model_type"] != families.named(family).model_type,
    )


def read_generation(source: Source) -> dict[str, Any]:
    record = _writable(source.record(GENERATION_CONFIG) or {})
    return {key: value for key, value in record.items() if not key.startswith("_") and key != "transformers_version"}


def ends(model: Model) -> list[int]:
    """Every token that ends a text, the tokenizer's own first. A chat model's template may add one."""
    return list(dict.fromkeys([model.tokenizer.eos_id, *model.stop_ids, *chat.stop_ids(model.tokenizer)]))


def ids(model: Model) -> dict[str, Any]:
    """For config.json. transformers never trains the row of a padding token, and would take row 0 for one."""
    return {"bos_token_id": model.config.bos_id, _EOS: _one_or_all(ends(model)), _PAD: None} | model.packaging.ids


def generation(model: Model) -> dict[str, Any]:
    """The content of generation_config.json. It is the base's, with any end token that the model has learned since."""
    kept = model.packaging.generation
    listed = kept.get(_EOS)
    listed = [] if listed is None else listed if isinstance(listed, list) else [listed]
    record = {"bos_token_id": model.config.bos_id, _PAD: model.packaging.ids.get(_PAD, model.tokenizer.eos_id)} | kept
    if missing := [end for end in ends(model) if end not in listed]:
        record[_EOS] = _one_or_all(listed + missing)
    return record


def _one_or_all(tokens: list[int]) -> int | list[int]:
    return tokens if len(tokens) > 1 else tokens[0]


def _other_templates(source: Source, listed: Any) -> dict[str, str]:
    entries = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
    found = {str(entry.get("name")): entry.get("template") for entry in entries}
    if source.find("chat_template.jinja"):
        for name in _OTHER_TEMPLATES:
            if content := source.content(f"additional_chat_templates/{name}.jinja"):
                found[name] = content.decode(errors="replace")
    return {name: text for name, text in found.items() if name != "default" and isinstance(text, str)}


def _writable(record: dict[str, Any]) -> dict[str, Any]:
    """Python reads NaN and half a surrogate pair from JSON, and other readers do not."""
    kept = {}
    for key, value in record.items():
        try:
            json.dumps({key: value}, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            continue
        kept[key] = value
    return kept
