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
