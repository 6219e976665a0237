"""The `model` section of a config."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from vaultgemma.errors import InputError, check_range
from vaultgemma.model import families
from vaultgemma.model.families import FULL, SLIDING

Kernel = Literal["auto", "plain", "cudnn", "splash"]

# These change how the model is computed and not what it is, so a run may resume with others.
_SPEED_SETTINGS = ("dtype", "scan_layers", "remat", "attention", "max_logits")
_NOT_ARCHITECTURE = (*_SPEED_SETTINGS, "z_loss")  # That one changes only what training aims at.
_SHAPE = ("layers", "width", "heads", "head_size", "mlp_width")
_TUNING_SETTINGS = ("sequence_length", "lora_rank", "lora_alpha", "lora_targets")
# Most models leave these unset, and what was stored before they existed does not name them.
RARE_SETTINGS = (
    *("sliding_window", "sliding_pattern", "sliding_rope_theta", "rope_linear_factor"),
    *("query_scalar", "attention_cap", "logit_cap"),
)


def without_unset(settings: dict[str, Any]) -> dict[str, Any]:
    """For a digest or an identity, which must stay what it was for a model that has none of the rare settings."""
    return {name: value for name, value in settings.items() if value is not None or name not in RARE_SETTINGS}


def with_unset(settings: dict[str, Any]) -> dict[str, Any]:
    """The inverse, for a comparison, which would otherwise pass over a rare setting that only the other side has."""
    return settings | {name: None for name in RARE_SETTINGS if name not in settings}


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """A model as it is asked for. Starting weights bring their own shape, which may then be left unset."""

    layers: int | None = None
    width: int | None = None
    heads: int | None = None
    kv_heads: int = 1
    head_size: int | None = None
    mlp_width: int | None = None  # Of the gate and of the up projection, each.
    rope_theta: float = 10_000.0
    norm_epsilon: float = 1e-6
    family: str = "gemma"  # A key of `families.FAMILIES`.
    tied_embeddings: bool = True
    attention_bias: bool = False  # In all four of attention's projections.
    init: Literal["plain", "local"] = "plain"  # Of the weights that are not given. See local_start.py.
    context_length: int | None = None  # That earlier training reached, if it is over sequence_length.
    # Whether each of a sequence's documents is read as if it stood alone. Unset, as the starting weights were trained.
    document_masking: bool | None = None
    z_loss: float = 0.0  # Times the squared log of the softmax's denominator. It is in the gradient alone.

    # Llama 3 slows by this factor the rotations that make under `low` turns in the original length, leaves those
    # that make over `high`, and blends those between.
    rope_factor: float = 1.0
    rope_low_turns: float = 1.0
    rope_high_turns: float = 4.0
    rope_original_length: int = 8192
    rope_linear_factor: float | None = None  # Slows every rotation alike, in place of the above.

    # Each family has only some of these.
    sliding_window: int | None = None  # How many tokens a query of a sliding layer sees, counting its own.
    sliding_pattern: str | None = None  # Repeated over the layers: s slides, f is full. Unset, the family's.
    sliding_rope_theta: float | None = None  # The rotary base of the sliding layers. Unset, the family's.
    query_scalar: int | None = None  # Attention's scores are divided by its root. Unset, the head size.
    attention_cap: float | None = None  # A score x becomes cap × tanh(x / cap).
    logit_cap: float | None = None  # The same for the logits.

    lora_rank: int = 0  # Above 0, only the adapters are trained.
    lora_alpha: float = 16.0
    lora_targets: Literal["all", "attention"] = "all"

    # Prepared data fixes these three. They stand in where there is none.
    vocab_size: int = 256_000
    sequence_length: int = 1024
    bos_id: int = 2

    dtype: Literal["float32", "bfloat16"] = "float32"  # Of the computation. Master weights are always float32.
    scan_layers: bool = True
    remat: bool = False
    attention: Kernel = "auto"
    max_logits: int = 2**25  # Held at once for one sequence.

    def __post_init__(self) -> None:
        self._check_options()
        for name in ("layers", "width", "heads", "kv_heads", "head_size", "mlp_width", "vocab_size", "sequence_length"):
            check_range(f"model.{name}", getattr(self, name), at_least=1)
        check_range("model.max_logits", self.max_logits, at_least=1)
        for name in ("rope_theta", "norm_epsilon", "rope_factor", "rope_low_turns", "lora_alpha"):
            check_range(f"model.{name}", getattr(self, name), above=0)
        check_range("model.rope_high_turns", self.rope_high_turns, above=self.rope_low_turns)
        check_range("model.rope_original_length", self.rope_original_length, at_least=1)
        check_range("model.context_length", self.context_length, at_least=1)
        check_range("model.z_loss", self.z_loss, at_least=0)
        check_range("model.lora_rank", self.lora_rank, at_least=0, at_most=4096)
        check_range("model.bos_id", self.bos_id, at_least=0, below=self.vocab_size)
        if self.heads and self.heads % self.kv_heads:
            raise InputError(f"model.kv_heads is {self.kv_heads}; set it to a divisor of model.heads ({self.heads}).")
        if self.head_size and self.head_size % 2:
            raise InputError(f"model.head_size is {self.head_size}; the rotary embedding needs an even number.")
        if self.init == "local":
            self._check_local_start()

    def _check_options(self) -> None:
        family = families.named(self.family)
        for name in families.OPTIONS:
            if name not in family.options and getattr(self, name) is not getattr(ModelSettings, name):
                others = [other for other, record in families.FAMILIES.items() if name in record.options]
                raise InputError(
                    f"model.{name} is no setting of the family {self.family}. Leave it out, or set model.family to "
                    f"{' or '.join(others)}."
                )
        for name in ("sliding_window", "query_scalar"):
            check_range(f"model.{name}", getattr(self, name), at_least=1)
        for name in ("sliding_rope_theta", "rope_linear_factor", "attention_cap", "logit_cap"):
            check_range(f"model.{name}", getattr(self, name), above=0)
        for name in ("sliding_pattern", "sliding_rope_theta"):
            if getattr(self, name) is not None and self.sliding_window is None:
                raise InputError(f"model.{name} is set without model.sliding_window. Set both, or neither.")
        if self.sliding_pattern is not None and set(self.sliding_pattern) - {FULL} != {SLIDING}:
            raise InputError(
                f"model.sliding_pattern is {self.sliding_pattern!r}; write s for each sliding layer, of which there "
                "must be one, and f for each full one, as in sssf."
            )
        if self.rope_linear_factor is not None and self.rope_factor != 1:
            raise InputError("model.rope_factor and model.rope_linear_factor are two kinds of scaling. Set only one.")

    def _check_local_start(self) -> None:
        family = families.named(self.family)
        if family.has_qk_norms or self.attention_cap or self.query_scalar:
            raise InputError(
                "model.init=local sets attention's scores, which QK-norms, model.attention_cap and model.query_scalar "
                "would change. Set model.init=plain."
            )
        if not (self.attention_bias or family.has_qkv_biases):
            raise InputError("model.init=local works through attention's biases. Set model.attention_bias=true.")

    def architecture(self) -> dict[str, Any]:
        """The settings that give the weights their meaning, and how they began."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in _NOT_ARCHITECTURE}

    def check_shape(self) -> None:
        for name in _SHAPE:
            if getattr(self, name) is None:
                raise InputError(f"model.{name} is not set. Add it to the config, or pass model.{name}=VALUE.")

    def resolved(self, **fixed: Any) -> "ModelConfig":
        """The model itself, with the settings that its data or its starting weights have `fixed`."""
        fixed.setdefault("document_masking", False)
        if "family" in fixed:  # Or a config could give a window or a cap to starting weights that have none.
            fixed = with_unset(fixed)
        if self.document_masking is not None:  # Starting weights only suggest it.
            fixed["document_masking"] = self.document_masking
        settled = dataclasses.replace(self, **fixed)
        settled.check_shape()
        return ModelConfig(**vars(settled))


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ModelSettings):
    """A model whose every setting is known. `field()` takes away the defaults of the class above."""

    layers: int = field()
    width: int = field()
    heads: int = field()
    head_size: int = field()
    mlp_width: int = field()
    document_masking: bool = False  # For records that do not say: they are older than the setting.

    def inherited(self) -> dict[str, Any]:
        """The settings that a run takes over when it starts from these weights."""
        settings = {name: value for name, value in self.architecture().items() if name not in _TUNING_SETTINGS}
        return without_unset(settings) | {"context_length": self.window, "init": "plain"}

    def attention_pattern(self) -> tuple[families.LayerAttention, ...]:
        """The attention of the first few layers, which the later ones repeat."""
        family, full = families.named(self.family), families.LayerAttention(None, self.rope_theta)
        if self.sliding_window is None:
            return (full,)
        own_theta = self.sliding_rope_theta or family.sliding_rope_theta
        sliding = families.LayerAttention(self.sliding_window, own_theta or self.rope_theta, scales_rope=not own_theta)
        letters = (self.sliding_pattern or family.sliding_pattern)[: self.layers]
        return tuple(sliding if letter == SLIDING else full for letter in letters)

    def attention_by_layer(self) -> list[families.LayerAttention]:
        pattern = self.attention_pattern()
        return [pattern[index % len(pattern)] for index in range(self.layers)]

    @property
    def window(self) -> int:
        """The most tokens that the model has been trained to read at once."""
        return max(self.context_length or 0, self.sequence_length)
