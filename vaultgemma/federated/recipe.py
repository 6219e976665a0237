"""A silo's batch, its steps and its weight in the average, from public numbers alone. No guarantee rests on this file.

Silos that read their data equally often sample at one rate, and so need one noise multiplier. A silo's noise then
falls with its size, and no compute goes into a small silo's gradient that its noise would drown.
"""

from collections.abc import Mapping


def shares(sizes: Mapping[str, int], variances: Mapping[str, float]) -> dict[str, float]:
    """Each silo's weight, given the variance of the noise in one coordinate of its direction. They add up to 1.

    Weights by size give the pooled data's gradient, and weights by precision the least noise. These minimise the noise
    plus the χ² distance from the first, which is priced at the noise that weights by size would leave. So without
    noise they are by size, and a silo that is far noisier than the rest counts for next to nothing.
    """
    by_size = {name: size / sum(sizes.values()) for name, size in sizes.items()}
    price = sum(share**2 * variances[name] for name, share in by_size.items())
    if not price:
        return by_size
    worth = {name: 1 / (1 / share + variances[name] / price) for name, share in by_size.items()}
    return {name: value / sum(worth.values()) for name, value in worth.items()}
