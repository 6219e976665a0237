import json
import subprocess
import sys

import pytest

from vaultgemma.bench import bench

ABSENT = "array_record cryptography dp_accounting grain jaxtyping matplotlib sentencepiece tensorboardX".split()


@pytest.mark.slow
def test_bench_runs_without_the_data_and_accounting_libraries(tmp_path):
    script = f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); import vaultgemma.__main__"
    arguments = f"bench tiny model.layers=1 optimizer.name=sgd --batch-size 2 --pairs 3 --profile {tmp_path} --json"
    arguments += " train.microbatch_size=1"
    done = subprocess.run([sys.executable, "-c", script, *arguments.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (case,) = json.loads(done.stdout)["cases"]
    assert case["name"] == "tiny" and case["memory_ratio"] > 0 and case["matmul_share"] > 0
    assert 0 < case["ratio_spread"][0] <= case["ratio_to_non_private"] <= case["ratio_spread"][1]
    assert list((tmp_path / "tiny").rglob("*.xplane.pb"))


@pytest.mark.slow
def test_the_private_step_carries_the_configs_noise_history():
    small = ["model.layers=1", "train.microbatch_size=1", "privacy.bands=64"]
    (case,) = bench(["demo"], [*small, "mesh.fsdp=1"], batch_size=8, pairs=1)
    assert case.memory_ratio > 5
