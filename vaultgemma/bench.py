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
from vaultgemma.errors import InputError, check_range
from vaultgemma.model import decoder
from vaultgemma.privacy.gradient import Batch
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.secret import Secret
from vaultgemma.runtime import sharding
from vaultgemma.storage import files
from vaultgemma.train import memory
from vaultgemma.train.clipping import Method
from vaultgemma.train.mesh import fit_mesh
from vaultgemma.train.settings import ResolvedConfig, RunConfig
from vaultgemma.train.stand_ins import stand_in_for, with_bands_settled
from vaultgemma.train.state import abstract_history, abstract_state, init_state, zeros
from vaultgemma.train.step import make_step

_log = logging.getLogger(__name__)
_DEFAULT_CONFIGS = ("short", "long", "tiny", "uneven")
_MOST_UNITS = 10_000  # Whose lengths stand for a folder's.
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
    memory_ratio_at_same_settings: float  # The other moves with the microbatch that the baseline's search ends on.
    memory_gib: float
    settings: dict[str, Any]
    non_private_settings: dict[str, Any]
    device: str
    matmul_peak_gflops: float
    # Only for uneven text, whose speeds count real tokens: a step's time over that in rows just long enough for the
    # longest text, and its speed over that on as many tokens in packed sequences.
    time_over_fitted_rows: float | None = None
    speed_over_packed: float | None = None

    def __str__(self) -> str:
        def listed(settings: dict[str, Any]) -> str:
            return ", ".join(f"{name} {value}".lower() for name, value in settings.items())

        padding = ""
        if self.speed_over_packed is not None:
            padding = (
                f"  padding      {self.speed_over_packed:.2f} of the speed on packed text, and "
                f"{self.time_over_fitted_rows:.2f} of the time in rows that just fit\n"
            )
        return (
            f"{self.name}, on {self.device}\n"
            f"  speed        {self.ratio_to_non_private:.2f} of non-private "
            f"({self.ratio_spread[0]:.2f} to {self.ratio_spread[1]:.2f}): {self.tokens_per_second:,.0f} tokens/s "
            f"against {self.non_private_tokens_per_second:,.0f}\n"
            f"{padding}"
            f"  matmuls      {self.matmul_share:.0%} of a measured peak of {self.matmul_peak_gflops:,.0f} GFLOP/s\n"
            f"  memory       {self.memory_ratio:.2f} of non-private, or {self.memory_ratio_at_same_settings:.2f} at "
            f"the same settings: {self.memory_gib:.2f} GiB\n"
            f"  private      {listed(self.settings)}\n"
            f"  non-private  {listed(self.non_private_settings)}"
        )


class _Settings(NamedTuple):
    microbatch_size: int | Literal["auto"]
    clipping: Method
    scan_layers: bool
    remat: bool


class _Text(NamedTuple):
    """What batches hold. The tokens themselves are random."""

    batch_size: int
    row: tuple[int, int]  # A unit's sequences and their length.
    lengths: np.ndarray | None = None  # Each unit has as many tokens as one of these. Without them, rows are packed.

    def sizes(self, units: int) -> np.ndarray:
        """The tokens of each of so many units."""
        if self.lengths is None:
            return np.full(units, math.prod(self.row))
        return np.random.default_rng(units).choice(self.lengths, units)


class _CompiledStep(NamedTuple):
    run: Any
    settings: _Settings
    text: _Text
    cap: int
    shape: tuple[int, int]  # Of its batches.
    is_banded: bool


def bench(
    names: Sequence[str] = (),
    overrides: configs.Overrides = (),
    *,
    batch_size: int = 64,
    pairs: int = 5,
    profile: str | Path | None = None,
    lengths_from: str | Path | None = None,
) -> list[Case]:
    """Time the private step of each config against its fastest non-private one.

    Args:
        names: Config files, or the names of shipped configs. By default short, long, tiny and uneven. That last name
            stands for documents of about 60 tokens, in rows of the config's length.
        overrides: Changes to every one of those configs.
        batch_size: The expected batch size, in place of each config's own. A batch of uneven text has as many real
            tokens as so many full sequences.
        pairs: How many times a private and a non-private step are timed.
        profile: A folder into which one more private step of each config is traced.
        lengths_from: Public prepared documents or users. Every config, by default uneven, is timed on such lengths.
    """
    check_range("--batch-size", batch_size, at_least=1, at_most=10**7)
    check_range("--pairs", pairs, at_least=1)
    names = names or (["uneven"] if lengths_from else _DEFAULT_CONFIGS)
    cases = []
    for name in names:
        config, lengths = load(name, overrides), None
        if lengths_from:
            config, lengths = _fitted_to(config, lengths_from)
        elif Path(name).stem == "uneven":
            lengths = np.random.default_rng(0).lognormal(math.log(53), 0.5, _MOST_UNITS).astype(int) + 1
        mesh = fit_mesh(config.mesh, config.model, batch_size)
        memory.check_state_fits(config.model, config.optimizer, mesh)
        cases.append((Path(name).stem, config, mesh, lengths))
    if profile is not None:
        files.make_folder(profile := files.local_path(profile))
    return [
        measure(
            name,
            config,
            mesh,
            batch_size,
            pairs=pairs,
            profile=Path(profile, name) if profile else None,
            lengths=lengths,
        )
        for name, config, mesh, lengths in cases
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
    lengths: np.ndarray | None = None,
) -> Case:
    """One case, which all the hosts of the mesh measure together.

    The search for the fastest non-private settings begins no new try after `search_seconds`. With `lengths` of units
    there is no search, since each try would compile every shape.
    """
    memory.check_state_fits(config.model, config.optimizer, mesh)
    text = _Text(batch_size, (1, config.model.sequence_length))
    if lengths is not None:
        row = config.data.sequences_per_unit, config.model.sequence_length
        lengths = lengths.clip(max=math.prod(row))
        text, search_seconds = _Text(math.ceil(batch_size * row[1] / lengths.mean()), row, lengths), 0
    if config.privacy.bands == "auto":
        most = hosts.on_leader(lambda: memory.most_bands(config, text.row, mesh))
        units = config.privacy.dataset_size
        config = dataclasses.replace(config, privacy=with_bands_settled(config.privacy, units, most))
        bound = "" if units else ", the most that a run could take. With privacy.dataset_size it is the run's own"
        _log.info(f"{name}: privacy.bands=auto is timed as {config.privacy.bands}{bound}.")
    with memory.explaining_exhaustion():
        return _measure(name, _Timer(config, mesh), text, pairs, profile, search_seconds)


