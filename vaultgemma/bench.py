"""Time whole private steps against the fastest non-private ones, on random tokens. It needs no data libraries."""

import contextlib
import dataclasses
import itertools
import logging
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from vaultgemma import config as configs
from vaultgemma import hosts
from vaultgemma.data import example
from vaultgemma.errors import check_range
from vaultgemma.model import decoder
from vaultgemma.privacy.gradient import Batch
from vaultgemma.privacy.secret import Secret
from vaultgemma.runtime import sharding
from vaultgemma.storage import files
from vaultgemma.train import memory
from vaultgemma.train.clipping import Method
from vaultgemma.train.mesh import fit_mesh
from vaultgemma.train.settings import ResolvedConfig, RunConfig
from vaultgemma.train.stand_ins import stand_in_for
from vaultgemma.train.state import abstract_history, abstract_state, init_state, zeros
from vaultgemma.train.step import make_step

_log = logging.getLogger(__name__)
_DEFAULT_CONFIGS = ("short", "long", "tiny")
_LEAST_SECONDS = 0.5  # Quicker steps are repeated, and averaged.
_SHARE_FOR_A_TRY = 0.9  # Of a device's memory. The other steps stay loaded, and running out would end the benchmark.


@dataclass(frozen=True, kw_only=True)
class Case:
    """Medians over the pairs. A spread is the least and the greatest."""

    name: str
    ratio_to_non_private: float
    ratio_spread: tuple[float, float]
    tokens_per_second: float
    tokens_per_second_spread: tuple[float, float]
    non_private_tokens_per_second: float
    matmul_share: float
    memory_ratio: float
    memory_gib: float
    settings: dict[str, Any]
    non_private_settings: dict[str, Any]
    device: str
    matmul_peak_gflops: float

    def __str__(self) -> str:
        def listed(settings: dict[str, Any]) -> str:
            return ", ".join(f"{name} {value}".lower() for name, value in settings.items())

        return (
            f"{self.name}, on {self.device}\n"
            f"  speed        {self.ratio_to_non_private:.2f} of non-private "
            f"({self.ratio_spread[0]:.2f} to {self.ratio_spread[1]:.2f}): {self.tokens_per_second:,.0f} tokens/s "
            f"against {self.non_private_tokens_per_second:,.0f}\n"
            f"  matmuls      {self.matmul_share:.0%} of a measured peak of {self.matmul_peak_gflops:,.0f} GFLOP/s\n"
            f"  memory       {self.memory_ratio:.2f} of non-private: {self.memory_gib:.2f} GiB\n"
            f"  private      {listed(self.settings)}\n"
            f"  non-private  {listed(self.non_private_settings)}"
        )


class _Settings(NamedTuple):
    microbatch_size: int | Literal["auto"]
    clipping: Method
    scan_layers: bool
    remat: bool


class _CompiledStep(NamedTuple):
    run: Any
    settings: _Settings
    shape: tuple[int, int]  # Of its batches.
    is_banded: bool


def bench(
    names: Sequence[str] = (),
    overrides: configs.Overrides = (),
    *,
    batch_size: int = 64,
    pairs: int = 5,
    profile: str | Path | None = None,
) -> list[Case]:
    """Time the private step of each config against its fastest non-private one.

    Args:
        names: Config files, or the names of shipped configs. By default short, long and tiny.
        overrides: Changes to every one of those configs.
        batch_size: The expected batch size, in place of each config's own.
        pairs: How many times a private and a non-private step are timed.
        profile: A folder into which one more private step of each config is traced.
    """
    check_range("--batch-size", batch_size, at_least=1, at_most=10**7)
    check_range("--pairs", pairs, at_least=1)
    loaded = [(Path(name).stem, load(name, overrides)) for name in names or _DEFAULT_CONFIGS]
    meshes = [fit_mesh(config.mesh, config.model, batch_size) for _, config in loaded]
    for (_, config), mesh in zip(loaded, meshes, strict=True):
        memory.check_state_fits(config.model, config.optimizer, mesh)
    if profile is not None:
        files.make_folder(profile := files.local_path(profile))
    return [
        measure(name, config, mesh, batch_size, pairs=pairs, profile=Path(profile, name) if profile else None)
        for (name, config), mesh in zip(loaded, meshes, strict=True)
    ]


