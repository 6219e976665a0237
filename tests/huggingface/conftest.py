import importlib
import shutil

import pytest

from tests.huggingface.folders import GEMMA, LLAMA, PRIVATE, model
from vaultgemma.huggingface.exporting import export


@pytest.fixture(scope="package")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for config in (GEMMA, LLAMA):
        export(model(config, lineage=PRIVATE), folder / config.family)
    export(model(lineage=PRIVATE), folder / "sharded", shard_bytes=30_000)
    return folder


@pytest.fixture
def exported(originals, tmp_path):
    """A copy of a private model's export, to spoil."""
    return lambda name="gemma": shutil.copytree(originals / name, tmp_path / name)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """For the notes of where adapters' bases are. The hub's client has chosen its cache when it is imported."""
    importlib.import_module("huggingface_hub.constants")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    return folder
