"""Hosts copy their part of the data once, and then ask its storage for nothing."""

import contextlib
import json
import os
import resource
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests import small
from tests.data.corpus import note, prepared
from tests.running import before_draw, flip_bit
from vaultgemma import runs
from vaultgemma.data import cache, copies, exchange
from vaultgemma.data.mixing import mix
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.stages import write
from vaultgemma.errors import InputError, RunError, TemporaryError
from vaultgemma.evals.auditing import writing


@pytest.fixture(autouse=True)
def places(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "disk"))
    monkeypatch.setattr(cache, "_MEMORY", tmp_path / "memory")
    (tmp_path / "memory").mkdir()


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """Folders of documents in many shards, and a mix of them."""
    folder = tmp_path_factory.mktemp("tree")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(write, "_RECORDS_PER_SHARD", 32)
        for name, count in [("a", 120), ("b", 40)]:
            records = [{"text": note(1000 * count + n, 1 + n % 7) * bool(n % 13)} for n in range(count)]
            prepared(records, folder / name, "document", filters=False, sequence_length=16)
    mix([folder / "a", folder / "b"], folder / "mix", weights=[2, 1], weigh="tokens")
    return folder


@pytest.fixture
def bucket(cloud, tree, corpus):
    """The tree and the corpus under a name of this test's own, and the requests for them."""
    name = f"cache-{len(cloud.objects)}"
    for folder in [*tree.iterdir(), corpus / "train", corpus / "heldout"]:
        cloud.upload(folder, f"{name}/{folder.name}")

    def requests(word=""):
        """But for those to the account, which show nothing of the sample."""
        return [line for line in cloud.requests if f"{name}/" in line and word in line and "/account" not in line]

    return SimpleNamespace(name=name, url=f"gs://bucket/{name}", requests=requests)


def cached(data, setting="auto", stop=None, is_finished=False):
    return cache.cached(setting, data, [], small.mesh(1), stop or threading.Event(), lambda: is_finished)


def copied(folder):
    return sorted(folder.rglob("*.array_record"))


def test_a_run_on_a_bucket_asks_for_nothing_after_its_start_and_leaves_no_copy(bucket, run, tmp_path, monkeypatch):
    places, seen = (f"data.train={bucket.url}/train", f"data.heldout={bucket.url}/heldout", "debug.seed=1"), []
    expected = run.beside("local").train("debug.seed=1").weights_digest
    assert not copied(tmp_path)
    before_draw(monkeypatch, 0, lambda: seen.extend(bucket.requests()))
    run.train(*places, "train.stop_after=4")
    assert seen == bucket.requests() and len(copied(tmp_path / "disk")) == 2
    for path in (tmp_path / "disk/vaultgemma/data").rglob("*"):
        assert path.stat().st_mode & 0o077 == 0
    assert run.train(*places).weights_digest == expected and not copied(tmp_path)


def test_a_dry_run_says_what_a_host_will_copy(bucket, run, call):
    arguments = run.arguments(f"data.train={bucket.url}/train")
    assert "on average over 32 kB" in call("", *arguments, "--dry-run")[1]
    assert "show every sample" in call("", *arguments, "data.local_cache=false", "--dry-run")[1]


def test_each_host_copies_only_what_its_units_need(bucket, tree, tmp_path, monkeypatch):
    whole, counts = Sequences(tree / "mix"), []
    for host in range(4):
        layout = exchange.Layout([frozenset([lane]) for lane in range(4)], np.array([host]), whole.units, 1)
        monkeypatch.setattr(exchange, "layout_of", lambda *_, layout=layout, **__: layout)
        with cached(data := Sequences(f"{bucket.url}/mix"), str(tmp_path / str(host))):
            asked, units = bucket.requests(), np.array(layout.own_units)
            spans = data.spans(units)
            assert spans == whole.spans(units)
            indices = np.concatenate([*spans, data.decoys("sequences", 200)]).astype(int)
            assert np.array_equal(data.read(indices), whole.read(indices)) and data.spans(data.decoys("units", 200))
            with pytest.raises(RunError, match="local copy"):
                data.read(np.arange(len(data)))
            assert bucket.requests() == asked
        counts.append(len(copied(tmp_path / str(host))))
    assert max(counts) <= len(copied(tree)) / 2


@pytest.mark.parametrize("is_remote", [True, False])
def test_a_restart_keeps_good_copies_and_replaces_a_damaged_one(bucket, tree, tmp_path, is_remote):
    def start():
        with cached(Sequences(f"{bucket.url}/b" if is_remote else tree / "b"), "memory"):
            return {path: path.stat().st_mtime_ns for path in copied(tmp_path / "memory")}

    first = start()
    assert start() == first and len(first) == len(copied(tree / "b"))
    flip_bit(damaged := min(first), 0.001)
    assert [path for path, time in start().items() if time != first[path]] == [damaged]
    assert damaged.read_bytes() == (tree / "b" / damaged.name).read_bytes()


def test_an_audit_beside_a_run_leaves_its_copies_alone(tree, tmp_path):
    """The audit's data has the id of the folder that it holds, and other rows."""
    data, whole = Sequences(tree / "b"), Sequences(tree / "b")
    writing.write(tmp_path / "audit", writing.Shape(data.tokenizer, 16, "document"), [np.arange(4, 9)], whole)
    with cached(data, "memory"), cached(Sequences(tmp_path / "audit"), "memory"):
        assert np.array_equal(data.read(np.arange(len(data))), whole.read(np.arange(len(data))))


