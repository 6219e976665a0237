"""config.json, in both directions. Whatever would make transformers compute something else is refused by name."""

import json
from typing import Any

from vaultgemma.errors import InputError
from vaultgemma.huggingface.source import ADAPTER_CONFIG, CONFIG, Source
from vaultgemma.model.settings import ModelConfig

_TYPES = {"gemma": "vaultgemma", "llama": "llama"}
ARCHITECTURES = {"gemma": "VaultGemmaForCausalLM", "llama": "LlamaForCausalLM"}
# Ours, theirs, and what transformers takes for an absent key in VaultGemma and in Llama.
_FIELDS = (
    ("layers", "num_hidden_layers", 26, 32),
    ("width", "hidden_size", 2304, 4096),
    ("heads", "num_attention_heads", 8, 32),
    ("kv_heads", "num_key_value_heads", 4, None),
    ("head_size", "head_dim", 256, None),
    ("mlp_width", "intermediate_size", 9216, 11008),
    ("vocab_size", "vocab_size", 256_000, 32_000),
    ("sequence_length", "max_position_embeddings", 8192, 2048),
    ("norm_epsilon", "rms_norm_eps", 1e-6, 1e-6),
    ("tied_embeddings", "tie_word_embeddings", True, False),
    ("bos_id", "bos_token_id", None, None),
)
_LLAMA3_ROPE = {
    "rope_factor": "factor",
    "rope_low_turns": "low_freq_factor",
    "rope_high_turns": "high_freq_factor",
    "rope_original_length": "original_max_position_embeddings",
}
_OTHER_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": {
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
    },
    "llama": {},
}
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}


def read_file(source: Source) -> dict[str, Any]:
    record = source.record(CONFIG)  # First, because on the hub it fixes the commit.
    if source.find(ADAPTER_CONFIG):  # Beside whole weights too: they would be left out of the model and of its report.
        raise InputError(f"{source.name} holds adapters. Merge them into their base model, and give that folder.")
    if record is not None:
        return record
    raise source.lacks(CONFIG, "Give a folder as transformers' save_pretrained writes it.")


def parse(record: dict[str, Any], source: Source) -> ModelConfig:
    try:
        return _parse(record)
    except InputError as error:
        raise InputError(f"{source.name}/{CONFIG}: {error}") from None


def _parse(record: dict[str, Any]) -> ModelConfig:
    family = next((family for family, name in _TYPES.items() if name == record.get("model_type")), None)
    if family is None:
        raise _unsupported("model_type", record.get("model_type"), 'an architecture other than "vaultgemma" or "llama"')
    settings: dict[str, Any] = {"family": family}
    for ours, theirs, *defaults in _FIELDS:
        value = record.get(theirs, defaults[family == "llama"])
        if value is not None or ours not in ("kv_heads", "head_size", "bos_id"):
            settings[ours] = _checked(ours, theirs, value)
    inferred = {"kv_heads": settings["heads"], "head_size": settings["width"] // settings["heads"], "bos_id": 0}
    config = ModelConfig(**inferred | settings | _rope(record))
    _check_features(_OTHER_DEFAULTS[family] | record, config)
    return config


def _checked(ours: str, theirs: str, value: Any) -> Any:
    kind = ModelConfig.__annotations__[ours]
    least = int(kind is int and ours != "bos_id")
    if type(value) not in ((int, float) if kind is float else (kind,)) or not least <= value < 2**63:
        wanted = {bool: "true or false", int: f"a whole number of at least {least}", float: "a positive number"}[kind]
        raise InputError(f"{theirs} is {json.dumps(value)}; set it to {wanted}.")
    return kind(value)


def _rope(record: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling, and 5 writes both in rope_parameters."""
    key = "rope_scaling" if record.get("rope_scaling") else "rope_parameters"
    rope = record.get(key) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise _unsupported(key, rope, "anything but one rotary embedding for all layers")
    if (kind := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "llama3"):
        raise _unsupported(f"{key}.rope_type", kind, "rotary scaling other than Llama 3's")
    rope = {"rope_theta": 10_000.0} | record | rope
    if (share := rope.get("partial_rotary_factor")) not in (None, 1):
        raise _unsupported("partial_rotary_factor", share, "rotating a part of each head")
    names = {"rope_theta": "rope_theta"} | (_LLAMA3_ROPE if kind == "llama3" else {})
    return {ours: _checked(ours, theirs, rope.get(theirs)) for ours, theirs in names.items()}


def _fixed(config: ModelConfig) -> dict[str, tuple[Any, str]]:
    """The keys for which our decoder has one value, with the name of what another would ask for."""
    shared = {
        "architectures": ([ARCHITECTURES[config.family]], "another architecture"),
        "attention_bias": (False, "a bias in attention"),
    }
    if config.family == "llama":
        return shared | {"hidden_act": ("silu", "another activation"), "mlp_bias": (False, "a bias in the MLP")}
    return shared | {
        "hidden_activation": ("gelu_pytorch_tanh", "another activation"),
        "attn_logit_softcapping": (None, "a soft-cap on attention scores"),
        "final_logit_softcapping": (None, "a soft-cap on logits"),
        "query_pre_attn_scalar": (config.head_size, "scaling attention scores by anything but the head size"),
    }


def _check_features(record: dict[str, Any], config: ModelConfig) -> None:
    for key, (ours, feature) in _fixed(config).items():
        if (value := record.get(key)) is not None and _SYNONYMS.get(str(value), value) != ours:
            raise _unsupported(key, value, feature)
    for key, feature in (
        ("quantization_config", "quantisation"),
        ("quantization", "quantisation"),
        ("auto_map", "code that comes with a model"),
        ("rope_interleaved", "an interleaved rotary embedding"),
        ("use_bidirectional_attention", "bidirectional attention"),
    ):
        if record.get(key):
            raise _unsupported(key, record[key], feature)
    if record.get("is_causal") is False:
        raise _unsupported("is_causal", False, "bidirectional attention")
    # Without layer_types, transformers lets every other layer of VaultGemma slide.
    kinds = record.get("layer_types") or ["sliding_attention"]
    if not isinstance(kinds, list) or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise _unsupported("layer_types", kinds, "a layer without full attention")
    window = record.get("sliding_window") if "sliding_attention" in kinds else None
    if window is not None and _checked("sequence_length", "sliding_window", window) < config.window:
        raise _unsupported("sliding_window", window, f"a sliding window shorter than the context ({config.window})")


def _unsupported(key: str, value: Any, feature: str) -> InputError:
    return InputError(f"{key} is {json.dumps(value)[:120]}, and {feature} is not supported. Use another model.")


def describe(config: ModelConfig) -> dict[str, Any]:
    """Every key that bears on the computation, since transformers' defaults describe another model."""
    record = {"model_type": _TYPES[config.family]} | {key: value for key, (value, _) in _fixed(config).items()}
    record |= {theirs: getattr(config, ours) for ours, theirs, *_ in _FIELDS}
    record |= {"max_position_embeddings": config.window, "attention_dropout": 0.0, "use_cache": True}
    if config.family == "gemma":
        record |= {"layer_types": ["full_attention"] * config.layers, "sliding_window": config.window}
    # The spelling of transformers 4, which 5 and the serving engines read as well.
    scaling = {"rope_type": "llama3"} | {theirs: getattr(config, ours) for ours, theirs in _LLAMA3_ROPE.items()}
    return record | {"rope_theta": config.rope_theta, "rope_scaling": scaling if config.rope_factor != 1 else None}
