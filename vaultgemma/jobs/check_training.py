"""A short private run on the demo's text, stopped half-way and resumed."""

import importlib
import tempfile
import threading
from pathlib import Path

from jax.sharding import Mesh

from vaultgemma import config as configs
from vaultgemma import hosts
from vaultgemma.data import speeches
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import RunError
from vaultgemma.privacy import statement
from vaultgemma.storage import files
from vaultgemma.train import heldout, loop
from vaultgemma.train.settings import RunConfig

_STEPS = 30
_SETTINGS = ("train.heldout_sequences=1024", "train.microbatch_size=auto")


def find_packages() -> None:
    """Raises ModuleNotFoundError for one that the run would need, and that this module has not imported."""
    importlib.import_module("matplotlib")
    speeches.speeches()


def train_and_resume(folder: Path, dtype: str, mesh: Mesh, stop: threading.Event) -> tuple[str, float | None]:
    """What was found, and the held-out loss. Every host must see `folder`. Raises RunError if the run goes wrong."""
    demo = configs.load(RunConfig, configs.shipped()["demo"])
    hosts.on_leader(lambda: _prepare(demo, folder))
    overrides = [f"run.dir={folder}/run", f"data.train={folder}/train", f"data.heldout={folder}/heldout", *_SETTINGS]
    overrides += [f"model.dtype={dtype}", f"privacy.steps={_STEPS}", f"train.checkpoint_every={_STEPS}"]
    overrides.append(f"privacy.batch_size={max(demo.privacy.batch_size, mesh.size)}")

    def train(*more: str) -> loop.Result:
        config = configs.load(RunConfig, configs.shipped()["demo"], [*overrides, *more])
        result = loop.train(config, stop=stop)
        if hosts.anyone(stop.is_set()):
            stop.set()
            raise RunError("A signal stopped the check.")
        return result

    half = _STEPS // 2
    stopped = train(f"train.stop_after={half}")
    if (stopped.step, stopped.steps_charged) != (half, half):
        raise RunError(f"A stop after {half} steps made {stopped.step}, and charged {stopped.steps_charged}.")
    if train(f"train.stop_after={half}").weights_digest != stopped.weights_digest:
        raise RunError("The run resumed from other weights than it had saved.")
    ended = train()
    if not (ended.finished and ended.step == ended.steps_charged == _STEPS):
        raise RunError(f"The resumed run made {ended.step} of {_STEPS} steps, and charged {ended.steps_charged}.")
    if not (ended.private and (stopped.epsilon or 0) < (ended.epsilon or 0) <= (demo.privacy.epsilon or 0)):
        raise RunError(f"The run is not private within ε = {demo.privacy.epsilon}: its ε is {ended.epsilon}.")

    unigram = heldout.unigram_loss(Sequences(folder / "heldout"))
    if ended.heldout_loss is None or not ended.heldout_loss < unigram:
        raise RunError(f"The held-out loss of {ended.heldout_loss} is not under a unigram model's {unigram:.3f}.")
    found = f"held-out loss {ended.heldout_loss:.3f}, where a unigram model has {unigram:.3f}"
    return (
        f"{found}; ε {statement.format_epsilon(ended.epsilon)}; {_STEPS} steps, resumed at {half}",
        ended.heldout_loss,
    )


def _prepare(config: RunConfig, folder: Path) -> None:
    """On this host's disk first, since `prepare` cannot write to a bucket."""
    with tempfile.TemporaryDirectory() as local:
        for part in ("train", "heldout"):
            speeches.folder(speeches.PREFIX + part, Path(local), config.model.vocab_size, config.model.sequence_length)
            for path in filter(Path.is_file, Path(local, part).rglob("*")):
                files.write(folder / str(path.relative_to(local)), path.read_bytes(), replace=False)
