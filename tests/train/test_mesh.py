import re

import pytest

from vaultgemma import config
from vaultgemma.errors import InputError
from vaultgemma.train import mesh as meshes
from vaultgemma.train.settings import RunConfig


def shape(name, devices, per_slice, *overrides):
    run = config.load(RunConfig, name, overrides)
    return meshes.fit_shape(run.mesh, run.model, run.privacy.batch_size, devices, per_slice)


def test_fsdp_stays_within_a_slice_and_is_as_large_as_the_matrices_allow():
    assert shape("vaultgemma_1b", 2048, 256) == shape("v6e_8x256", 2048, 256) == (16, 128, 1)
    assert shape("vaultgemma_9b", 256, 256) == (1, 32, 8)
    assert shape("v6e_8", 8, 8) == (1, 8, 1)
    assert shape("tiny", 16, 8) == (2, 8, 1)
    assert shape("tiny", 16, 8, "mesh.data=1") == (1, 16, 1)
    assert shape("tiny", 6, 6) == (3, 2, 1)


@pytest.mark.parametrize(
    ("devices", "per_slice", "overrides", "cause"),
    [
        (8, 8, "mesh.data=3 mesh.fsdp=2", "takes 6 devices, and there are 8"),
        (8, 8, "mesh.model=3", "takes 6 devices"),
        (8, 8, "mesh.model=8", "does not divide model.heads"),
        (8, 8, "mesh.model=2 model.vocab_size=1001", "does not divide model.vocab_size"),
        (8, 2, "mesh.model=4", "share a fast interconnect"),
        (256, 256, "mesh.fsdp=256", "rows of the matrices"),
        (8, 8, "privacy.batch_size=4", "splits a batch 8 ways"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_one_that_does(devices, per_slice, overrides, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        shape("tiny", devices, per_slice, *overrides.split())
    offered = re.search(r"This one fits: (.*)\.$", str(refusal.value))[1].split()
    assert meshes.as_overrides(shape("tiny", devices, per_slice, *overrides.split(), *offered)).split() == offered


def test_with_too_many_devices_for_any_mesh_fewer_are_offered():
    with pytest.raises(InputError, match=r"use 16 devices with mesh\.data=1 mesh\.fsdp=16 mesh\.model=1"):
        shape("tiny", 2048, 256, "privacy.batch_size=20")
