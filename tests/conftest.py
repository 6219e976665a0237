"""Eight CPU devices and shared data. Imports are late, so that the step's tests need only JAX, Flax and optax."""

import dataclasses
import gc
import json
import logging
import os
import shutil
import sys

import jax
import pytest

os.environ.setdefault("NO_GCE_CHECK", "true")  # Google's client libraries must not look for a metadata server.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # Nor must the TPU library.
if not shutil.which("nvidia-smi"):
    # Most of the suite's time is compilation. These make machine code sooner, and skip none of XLA's own passes.
    # The tests of `demo` and `check` run without them.
    flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    flags.append("--xla_cpu_parallel_codegen_split_count=1")
    if jax.__version_info__ < (0, 11):
        flags.append("--xla_cpu_use_fusion_emitters=false")  # Later releases have no other emitters.
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))
gc.set_threshold(50_000)  # As the command line does.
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
    prepare_text(text[16_000:17_000], folder / "heldout", public=True)
    return folder


@pytest.fixture(scope="module", autouse=True)
def empty_account(tmp_path_factory):
    """The corpus forgets other modules' runs, or each start would have hundreds to account for."""
    for entry in sorted(tmp_path_factory.getbasetemp().glob("corpus0/train/account/*.json"))[1:]:
        entry.unlink()


@pytest.fixture(scope="session")
def cloud():
    """Cloud Storage on loopback. The clients read their settings once, so the server and the settings last."""
    from tests.cloud_storage import CloudStorage

    server = CloudStorage()
    os.environ.update(server.environment())
    import fsspec

    fsspec.config.set_conf_env(fsspec.config.conf)
    return server


@pytest.fixture(scope="session")
def compiled_steps():
    """`memory.fit_run`, which remembers. Its key is all that the step's program depends on."""
    from vaultgemma.privacy import gradient
    from vaultgemma.train import memory

    fit_run, steps = memory.fit_run, {}

    def remembered(config, mechanism, *rest):
        of_any_data = dataclasses.replace(mechanism, unit="", dataset_size=2**50, delta=0.5, paddings=())
        of_any_data = dataclasses.replace(of_any_data, shared=None), bool(mechanism.shared)
        speed = config.train.microbatch_size, config.train.clipping
        raw = config.debug.raw_metrics or config.debug.nan_check
        key = (config.model, config.optimizer, of_any_data, mechanism.max_batch_size, speed, raw, *rest)
        key += (gradient._on_grid,)
        if key not in steps:
            steps[key] = fit_run(config, mechanism, *rest)
        return steps[key]

    return remembered


@pytest.fixture
def unrounded(monkeypatch, tmp_path_factory):
    """No grid for the noisy sum, here and in the processes that the test starts.

    It is for comparing sums that differ in their last bits, where one near the edge of a cell would move a whole cell.
    """
    from tests.small import as_it_is
    from vaultgemma.privacy import gradient

    monkeypatch.setattr(gradient, "_on_grid", as_it_is)
    folder = tmp_path_factory.mktemp("unrounded")
    patch = "from vaultgemma.privacy import gradient; gradient._on_grid = lambda noisy, _: noisy"
    (folder / "sitecustomize.py").write_text(patch)
    monkeypatch.setenv("PYTHONPATH", f"{folder}:.")


@pytest.fixture
def run(corpus, tmp_path, compiled_steps, request):
    """A small run. Unless the test is marked `own_step`, it shares its compiled step with other tests."""
    from tests.running import Run
    from vaultgemma.train import memory

    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("own_step"):
            patch.setattr(memory, "fit_run", compiled_steps)
        yield Run(corpus, tmp_path / "run")


@pytest.fixture
def call(monkeypatch, capfd, tmp_path):
    """The entry point, in this process: a command line in; the status, output and errors out."""
    from vaultgemma.cli import main as cli

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", os.environ["JAX_COMPILATION_CACHE_DIR"])  # A dry run clears it.
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(logging.root, "handlers", [])

    def call(line, *more):
        monkeypatch.setattr(sys, "argv", ["vaultgemma", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capfd.readouterr()

    return call


@pytest.fixture
def ask(call):
    def ask(line, *more):
        status, output, errors = call(line, *more, "--json")
        assert status == 0, errors
        return json.loads(output)

    return ask
