"""privacy.bands=auto in runs, dry runs and stand-ins, where the devices' memory limits it."""

import pytest

from tests import small
from vaultgemma import config
from vaultgemma.model import decoder
from vaultgemma.pod import machines
from vaultgemma.train import memory
from vaultgemma.train import mesh as meshes
from vaultgemma.train.dry_run import dry_run
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.stand_ins import stand_in_for

AUTO = (
    "privacy.bands=auto privacy.noise_multiplier=null privacy.epsilon=8 privacy.steps=40 privacy.batch_size=8 "
    "privacy.max_batch_size=null mesh.data=1 mesh.fsdp=1"
).split()
ONE = machines.named("gpu-1")


def room_for(count, settings):
    """The least bytes with which a run may take so many bands."""
    resolved = settings.resolved(vocab_size=260, sequence_length=16)
    rooms = range(0, 10**8, 20_000)
    return next(room for room in rooms[1:] if memory.most_bands(resolved, (1, 16), small.mesh(1), room) >= count)


def test_a_dry_run_shows_the_choice_for_the_devices_that_it_is_told_of(run):
    unknown = dry_run(run.config(*AUTO), ONE)
    assert unknown.bands > 2 and unknown.resume_cost > 0 and "is not known here" in str(unknown)
    cramped = dry_run(run.config(*AUTO), ONE._replace(memory=room_for(2, run.config(*AUTO))))
    assert cramped.bands == 2 and "comes to 2 bands" in str(cramped) and "A resume costs no ε" in str(cramped)
    assert stand_in_for(run.config(*AUTO).privacy, 1001).bands == unknown.bands
    assert stand_in_for(run.config(*AUTO).privacy, None, 7).bands == 7


@pytest.mark.slow
def test_a_resume_on_devices_with_more_room_keeps_the_bands(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(memory, "most_bands", lambda *_: 2)
        run.train(*AUTO, "train.stop_after=1")
    begun = run.folder.open_ledger().plan.mechanism
    assert begun.bands == dry_run(run.config(*AUTO), ONE).bands == 2
    assert run.train(*AUTO, "train.stop_after=2").step == 2
    assert run.folder.open_ledger().plan.mechanism == begun


def test_the_1b_models_history_takes_a_part_of_what_is_free_and_shards():
    settings = config.load(RunConfig, "vaultgemma_1b").resolved()
    most = {}
    for name in ("h100-1", "h100-8"):
        host = machines.named(name)
        mesh = meshes.fit_machines(settings.mesh, settings.model, 4096, host)
        most[name] = memory.most_bands(settings, (1, 1024), mesh, host.memory)
        history = 4 * decoder.count_parameters(settings.model) * (most[name] - 1) / host.per_slice
        assert 0.1 < history / host.memory < 1 / 3
    assert most["h100-8"] > 6 * most["h100-1"]
