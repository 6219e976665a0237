"""The model families: everything in which one differs from another, for the decoder and for Hugging Face.

To add a family, write its record and put it in `FAMILIES`. No field has a default, so a record that leaves something
out fails when this file is imported, and never borrows from another family.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from vaultgemma.errors import InputError

# The settings that every family's config.json holds: our name for each, and transformers' name.
CONFIG_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
    "sequence_length": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
    "bos_id": "bos_token_id",
}
# The same for settings that only some families have. `huggingface/configuration.py` spells windows and rotations.
OPTIONAL_KEYS = {
    "attention_bias": "attention_bias",
    "query_scalar": "query_pre_attn_scalar",
    "attention_cap": "attn_logit_softcapping",
    "logit_cap": "final_logit_softcapping",
}
OPTIONS = (*OPTIONAL_KEYS, "sliding_window", "sliding_pattern", "sliding_rope_theta")
SLIDING, FULL = "s", "f"  # The letters of a sliding pattern.


class LayerAttention(NamedTuple):
    """The settings in which one layer's attention may differ from another's."""

    window: int | None  # How many tokens a query sees, counting its own. With None, it sees all that came before.
    rope_theta: float
    scales_rope: bool = True  # Whether the model's rotary scaling, if it has any, applies to this layer.

    def slides_within(self, length: int) -> bool:
        """Whether the window hides anything in a sequence of this length."""
        return self.window is not None and self.window < length


class Fixed(NamedTuple):
    """The one value of a key of config.json that agrees with what the decoder computes."""

    value: Any
    otherwise: str  # What another value would ask for, in words for the refusal.


class Multimodal(NamedTuple):
    """A larger model that holds one of the family as its `text_config`. Only that part of it is read."""

    model_type: str
    architecture: str
    prefixes: Mapping[str, str]  # How the text model's tensors begin there, and how alone. The first that fits counts.
    other_parts: tuple[str, ...]  # How the rest begin.
    fixed_keys: Mapping[str, Fixed]  # Of its `text_config`, beside the family's.


@dataclass(frozen=True, kw_only=True)
class Family:
    # What the decoder computes.
    activation: Literal["gelu_tanh", "silu"]  # Of the MLP's gate.
    norm_offset: int  # A norm multiplies by this plus its weight.
    scales_embeddings: bool  # Whether a token's row is multiplied by √width as it enters.
    has_qk_norms: bool  # Of each head's query and key, before they are rotated.
    has_post_norms: bool  # Of what attention and the MLP add to the hidden state.
    has_qkv_biases: bool  # Always, and then none in attention's output.
    options: frozenset[str]  # Those of `OPTIONS` that a model may set. transformers would pass over the others.
    sliding_pattern: str  # Which layers have the window, if there is one and the model does not say.
    sliding_rope_theta: float | None  # The usual base of sliding layers that have their own, which is never scaled.

    # How transformers stores it.
    model_type: str
    architecture: str
    tensor_names: Mapping[str, str]  # Their name for each of our weights. {layer} stands for a block's number.
    config_defaults: Mapping[str, Any]  # What they take for an absent key. None where they derive it from other keys.
    fixed_keys: Mapping[str, Fixed]  # An export writes these, and an import checks them.
    multimodal: Multimodal | None

    def __post_init__(self) -> None:
        missing = {*self.config_keys().values(), "rope_theta"} - self.config_defaults.keys()
        if missing:
            raise ValueError(f"The config_defaults of {self.model_type} lack {', '.join(sorted(missing))}.")

    def config_keys(self) -> dict[str, str]:
        """transformers' name for each of our settings that is one key of this family's config.json."""
        return CONFIG_KEYS | {ours: theirs for ours, theirs in OPTIONAL_KEYS.items() if ours in self.options}


def tensor_names(*, mlp_norm: str) -> dict[str, str]:
    """The names that most of transformers' decoders share. `mlp_norm` is theirs for the norm before the MLP."""
    block = "model.layers.{layer}"
    return {
        "embedding.table": "model.embed_tokens.weight",
        "blocks.attention_norm.scale": f"{block}.input_layernorm.weight",
        "blocks.attention.query.kernel": f"{block}.self_attn.q_proj.weight",
        "blocks.attention.key.kernel": f"{block}.self_attn.k_proj.weight",
        "blocks.attention.value.kernel": f"{block}.self_attn.v_proj.weight",
        "blocks.attention.output.kernel": f"{block}.self_attn.o_proj.weight",
        "blocks.attention.query.bias": f"{block}.self_attn.q_proj.bias",
        "blocks.attention.key.bias": f"{block}.self_attn.k_proj.bias",
        "blocks.attention.value.bias": f"{block}.self_attn.v_proj.bias",
        "blocks.attention.output.bias": f"{block}.self_attn.o_proj.bias",
        "blocks.attention.query_norm.scale": f"{block}.self_attn.q_norm.weight",
        "blocks.attention.key_norm.scale": f"{block}.self_attn.k_norm.weight",
        "blocks.mlp_norm.scale": f"{block}.{mlp_norm}.weight",
        "blocks.mlp.gate.kernel": f"{block}.mlp.gate_proj.weight",
        "blocks.mlp.up.kernel": f"{block}.mlp.up_proj.weight",
        "blocks.mlp.down.kernel": f"{block}.mlp.down_proj.weight",
        "final_norm.scale": "model.norm.weight",
        "head.table": "lm_head.weight",
    }


