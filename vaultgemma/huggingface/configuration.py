"""config.json, in both directions. Whatever would make transformers compute something else is refused by name."""

import json
from collections.abc import Mapping
from typing import Any, get_args, get_type_hints

from vaultgemma.errors import InputError
from vaultgemma.huggingface.source import ADAPTER_CONFIG, CONFIG, Source
from vaultgemma.model import families
from vaultgemma.model.families import FULL, SLIDING, Family, Fixed
from vaultgemma.model.settings import ModelConfig

_FULL, _SLIDING = "full_attention", "sliding_attention"
_LETTERS = {_FULL: FULL, _SLIDING: SLIDING}
_MOST_LAYERS = 2**16  # A pattern is written out before the weights have confirmed the number of layers.
# For each kind of rotary scaling, our name for each of its numbers, and theirs.
_ROPE_SCALINGS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"rope_linear_factor": "factor"},
    "llama3": {
        "rope_factor": "factor",
        "rope_low_turns": "low_freq_factor",
        "rope_high_turns": "high_freq_factor",
        "rope_original_length": "original_max_position_embeddings",
    },
}
# With null, these follow from other keys, or are off.
_MAY_BE_NULL = ("kv_heads", "head_size", "bos_id", "attention_bias", "attention_cap", "logit_cap")
_MASKING = "vaultgemma_document_masking"  # transformers keeps the key, and does not read it.
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}
# Keys that no family may set, and what each asks for.
_UNSUPPORTED = {
    "quantization_config": "quantisation",
    "quantization": "quantisation",
    "auto_map": "code that comes with a model",
    "rope_interleaved": "an interleaved rotary embedding",
    "use_bidirectional_attention": "bidirectional attention",
    "use_mrope": "a multimodal rotary embedding",
    "dual_chunk_attention_config": "dual-chunk attention",
    "per_layer_config": "a shape that differs from layer to layer",
}


def read_file(source: Source) -> dict[str, Any]:
    """The content of config.json."""
    record = source.record(CONFIG)  # First, because on the hub it fixes the commit.
    if source.find(ADAPTER_CONFIG):  # Beside whole weights too: they would be left out of the model and of its report.
        raise InputError(f"{source.name} holds adapters beside whole weights. Give each a folder of its own.")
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
    family = families.named(config.family)
    record: dict[str, Any] = {"model_type": family.model_type, "architectures": [family.architecture]}
    record |= {key: fixed.value for key, fixed in family.fixed_keys.items()}
    settings = vars(config) | {"query_scalar": config.query_scalar or config.head_size}
    record |= {theirs: settings[ours] for ours, theirs in family.config_keys().items()}
    record |= {"max_position_embeddings": config.window, "attention_dropout": 0.0, "use_cache": True}
    if config.document_masking:
        record[_MASKING] = True
    return record | _describe_windows(config, family) | _describe_rope(config, family)


def _describe_rope(config: ModelConfig, family: Family) -> dict[str, Any]:
    """In the spelling of transformers 4, which 5 and the serving engines read as well."""
    record: dict[str, Any] = {"rope_theta": config.rope_theta, "rope_scaling": None}
    if config.rope_linear_factor or config.rope_factor != 1:
        kind = "linear" if config.rope_linear_factor else "llama3"
        numbers = {theirs: getattr(config, ours) for ours, theirs in _ROPE_SCALINGS[kind].items()}
        record["rope_scaling"] = {"rope_type": kind} | numbers
    if family.sliding_rope_theta:
        record["rope_local_base_freq"] = config.sliding_rope_theta or family.sliding_rope_theta
    return record


def _describe_windows(config: ModelConfig, family: Family) -> dict[str, Any]:
    """With the older keys too, for readers that do not know layer_types."""
    if "sliding_window" not in family.options:
        return {}
    if "sliding_pattern" not in family.options:  # With layer_types, transformers would load another architecture.
        return {"sliding_window": config.sliding_window}
    kinds = [_FULL if layer.window is None else _SLIDING for layer in config.attention_by_layer()]
    record: dict[str, Any] = {"layer_types": kinds, "sliding_window": config.sliding_window or config.window}
    if "use_sliding_window" in family.config_defaults:
        record |= {"use_sliding_window": _SLIDING in kinds, "max_window_layers": [*kinds, _SLIDING].index(_SLIDING)}
    if "sliding_window_pattern" in family.config_defaults:
        record["sliding_window_pattern"] = [*kinds, _FULL].index(_FULL) + 1
    return record