def measure(
    name: str,
    config: ResolvedConfig,
    mesh: Mesh,
    batch_size: int,
    *,
    pairs: int,
    profile: Path | None = None,
    search_seconds: float = math.inf,
) -> Case:
    """One case, which all the hosts of the mesh measure together.

    The search for the fastest non-private settings begins no new try after `search_seconds`.
    """
    memory.check_state_fits(config.model, config.optimizer, mesh)
    with memory.explaining_exhaustion():
        return _measure(name, _Timer(config, batch_size, mesh), pairs, profile, search_seconds)


def load(name: str, overrides: configs.Overrides) -> ResolvedConfig:
    """A config whose model has the shape that a run would train."""
    config = configs.load(RunConfig, name, overrides)
    if not config.train.init_from:
        return config.resolved()
    from vaultgemma.train import origin  # Late: without starting weights, a benchmark needs no data library.

    return origin.resolve(config)


class _Timer:
    """One train state, on which compiled steps are timed in turn."""

    def __init__(self, config: ResolvedConfig, batch_size: int, mesh: Mesh) -> None:
        self.config, self.batch_size, self.mesh = config, batch_size, mesh
        privacy = dataclasses.replace(
            config.privacy, batch_size=batch_size, max_batch_size=None, early_batch_sizes=(), early_steps=(), epsilon=1
        )
        self._mechanisms = {on: stand_in_for(dataclasses.replace(privacy, enabled=on), None) for on in (True, False)}
        self.cap = self._mechanisms[True].max_batch_size
        self._history = zeros(abstract_history(config.model, self._mechanisms[True], mesh))
        self._state = init_state(config.model, config.optimizer, mesh, config.train.seed)
        self._secret, self._draws = Secret.from_debug_seed(0), itertools.count()  # The tokens are random.
        self._room = hosts.on_leader(lambda: memory.available(mesh))

    def compile(self, settings: _Settings, *, private: bool, share_of_memory: float = 1) -> _CompiledStep:
        model = dataclasses.replace(self.config.model, scan_layers=settings.scan_layers, remat=settings.remat)
        optimizer, mechanism = self.config.optimizer, self._mechanisms[private]
        jitted = make_step(model, optimizer, mechanism, self.mesh, method=settings.clipping)
        state, history = abstract_state(model, optimizer, self.mesh), abstract_history(model, mechanism, self.mesh)
        room = int(share_of_memory * self._room)
        size, compiled = memory.fit(
            jitted, state, self.cap, (model.sequence_length,), settings.microbatch_size, self.mesh, room, history
        )
        shape = sharding.batch_shape(self.cap, size, self.mesh)
        step = _CompiledStep(compiled, settings._replace(microbatch_size=size), shape, is_banded=bool(history))
        self.seconds(step, 1, at_least=0)  # The first run of a program also loads it.
        return step

    def seconds(self, step: _CompiledStep, rows: int, at_least: float = _LEAST_SECONDS) -> float:
        """The time of a step on a batch of so many real rows."""
        model, shape = self.config.model, step.shape
        tokens = np.random.default_rng(rows).integers(0, model.vocab_size, (*shape, model.sequence_length), np.int32)
        is_real, placement = np.arange(math.prod(shape)).reshape(shape) < rows, NamedSharding(self.mesh, sharding.BATCH)
        batch = jax.tree.map(lambda part: sharding.placed(part, placement), Batch(example.from_tokens(tokens), is_real))
        jax.block_until_ready(batch)
        seconds, steps = 0.0, 0
        while not steps or hosts.anyone(seconds < at_least):
            began = time.perf_counter()
            draw = next(self._draws)
            key = self._secret.noise_key(draw)
            history = self._history if step.is_banded else None
            self._state, history, *_ = jax.block_until_ready(step.run(self._state, batch, key, np.int32(draw), history))
            if step.is_banded:
                self._history = history
            seconds, steps = seconds + time.perf_counter() - began, steps + 1
        return seconds / steps

    def realised_sizes(self, count: int) -> list[int]:
        return np.clip(np.random.default_rng(0).poisson(self.batch_size, count), 1, self.cap).tolist()


