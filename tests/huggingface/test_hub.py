"""The real hub client against a small hub on loopback."""

import dataclasses
import hashlib
import http.server
import os
import shutil
import threading
from pathlib import Path

import jax
import pytest
from huggingface_hub import constants

from tests.federated.tiny import NAMES, Tiny
from tests.huggingface.chatting import record, tuned
from tests.huggingface.folders import GEMMA, disown, model, same_weights
from tests.running import cli
from vaultgemma import runs
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.errors import InputError
from vaultgemma.huggingface import source
from vaultgemma.huggingface.exporting import export, export_adapter
from vaultgemma.jobs import tune
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.storage import digests

COMMIT, LATER = "c" * 40, "d" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path, self.headers["User-Agent"]))
        _, _, name, _, revision, file = self.path.split("/", 5)
        is_later = revision in ("main", LATER) and (self.server.folder / LATER).exists()
        commit, folder = (LATER, LATER) if is_later else (COMMIT, name)
        path, content = self.server.folder / folder / file, b""
        status, headers = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        if name == "gated":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif not (self.server.folder / name).exists():
            headers = {"X-Error-Code": "RepoNotFound"}
        elif revision not in ("main", "v1", commit):
            headers = {"X-Error-Code": "RevisionNotFound"}
        elif path.is_file():
            content = path.read_bytes()
            status, headers = 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, tmp_path_factory, monkeypatch):
    """Serves each folder of `tmp_path` as owner/FOLDER."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests, server.url = tmp_path, [], f"http://127.0.0.1:{server.server_port}"
        # The client reads its environment once, when it is imported.
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path_factory.mktemp("cache")),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_sharded_model_comes_from_one_commit_and_then_from_the_cache(hub, exported, monkeypatch):
    disown(exported("sharded"))
    fetched = runs.read_model("owner/sharded@v1")
    assert same_weights(fetched.weights, model().weights)
    assert fetched.lineage == Lineage(foreign=("owner/sharded@v1",))
    assert all(COMMIT in path for _, path, _ in hub.requests if not path.endswith("/config.json"))
    assert constants.HF_HUB_DISABLE_TELEMETRY and not any("torch" in agent for _, _, agent in hub.requests)

    hub.requests.clear()
    runs.read_model("owner/sharded@v1")
    assert [path for _, path, _ in hub.requests] == ["/owner/sharded/resolve/v1/config.json"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert same_weights(runs.read_model("owner/sharded@v1").weights, model().weights)
    with pytest.raises(InputError, match="the hub refused or did not answer"):
        runs.read_model("owner/other")


def publish(hub, folder="base"):
    """As owner/base. In the folder LATER, they are a push of other weights to it."""
    shape = dataclasses.replace(GEMMA, layers=1)
    weights = {name: weight + (folder == LATER) for name, weight in model(shape).weights.items()}
    export(model(shape, weights=weights), hub.folder / folder)
    disown(hub.folder / folder)
    shutil.rmtree(constants.HF_HUB_CACHE)  # As on another machine.
    return digests.sha256(weights)


def test_a_name_stands_for_the_latest_commit_unless_it_has_its_own(hub):
    publish(hub)
    assert runs.read_model("owner/base").commit == COMMIT
    publish(hub, LATER)
    assert runs.read_model("owner/base").commit == LATER and runs.read_model("owner/base@v1").commit == COMMIT
    assert runs.read_model(source.at_commit("owner/base@main", COMMIT)).commit == COMMIT
    assert runs.read_model(hub.folder / "base").commit is None


def test_a_resume_reads_the_commit_that_its_run_began_from(hub, run, caplog):
    caplog.set_level("INFO")
    first, options = publish(hub), ("train.init_from=owner/base", "train.stop_after=0", "data.heldout=null")
    assert run.train(*options).weights_digest == first
    assert run.folder.open_ledger().plan.start.commit == COMMIT and f"owner/base, at commit {COMMIT}" in caplog.text
    second = publish(hub, LATER)
    shutil.rmtree(run.folder.checkpoints)
    assert run.train(*options).weights_digest == first != second
    assert runs.read_lineage(run.path).foreign == ("owner/base",)
    assert run.train(*options, f"train.init_from=owner/base@{COMMIT}").weights_digest == first
    with pytest.raises(InputError, match=r"Resume with train\.init_from=owner/base"):
        run.train(*options, f"train.init_from=owner/base@{LATER}")
    assert run.beside("new").train(*options).weights_digest == second


@pytest.mark.slow
def test_a_search_keeps_to_the_commit_that_it_was_planned_with(hub, run):
    def search(stop=None):
        overrides = [*run.overrides, "train.init_from=owner/base"]
        return tune.tune("tiny", {"train.seed": [1, 2]}, overrides, devices=jax.devices()[:1], stop=stop)

    first = publish(hub)
    (stop := threading.Event()).set()
    search(stop)
    publish(hub, LATER)
    search()
    start = RunFolder(run.path / "run").open_ledger().plan.start
    assert (start.commit, start.weights_digest, start.lineage.foreign) == (COMMIT, first, ("owner/base",))


@pytest.mark.slow
def test_a_federation_keeps_to_the_commit_that_it_began_from(hub, tmp_path):
    publish(hub)
    tiny, options = Tiny(tmp_path / "tiny"), ["train.init_from=owner/base", "model.lora_rank=2", "data.heldout=null"]
    options += [f"silos.{name}.privacy.steps=8" for name in NAMES]
    before = runs.read_model(tiny.federate(*options, "federation.rounds=1").model)
    publish(hub, LATER)
    after = runs.read_model(tiny.federate(*options, "federation.rounds=2").model)
    changed = {name for name, weight in before.weights.items() if (weight != after.weights[name]).any()}
    assert changed and all(name.endswith(".kernel") for name in changed)


def test_an_adapter_on_the_hub_names_its_bases_commit_and_finds_it(hub, exported, tmp_path):
    disown(exported("llama"))
    export_adapter(original := tuned("owner/llama@v1"), tmp_path / "lora")
    settings = record(tmp_path / "lora/adapter_config.json")
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("owner/llama", COMMIT)
    hub.requests.clear()
    fetched = runs.read_model("owner/lora")
    assert same_weights(fetched.weights, original.weights)
    assert (fetched.lineage, fetched.commit) == (original.lineage, COMMIT)
    assert all(COMMIT in path for _, path, _ in hub.requests if "/llama/" in path)


def test_a_tokenizer_comes_without_weights(hub, exported):
    exported()
    assert runs.load_tokenizer("owner/gemma").identity == "bytes"
    assert not [path for _, path, _ in hub.requests if "safetensors" in path]


def test_no_pickle_is_downloaded(hub, exported):
    (folder := exported()).joinpath("model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickles"):
        runs.read_model("owner/gemma")
    assert not [path for _, path, _ in hub.requests if path.endswith(".bin")]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("owner/gated", "gated repository. Accept its licence at http://127.0.0.1.*HF_TOKEN"),
        ("owner/absent", "neither a folder here nor a model on the hub"),
        ("owner/gemma@absent", "neither a folder here nor a model on the hub"),
        ("owner/a--b", "neither a folder here nor a model on the hub"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, exported, name, words):
    exported()
    for read in (runs.read_model, runs.load_tokenizer, runs.read_report):
        with pytest.raises(InputError, match=words):
            read(name)


@pytest.mark.parametrize(
    "name", ["ward", "runs/ward", "./a/ward", "~/ward-7", "/a/ward", "a/b/ward", "a/ward/", "a/w.model", Path("a/ward")]
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    with pytest.raises(InputError, match="does not exist"):
        runs.read_model(name)
    with pytest.raises(InputError, match="No such file"):
        runs.load_tokenizer(name)
    assert not hub.requests


def test_a_gated_repository_through_the_command_line(hub, tmp_path):
    own = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    own |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
    done = cli("export", "owner/gated", "--out", tmp_path / "out", env=own)
    assert done.returncode == 2 and "is a gated repository" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()
