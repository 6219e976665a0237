"""Time one of 512 hosts as it draws and reads its rows of the published batch, from 1e10 sequences.

usage: tools/run python -m tools.bench_reading

The 38,147 shards are links to one of full size (1 GiB, in a temporary folder), which the page cache holds.
"""

import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.data.virtual import virtual_folder
from vaultgemma.data import loader
from vaultgemma.data.sequences import Sequences
from vaultgemma.privacy import sampling
from vaultgemma.privacy.mechanism import Mechanism, Phase
from vaultgemma.privacy.secret import Secret

CHIPS, STEPS = 2048, 200
OWN = np.arange(1024, 1028)  # A host in the middle, whose place in the data varies most between steps.


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(folder: Path) -> None:
    virtual_folder(folder, 38_147, 2**18, 1024)
    began, before = time.perf_counter(), peak_mib()
    data = Sequences(folder)
    print(f"{len(data):.3g} sequences open in {time.perf_counter() - began:.3f} s and {peak_mib() - before:.0f} MiB")
    phase = Phase(batch_size=517_989, max_batch_size=524_288, noise_multiplier=1.0, steps=STEPS)
    mechanism = Mechanism(unit="sequence", dataset_size=len(data), clip_norm=1.0, delta=1e-10, phases=(phase,))
    secret, draws, reads = Secret(), [], []
    for draw in range(STEPS):
        began = time.perf_counter()
        units = loader.into_rows(sampling.sample(mechanism, secret, draw), (256, CHIPS), np.arange(CHIPS))[:, OWN]
        draws.append(time.perf_counter() - began)
        loader.read_units(data, units, 1, secret, draw)
        reads.append(time.perf_counter() - began - draws[-1])
    totals = np.add(draws, reads)
    print(
        f"a step: {statistics.median(draws):.3f} s to draw and {statistics.median(reads):.3f} s to read (medians); "
        f"together {totals[1:].mean():.3f} s on average, and {totals[0]:.3f} s for the first; "
        f"memory grew by {peak_mib() - before:.0f} MiB in {STEPS} steps"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "data"))
