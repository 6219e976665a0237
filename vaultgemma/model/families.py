"""The model families: everything in which one differs from another, for the decoder and for Hugging Face.

To add a family, write its record and put it in `FAMILIES`. No field has a default, so a record that leaves something
out fails when this file is imported, and never borrows from another family.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from vaultgemma.errors import InputError

if TYPE_CHECKING:
    from vaultgemma.model.settings import ModelConfig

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
    "attention_bias": "attention_bias",
    "bos_id": "bos_token_id",
}


class LayerAttention(NamedTuple):
    """The settings in which one layer's attention may differ from another's."""

    window: int | None  # How many tokens a query sees, counting its own. With None, it sees all that came before.
    rope_theta: float

    def slides_within(self, length: int) -> bool:
        """Whether the window hides anything in a sequence of this length."""
        return self.window is not None and self.window < length


class Fixed(NamedTuple):
    """The one value of a key of config.json that agrees with what the decoder computes."""

    value: Any
    otherwise: str  # What another value would ask for, in words for the refusal.


@dataclass(frozen=True, kw_only=True)
class Family:
    # What the decoder computes.
    activation: Literal["gelu_tanh", "silu"]  # Of the MLP's gate.
    norm_offset: int  # A norm multiplies by this plus its weight.
    scales_embeddings: bool  # Whether a token's row is multiplied by √width as it enters.
    # The attention of the first few layers, which the later ones repeat. With one entry, all the layers are alike.
    attention_pattern: Callable[[ModelConfig], tuple[LayerAttention, ...]]

    # How transformers stores it.
    model_type: str
    architecture: str
    tensor_names: Mapping[str, str]  # Their name for each of our weights. {layer} stands for a block's number.
    config_defaults: Mapping[str, Any]  # What they take for an absent key. None where they derive it from other keys.
    fixed_keys: Callable[[ModelConfig], dict[str, Fixed]]  # An export writes these, and an import checks them.

    def __post_init__(self) -> None:
        missing = {*CONFIG_KEYS.values(), "rope_theta"} - self.config_defaults.keys()
        if missing:
            raise ValueError(f"The config_defaults of {self.model_type} lack {', '.join(sorted(missing))}.")


def full_attention(config: ModelConfig) -> tuple[LayerAttention, ...]:
    return (LayerAttention(window=None, rope_theta=config.rope_theta),)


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
        "blocks.mlp_norm.scale": f"{block}.{mlp_norm}.weight",
        "blocks.mlp.gate.kernel": f"{block}.mlp.gate_proj.weight",
        "blocks.mlp.up.kernel": f"{block}.mlp.up_proj.weight",
        "blocks.mlp.down.kernel": f"{block}.mlp.down_proj.weight",
        "final_norm.scale": "model.norm.weight",
        "head.table": "lm_head.weight",
    }


GEMMA = Family(
    activation="gelu_tanh",
    norm_offset=1,
    scales_embeddings=True,
    attention_pattern=full_attention,
    model_type="vaultgemma",
    architecture="VaultGemmaForCausalLM",
    tensor_names=tensor_names(mlp_norm="pre_feedforward_layernorm"),
    config_defaults={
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
        "layer_types": ["sliding_attention", "full_attention"],  # Repeated over the layers.
    },
    fixed_keys=lambda config: {
        "hidden_activation": Fixed("gelu_pytorch_tanh", "another activation"),
        "attn_logit_softcapping": Fixed(None, "a soft-cap on attention scores"),
        "final_logit_softcapping": Fixed(None, "a soft-cap on logits"),
        "query_pre_attn_scalar": Fixed(config.head_size, "scaling attention scores by anything but the head size"),
    },
)

LLAMA = Family(
    activation="silu",
    norm_offset=0,
    scales_embeddings=False,
    attention_pattern=full_attention,
    model_type="llama",
    architecture="LlamaForCausalLM",
    tensor_names=tensor_names(mlp_norm="post_attention_layernorm"),
    config_defaults={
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
    },
    fixed_keys=lambda _: {
        "hidden_act": Fixed("silu", "another activation"),
        "mlp_bias": Fixed(False, "a bias in the MLP"),
    },
)

FAMILIES = {"gemma": GEMMA, "llama": LLAMA}  # By the value of model.family, which checkpoints and ledgers store.


def named(name: str) -> Family:
    if name not in FAMILIES:
        raise InputError(f"model.family is {name!r}; set it to {' or '.join(FAMILIES)}.")
    return FAMILIES[name]
