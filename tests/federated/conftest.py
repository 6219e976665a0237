import pytest

from tests.federated.silos import Silos
from tests.federated.tiny import Tiny, write_data
from vaultgemma.train import memory


@pytest.fixture(scope="package", autouse=True)
def traced_once(compiled_steps):
    """These tests open dozens of silos, and tracing the same step again would be nearly all of their time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "fit_run", compiled_steps)
        yield


@pytest.fixture(scope="session")
def silo_data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("silos"))


@pytest.fixture
def tiny(silo_data, tmp_path):
    return Tiny(tmp_path, silo_data)


@pytest.fixture
def silos(tiny):
    with Silos(tiny) as opened:
        yield opened