def _parse(stored: dict[str, Any]) -> ModelConfig:
    name, stored = _text_model(stored)
    family = families.named(name)
    record = {**family.config_defaults, **stored}
    _check_features(record, family.architecture, family.fixed_keys)
    settings: dict[str, Any] = {}
    for ours, theirs in family.config_keys().items():
        if record[theirs] is None and ours in _MAY_BE_NULL:
            continue
        if ours == "query_scalar" and record[theirs] == settings.get("head_size", _head_size(settings)):
            continue
        settings[ours] = _checked(ours, theirs, record[theirs])
    settings.setdefault("kv_heads", settings["heads"])
    settings.setdefault("head_size", _head_size(settings))
    settings.setdefault("bos_id", 0)  # Until the tokenizer has been read.
    settings["document_masking"] = _checked("document_masking", _MASKING, record.get(_MASKING, False))
    settings |= _window_settings(record, family, settings["layers"], settings["sequence_length"])
    settings |= _rope_settings(record, family)
    if "sliding_window" not in settings:
        settings.pop("sliding_rope_theta", None)
    return ModelConfig(family=name, **settings)


def _head_size(settings: dict[str, Any]) -> int:
    return settings["width"] // settings["heads"]


def _text_model(record: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The family, and the keys of the model that reads and writes text, which a multimodal one holds within it."""
    kind = record.get("model_type")
    for name, family in families.FAMILIES.items():
        if kind == family.model_type:
            return name, record
        if (whole := family.multimodal) and kind == whole.model_type:
            _check_features(record, whole.architecture, {})
            text = record.get("text_config") or {}
            if not isinstance(text, dict) or text.get("model_type", family.model_type) != family.model_type:
                raise _unsupported("text_config", text, f"a text model other than {family.model_type}")
            _check_features(text, family.architecture, whole.fixed_keys)
            # The head belongs to the whole model, so its key decides.
            tied = record.get("tie_word_embeddings", family.config_defaults["tie_word_embeddings"])
            return name, text | {"tie_word_embeddings": tied}
    known = ", ".join(json.dumps(family.model_type) for family in families.FAMILIES.values())
    raise _unsupported("model_type", kind, f"an architecture other than {known}")


def _checked(ours: str, theirs: str, value: Any) -> Any:
    """The value of the key `theirs`, if it suits the type of the setting `ours`."""
    hint = get_type_hints(ModelConfig)[ours]
    kind = next(iter(get_args(hint)), hint)  # Without the None of an optional setting.
    return _of_type(kind, theirs, value, least=0 if ours == "bos_id" else 1)


def _of_type(kind: type, key: str, value: Any, least: int = 1) -> Any:
    if kind is bool:
        is_valid = type(value) is bool
        wanted = "true or false"
    elif kind is int:
        is_valid = type(value) is int and least <= value < 2**63
        wanted = f"a whole number of at least {least}"
    else:
        is_valid = type(value) in (int, float) and 0 < value < 2**63
        wanted = "a positive number"
    if not is_valid:
        raise InputError(f"{key} is {json.dumps(value)}; set it to {wanted}.")
    return kind(value)


def _rope_settings(record: dict[str, Any], family: Family) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling, and 5 writes both in rope_parameters."""
    if family.sliding_rope_theta is None:
        key = "rope_scaling" if record.get("rope_scaling") else "rope_parameters"
        return _one_rope(key, _flat(key, record.get(key)), record)
    # With two bases, rope_parameters has an entry for each kind of layer, and rope_scaling is for the full ones.
    by_kind = record.get("rope_parameters") or {}
    if not isinstance(by_kind, dict) or by_kind.keys() - _LETTERS.keys():
        raise _unsupported("rope_parameters", by_kind, f"anything but entries for {_FULL} and {_SLIDING}")
    full_key, sliding_key = (f"rope_parameters.{kind}" for kind in (_FULL, _SLIDING))
    full = _flat(full_key, by_kind.get(_FULL)) or {"rope_type": "default"}
    scaling = _flat("rope_scaling", record.get("rope_scaling"))
    settings = _one_rope("rope_scaling" if scaling else full_key, full | scaling, record)
    theta = record.get("rope_local_base_freq", family.sliding_rope_theta)
    older = record | {"rope_theta": _of_type(float, "rope_local_base_freq", theta)}
    sliding = _one_rope(sliding_key, _flat(sliding_key, by_kind.get(_SLIDING)), older)
    if sliding.keys() != {"rope_theta"}:
        raise _unsupported(sliding_key, by_kind[_SLIDING], "rotary scaling in the sliding layers")
    if sliding["rope_theta"] != family.sliding_rope_theta:
        settings["sliding_rope_theta"] = sliding["rope_theta"]
    return settings


def _flat(key: str, rope: Any) -> dict[str, Any]:
    rope = rope or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise _unsupported(key, rope, "anything but one rotary embedding there")
    return rope


def _one_rope(key: str, rope: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """The settings of the rotary embedding under `key`. The `record` around it has the numbers that it leaves out."""
    kind = rope.get("rope_type", rope.get("type", "default"))
    if not isinstance(kind, str) or kind not in _ROPE_SCALINGS:
        raise _unsupported(f"{key}.rope_type", kind, "rotary scaling other than linear or Llama 3's")
    if kind == "default" and rope.get("type", kind) != kind:  # transformers 4 may scale by it, and 5 does not.
        raise InputError(f"{key}.type is {json.dumps(rope['type'])}, and its rope_type is not. Set that as well.")
    rope = record | rope
    share = rope.get("partial_rotary_factor")
    if share not in (None, 1):
        raise _unsupported("partial_rotary_factor", share, "rotating a part of each head")
    names = {"rope_theta": "rope_theta"} | _ROPE_SCALINGS[kind]
    return {ours: _checked(ours, theirs, rope.get(theirs)) for ours, theirs in names.items()}


def _check_features(record: dict[str, Any], architecture: str, fixed_keys: Mapping[str, Fixed]) -> None:
    for key, fixed in {"architectures": Fixed([architecture], "another architecture"), **fixed_keys}.items():
        value = record.get(key)
        if value is not None and _SYNONYMS.get(str(value), value) != fixed.value:
            raise _unsupported(key, value, fixed.otherwise)
    for key, feature in _UNSUPPORTED.items():
        if record.get(key):
            raise _unsupported(key, record[key], feature)
    if record.get("is_causal") is False:
        raise _unsupported("is_causal", False, "bidirectional attention")


def _window_settings(record: dict[str, Any], family: Family, layers: int, context: int) -> dict[str, Any]:
    """In their simplest form, so that two spellings of one model have one identity."""
    window = record.get("sliding_window")
    if "use_sliding_window" in family.config_defaults:
        is_on = _of_type(bool, "use_sliding_window", record["use_sliding_window"])
        if not is_on and not record.get("layer_types"):
            return {}
        window = window if is_on else None
    letters = _letters(record, family, layers)
    if SLIDING not in letters:
        return {}
    if window is None:
        # These layers' own base, or the window that they lack, would make transformers fail.
        if family.sliding_rope_theta or (record.get("layer_types") and "sliding_pattern" in family.options):
            raise InputError(f"some layers are {_SLIDING}, and there is no sliding_window in use. Set one.")
        return {}
    window = _of_type(int, "sliding_window", window)
    if window >= context and not family.sliding_rope_theta:  # It hides nothing.
        return {}
    if "sliding_window" not in family.options:
        raise _unsupported("sliding_window", window, f"a sliding window shorter than the context ({context})")
    if _repeats(family.sliding_pattern, letters):
        return {"sliding_window": window}
    if "sliding_pattern" not in family.options:
        raise _unsupported("layer_types", record["layer_types"], f"a {family.model_type} model whose layers differ")
    period = next(length for length in range(1, len(letters) + 1) if _repeats(letters[:length], letters))
    return {"sliding_window": window, "sliding_pattern": letters[:period]}


def _letters(record: dict[str, Any], family: Family, layers: int) -> str:
    """For each layer, whether it has the window if there is one: by layer_types, or else by the family's older keys."""
    if kinds := record.get("layer_types"):
        if not isinstance(kinds, list) or any(kind not in (_FULL, _SLIDING) for kind in kinds):
            raise _unsupported("layer_types", kinds, "a layer with neither full nor sliding attention")
        if len(kinds) != layers:
            raise InputError(f"layer_types has {len(kinds)} entries for {layers} layers. Give one for each.")
        return "".join(_LETTERS[kind] for kind in kinds)
    numbers = range(min(layers, _MOST_LAYERS))
    if "max_window_layers" in family.config_defaults:
        first = _of_type(int, "max_window_layers", record["max_window_layers"], least=0)
        return "".join(SLIDING if number >= first else FULL for number in numbers)
    if "sliding_window_pattern" in family.config_defaults:
        period = _of_type(int, "sliding_window_pattern", record["sliding_window_pattern"])
        return "".join(SLIDING if (number + 1) % period else FULL for number in numbers)
    return "".join(family.sliding_pattern[number % len(family.sliding_pattern)] for number in numbers)


def _repeats(pattern: str, letters: str) -> bool:
    return (pattern * (len(letters) // len(pattern) + 1)).startswith(letters)


def _unsupported(key: str, value: Any, feature: str) -> InputError:
    return InputError(f"{key} is {json.dumps(value)[:120]}, and {feature} is not supported. Use another model.")
