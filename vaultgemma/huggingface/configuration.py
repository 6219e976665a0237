"""config.json, in both directions. Whatever would make transformers compute something else is refused by name."""

import json
import math
from typing import Any, get_type_hints

from vaultgemma.errors import InputError
from vaultgemma.huggingface.source import ADAPTER_CONFIG, CONFIG, Source
from vaultgemma.model import families
from vaultgemma.model.families import CONFIG_KEYS, Fixed
from vaultgemma.model.settings import ModelConfig

_FULL, _SLIDING = "full_attention", "sliding_attention"
_LLAMA3_ROPE = {
    "rope_factor": "factor",
    "rope_low_turns": "low_freq_factor",
    "rope_high_turns": "high_freq_factor",
    "rope_original_length": "original_max_position_embeddings",
}
_MASKING = "vaultgemma_document_masking"  # transformers keeps the key, and does not read it.
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}
# Keys that no family may set, and what each asks for.
_UNSUPPORTED = {
    "quantization_config": "quantisation",
    "quantization": "quantisation",
    "auto_map": "code that comes with a model",
    "rope_interleaved": "an interleaved rotary embedding",
    "use_bidirectional_attention": "bidirectional attention",
}


def read_file(source: Source) -> dict[str, Any]:
    """The content of config.json."""
    record = source.record(CONFIG)  # First, because on the hub it fixes the commit.
    if source.find(ADAPTER_CONFIG):  # Beside whole weights too: they would be left out of the model and of its report.
        raise InputError(f"{source.name} holds adapters. Merge them into their base model, and give that folder.")
    if record is not None:
        return record
    raise source.lacks(CONFIG, "Give a folder as transformers' save_pretrained writes it.")


def parse(record: dict[str, Any], source: Source) -> ModelConfig:
    """The model that the content of config.json describes. `source` is named in a refusal."""
    try:
        return _parse(record)
    except InputError as error:
        raise InputError(f"{source.name}/{CONFIG}: {error}") from None


def describe(config: ModelConfig) -> dict[str, Any]:
    """Every key that bears on the computation, since transformers' defaults describe another model."""
    record: dict[str, Any] = {"model_type": families.named(config.family).model_type}
    record |= {key: fixed.value for key, fixed in _fixed_keys(config).items()}
    record |= {theirs: getattr(config, ours) for ours, theirs in CONFIG_KEYS.items()}
    record |= {"max_position_embeddings": config.window, "attention_dropout": 0.0, "use_cache": True}
    record |= _describe_windows(config)
    if config.document_masking:
        record[_MASKING] = True
    # The spelling of transformers 4, which 5 and the serving engines read as well.
    scaling = None
    if config.rope_factor != 1:
        scaling = {"rope_type": "llama3"} | {theirs: getattr(config, ours) for ours, theirs in _LLAMA3_ROPE.items()}
    return record | {"rope_theta": config.rope_theta, "rope_scaling": scaling}


def _describe_windows(config: ModelConfig) -> dict[str, Any]:
    pattern = config.attention_pattern()
    windows = {layer.window for layer in pattern if layer.window is not None}
    if len(windows) > 1:
        raise InputError(f"{CONFIG} has room for one sliding window, and this model has more. Use its run folder.")
    if not windows and "sliding_window" not in families.named(config.family).config_defaults:
        return {}
    kinds = [_FULL if layer.window is None else _SLIDING for layer in pattern]
    return {
        "layer_types": [kinds[index % len(kinds)] for index in range(config.layers)],
        "sliding_window": windows.pop() if windows else config.window,
    }


