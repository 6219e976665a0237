"""From the privacy that a user asks for to the mechanism that gives it."""

import dataclasses
import functools
import math
from typing import Literal

from scipy import optimize, stats

from vaultgemma.errors import InputError, check_range
from vaultgemma.privacy import accounting, band_choice
from vaultgemma.privacy.mechanism import Mechanism, Padding, Phase
from vaultgemma.privacy.options import shared_noise
from vaultgemma.privacy.options.terms import SharedNoise
from vaultgemma.privacy.settings import MOST_BANDS, PrivacyConfig, banded, uncalibrated

_SHARE_WITHOUT_CAP = 0.99  # The rest of the target pays for truncation.
_LEAST_LEFT = 5e-4  # Of ε, after the paddings.
_NOISE_RANGE = (0.1, 1e5)
_MOST_INTERPOLATIONS = 8  # Then the search for a cap bisects, which cannot be slow.


def plan(
    config: PrivacyConfig,
    dataset_size: int,
    unit: str = "sequence",
    paddings: tuple[Padding, ...] = (),
    most_bands: int = MOST_BANDS,
    shared: SharedNoise | None = None,
) -> Mechanism:
    """The mechanism for a run, with the noise, the cap and the bands, up to `most_bands`, that the config leaves open.

    Guarantee: if the config is enabled and has an epsilon, the result spends no more than that, by the same accountant
    that writes the report. Otherwise this raises. With `shared`, that is the ε if enough silos are honest.
    """
    if shared:
        return _with_shared_noise(config, dataset_size, unit, paddings, shared)
    config = config.alone()
    draft = uncalibrated(config, dataset_size, unit, paddings)
    if config.enabled:
        _check_left_by_paddings(draft, config.epsilon)
    draft = with_best_bands(draft, config, most_bands)
    target = config.epsilon if config.enabled else math.inf

    if target is None:
        target = accounting.epsilon(draft) / (1 if config.max_batch_size else _SHARE_WITHOUT_CAP)
    elif config.enabled and config.noise_multiplier is None:
        return _calibrate(draft, target)
    if (spent := accounting.epsilon(draft)) > target:
        raise InputError(
            f"privacy.noise_multiplier={config.noise_multiplier} gives ε = {spent}, over privacy.epsilon={target}. "
            "Set privacy.noise_multiplier=null to have it calibrated, or privacy.epsilon=null to lift the limit."
        )
    return draft if config.max_batch_size else _least_cap(draft, target)


def _with_shared_noise(
    config: PrivacyConfig, dataset_size: int, unit: str, paddings: tuple[Padding, ...], shared: SharedNoise
) -> Mechanism:
    """Guarantee: privacy.epsilon limits the ε if honest, and privacy.total_epsilon the one that trusts nobody."""
    if config.bands not in (1, "auto") or not config.enabled or config.noise_multiplier == 0:
        raise InputError(
            "federation.honest_silos shares independent noise, and other silos count on this one's. Set "
            "privacy.bands=1, privacy.enabled=true and privacy.epsilon, or set federation.honest_silos=null."
        )
    draft = uncalibrated(dataclasses.replace(config, bands=1), dataset_size, unit, paddings)
    draft = dataclasses.replace(draft, shared=shared)
    _check_left_by_paddings(draft, config.alone().epsilon)
    if config.noise_multiplier is None:
        limits = [(config.epsilon, math.sqrt(shared.honest_silos)), (config.total_epsilon, 1)]
        noises = [_noise_for(draft, limit).phases[0].noise_multiplier / gain for limit, gain in limits if limit]
        draft = _with(draft, noise_multiplier=accounting.round_up(max(noises) * (1 + 1e-6), 6))

    caps = []
    for key, view in (("epsilon", shared_noise.if_honest(draft)), ("total_epsilon", draft)):
        spent, limit = accounting.epsilon(view), getattr(config, key) or math.inf
        if spent > limit:
            raise InputError(
                f"privacy.noise_multiplier={config.noise_multiplier} gives ε = {spent}, over privacy.{key}={limit}. "
                f"Set privacy.noise_multiplier=null to have it calibrated, or privacy.{key}=null to lift the limit."
            )
        if not config.max_batch_size:  # Truncation may add a hundredth to either figure.
            caps.append(_least_cap(view, min(limit, spent / _SHARE_WITHOUT_CAP)).max_batch_size)
    # The search found each cap to keep its own figure. That a larger one does too is checked, and not assumed.
    for cap in range(max(caps), dataset_size + 1) if caps else ():
        draft = _with(draft, max_batch_size=cap)
        is_within_total = accounting.epsilon(draft) <= (config.total_epsilon or math.inf)
        if is_within_total and shared_noise.epsilon(draft) <= (config.epsilon or math.inf):
            break
    shared_noise.check_precision(draft)
    return draft