def load(name: str, overrides: configs.Overrides) -> ResolvedConfig:
    """A config whose model has the shape that a run would train."""
    config = configs.load(RunConfig, name, overrides)
    if not config.train.init_from:
        return config.resolved()
    from vaultgemma.train import origin  # Late: without starting weights, a benchmark needs no data library.

    return origin.resolve(config)


def _fitted_to(config: ResolvedConfig, folder: str | Path) -> tuple[ResolvedConfig, np.ndarray]:
    """The config with the folder's sequence length, and how many tokens evenly spaced units of it give to a step."""
    from vaultgemma.data import public  # Late, as in `load`.
    from vaultgemma.data.sequences import Sequences

    data = Sequences(folder)
    if data.unit == "sequence":
        raise InputError(f"--lengths-from ({folder}) is packed. Give a folder prepared with --unit document or user.")
    public.check_declared("--lengths-from", data, "the figures show its lengths")
    spans = data.spans(np.linspace(0, data.units - 1, min(data.units, _MOST_UNITS), dtype=np.int64))
    taken = [span[: config.data.sequences_per_unit] for span in spans]
    sizes = [len(row) for row in data.read_stored(np.array([index for span in taken for index in span], np.int64))]
    lengths = np.bincount(np.repeat(np.arange(len(taken)), list(map(len, taken))), sizes, len(taken)).astype(int)
    if not lengths.any():
        raise InputError(f"--lengths-from ({folder}) has no text in the units that were read. Give another folder.")
    model = dataclasses.replace(config.model, sequence_length=data.sequence_length)
    return dataclasses.replace(config, model=model), lengths