def _measure(name: str, timer: _Timer, pairs: int, profile: Path | None, search_seconds: float) -> Case:
    model, mesh = timer.config.model, timer.mesh
    _log.info("%s: compiling, and searching for the fastest non-private settings.", name)
    settings = _Settings(
        timer.config.train.microbatch_size, timer.config.train.clipping, model.scan_layers, model.remat
    )
    private = timer.compile(settings, private=True)
    baseline = _fastest_baseline(timer, private.settings._replace(clipping="auto"), search_seconds)

    speeds: list[float] = []
    baseline_speeds: list[float] = []
    peak = 0.0
    for index, rows in enumerate(timer.realised_sizes(pairs)):
        # Each goes first in turn, so that a drift in the machine's speed favours neither.
        turns = [(baseline, baseline_speeds), (private, speeds)]
        if index % 2:
            turns.reverse()
        for step, record in turns:
            record.append(rows * model.sequence_length / timer.seconds(step, rows))
        peak = max(peak, _matmul_peak(model.dtype, mesh))
        _log.info(f"{name}: {speeds[-1]:,.0f} tokens/s against {baseline_speeds[-1]:,.0f} without privacy.")
    if profile:
        with jax.profiler.trace(profile):
            timer.seconds(private, timer.batch_size, at_least=0)

    ratios = [speed / other for speed, other in zip(speeds, baseline_speeds, strict=True)]
    return Case(
        name=name,
        ratio_to_non_private=statistics.median(ratios),
        ratio_spread=(min(ratios), max(ratios)),
        tokens_per_second=statistics.median(speeds),
        tokens_per_second_spread=(min(speeds), max(speeds)),
        non_private_tokens_per_second=statistics.median(baseline_speeds),
        matmul_share=statistics.median(speeds) * decoder.operations_per_token(model) / peak,
        memory_ratio=memory.peak(private.run) / memory.peak(baseline.run),
        memory_gib=memory.peak(private.run) / 2**30,
        settings=private.settings._asdict() | {"dtype": model.dtype},
        non_private_settings=baseline.settings._asdict(),
        device=f"{mesh.size} × {mesh.devices.flat[0].device_kind}",
        matmul_peak_gflops=peak / 1e9,
    )


def _fastest_baseline(timer: _Timer, start: _Settings, seconds: float) -> _CompiledStep:
    """From the private step's settings, keep each change that proves faster."""
    best = timer.compile(start, private=False)
    deadline = time.monotonic() + seconds

    def improves(**changes: Any) -> bool:
        nonlocal best
        if hosts.anyone(time.monotonic() > deadline):
            return False
        with contextlib.suppress(memory.DoesNotFitError):
            other = timer.compile(best.settings._replace(**changes), private=False, share_of_memory=_SHARE_FOR_A_TRY)
            rows = max(other.shape[1], best.shape[1])
            other_times, best_times = [], []
            for _ in range(2):
                other_times.append(timer.seconds(other, rows))
                best_times.append(timer.seconds(best, rows))
            if hosts.anyone(min(other_times) <= min(best_times)):
                best = other
                return True
        return False

    if start.remat:
        improves(remat=False)
    if start.scan_layers and math.isinf(seconds):  # Unrolled, a large model compiles for many minutes.
        improves(scan_layers=False)
    size = first = int(start.microbatch_size)
    while 2 * size * sharding.lanes(timer.mesh) <= timer.batch_size and improves(microbatch_size=2 * size):
        size *= 2
    while 1 < size <= first and improves(microbatch_size=size // 2):
        size //= 2
    return best


def _matmul_peak(dtype: str, mesh: Mesh) -> float:
    """Operations per second of one large matmul at its best, times the number of devices."""
    size = 2048 if sharding.platform(mesh) == "cpu" else 8192
    matrix, seconds = jax.random.normal(jax.random.key(0), (size, size), dtype), []
    for _ in range(4):
        began = time.perf_counter()
        jnp.matmul(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    # CPU devices share the same cores.
    return 2 * size**3 / min(seconds) * (1 if sharding.platform(mesh) == "cpu" else mesh.size)