_GEMMA_NAMES = tensor_names(mlp_norm="pre_feedforward_layernorm")
_POST_NORM_NAMES = {
    "blocks.post_attention_norm.scale": "model.layers.{layer}.post_attention_layernorm.weight",
    "blocks.post_mlp_norm.scale": "model.layers.{layer}.post_feedforward_layernorm.weight",
}
_LLAMA_NAMES = tensor_names(mlp_norm="post_attention_layernorm")
_GELU = {"hidden_activation": Fixed("gelu_pytorch_tanh", "another activation")}
_SILU = {"hidden_act": Fixed("silu", "another activation")}

_GEMMA_DEFAULTS = {
    "num_hidden_layers": 26,
    "hidden_size": 2304,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "intermediate_size": 9216,
    "vocab_size": 256_000,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "bos_token_id": None,
    "rope_theta": 10_000.0,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_LLAMA_DEFAULTS = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "intermediate_size": 11008,
    "vocab_size": 32_000,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "bos_token_id": None,
    "rope_theta": 10_000.0,
}
_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "num_key_value_heads": 32,
    "intermediate_size": 22016,
    "vocab_size": 151_936,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,  # So many come before the first that slides.
}

GEMMA = Family(
    activation="gelu_tanh",
    norm_offset=1,
    scales_embeddings=True,
    has_qk_norms=False,
    has_post_norms=False,
    has_qkv_biases=False,
    options=frozenset(OPTIONS) - {"sliding_rope_theta"},
    sliding_pattern="sf",
    sliding_rope_theta=None,
    model_type="vaultgemma",
    architecture="VaultGemmaForCausalLM",
    tensor_names=_GEMMA_NAMES,
    config_defaults=_GEMMA_DEFAULTS,
    fixed_keys=_GELU,
    multimodal=None,
)

GEMMA2 = Family(
    activation="gelu_tanh",
    norm_offset=1,
    scales_embeddings=True,
    has_qk_norms=False,
    has_post_norms=True,
    has_qkv_biases=False,
    options=frozenset(OPTIONS) - {"sliding_rope_theta"},
    sliding_pattern="sf",
    sliding_rope_theta=None,
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    tensor_names=_GEMMA_NAMES | _POST_NORM_NAMES,
    config_defaults=_GEMMA_DEFAULTS,
    fixed_keys=_GELU,
    multimodal=None,
)

