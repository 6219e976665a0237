import functools
import shutil

import pytest

from tests.huggingface.folders import GEMMA, LLAMA, PRIVATE, model
from vaultgemma.huggingface.exporting import export
from vaultgemma.model import decoder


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


@pytest.fixture(scope="package")
def traced_shapes():
    return functools.cache(decoder.weight_shapes)


@pytest.fixture(autouse=True)
def trace_each_model_once(traced_shapes, monkeypatch):
    """Tracing the decoder is most of the time that a small import takes."""
    monkeypatch.setattr(decoder, "weight_shapes", traced_shapes)
