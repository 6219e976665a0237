"""LoRA's weights: which are trained, and how the adapters fold into the matrices beside them."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig

_Array = TypeVar("_Array")
FIRST, SECOND = ".lora_a.kernel", ".lora_b.kernel"  # After a projection's name, as `layers.Projection` has them.


@dataclass(frozen=True, kw_only=True)
class Base:
    """The weights that an adapter is added to."""

    name: str  # On the hub, or the last part of a path.
    digest: str  # Of the weights, in float32.
    commit: str | None = None  # On the hub.
    path: str | None = None  # If it is not on the hub. This is never exported.
    is_run: bool = False
    is_multimodal: bool = False


@dataclass(frozen=True)
class Adapter:
    weights: dict[str, Any]  # LoRA's matrices, stacked by layer, as `decoder.weight_shapes` names them.
    alpha: float
    base: Base

    @property
    def rank(self) -> int:
        return int(self.weights[min(self.weights)].shape[-1])  # Of a first matrix, since lora_a sorts before lora_b.

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def split(config: ModelConfig, weights: dict[str, _Array]) -> tuple[dict[str, _Array], dict[str, _Array]]:
    """The trained weights and the frozen ones. With LoRA only the adapters are trained, and without it everything."""
    if not config.lora_rank:
        return dict(weights), {}
    declared = decoder.declarations(config)
    trained = {name: weight for name, weight in weights.items() if declared[name].is_adapter}
    frozen = {name: weight for name, weight in weights.items() if not declared[name].is_adapter}
    return trained, frozen


def merged(config: ModelConfig, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Weights without adapters that compute the same."""
    if not config.lora_rank:
        return dict(weights)
    adapters, plain = split(config, weights)
    return applied(adapters, config.lora_alpha / config.lora_rank, plain)


def applied(adapters: dict[str, np.ndarray], scale: float, plain: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    weights = dict(plain)
    for name, first in adapters.items():
        if name.endswith(FIRST):
            projection = name.removesuffix(FIRST)
            change = first * scale @ adapters[projection + SECOND]
            weights[f"{projection}.kernel"] = plain[f"{projection}.kernel"] + change
    return weights


def stacked(earlier: Adapter, adapters: dict[str, np.ndarray], alpha: float) -> Adapter:
    """One adapter that does what these do on top of an earlier one. Its rank is the sum of theirs."""
    later = Adapter(adapters, alpha, earlier.base)
    if not earlier.weights:
        return later
    joined = {}
    for name in sorted(earlier.weights.keys() | adapters.keys()):
        axis, parts = 2 if name.endswith(FIRST) else 1, []
        for adapter in (earlier, later):
            shape = list((earlier.weights | adapters)[name].shape)
            shape[axis] = adapter.rank
            part = adapter.weights.get(name, np.zeros(shape, np.float32))
            parts.append(part if name.endswith(FIRST) else part * adapter.scale)
        joined[name] = np.concatenate(parts, axis)
    return Adapter(joined, earlier.rank + later.rank, earlier.base)