GEMMA3 = Family(
    activation="gelu_tanh",
    norm_offset=1,
    scales_embeddings=True,
    has_qk_norms=True,
    has_post_norms=True,
    has_qkv_biases=False,
    options=frozenset(OPTIONS) - {"attention_cap"},
    sliding_pattern="sssssf",
    sliding_rope_theta=10_000.0,
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    tensor_names=_GEMMA_NAMES | _POST_NORM_NAMES,
    config_defaults=_GEMMA_DEFAULTS
    | {
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "rope_theta": 1_000_000.0,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "sliding_window_pattern": 6,  # The last of so many layers is full.
    },
    # transformers stores this cap and does not apply it, so either reading of it could be the wrong one.
    fixed_keys=_GELU | {"attn_logit_softcapping": Fixed(None, "a soft-cap on Gemma 3's attention scores")},
    multimodal=Multimodal(
        model_type="gemma3",
        architecture="Gemma3ForConditionalGeneration",
        prefixes={
            "language_model.model.": "model.",
            "language_model.lm_head.": "lm_head.",
            "language_model.": "model.",
            "model.language_model.": "model.",
        },
        other_parts=("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."),
        # The text model applies this cap alone, and not inside the larger one.
        fixed_keys={"final_logit_softcapping": Fixed(None, "a soft-cap on a multimodal model's logits")},
    ),
)

LLAMA = Family(
    activation="silu",
    norm_offset=0,
    scales_embeddings=False,
    has_qk_norms=False,
    has_post_norms=False,
    has_qkv_biases=False,
    options=frozenset({"attention_bias"}),
    sliding_pattern="s",
    sliding_rope_theta=None,
    model_type="llama",
    architecture="LlamaForCausalLM",
    tensor_names=_LLAMA_NAMES,
    config_defaults=_LLAMA_DEFAULTS,
    fixed_keys=_SILU | {"mlp_bias": Fixed(False, "a bias in the MLP")},
    multimodal=None,
)

MISTRAL = Family(
    activation="silu",
    norm_offset=0,
    scales_embeddings=False,
    has_qk_norms=False,
    has_post_norms=False,
    has_qkv_biases=False,
    options=frozenset({"sliding_window"}),
    sliding_pattern="s",
    sliding_rope_theta=None,
    model_type="mistral",
    architecture="MistralForCausalLM",
    tensor_names=_LLAMA_NAMES,
    config_defaults=_LLAMA_DEFAULTS
    | {
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
    fixed_keys=_SILU,
    multimodal=None,
)

QWEN2 = Family(  # Qwen2.5 too.
    activation="silu",
    norm_offset=0,
    scales_embeddings=False,
    has_qk_norms=False,
    has_post_norms=False,
    has_qkv_biases=True,
    options=frozenset({"sliding_window", "sliding_pattern"}),
    sliding_pattern="s",
    sliding_rope_theta=None,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    tensor_names=_LLAMA_NAMES,
    config_defaults=_QWEN_DEFAULTS,
    fixed_keys=_SILU,
    multimodal=None,
)

QWEN3 = Family(
    activation="silu",
    norm_offset=0,
    scales_embeddings=False,
    has_qk_norms=True,
    has_post_norms=False,
    has_qkv_biases=False,
    options=frozenset({"attention_bias", "sliding_window", "sliding_pattern"}),
    sliding_pattern="s",
    sliding_rope_theta=None,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    tensor_names=_LLAMA_NAMES,
    config_defaults=_QWEN_DEFAULTS | {"head_dim": 128},
    fixed_keys=_SILU,
    multimodal=None,
)

# By the value of model.family, which checkpoints and ledgers store.
FAMILIES = {
    "gemma": GEMMA,
    "gemma2": GEMMA2,
    "gemma3": GEMMA3,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
}


def named(name: str) -> Family:
    if name not in FAMILIES:
        raise InputError(f"model.family is {name!r}; set it to one of {', '.join(FAMILIES)}.")
    return FAMILIES[name]
