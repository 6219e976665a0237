"""Keys, certificates and addresses, which need no Flower."""

import datetime
import hashlib
import importlib.metadata
import shutil
import stat
import subprocess
import types

import pytest

from tests.federated.deployed import make_keys
from tests.running import cli_json, snapshot
from vaultgemma.errors import InputError
from vaultgemma.federated.transport.flower import keys, setup


@pytest.fixture
def folder(tmp_path):
    return make_keys(tmp_path / "keys", "ab")


def test_the_commands_write_private_keys_that_only_their_owner_can_read(tmp_path):
    made = [cli_json("server-key", "example.org", "::1", cwd=tmp_path), cli_json("silo-key", "server", cwd=tmp_path)]
    assert [answer["path"] for answer in made] == ["keys/server.crt", "keys/server.pub"]
    for answer in made:
        assert answer["sha256"] == hashlib.sha256((tmp_path / answer["path"]).read_bytes()).hexdigest()
    secret = [path for path in (tmp_path / "keys").iterdir() if b"PRIVATE" in path.read_bytes()]
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in secret} == {
        "server.pem": 0o600,
        "server.key": 0o600,
    }


def test_a_key_is_never_overwritten_nor_made_for_a_wrong_name(folder):
    before = snapshot(folder.parent)
    for make, words in [
        (lambda: keys.make_silo_key("a", folder), "never overwritten"),
        (lambda: keys.make_server_key(["example.org"], folder, 1), "never overwritten"),
        (lambda: keys.make_silo_key("../c", folder), "not a silo's name"),
        (lambda: keys.make_server_key(["example.org:9092"], folder / "new", 1), "Leave out any"),
        (lambda: keys.make_server_key(["example.org"], folder / "new", 0), "`days`"),
    ]:
        with pytest.raises(InputError, match=words):
            make()
    assert snapshot(folder.parent) == before


def test_a_public_key_survives_another_systems_line_ends(folder):
    original = (folder / "a.pub").read_bytes()
    (folder / "a.pub").write_bytes(b"\xef\xbb\xbf" + original.replace(b"\n", b"\r\n") + b"\r\n")
    assert keys.registered(folder, "a") == {"a": original}


def test_two_silos_cannot_share_a_key(folder):
    shutil.copy(folder / "a.pub", folder / "b.pub")
    with pytest.raises(InputError, match=r"b\.pub holds the same key as a\.pub"):
        keys.registered(folder, "ab")


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("a.key", "server.pem", "is not the key of"),
        ("a.pub", "server.crt", "is not a certificate"),
        ("server.crt", "server.pem", "is not a private key"),
        ("a.key", "a.pub", "is not a public key"),
        (None, "b.pub", "silo-key b"),
        (None, "server.crt", "server-key"),
    ],
)
def test_a_wrong_or_missing_file_is_named(folder, source, target, words):
    shutil.copyfile(folder / source, folder / target) if source else (folder / target).unlink()
    with pytest.raises(InputError, match=f"{target}.*{words}"):
        keys.server_pair(folder)
        keys.registered(folder, "ab")


def test_a_private_key_that_anyone_can_read_is_refused(folder):
    (folder / "a.key").chmod(0o644)
    with pytest.raises(InputError, match="chmod o="):
        keys.silo_key(folder / "a.key")


def test_an_expired_certificate_is_refused(folder, monkeypatch):
    later = types.SimpleNamespace(now=lambda zone: datetime.datetime.now(zone) + datetime.timedelta(days=2))
    monkeypatch.setattr(keys, "datetime", types.SimpleNamespace(datetime=later, UTC=datetime.UTC))
    with pytest.raises(InputError, match="is valid only from"):
        keys.server_pair(folder)


def test_addresses():
    for text in ("example.org:9092", "10.0.0.1:1", "[::1]:65535"):
        assert str(setup.address(text, "--listen")) == text
    for text in (
        "example.org",
        ":9092",
        "a:0",
        "a:65536",
        "a:b",
        "https://example.org:9092",
        "a?b:1",
        "a:b:1",
        "a..b:1",
    ):
        with pytest.raises(InputError, match="HOST:PORT"):
            setup.address(text, "--listen")


@pytest.mark.parametrize("installed", [None, "1.43.0"])
def test_a_missing_or_other_flower_is_explained(monkeypatch, installed):
    real = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda _: installed or real("not-installed"))
    with pytest.raises(InputError, match="--extra flower"):
        setup.import_flower()


def test_git_takes_no_private_key(tmp_path):
    (tmp_path / "mixed").mkdir()
    (tmp_path / "mixed/notes.md").touch()
    for name in ("keys", "mixed"):
        make_keys(tmp_path / name, "ab")
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    taken = subprocess.check_output(["git", "add", "--dry-run", "."], cwd=tmp_path, text=True)
    assert "mixed/notes.md" in taken and "keys/" not in taken and ".key" not in taken
