"""gs:// folders, through the real clients and a server on loopback."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cloud_storage import CloudStorage
from tests.running import Run
from tests.small import mechanism
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.errors import InputError, RunError
from vaultgemma.privacy.ledger import Ledger, LostRaceError, Plan
from vaultgemma.storage import files

PLAN = Plan(mechanism=mechanism(cap=60), data_id="id", settings={})


@pytest.fixture(scope="session")
def cloud():
    """The clients read their settings once, so the server and the settings last."""
    server = CloudStorage()
    os.environ.update(server.environment())
    import fsspec

    fsspec.config.set_conf_env(fsspec.config.conf)
    return server


def test_exactly_one_of_many_writers_wins_in_a_bucket(cloud):
    folder = files.stored_path("gs://bucket/race")
    Ledger.create(folder, PLAN)

    def charge(ledger, draws):
        try:
            ledger.spend(draws)
        except LostRaceError:
            return None
        return draws

    with ThreadPoolExecutor(8) as pool:
        winners = [won for won in pool.map(charge, [Ledger.open(folder) for _ in range(8)], range(1, 9)) if won]
    assert winners == [Ledger.open(folder).draws_spent]


def test_a_charge_whose_reply_was_lost_is_not_a_lost_race(cloud):
    ledger = Ledger.create(files.stored_path("gs://bucket/lossy"), PLAN)
    cloud.lose_reply_to = "lossy/00000001.json"
    ledger.spend(5)
    assert cloud.lose_reply_to is None and Ledger.open(ledger.folder).draws_spent == 5


def test_a_listing_is_never_stale(cloud):
    cloud.put("listed/", b"")
    cloud.put("listed/a", b"")
    folder = files.stored_path("gs:/bucket/listed")
    assert files.entries(folder) == ["a"] and not (folder / "b").exists()
    cloud.put("listed/b", b"")
    assert files.entries(folder) == ["a", "b"] and (folder / "b").exists()


@pytest.mark.parametrize(("url", "message"), [("gs://other/run", "no such bucket"), ("gs://bucket", "no folder")])
def test_a_wrong_url_is_explained(cloud, url, message):
    with pytest.raises(InputError, match=message):
        RunFolder(url)


@pytest.mark.slow
def test_a_run_in_a_bucket_equals_a_local_one_through_a_stop_and_a_damaged_checkpoint(cloud, run, monkeypatch):
    monkeypatch.chdir(run.path.parent)
    for name in ("train", "heldout"):
        cloud.upload(run.corpus / name, f"data/{name}")
    remote, settings = Run("gs://bucket/data", "gs://bucket/run"), ("debug.seed=1", "train.keep_checkpoints=2")
    assert remote.train(*settings, "train.stop_after=3").step == 3
    result = remote.train(*settings)
    assert not list(run.path.parent.iterdir())
    local = run.train(*settings)
    assert (result.weights_digest, result.epsilon) == (local.weights_digest, remote.report()["epsilon"])
    assert [row["step"] for row in remote.metrics()] == [0, 2, 3, 4, 6]
    assert files.all_entries(remote.folder.checkpoints) == ["00000004", "00000006"]
    assert files.entries(remote.folder.path) == files.entries(run.path)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="cannot be read now"):
        patch.setattr(cloud, "forbidden", "run/checkpoints/00000006/arrays/_METADATA")
        remote.train(*settings)
    assert remote.saved() == [4, 6]

    cloud.put("run/checkpoints/00000006/checkpoint.json", b"{}")
    assert remote.train(*settings).step == 4
    assert remote.saved() == [4] and "run/checkpoints/00000006.damaged" in cloud.objects
    del cloud.objects[max(name for name in cloud.objects if name.startswith("run/ledger/"))]
    with pytest.raises(InputError, match="missing or damaged"):
        remote.report()
