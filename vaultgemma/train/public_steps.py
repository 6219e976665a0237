"""The steps on `data.public`. They read no private text and no secret, so nothing here is charged or kept back."""

import contextlib
import logging
import time
from collections.abc import Generator
from pathlib import Path

import grain
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from vaultgemma import hosts
from vaultgemma.checkpoints import checkpoint
from vaultgemma.data import cache
from vaultgemma.data.sequences import NO_SEQUENCE
from vaultgemma.errors import DivergedError
from vaultgemma.privacy.gradient import Batch
from vaultgemma.privacy.report import Report
from vaultgemma.runtime import sharding, watchdog
from vaultgemma.storage import files
from vaultgemma.train import health, memory, results, saving, stopping
from vaultgemma.train.in_flight import InFlight
from vaultgemma.train.progress import Progress
from vaultgemma.train.public_text import PublicPart
from vaultgemma.train.start import Run
from vaultgemma.train.state import State, init_state

_log = logging.getLogger(__name__)
_READ_AHEAD = grain.ReadOptions(num_threads=2, prefetch_buffer_size=2)
_NO_KEY = np.zeros(8, np.uint32)  # The step takes one, and draws nothing from it.


class StoppedError(Exception):
    """A request to stop came before the last public step. The steps that were made are saved."""

    def __init__(self, result: results.Result) -> None:
        self.result = result


@watchdog.work()
def first_state(run: Run, part: PublicPart, untrained: State) -> State:
    """The state that the private steps begin from. It consumes `untrained`, and goes on from any saved public step."""
    model, seed, steps = run.config.model, run.config.train.seed, part.mechanism.steps
    jax.tree.map(lambda array: array.delete(), (untrained.optimizer, untrained.average))  # Two may not fit.
    state = init_state(model, part.config.optimizer, run.mesh, seed, untrained.frozen | untrained.weights)
    _log.info(part.in_words())
    with contextlib.ExitStack() as held:
        if not hosts.on_leader(lambda: part.steps_made() == steps):  # Any number of jobs may read a finished part.
            hosts.on_leader(lambda: _claim(part, held))
        hosts.check_shared(part.folder, "public.dir")
        state = _restored(part, state)
        if made := int(state.step):
            _log.info("%s of them are in %s already.", "All" if made == steps else f"{made:,}", part.folder)
        if made < steps:
            state = _advance(run, part, state)
    if int(state.step) < steps:
        report = Report.from_dict(hosts.on_leader(lambda: run.folder.write_report(run.ledger).as_dict()))
        raise StoppedError(results.before_private_steps(run, state, report, steps - int(state.step)))
    jax.tree.map(lambda array: array.delete(), state.optimizer)
    return init_state(model, run.config.optimizer, run.mesh, seed, state.frozen | state.weights)


def _claim(part: PublicPart, held: contextlib.ExitStack) -> None:
    files.make_private(part.folder)
    refusal = f"Another job is making the same public steps in {part.folder}. Wait for it, or change public.dir."
    held.enter_context(files.claimed(part.folder, refusal))


def _restored(part: PublicPart, first: State) -> State:
    """The newest whole checkpoint's state, or `first`. A damaged one is deleted, since its steps cost only time."""
    for name in reversed(hosts.on_leader(lambda: checkpoint.finished(part.folder))):
        path, saved = part.folder / name, _to_save(part, first, int(name))
        try:
            hosts.on_leader(lambda path=path: _check_own(part, path))  # type: ignore[misc]
            arrays = checkpoint.restore(path, {key: array.sharding for key, array in saving.by_name(saved).items()})
        except files.DamagedError as error:
            _log.warning("The checkpoint %s is damaged: %s. Its public steps are made again.", path, error)
            hosts.on_leader(lambda path=path: files.remove(path))  # type: ignore[misc]
            continue
        jax.tree.map(lambda array: array.delete(), saved)
        found = jax.tree.unflatten(jax.tree.structure(saved), [arrays[key] for key in saving.by_name(saved)])
        return found._replace(frozen=first.frozen, optimizer=found.optimizer or first.optimizer)
    return first


def _check_own(part: PublicPart, path: Path) -> None:
    """Guarantee: a private run's checkpoint, or one of other public text, cannot pass for these steps."""
    record = checkpoint.read_record(path)
    if (record.get("public_part"), record.get("step")) != (part.folder.name, int(path.name)):
        raise files.DamagedError("it is not of these public steps")