def _parse(stored: dict[str, Any]) -> ModelConfig:
    family = _family_of(stored)
    record = {**families.named(family).config_defaults, **stored}
    settings: dict[str, Any] = {}
    for ours, theirs in CONFIG_KEYS.items():
        if record[theirs] is None and ours in ("kv_heads", "head_size", "bos_id", "attention_bias"):
            continue
        settings[ours] = _checked(ours, theirs, record[theirs])
    settings.setdefault("kv_heads", settings["heads"])
    settings.setdefault("head_size", settings["width"] // settings["heads"])
    settings.setdefault("bos_id", 0)  # Until the tokenizer has been read.
    settings["document_masking"] = _checked("document_masking", _MASKING, record.get(_MASKING, False))
    config = ModelConfig(family=family, **settings, **_rope_settings(record))
    _check_features(record, config)
    _check_windows(record, config)
    return config


def _family_of(record: dict[str, Any]) -> str:
    for name, family in families.FAMILIES.items():
        if family.model_type == record.get("model_type"):
            return name
    known = " or ".join(json.dumps(family.model_type) for family in families.FAMILIES.values())
    raise _unsupported("model_type", record.get("model_type"), f"an architecture other than {known}")


def _checked(ours: str, theirs: str, value: Any) -> Any:
    """The value of the key `theirs`, if it suits the type of the setting `ours`."""
    kind = get_type_hints(ModelConfig)[ours]
    if kind is bool:
        is_valid = type(value) is bool
        wanted = "true or false"
    elif kind is int:
        least = 0 if ours == "bos_id" else 1
        is_valid = type(value) is int and least <= value < 2**63
        wanted = f"a whole number of at least {least}"
    else:
        is_valid = type(value) in (int, float) and 0 <= value < 2**63
        wanted = "a positive number"
    if not is_valid:
        raise InputError(f"{theirs} is {json.dumps(value)}; set it to {wanted}.")
    return kind(value)


def _rope_settings(record: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling, and 5 writes both in rope_parameters."""
    key = "rope_scaling" if record.get("rope_scaling") else "rope_parameters"
    rope = record.get(key) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise _unsupported(key, rope, "anything but one rotary embedding for all layers")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise _unsupported(f"{key}.rope_type", kind, "rotary scaling other than Llama 3's")
    rope = record | rope
    share = rope.get("partial_rotary_factor")
    if share not in (None, 1):
        raise _unsupported("partial_rotary_factor", share, "rotating a part of each head")
    names = {"rope_theta": "rope_theta"}
    if kind == "llama3":
        names |= _LLAMA3_ROPE
    return {ours: _checked(ours, theirs, rope.get(theirs)) for ours, theirs in names.items()}


def _fixed_keys(config: ModelConfig) -> dict[str, Fixed]:
    family = families.named(config.family)
    return {"architectures": Fixed([family.architecture], "another architecture")} | family.fixed_keys(config)


def _check_features(record: dict[str, Any], config: ModelConfig) -> None:
    for key, fixed in _fixed_keys(config).items():
        value = record.get(key)
        if value is not None and _SYNONYMS.get(str(value), value) != fixed.value:
            raise _unsupported(key, value, fixed.otherwise)
    for key, feature in _UNSUPPORTED.items():
        if record.get(key):
            raise _unsupported(key, record[key], feature)
    if record.get("is_causal") is False:
        raise _unsupported("is_causal", False, "bidirectional attention")


def _check_windows(record: dict[str, Any], config: ModelConfig) -> None:
    """Refuse a layer that would see other tokens in transformers than here, within the model's context."""
    kinds = record.get("layer_types")
    if not kinds:
        kinds = families.named(config.family).config_defaults.get("layer_types", [_SLIDING])
    if not isinstance(kinds, list) or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise _unsupported("layer_types", kinds, "a layer without full attention")
    window = record.get("sliding_window") if _SLIDING in kinds else None
    if window is not None:
        _checked("sequence_length", "sliding_window", window)

    def seen(window: int | None) -> int:
        return config.window if window is None else min(window, config.window)

    pattern = config.attention_pattern()
    # Both lists repeat. The number of layers alone would not do as a bound: the weights have not yet confirmed it.
    for index in range(min(config.layers, math.lcm(len(kinds), len(pattern)))):
        ours = pattern[index % len(pattern)].window
        theirs = window if kinds[index % len(kinds)] == _SLIDING else None
        if seen(theirs) == seen(ours):
            continue
        if ours is None:
            raise _unsupported("sliding_window", window, f"a sliding window shorter than the context ({config.window})")
        raise _unsupported("sliding_window", window, f"anything but a window of {ours} in layer {index}")


def _unsupported(key: str, value: Any, feature: str) -> InputError:
    return InputError(f"{key} is {json.dumps(value)[:120]}, and {feature} is not supported. Use another model.")
