"""Compile a config's real step for four TPU v6e chips, on a machine that has none.

usage: tools/run --extra tpu python tools/compile_for_tpu.py CONFIG [KEY=VALUE]...
"""

import os
import sys

# Read when JAX is imported. The first keeps the TPU library from asking the cloud metadata service.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS="cpu",
    TPU_ACCELERATOR_TYPE="v6e-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
)

from jax.experimental import topologies

from vaultgemma import config, sharding
from vaultgemma.model import attention
from vaultgemma.privacy.mechanism import Mechanism, Phase
from vaultgemma.train import memory
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.step import abstract_state, make_step


def main(name: str, *overrides: str) -> None:
    run = config.load(RunConfig, name, overrides)
    topology = topologies.get_topology_desc(
        platform="tpu", topology_name="v6e:2x2", chip_config_name="default", chips_per_host_bounds=(2, 2, 1)
    )
    mesh, model, private = sharding.make_mesh(topology.devices), run.model, run.privacy.enabled
    phase = Phase(batch_size=1000, max_batch_size=1024, noise_multiplier=float(private), steps=run.privacy.steps)
    clip_norm = run.privacy.clip_norm if private else None
    mechanism = Mechanism(unit="sequence", dataset_size=10**9, clip_norm=clip_norm, delta=1e-9, phases=(phase,))
    step = make_step(model, run.optimizer, mechanism, mesh, method=run.train.clipping)
    size = memory.largest_microbatch(run.train.microbatch_size, model.sequence_length, mesh)
    compiled = memory.compile_step(
        step, abstract_state(model, run.optimizer, mesh), 1024, model.sequence_length, size, mesh
    )
    kernels = compiled.as_text().count('custom_call_target="tpu_custom_call"')
    print(f"attention: {attention.choose(model, 'tpu')}, in {kernels} Pallas kernels")
    print(f"microbatch {size}: {memory.peak(compiled) / 2**30:.1f} GiB on each chip")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