def test_a_bad_original_is_named_before_any_step(bucket, cloud, tmp_path, monkeypatch):
    name = f"{bucket.name}/a/sequences-00001.array_record"
    content, data = cloud.objects[name][0], Sequences(f"{bucket.url}/a")
    cloud.put(name, content[:-9])
    with pytest.raises(InputError, match=f"{name} is missing, unreadable or damaged"), cached(data):
        pass
    cloud.put(name, content)
    with monkeypatch.context() as patch:
        patch.setattr(copies, "_chunks", lambda *_: [content[::-1]])
        with pytest.raises(TemporaryError, match="garbled"), cached(data):
            pass
    monkeypatch.setattr(copies.Store, "fetch", lambda *_: cloud.put(f"{bucket.name}/a/manifest.json", b"{}"))
    with pytest.raises(RunError, match="changed, removed or replaced"), cached(data):
        pass
    assert not list(tmp_path.rglob("*.partial"))


def test_a_full_disk_gives_way_to_memory_and_to_copies_that_nobody_reads(bucket, tree, tmp_path, monkeypatch):
    size = sum(path.stat().st_size for path in copied(tree / "a"))

    def usage(folder):
        return SimpleNamespace(free=1.2 * size - sum(path.stat().st_size for path in copied(folder)))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    with cached(Sequences(f"{bucket.url}/a")), cached(Sequences(f"{bucket.url}/b")):
        assert [len(copied(tmp_path / name)) for name in ("disk", "memory")] == [len(copied(tree / n)) for n in "ab"]
        with pytest.raises(InputError, match=r"does not fit.* takes .* MB.*room for"):
            cached(Sequences(f"{bucket.url}/a"), "memory").__enter__()
    with cached(Sequences(f"{bucket.url}/a"), "memory"):
        assert len(copied(tmp_path / "memory")) == len(copied(tree / "a"))


def test_a_folder_that_others_could_read_is_closed_or_refused(tree, tmp_path):
    (store := tmp_path / "open" / f"vaultgemma-{os.getuid()}").mkdir(0o777, parents=True)
    with cached(Sequences(tree / "b"), str(store.parent), is_finished=True):
        pass
    assert store.stat().st_mode & 0o777 == 0o700 and copied(store)
    (tmp_path / "memory" / store.name).symlink_to(store)
    with pytest.raises(InputError, match="is a link"), cached(Sequences(tree / "b"), "memory"):
        pass


def test_a_stop_ends_the_copying_and_the_bucket_is_not_sampled_instead(bucket, monkeypatch):
    monkeypatch.setattr(copies.Store, "fetch", lambda _store, _copy, cancelled: cancelled.wait())
    (stop := threading.Event()).set()
    with cached(data := Sequences(f"{bucket.url}/a"), stop=stop), pytest.raises(RunError, match="local copy"):
        data.read(np.arange(1))


def test_readers_in_a_bucket_stay_within_the_limit_on_open_files(bucket, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (24, 24))
    data, counts = Sequences(f"{bucket.url}/a"), []
    for indices in ([], range(len(data))):
        data.read(np.array(indices, int))
        links = []
        for descriptor in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                links.append(str(descriptor.readlink()))
        counts.append(sum(link.startswith("pipe") for link in links))  # The server's sockets are in this process too.
    assert counts[1] <= counts[0]


@pytest.mark.parametrize(("status", "error"), [(401, TemporaryError), (403, InputError), (404, InputError)])
def test_a_request_that_fails_is_told_from_a_missing_shard(bucket, cloud, monkeypatch, status, error):
    data = Sequences(f"{bucket.url}/a")

    def fail(request, _body):
        return status if "sequences-00001" in request and (status == 404 or "alt=media" in request) else None

    monkeypatch.setattr(cloud, "interfere", fail)
    with pytest.raises(error, match="sequences-00001"):
        data.read(np.array([32]))


@pytest.mark.slow
@pytest.mark.hosts
@pytest.mark.usefixtures("unrounded")
def test_four_hosts_stop_asking_after_the_start_and_one_resumes(bucket, cloud, run, tree, tmp_path, monkeypatch):
    settings = ["debug.seed=1", "debug.raw_metrics=true", "optimizer.name=sgd", "optimizer.learning_rate=0.3"]
    settings += ["data.heldout=null", "data.sequences_per_unit=2", "train.constant_time=true"]
    late = []

    def note_late(request, _body):
        if f"{bucket.name}/" in request and "/account" not in request and run.saved():
            late.append(request)

    monkeypatch.setattr(cloud, "interfere", note_late)
    each, remote = [[f"data.local_cache={tmp_path}/host{host}"] for host in range(4)], f"data.train={bucket.url}/mix"
    job = run.start_hosts(*settings, remote, "train.stop_after=4", each=each, JAX_NUM_CPU_DEVICES="1")
    try:
        texts = [process.communicate(timeout=900) for process in job]
    finally:
        for process in job:
            process.kill()
    assert [process.returncode for process in job] == [0] * 4 and json.loads(texts[0][0])["step"] == 4, texts
    assert not late and len(copied(tmp_path / "host3")) <= len(copied(tree)) / 2

    run.train(*settings, remote, *each[0])
    (alone := run.beside("alone")).train(*settings, f"data.train={tree}/mix")
    for key in ("not_private/batch_size", "not_private/train_loss"):
        ours, theirs = ([row[key] for row in each.metrics() if key in row] for each in (run, alone))
        assert len(ours) == 6 and ours == pytest.approx(theirs, rel=1e-5)
    assert small.distance(runs.load_model(run.path).weights, runs.load_model(alone.path).weights) < 1e-5
