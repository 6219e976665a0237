"""gs:// folders, through the real clients and a server on loopback."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax.numpy as jnp
import pytest
import tensorstore

from tests.running import Run
from tests.small import mechanism
from vaultgemma.checkpoints import checkpoint
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.errors import InputError, TemporaryError, exit_status
from vaultgemma.jobs import statement
from vaultgemma.privacy.ledger import Ledger, LostRaceError, Plan
from vaultgemma.storage import buckets, files

PLAN = Plan(mechanism=mechanism(cap=60), data_id="id", settings={})


@pytest.fixture
def hurried(cloud, monkeypatch):
    """The clients retry as often as ever, without their pauses."""
    from gcsfs import retry

    from vaultgemma.storage import bucket_client

    for module in (retry, bucket_client):
        monkeypatch.setattr(module, "asyncio", SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
    return bucket_client


def failing(status, part="", times=None):
    """For `cloud.interfere`: the requests that hold `part` get this status, so many times or always."""
    statuses = itertools.repeat(status) if times is None else itertools.repeat(status, times)
    return lambda request, _: next(statuses, None) if part in request else None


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


@pytest.mark.parametrize(
    ("url", "message"),
    [("gs://other/run", "no such bucket"), ("gs://bucket", "no folder"), ("gs://BUCKET/run", "lowercase")],
)
def test_a_wrong_url_is_explained(cloud, url, message):
    with pytest.raises(InputError, match=message):
        RunFolder(url)


def test_the_client_is_the_one_that_users_get(cloud):
    from gcsfs.extended_gcsfs import ExtendedGcsFileSystem

    path = files.stored_path("gs://bucket/any")
    assert isinstance(path._backend.fs(path), ExtendedGcsFileSystem)


@pytest.mark.parametrize(("answer", "status"), [(403, 2), (404, 2), (401, 75), (429, 75), (500, 75), (502, 75)])
def test_only_a_refusal_at_the_start_is_bad_input(cloud, hurried, monkeypatch, call, answer, status):
    monkeypatch.setattr(hurried, "PATIENCE", 0)
    monkeypatch.setattr(cloud, "interfere", failing(answer))
    got, _, errors = call("report gs://bucket/run")
    assert got == status and errors.startswith("error: ") and errors.count("\n") == 1, errors


def hang_up(*_):
    raise ConnectionResetError


@pytest.mark.parametrize("outage", [failing(503), hang_up])
def test_an_outage_is_never_taken_for_absence_or_damage(cloud, hurried, monkeypatch, outage):
    ledger = Ledger.create(files.stored_path(f"gs://bucket/outage-{outage.__name__.strip('<>')}"), PLAN)
    entry = ledger.folder / "00000000.json"
    monkeypatch.setattr(hurried, "PATIENCE", 0)
    monkeypatch.setattr(cloud, "interfere", outage)
    for ask in (entry.exists, entry.is_file, entry.is_dir, lambda: ledger.spend(1), lambda: Ledger.open(ledger.folder)):
        with pytest.raises(TemporaryError, match="same command again"):
            ask()
    for act in (files.entries, files.remove, lambda path: files.read_sealed(path, 100)):
        with pytest.raises(TemporaryError):
            act(entry)


def test_a_fault_that_outlasts_the_librarys_retries_fails_neither_a_charge_nor_a_save(cloud, hurried, monkeypatch):
    folder = files.stored_path("gs://bucket/patient")
    ledger = Ledger.create(folder / "ledger", PLAN)
    monkeypatch.setattr(cloud, "interfere", failing(429, "POST", times=20))
    ledger.spend(5)
    monkeypatch.setattr(cloud, "interfere", failing(503, "/o/patient/saved/arrays?", times=20))
    checkpoint.Save(folder / "saved", {"a": jnp.ones(3)}, {}).wait()
    assert Ledger.open(ledger.folder).draws_spent == 5 and checkpoint.read_record(folder / "saved")


@pytest.mark.parametrize(("answer", "status"), [(403, 2), (401, 75)])
def test_a_checkpoint_that_the_service_withholds_is_not_damaged(cloud, monkeypatch, answer, status):
    folder, array = files.stored_path(f"gs://bucket/withheld-{answer}"), jnp.ones(3)
    checkpoint.Save(folder / "first", {"a": array}, {}).wait()
    monkeypatch.setattr(cloud, "interfere", failing(answer, "manifest.ocdbt"))
    for act in (
        lambda: checkpoint.restore(folder / "first", {"a": array.sharding}),
        lambda: checkpoint.Save(folder / "second", {"a": array}, {}).wait(),
    ):
        with pytest.raises((InputError, OSError, TemporaryError)) as raised:
            act()
        assert exit_status(raised.value) == status and not isinstance(raised.value, files.DamagedError)


@pytest.mark.parametrize("outage", [failing(429), failing(503), hang_up])
def test_tensorstores_last_retry_is_a_passing_fault(cloud, monkeypatch, outage):
    """Orbax lets it try for a quarter of an hour, so this asks TensorStore itself."""
    monkeypatch.setattr(cloud, "interfere", outage)
    retries = {"gcs_request_retries": {"max_retries": 1, "initial_delay": "1ms"}}
    store = tensorstore.KvStore.open({"driver": "gcs", "bucket": "bucket", "context": retries}).result()
    with pytest.raises(Exception, match="retry attempts") as raised:
        store.read("any").result()
    assert isinstance(buckets.service_fault(raised.value), TemporaryError)


def test_a_zonal_bucket_is_read_and_never_written(cloud):
    cloud.put("rapid/a", b"a")
    assert files.stored_path("gs://zonal/rapid/a").read_bytes() == b"a"
    folder = RunFolder("gs://zonal/new")
    for write in (folder.is_new, lambda: Ledger.create(folder.ledger, PLAN)):
        with pytest.raises(InputError, match=r"zonal .* regional bucket"):
            write()
    assert not files.entries(folder.path)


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
    for _ in range(2):  # The second replaces the first.
        statement.write("gs://bucket/run", "gs://bucket/page.html")
    page = files.stored_path("gs://bucket/page.html").read_text(encoding="utf-8")
    assert result.weights_digest in page and "bucket" not in page

    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="Forbidden"):
        patch.setattr(cloud, "forbidden", "run/checkpoints/00000006/arrays/_METADATA")
        remote.train(*settings)
    assert remote.saved() == [4, 6]

    cloud.put("run/checkpoints/00000006/checkpoint.json", b"{}")
    assert remote.train(*settings).step == 4
    assert remote.saved() == [4] and "run/checkpoints/00000006.damaged" in cloud.objects
    del cloud.objects[max(name for name in cloud.objects if name.startswith("run/ledger/"))]
    with pytest.raises(InputError, match="missing or damaged"):
        remote.report()
