"""Blank units hide the number of users, and no step of preparing or mixing lets one user decide on another."""

import dataclasses
import functools
import json
import logging
import shutil
import threading

import numpy as np
import pytest
from scipy import stats

from tests import small
from tests.data import corpus
from tests.data.corpus import note, shards_of, units_of
from tests.running import snapshot
from vaultgemma.data import cache, exchange, reuse, thinning
from vaultgemma.data.accounts import Accounts
from vaultgemma.data.mixing import mix
from vaultgemma.data.sequences import MANIFEST, Sequences
from vaultgemma.data.stages import group, padding, write
from vaultgemma.errors import InputError
from vaultgemma.evals.auditing import writing
from vaultgemma.privacy.account import Item
from vaultgemma.privacy.options import presence
from vaultgemma.storage import files

prepared = functools.partial(corpus.prepared, public_count=False)


def users(numbers):
    return [{"user": number, "text": note(number, 3)} for number in numbers]


def folder_of(path, numbers, unit="user", **options):
    prepared(users(numbers), path, unit, filters=False, **options)
    return Sequences(path)


def texts_in(folder):
    return {text for unit in units_of(folder) for text in unit}


def resealed(path, without=(), **changes):
    record = files.read_sealed(path, 99) | changes
    files.write_sealed(path, {key: record[key] for key in record if key not in (*without, "digest")}, replace=True)


def test_private_users_are_padded_by_default_and_the_result_has_their_true_number(tmp_path):
    results = [prepared(users(range(20)), tmp_path / f"{n}", "user") for n in range(6)]
    folders = [Sequences(tmp_path / f"{n}") for n in range(6)]
    assert all(result == results[0] and result.units == 20 for result in results)
    assert shards_of(tmp_path / "0") == shards_of(tmp_path / "1")
    assert len({data.units for data in folders}) > 1 and all(20 < data.units <= 20 + 2 * 247 for data in folders)
    assert {(each.epsilon, each.delta) for data in folders for each in data.paddings} == {(0.1, 1e-12)}
    assert len({data.paddings[0].id for data in folders}) == 6
    assert f"{folders[0].units:,}" in (tmp_path / "0" / "DATA_CARD.md").read_text()


def test_a_blank_owns_nothing_and_costs_a_read(tmp_path, monkeypatch):
    data = folder_of(tmp_path / "data", range(5), declared_units=12)
    assert sorted(units_of(data.folder)) == sorted([[note(number, 3)] for number in range(5)] + [[]] * 7)
    shards, reads = data.sources[0].shards["units"], []
    read = shards.read
    monkeypatch.setattr(shards, "read", lambda indices: reads.append(len(indices)) or read(indices))
    assert list(map(len, data.spans(np.array([11, 0, 5])))) == [0, 1, 0] and reads == [3]


def test_the_count_is_drawn_once(tmp_path):
    first, before = folder_of(tmp_path / "data", range(5)), snapshot(tmp_path)
    again = folder_of(tmp_path / "data", range(5))
    assert (again.units, again.paddings, snapshot(tmp_path)) == (first.units, first.paddings, before)
    for options in ({"public_count": True}, {"declared_units": 900}, {"count_epsilon": 0.2}):
        with pytest.raises(InputError, match=f"not prepared with the same `{next(iter(options))}"):
            folder_of(tmp_path / "data", range(5), **options)


@pytest.mark.parametrize("unit", ["user", "document"])
def test_a_declared_bound_is_free_and_is_named_as_an_assumption(tmp_path, unit, caplog):
    data = folder_of(tmp_path / "data", range(5), unit, declared_units=1000)
    assert (data.units, data.paddings[0].epsilon, data.paddings[0].delta) == (1000, 0, 0)
    assert "known beforehand" in data.assumptions[0]
    with pytest.raises(InputError, match=f"more {unit}s than") as refusal:
        folder_of(tmp_path / "over", range(37), unit, declared_units=20)
    assert "37" not in str(refusal.value) and not (tmp_path / "over").exists()
    folder_of(tmp_path / "counted", range(5), unit, declared_units=5)
    assert "If you counted them" in caplog.text


@pytest.mark.parametrize(
    ("unit", "options"), [("user", {"public_count": True}), ("user", {"public": True}), ("document", {})]
)
def test_other_folders_keep_their_exact_number(tmp_path, unit, options):
    data = folder_of(tmp_path / "data", range(5), unit, **options)
    assert (data.units, data.paddings) == (5, ())