def _to_save(part: PublicPart, state: State, step: int) -> State:
    """After the last step, nothing needs the optimizer's state."""
    return state._replace(frozen={}, optimizer=state.optimizer if step < part.mechanism.steps else ())


def _advance(run: Run, part: PublicPart, state: State) -> State:
    """Make the steps that are left, or fewer on a request to stop."""
    config, mesh, last = part.config, run.mesh, part.mechanism.steps
    steps, every, length = range(int(state.step), last), config.public.checkpoint_every, part.text.sequence_length
    tokens, is_finished = config.public.batch_size * length, False
    with contextlib.ExitStack() as held:
        if cache.is_on(config.data.local_cache, part.text):
            held.enter_context(
                cache.cached(config.data.local_cache, part.text, [], mesh, run.stop, lambda: is_finished)
            )
        if hosts.anyone(run.stop.is_set()):
            return state
        _log.info("Compiling the public step.")
        room = hosts.on_leader(lambda: memory.available(mesh))
        size, step = memory.fit_run(config, part.mechanism, (1, length), mesh, room)
        batches = held.enter_context(contextlib.closing(_batches(part, steps, size, mesh)))
        progress = held.enter_context(Progress(steps, budget=last, every=every, is_public=True))
        vote, sent = stopping.Vote(run.stop, mesh), InFlight(progress)
        for number in steps:
            sent.resume()
            with watchdog.step(tokens):
                stepped = step(state, next(batches), _NO_KEY, np.int32(number), None)
                state = stepped.state
                sent.add(stepped.signals, tokens)
            is_finished = number + 1 == last
            is_last = is_finished or vote.is_to_stop(sent.seconds)
            if is_last or (number + 1) % every == 0:
                sent.wait()
                _save(run, part, state, progress)
            if is_last:
                break
    return state


def _save(run: Run, part: PublicPart, state: State, progress: Progress) -> None:
    step, began = int(state.step), time.perf_counter()
    loss = results.evaluate(run, state)
    judged, vocab_size = results.judged_loss(run, state, loss), run.config.model.vocab_size
    if fault := health.fault(state.weights, judged, None, vocab_size, is_on_text=loss is not None):
        raise DivergedError(
            f"Training diverged by public step {step:,}: {fault}. No privacy is spent. Run the command again with a "
            f"public.learning_rate under {part.config.optimizer.learning_rate:g}."
        )
    keep = 2 if step < part.mechanism.steps else 1
    arrays, record = saving.by_name(_to_save(part, state, step)), {"public_part": part.folder.name, "step": step}
    checkpoint.Save(part.folder / f"{step:08d}", arrays, record, lambda: checkpoint.prune(part.folder, keep)).wait()
    hosts.anyone(False)  # Only the leader has waited until it is whole.
    progress.released(progress.report, loss, time.perf_counter() - began)


def _batches(part: PublicPart, steps: range, microbatch_size: int, mesh: Mesh) -> Generator[Batch, None, None]:
    """Each pass takes every sequence once, in a new order. A host that has copied only its range goes through that."""
    text, size = part.text, part.config.public.batch_size
    shape = sharding.batch_shape(size, microbatch_size, mesh)
    places = np.arange(shape[0] * shape[1]).reshape(shape)[:, sharding.own_rows(shape[1], mesh)]
    is_real = places < size
    own, stride = places[is_real], size
    if len(held := text.held["sequences"]) < len(text):
        own, stride = np.arange(len(own)), len(own)
    order = grain.MapDataset.range(held.start, held.stop).shuffle(part.config.train.seed).repeat()
    placement = NamedSharding(mesh, sharding.BATCH)

    def on_devices(local: np.ndarray) -> jax.Array:
        return jax.make_array_from_process_local_data(placement, local, (*shape, *local.shape[2:]))

    def batch(step: int) -> Batch:
        indices = np.full(places.shape, NO_SEQUENCE)
        indices[is_real] = [order[place] for place in (step * stride + own).tolist()]
        return jax.tree.map(on_devices, Batch(text.read(indices[..., None]), is_real))

    iterator = iter(grain.MapDataset.range(steps.start, steps.stop).map(batch).to_iter_dataset(_READ_AHEAD))
    try:
        yield from iterator
    finally:
        iterator.close()
