"""float32 weights in 16 bits, without rounding away what fine-tuning added.

A base in bfloat16 lies exactly on that format's grid, and a private update is often under half a step of it. The
nearest value is then the base's own. Rounding up or down by chance, in proportion to the distances, keeps every update
on average, and a matrix product averages over thousands of them.
"""

import numpy as np

from vaultgemma.errors import InputError

# Weights that know nothing of a grid lie a quarter of a step from it on average. At this distance, the nearest values
# lose about a tenth of the update that moved them off it.
_CLOSE = 0.24
_SAMPLE, _CHUNK = 2**16, 2**20


def narrowed(weights: dict[str, np.ndarray], dtype: str) -> dict[str, np.ndarray]:
    """The same weights always give the same result, and a value that `dtype` holds stays as it is."""
    weights = {name: np.asarray(weight) for name, weight in weights.items()}
    rounded = {}
    with np.errstate(over="ignore", invalid="ignore"):
        by_chance = dtype != "float32" and _lie_close_to_the_grid(weights, dtype)
        for number, name in enumerate(sorted(weights)):
            if by_chance and weights[name].dtype == np.float32:
                rounded[name] = _by_chance(weights[name], dtype, np.random.default_rng(number))
            else:
                rounded[name] = weights[name].astype(dtype, copy=False)
            if not np.isfinite(rounded[name]).all():
                raise InputError(
                    f"{name} holds NaN or infinity in {dtype}. Use a wider --dtype, or another checkpoint."
                )
    return rounded


def _lie_close_to_the_grid(weights: dict[str, np.ndarray], dtype: str) -> bool:
    """Of those that are off it at all. The others were frozen."""
    sample = [weight.flat[:: 1 + weight.size // _SAMPLE] for weight in weights.values() if weight.dtype == np.float32]
    distances = _neighbours(np.concatenate(sample), dtype)[2] if sample else np.zeros(0)
    return bool(distances.any() and distances[distances > 0].mean() < _CLOSE)


def _by_chance(weight: np.ndarray, dtype: str, generator: np.random.Generator) -> np.ndarray:
    values, rounded = weight.reshape(-1), np.empty(weight.size, dtype)
    for start in range(0, weight.size, _CHUNK):
        nearest, other, distances = _neighbours(values[start : start + _CHUNK], dtype)
        rounded[start : start + _CHUNK] = np.where(generator.random(len(other), np.float32) < distances, other, nearest)
    return rounded.reshape(weight.shape)


def _neighbours(values: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nearest value in `dtype`, the one on the other side, and the distance from the first in steps of the grid."""
    nearest = values.astype(dtype)
    wide, bits = nearest.astype(np.float32), nearest.view(np.uint16)
    # Floats of one sign are in the order of their bits.
    other = np.where(np.abs(values) >= np.abs(wide), bits + 1, bits - 1).view(dtype)
    return nearest, other, (values - wide) / (other.astype(np.float32) - wide)
