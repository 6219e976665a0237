"""Eight CPU devices and shared data. Imports are late, so that the step's tests need only JAX, Flax and optax."""

import os
import shutil

import jax
import pytest

os.environ.setdefault("NO_GCE_CHECK", "true")  # Google's client libraries must not look for a metadata server.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # Nor must the TPU library.
if not shutil.which("nvidia-smi"):
    # Most of the suite's time is compilation. This skips LLVM's passes and none of XLA's; the demo's test runs both.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")  # A GPU's float32 is otherwise TF32.


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many tests, on every worker and in the processes that they start, compile the same step."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compilation-cache"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    return folder


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Prepared folders `train` and `heldout`, of real text as bytes."""
    from tests.running import prepare_text
    from vaultgemma.data.speeches import speeches

    folder = tmp_path_factory.mktemp("corpus")
    text = speeches().train[0].read_text(encoding="utf-8")
    prepare_text(text[:16_000], folder / "train")
    prepare_text(text[16_000:17_000], folder / "heldout")
    return folder


@pytest.fixture
def run(corpus, tmp_path):
    from tests.running import Run

    return Run(corpus, tmp_path / "run")