def _check_left_by_paddings(draft: Mechanism, target: float | None) -> None:
    epsilon, delta = accounting.of_paddings([draft])
    if draft.delta <= delta:
        raise InputError(
            f"Hiding the number of {draft.unit}s takes δ = {delta:g}, which leaves nothing of δ = {draft.delta:g}. "
            "Raise privacy.delta, or prepare the data with --declared-units, which takes none."
        )
    if target is not None and epsilon and target < epsilon + _LEAST_LEFT:
        raise InputError(
            f"Hiding the number of {draft.unit}s takes ε = {epsilon:g}, which leaves nothing useful of ε = {target:g}. "
            "Ask for more, or prepare the data with a smaller --count-epsilon, or with --declared-units."
        )


def with_best_bands(draft: Mechanism, config: PrivacyConfig, most: int = MOST_BANDS) -> Mechanism:
    """The config's uncalibrated mechanism, with what privacy.bands=auto comes to."""
    epsilon = config.alone().epsilon
    if config.bands != "auto" or epsilon is None:
        return draft
    return band_choice.best(draft, epsilon, min(most, draft.bands))


def without_cap(config: PrivacyConfig, dataset_size: int) -> Mechanism:
    """The bands and the noise that `plan` would choose for a config with an epsilon and no cap, found sooner."""
    target = _SHARE_WITHOUT_CAP * (config.alone().epsilon or math.inf)
    draft = with_best_bands(uncalibrated(config, dataset_size), config)
    return _least_noise(draft, target)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Solution:
    epsilon: float | None  # None where there is no finite one.
    noise_multiplier: float
    max_batch_size: int | None
    bands: int = 1
    resume_cost: float = 0.0  # The share by which one resume raises the noise in the weights.


def solve(
    *,
    dataset_size: int,
    batch_size: int,
    steps: int,
    delta: float,
    max_batch_size: int | None = None,
    noise_multiplier: float | None = None,
    epsilon: float | None = None,
    bands: int | Literal["auto"] = 1,
) -> Solution:
    """The epsilon of a noise multiplier, or the noise and cap that a run would use for an epsilon.

    Guarantee: the answer's epsilon is the accountant's, for the answer's noise and cap. No cap is plain Poisson.
    """
    if (noise_multiplier is None) == (epsilon is None):
        raise InputError("Give exactly one of --noise-multiplier and --epsilon.")
    check_range("epsilon", epsilon, at_least=1e-3)
    if bands == "auto" and epsilon is None:
        raise InputError("--bands auto chooses the noise too. Give --epsilon in place of --noise-multiplier.")
    most = MOST_BANDS if bands == "auto" else bands
    check_range("bands", most, at_least=1, at_most=MOST_BANDS)
    noise = noise_multiplier or 0.0
    phase = Phase(batch_size=batch_size, max_batch_size=max_batch_size, noise_multiplier=noise, steps=steps)
    mechanism = Mechanism(unit="unit", dataset_size=dataset_size, clip_norm=1.0, delta=delta, phases=(phase,))
    # With a given noise, the steps may be the first few of a run that has all its bands.
    mechanism = banded(mechanism, most if epsilon is None else min(most, steps))
    if epsilon is not None:
        if bands == "auto":
            mechanism = band_choice.best(mechanism, epsilon, mechanism.bands)
        mechanism = _calibrate(mechanism, epsilon)
    spent, (phase,) = accounting.epsilon(mechanism), mechanism.phases
    return Solution(
        epsilon=spent if math.isfinite(spent) else None,
        noise_multiplier=phase.noise_multiplier,
        max_batch_size=phase.max_batch_size,
        bands=mechanism.bands,
        resume_cost=band_choice.resume_cost(mechanism),
    )


