"""The real hub client against a small hub on loopback."""

import hashlib
import http.server
import os
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.huggingface.folders import disown, model, same_weights
from tests.running import cli
from vaultgemma import runs
from vaultgemma.errors import InputError
from vaultgemma.privacy.lineage import Lineage

COMMIT = "c" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path, self.headers["User-Agent"]))
        _, _, name, _, revision, file = self.path.split("/", 5)
        path, content = self.server.folder / name / file, b""
        status, headers = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
        if name == "gated":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif not (self.server.folder / name).exists():
            headers = {"X-Error-Code": "RepoNotFound"}
        elif revision not in ("main", "v1", COMMIT):
            headers = {"X-Error-Code": "RevisionNotFound"}
        elif path.is_file():
            content = path.read_bytes()
            status, headers = 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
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
