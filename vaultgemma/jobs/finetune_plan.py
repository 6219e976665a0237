"""What `finetune` chooses, and how long that should take. docs/results.md says how the constants were tuned."""

import dataclasses
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import loky

from vaultgemma import config as configs
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.model import decoder
from vaultgemma.train import texts
from vaultgemma.train.settings import ResolvedConfig, RunConfig

_PASSES = 4
_MOST_EXAMPLES = 2**20  # In a whole run.
_MOST_FOR_A_CORE = 1024  # It takes a second for a small model and a short conversation.
_LEAST_STEPS = 16
# For the least number of steps. The best rate falls with the root of their number, and hardly depends on the noise.
_RATE, _RATE_WITHOUT_NOISE = 0.003, 0.001
_SHARE_OF_PEAK = {"cpu": 0.7}  # Of a bare matmul's speed, which a step reaches. Measured for a CPU.
_SHARE_ON_ACCELERATORS = 0.3  # An estimate.


def recipe(overrides: configs.Overrides) -> RunConfig:
    """configs/chat.yaml with these changes. Until they are chosen, its batch and steps conflict with no other key."""
    return configs.load(
        RunConfig, configs.shipped()["chat"], [{"privacy.batch_size": 1, "privacy.steps": 10**8}, overrides]
    )


def cores() -> int | None:
    """Those that this process may use, or None where accelerators do the work."""
    return loky.cpu_count() if jax.default_backend() == "cpu" else None


def choose(units: int, cores: int | None, overrides: configs.Overrides) -> RunConfig:
    """The recipe for so many units and `cores`. What `overrides` set is kept, and the other choices adapt to it.

    Guarantee: the choices follow from these arguments alone.
    """
    asked, given = {override.partition("=")[0] for override in configs.described(overrides)}, recipe(overrides)
    if not given.model.lora_rank and "optimizer.learning_rate" not in asked:
        raise InputError(
            "model.lora_rank=0 trains every weight, and no rate is tuned for that. Set optimizer.learning_rate too."
        )
    examples = min(_PASSES * units, _MOST_EXAMPLES, _MOST_FOR_A_CORE * cores if cores else math.inf)
    steps = max(round(math.sqrt(examples / 2)), _LEAST_STEPS)
    batch_size = min(max(round(examples / steps), 1), given.privacy.max_batch_size or units)
    if "privacy.steps" in asked:
        steps = given.privacy.steps
    elif "privacy.batch_size" in asked:
        steps = max(round(examples / given.privacy.batch_size), _LEAST_STEPS)
    rate = _RATE if given.privacy.enabled else _RATE_WITHOUT_NOISE
    rate *= math.sqrt(_LEAST_STEPS / max(steps, _LEAST_STEPS))
    chosen = {
        "privacy": {"batch_size": batch_size, "steps": steps},
        "optimizer": {"learning_rate": f"{rate:.2g}", "warmup_steps": steps // 16 + 1},
    }
    return recipe([chosen, overrides])


def for_devices(steps: int) -> dict[str, Any]:
    """Settings that each start chooses afresh, since they change only its speed and what a crash can lose."""
    if jax.default_backend() == "cpu":
        return {"train.checkpoint_every": min(max(steps // 8, 1), 8)}
    return {"train.checkpoint_every": max(steps // 8, 1), "model.dtype": "bfloat16"}


def step_seconds(config: ResolvedConfig, data: Sequences) -> float:
    """An estimate, from the speed of a matmul here. It shows the mean length of the text, so it is never stored."""
    sequences, length = texts.row_shape(config.data, data)
    if config.train.constant_time is not True and not config.tracking.wandb_project:
        manifests = [source.manifest for source in data.sources]
        length = math.ceil(sum(each["tokens"] for each in manifests) / sum(each["sequences"] for each in manifests))
        sequences = min(sequences, math.ceil(len(data) / data.units))
    per_token = decoder.operations_per_token(dataclasses.replace(config.model, sequence_length=length))
    share = _SHARE_OF_PEAK.get(jax.default_backend(), _SHARE_ON_ACCELERATORS)
    return config.privacy.batch_size * sequences * length * per_token / (share * _speed(config.model.dtype))


def _speed(dtype: str) -> float:
    """Operations a second. A CPU's devices share its cores, and one of them uses all."""
    side, devices = (768, 1) if jax.default_backend() == "cpu" else (8192, jax.device_count())
    matrix, seconds = jnp.ones((side, side), dtype), []
    for _ in range(6):
        began = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return devices * 2 * side**3 / min(seconds)