def _calibrate(draft: Mechanism, target: float) -> Mechanism:
    noisy = _noise_for(draft, target)
    return noisy if draft.phases[0].max_batch_size else _least_cap(noisy, target)


def _noise_for(draft: Mechanism, target: float) -> Mechanism:
    """If the draft has no cap yet, this leaves a part of the target for one."""
    if draft.phases[0].max_batch_size:
        return _least_noise(draft, target)
    counts, _ = accounting.of_paddings([draft])
    return _least_noise(draft, counts + _SHARE_WITHOUT_CAP * (target - counts))


def _with(mechanism: Mechanism, **changes: float) -> Mechanism:
    phases = tuple(Phase(**{**dataclasses.asdict(phase), **changes}) for phase in mechanism.phases)
    return dataclasses.replace(mechanism, phases=phases)


def _least_noise(draft: Mechanism, target: float) -> Mechanism:
    @functools.cache
    def excess(log_noise: float) -> float:
        spent = accounting.epsilon(_with(draft, noise_multiplier=math.exp(log_noise)))
        return math.log(min(max(spent, 1e-12), 1e12) / target)

    least, most = map(math.log, _NOISE_RANGE)
    low = high = 0.0
    while excess(high) > 0 and high < most:
        low, high = high, min(high + 1, most)
    while excess(low) <= 0 and low > least:
        low, high = max(low - 0.5, least), low
    if excess(high) > 0:
        raise InputError(f"No amount of noise reaches ε = {target:g} with these settings. Raise epsilon or delta.")
    noise = math.exp(low if excess(low) <= 0 else optimize.brentq(excess, low, high, xtol=1e-5))
    # The root finder may stop on either side of the target.
    while True:
        noise = accounting.round_up(noise * (1 + 2e-5), 6)
        if accounting.epsilon(mechanism := _with(draft, noise_multiplier=noise)) <= target:
            return mechanism


def _least_cap(draft: Mechanism, target: float) -> Mechanism:
    """Narrow the range between a cap that overspends and one that does not. The uncapped draft must keep the target."""
    size, phase = draft.group_size, max(draft.phases, key=lambda phase: phase.batch_size)
    deviation = stats.binom.std(size, phase.batch_size / size)

    def above_mean(deviations: float) -> int:
        return min(size, phase.batch_size + math.ceil(deviations * (deviation + 1)))

    if math.isinf(target):
        return _with(draft, max_batch_size=above_mean(4))
    uncapped = accounting.epsilon(draft)
    too_small, enough = phase.batch_size - 1, size
    costs: dict[int, float] = {}  # The epsilon that each cap adds.
    while enough - too_small > 1:
        cap = _interpolated_cap(costs, target - uncapped)
        if cap is None or not too_small <= cap <= enough:
            cap = min((too_small + enough) // 2, above_mean(4 + 2 ** len(costs)))
        cap = min(max(cap, too_small + 1), enough - 1)
        spent = accounting.epsilon(_with(draft, max_batch_size=cap))
        costs[cap] = spent - uncapped
        too_small, enough = (too_small, cap) if spent <= target else (cap, enough)
    return _with(draft, max_batch_size=enough)


def _interpolated_cap(costs: dict[int, float], allowed: float) -> int | None:
    """The cap that would cost `allowed`, if the logs of the last two costs lie on a line. It only saves time."""
    known = [(cap, math.log(cost)) for cap, cost in costs.items() if 0 < cost < math.inf][-2:]
    if len(known) < 2 or known[0][1] == known[1][1] or allowed <= 0 or len(costs) > _MOST_INTERPOLATIONS:
        return None
    (first_cap, first_log), (last_cap, last_log) = known
    return math.ceil(last_cap + (math.log(allowed) - last_log) * (first_cap - last_cap) / (first_log - last_log))