@pytest.mark.parametrize(
    ("unit", "options", "words"),
    [
        ("sequence", {"declared_units": 9}, "Packed sequences"),
        ("sequence", {"public_count": True}, "Packed sequences"),
        ("user", {"declared_units": 9, "public_count": True}, "Leave one out"),
        ("user", {"count_epsilon": 0.2, "public": True}, "Leave one out"),
        ("user", {"declared_units": 9, "count_epsilon": 0.2}, "needs none"),
        ("user", {"declared_units": 0}, "declared_units"),
        ("user", {"declared_units": 9.5}, "whole number"),
        ("user", {"count_epsilon": 0}, "count_epsilon"),
        ("user", {"budget": 0.1}, "leaves nothing"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, unit, options, words):
    with pytest.raises(InputError, match=words):
        folder_of(tmp_path / "data", range(5), unit, **options)


def test_a_folder_from_before_is_left_as_it_is_with_the_weaker_claim(tmp_path, caplog):
    folder = folder_of(tmp_path / "data", range(5), public_count=True).folder
    settings = files.read_sealed(folder / reuse.FILE_NAME, 1)["settings"]
    del settings["--public-count"], settings["--declared-units"], settings["--count-epsilon"]
    resealed(folder / reuse.FILE_NAME, settings=settings)
    assert folder_of(folder, range(5), public_count=True).paddings == () and "present" not in caplog.text
    assert folder_of(folder, range(5)).paddings == () and "who is present" in caplog.text
    with pytest.raises(InputError, match="declared_units"):
        folder_of(folder, range(5), declared_units=9)


def test_removing_a_user_changes_no_other_whatever_text_they_share(tmp_path):
    shared = note(0, 60)
    others = [{"user": n, "text": text} for n in range(1, 6) for text in (shared, f"{shared} x", note(n), shared)]
    found = []
    for name, records in {"with": [{"user": "gone", "text": shared}, *others], "without": others}.items():
        prepared(records, tmp_path / name, "user", filters={"near_duplicates": True}, declared_units=8)
        found.append(sorted(units_of(tmp_path / name)))
    found[0].remove([shared])
    found[1].remove([])
    assert found[0] == found[1]


def weighted(folder, sizes, unit="user", **options):
    inputs = [users(range(1000 * place, 1000 * place + size)) for place, size in enumerate(sizes)]
    prepared(inputs, folder, unit, filters=False, weights=[1] * len(sizes), **options)
    return texts_in(folder)


def test_weights_see_the_sizes_only_through_noise_that_is_paid_for(tmp_path, monkeypatch):
    """The noise here makes the two data sets' sizes look alike, and then nothing else may tell them apart."""
    monkeypatch.setattr(padding.secrets, "token_hex", lambda length: "ab" * length)
    kept, scales = [], []
    for size in (100, 80):
        noise = iter([100 - size, 0, 0])
        monkeypatch.setattr(presence, "laplace", lambda epsilon, noise=noise: scales.append(epsilon) or next(noise))
        (tmp_path / f"{size}").mkdir()
        kept.append(weighted(tmp_path / f"{size}" / "data", [size, 400]))
    assert kept[0] - kept[1] == {note(number, 3) for number in range(80, 100)} and kept[1] < kept[0]
    assert 170 < len(kept[0]) < 230
    assert Sequences(tmp_path / "80/data").paddings[0].epsilon == pytest.approx(sum(scales[-3:])) == 0.2


@pytest.mark.parametrize("unit", ["user", "document"])
def test_weights_choose_by_secret_coins(tmp_path, monkeypatch, unit):
    monkeypatch.setattr(presence, "laplace", lambda _: 0)
    first, second = (weighted(tmp_path / name, [100, 200], unit, declared_units=300) for name in "ab")
    assert first != second and Sequences(tmp_path / "a").paddings[0].epsilon == 0.1


def test_a_resumed_job_keeps_its_noise_and_its_coins(tmp_path, monkeypatch):
    inputs = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    for path, numbers in zip(inputs, [range(70), range(100, 300)], strict=True):
        path.write_text("".join(json.dumps(record) + "\n" for record in users(numbers)))
    drawn, laplace = [], presence.laplace
    monkeypatch.setattr(presence, "laplace", lambda epsilon: drawn.append(epsilon) or laplace(epsilon))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(group, "group_all", lambda *_: 1 / 0)
        prepared(inputs, tmp_path / "data", "user", weights=[1, 1], declared_units=300)
    prepared(inputs, tmp_path / "data", "user", weights=[1, 1], declared_units=300)
    assert drawn == [0.05, 0.05]


def test_each_part_of_a_split_is_padded_and_weighs_only_its_own_users(tmp_path, monkeypatch):
    seen, noisy = [], padding.noisy_sizes
    monkeypatch.setattr(padding, "noisy_sizes", lambda *given: seen.append(given[-1]) or noisy(*given))
    weighted(tmp_path / "train", [60, 90], validation=0.4, validation_out=tmp_path / "aside")
    train, aside = Sequences(tmp_path / "train"), Sequences(tmp_path / "aside")
    assert np.sum(seen, axis=0).tolist() == [60, 90]
    assert train.paddings[0].id != aside.paddings[0].id and min(train.units, aside.units) > 90


def test_a_mix_pays_for_every_private_source_or_claims_nothing(tmp_path, caplog):
    north, south = (folder_of(tmp_path / f"{n}", range(n, n + 6)) for n in (0, 100))
    exact = folder_of(tmp_path / "exact", range(200, 206), public_count=True)
    public = folder_of(tmp_path / "public", range(300, 306), public=True)
    mixed = mix([north.folder, south.folder, public.folder], tmp_path / "mix", disjoint_users=True)
    assert Sequences(tmp_path / "mix").paddings == north.paddings + south.paddings
    assert mixed.padded and mixed.units == north.units + south.units + 6
    assert not mix([tmp_path / "mix", exact.folder], tmp_path / "weaker", disjoint_users=True).padded
    assert Sequences(tmp_path / "weaker").paddings == () and "does not hide who is present" in caplog.text


def test_a_mix_thins_by_the_padded_number_and_takes_any_places_equally_often(tmp_path):
    large = folder_of(tmp_path / "large", range(4), declared_units=6)
    few = folder_of(tmp_path / "few", range(10, 11), declared_units=3)
    options = {"weights": [1, 1], "weigh": "units", "disjoint_users": True}
    mixed, again = (mix([large.folder, few.folder], tmp_path / "mix", **options) for _ in range(2))
    assert [source.units for source in mixed.sources] == [3, 3] and mixed == again
    texts = [text for unit in units_of(tmp_path / "mix") for text in unit]
    assert len(set(texts)) == len(texts) == mixed.sequences

    source, counts = large.sources[0], {}
    for key in range(400):
        source.manifest["group_key"] = f"{key:064x}"
        taken = tuple(thinning.thinned(source, 3)["units"].tolist())
        counts[taken] = counts.get(taken, 0) + 1
    assert len(counts) == 20 and stats.chisquare(list(counts.values())).pvalue > 1e-3


def test_a_mix_of_a_thinned_mix_takes_only_what_that_took(tmp_path):
    data = folder_of(tmp_path / "data", range(60), declared_units=80)
    first, second = (folder_of(tmp_path / f"{n}", range(n, n + 40), public=True).folder for n in (100, 200))
    mix([data.folder, first], tmp_path / "half", weights=[1, 1], weigh="units")
    quarter = mix([tmp_path / "half", second], tmp_path / "quarter", weights=[1, 1], weigh="units")
    assert quarter.units == 80 and texts_in(tmp_path / "quarter") - texts_in(second) < texts_in(tmp_path / "half")
    with pytest.raises(InputError, match="hides how many users"):
        mix([data.folder, first], tmp_path / "by-tokens", weights=[1, 1], weigh="tokens")


def test_a_mix_of_the_last_version_is_made_again_without_a_change(tmp_path):
    folders = [folder_of(tmp_path / f"{n}", range(n, n + 6), "document").folder for n in (0, 100)]
    mix(folders, tmp_path / "mix")
    resealed(tmp_path / "mix" / MANIFEST, version=5)
    before = snapshot(tmp_path / "mix")
    mix(folders, tmp_path / "mix")
    assert snapshot(tmp_path / "mix") == before


def test_a_host_whose_range_is_all_blank_reads_its_copies_and_no_size_is_shown(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(write, "_RECORDS_PER_SHARD", 4)
    data = folder_of(tmp_path / "data", range(10), declared_units=100)
    last_host = exchange.Layout([frozenset([0]), frozenset([1])], np.array([1]), 100, 1)
    monkeypatch.setattr(exchange, "layout_of", lambda *_, **__: last_host)
    caplog.set_level(logging.INFO, "vaultgemma")
    caplog.clear()
    with cache.cached(str(tmp_path / "cache"), data, [], small.mesh(1), threading.Event(), lambda: False):
        shutil.rmtree(tmp_path / "data")
        assert not any(data.spans(np.arange(50, 100))) and data.read(data.decoys("sequences", 3)).tokens.any()
    shown = caplog.text + " ".join(cache.outlook("memory", data, 1))
    assert "Keeping" in shown and "B " not in shown.replace(str(tmp_path), "")


def test_an_accounts_total_hides_presence_only_while_every_entry_does(tmp_path):
    def total_after(data):
        plan = dataclasses.replace(
            small.mechanism(size=data.units, batch=2, noise=9.0, steps=1), paddings=data.paddings
        )
        Accounts(data).enter([Item(kind="run", name=str(data.folder), mechanism=plan, taken_by=data.id)])
        return Accounts(data).totals()[0]

    assert total_after(folder_of(tmp_path / "padded", range(5))).presence_protected
    both = total_after(folder_of(tmp_path / "exact", range(5), public_count=True))
    assert both.entries == 2 and not both.presence_protected and "does not hide who" in both.notes[-1]


def test_an_audits_copy_keeps_the_blanks_and_their_cost(tmp_path):
    data = folder_of(tmp_path / "data", range(5))
    writing.write(tmp_path / "copy", writing.Shape(data.tokenizer, 32, "user"), [np.array([9, 1])], data)
    copy = Sequences(tmp_path / "copy")
    assert (copy.units, copy.paddings) == (data.units + 1, data.paddings)