class _Timer:
    """One train state, on which compiled steps are timed in turn."""

    def __init__(self, config: ResolvedConfig, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        banded = self._mechanism(_Text(1, (1, 1)), private=True)
        self._history = zeros(abstract_history(config.model, banded, mesh))
        self._state = init_state(config.model, config.optimizer, mesh, config.train.seed)
        self._secret, self._draws = Secret.from_debug_seed(0), itertools.count()  # The tokens are random.
        self._room = hosts.on_leader(lambda: memory.available(mesh))

    def compile(self, settings: _Settings, text: _Text, *, private: bool, share_of_memory: float = 1) -> _CompiledStep:
        model = dataclasses.replace(
            self.config.model, scan_layers=settings.scan_layers, remat=settings.remat, sequence_length=text.row[1]
        )
        optimizer, mechanism = self.config.optimizer, self._mechanism(text, private=private)
        jitted = make_step(model, optimizer, mechanism, self.mesh, method=settings.clipping)
        state, history = abstract_state(model, optimizer, self.mesh), abstract_history(model, mechanism, self.mesh)
        cap, room = mechanism.max_batch_size, int(share_of_memory * self._room)
        size, compiled = memory.fit(jitted, state, cap, text.row, settings.microbatch_size, self.mesh, room, history)
        shape = sharding.batch_shape(cap, size, self.mesh)
        step = _CompiledStep(compiled, settings._replace(microbatch_size=size), text, cap, shape, bool(history))
        # The first run of a program, and of each of its shapes, also loads it.
        self.seconds(step, 1 if text.lengths is None else text.batch_size, at_least=0)
        return step

    def seconds(self, step: _CompiledStep, rows: int, at_least: float = _LEAST_SECONDS) -> float:
        """The time of a step on a batch of so many real rows."""
        batch = jax.block_until_ready(self._batch(step, rows))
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

    def speed(self, step: _CompiledStep, rows: int) -> float:
        """In real tokens a second."""
        return int(step.text.sizes(rows).sum()) / self.seconds(step, rows)

    def _batch(self, step: _CompiledStep, rows: int) -> Batch:
        shape, row = step.shape, step.text.row
        sizes = np.zeros(math.prod(shape), int)
        sizes[:rows] = step.text.sizes(rows)
        is_text = np.arange(math.prod(row)).reshape(row) < sizes.reshape(*shape, 1, 1)
        tokens = np.random.default_rng(rows).integers(0, self.config.model.vocab_size, is_text.shape, np.int32)
        examples = example.Example(tokens, is_text, is_text.astype(np.int32))
        batch, placement = Batch(examples, np.arange(sizes.size).reshape(shape) < rows), sharding.BATCH
        return jax.tree.map(lambda part: sharding.placed(part, NamedSharding(self.mesh, placement)), batch)

    def _mechanism(self, text: _Text, *, private: bool) -> Mechanism:
        one_phase: dict[str, Any] = {"max_batch_size": None, "early_batch_sizes": (), "early_steps": (), "epsilon": 1}
        privacy = dataclasses.replace(self.config.privacy, batch_size=text.batch_size, enabled=private, **one_phase)
        return dataclasses.replace(stand_in_for(privacy, None), unit="sequence" if text.lengths is None else "document")


def _measure(name: str, timer: _Timer, text: _Text, pairs: int, profile: Path | None, search_seconds: float) -> Case:
    model, mesh = timer.config.model, timer.mesh
    _log.info(
        "%s: compiling%s.", name, ", and searching for the fastest non-private settings" if search_seconds else ""
    )
    settings = _Settings(
        timer.config.train.microbatch_size, timer.config.train.clipping, model.scan_layers, model.remat
    )
    private = timer.compile(settings, text, private=True)
    alike = timer.compile(private.settings._replace(clipping="auto"), text, private=False)
    baseline = _fastest_baseline(timer, alike, search_seconds)
    others = _without_padding(timer, settings, text)

    speeds: list[float] = []
    baseline_speeds: list[float] = []
    other_speeds: list[list[float]] = [[] for _ in others]
    peak = 0.0
    for index, rows in enumerate(
        np.random.default_rng(0).poisson(text.batch_size, pairs).clip(1, private.cap).tolist()
    ):
        # Each goes first in turn, so that a drift in the machine's speed favours neither.
        turns = [(baseline, baseline_speeds), (private, speeds), *zip(others, other_speeds, strict=True)]
        if index % 2:
            turns.reverse()
        for step, record in turns:
            record.append(timer.speed(step, max(rows * step.text.batch_size // text.batch_size, 1)))
        peak = max(peak, _matmul_peak(model.dtype, mesh))
        _log.info(f"{name}: {speeds[-1]:,.0f} tokens/s against {baseline_speeds[-1]:,.0f} without privacy.")
    if profile:
        with jax.profiler.trace(profile):
            timer.seconds(private, text.batch_size, at_least=0)

    padding = {}
    if others:
        fitted, packed = np.array(other_speeds)
        padding["time_over_fitted_rows"] = float(np.median(fitted / speeds))
        padding["speed_over_packed"] = float(np.median(speeds / packed))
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
        memory_ratio_at_same_settings=memory.peak(private.run) / memory.peak(alike.run),
        memory_gib=memory.peak(private.run) / 2**30,
        settings=private.settings._asdict() | {"dtype": model.dtype},
        non_private_settings=baseline.settings._asdict(),
        device=f"{mesh.size} × {mesh.devices.flat[0].device_kind}",
        matmul_peak_gflops=peak / 1e9,
        **padding,
    )


def _without_padding(timer: _Timer, settings: _Settings, text: _Text) -> list[_CompiledStep]:
    """For uneven text, private steps in rows that just hold its longest unit, and on as many tokens when packed."""
    if text.lengths is None:
        return []
    longest, length = int(text.lengths.max()), text.row[1]
    fitted = text._replace(row=(math.ceil(longest / length), min(longest, length)))
    packed = _Text(max(int(text.batch_size * text.lengths.mean() / length), 1), (1, length))
    return [timer.compile(settings, other, private=True) for other in (fitted, packed)]


def _fastest_baseline(timer: _Timer, best: _CompiledStep, seconds: float) -> _CompiledStep:
    """From the private step's settings, keep each change that proves faster."""
    start, text = best.settings, best.text
    deadline = time.monotonic() + seconds

    def improves(**changes: Any) -> bool:
        nonlocal best
        if hosts.anyone(time.monotonic() >= deadline):
            return False
        with contextlib.suppress(memory.DoesNotFitError):
            settings = best.settings._replace(**changes)
            other = timer.compile(settings, text, private=False, share_of_memory=_SHARE_FOR_A_TRY)
            # On a single microbatch, chance would often choose the slower baseline.
            widest = max(other.shape[1], best.shape[1])
            rows = max(min(4, text.batch_size // widest), 1) * widest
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
    while 2 * size * sharding.lanes(timer.mesh) <= text.batch_size and improves(microbatch_size=2 * size):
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
