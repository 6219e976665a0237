"""Training with the user as the unit, from the files to the clipped sum."""

import collections
import dataclasses
import itertools

import jax
import numpy as np
import pytest

from tests import small
from tests.data.corpus import note, prepared, write_notes
from vaultgemma.data import loader
from vaultgemma.data.sequences import Sequences
from vaultgemma.privacy import accounting, sampling
from vaultgemma.privacy.secret import Secret

SECRET = Secret.from_debug_seed(0)
MODEL = dataclasses.replace(small.MODEL, layers=1, vocab_size=260, sequence_length=16)


def ward(folder, blanked=False):
    """One patient owns 50 notes, one of them 5 sequences long. Others own a few, and one has a copy of one of those."""
    owned = [note(seed, 11 if seed == 0 else 2) for seed in range(50)]
    others = [(user, note(user * seed, 5)) for user in range(1, 9) for seed in range(user % 4 + 1)]
    notes = [*(("patient", "" if blanked else text) for text in owned), *others, (3, owned[1])]
    prepared([write_notes(folder.with_suffix(".jsonl"), notes)], folder, "user", sequence_length=16)
    return Sequences(folder)


@pytest.mark.parametrize("method", ["vmap", "bookkeeping"])
def test_blanking_a_user_with_50_notes_moves_the_sum_by_the_clip_norm_at_most(tmp_path, method):
    plan, mesh = small.mechanism(size=9, batch=6, cap=7, steps=8), small.mesh(1)
    total = jax.jit(lambda batch: small.clipped_sum(MODEL, method, mesh, 0.01, small.weights(MODEL), batch))
    whole, blanked = (
        loader.batches(data, plan, SECRET, start=0, microbatch_size=4, mesh=mesh, sequences_per_unit=3)
        for data in (ward(tmp_path / "whole"), ward(tmp_path / "blanked", blanked=True))
    )
    moves = [small.distance(total(a), total(b)) / 0.01 for (_, a), (_, b) in zip(whole, blanked, strict=True)]
    assert set(np.round(moves, 4)) == {0, 1}


def test_a_units_sequences_are_chosen_uniformly_and_afresh():
    counts = collections.Counter(tuple(sampling.choose(range(10, 15), 2, SECRET, draw, 7)) for draw in range(4000))
    assert set(counts) == set(itertools.combinations(range(10, 15), 2))
    assert all(abs(count - 400) < 4 * 19 for count in counts.values())
    assert sampling.choose(range(3, 5), 2, SECRET, 0, 7) == [3, 4]
    assert len({tuple(sampling.choose(range(10**9), 2, SECRET, 0, unit)) for unit in range(9)}) == 9


def test_the_run_counts_and_names_users(run, tmp_path):
    assert len(ward(tmp_path / "ward")) > 60
    result = run.train(f"data.train={tmp_path}/ward", "privacy.batch_size=3", "privacy.max_batch_size=5")
    report = run.report()
    assert (report["private"], report["unit"], report["mechanism"]["dataset_size"]) == (True, "user", 9)
    assert result.epsilon == accounting.epsilon(small.mechanism(size=9, batch=3, cap=5, steps=6))
