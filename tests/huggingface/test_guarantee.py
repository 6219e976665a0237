import dataclasses
import json

import pytest
import yaml

from tests.huggingface.folders import (
    ABSENT,
    PRIVATE,
    QUERY,
    RUN,
    STORED,
    disown,
    edit_json,
    edit_tensors,
    model,
    tensors,
)
from vaultgemma import runs
from vaultgemma.errors import InputError
from vaultgemma.huggingface import guarantee
from vaultgemma.huggingface.exporting import export
from vaultgemma.privacy import report
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.storage import digests, files


def card(folder):
    _, header, body = (folder / "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(header), body


def test_the_card_carries_the_report(exported):
    folder, expected = exported(), report.of_lineage(PRIVATE).as_dict()
    header, body = card(folder)
    assert expected["private"] and runs.read_report(folder) == expected
    assert all(line in body for line in report.in_words(expected).splitlines())
    assert "NOT PRIVATE" not in body
    assert "differential-privacy" in header["tags"] and header["base_model"] == "owner/base"


def test_the_card_of_a_run_that_broke_a_rule_is_loud(tmp_path):
    lineage = Lineage(runs=(dataclasses.replace(RUN, not_private=("The seed is known.",)),))
    assert not export(model(lineage=lineage), tmp_path / "out")["private"]
    header, body = card(tmp_path / "out")
    assert "NOT PRIVATE" in body[:100] and "The seed is known." in body and "tags" not in header
    assert runs.read_report(tmp_path / "out")["not_private_because"] == ["The seed is known."]


def test_anybodys_model_has_no_guarantee_and_no_path(exported, tmp_path):
    foreign = runs.read_model(folder := disown(exported()))
    assert foreign.lineage == Lineage(foreign=("gemma",))
    export(foreign, tmp_path / "out")
    assert "NO GUARANTEE" in card(tmp_path / "out")[1]
    for content in (runs.read_report(folder), runs.read_report(tmp_path / "out")):
        assert (content["private"], content["epsilon"]) == (False, None)
        assert "NO GUARANTEE" in report.in_words(content) and "NOT PRIVATE" in report.in_words(content)


def test_weights_that_changed_keep_their_runs_and_lose_their_guarantee(exported, tmp_path):
    changed = tensors(folder := exported())[QUERY]
    changed[3, 3] *= 1 + 2**-20
    edit_tensors(folder, {QUERY: changed})
    tuned = runs.read_model(folder)
    assert tuned.lineage.runs == PRIVATE.runs and len(tuned.lineage.foreign) == 2
    export(tuned, again := tmp_path / "again")
    assert "NOT PRIVATE" in card(again)[1]
    for content in (runs.read_report(folder), runs.read_report(again)):
        assert (content["private"], content["epsilon"]) == (False, None)
        assert "changed after their export" in report.in_words(content)

    later = dataclasses.replace(RUN, run_id="c" * 32, earlier_data="disjoint")
    content = guarantee.of_lineage(dataclasses.replace(tuned.lineage, runs=(RUN, later))).as_dict()
    assert content["private"] and "gemma (changed after run" in content["starting_weights"][0]


def test_rounding_to_bfloat16_is_no_change(exported):
    folder = exported()
    edit_tensors(folder, {name: tensor.astype("bfloat16") for name, tensor in tensors(folder).items()})
    assert runs.read_model(folder).lineage == PRIVATE


def test_an_export_of_format_1_is_still_known_as_unchanged():
    stored = runs.read_model(STORED.with_name("export_1"))
    assert (stored.lineage, stored.tokenizer.identity) == (PRIVATE, "bytes")


def test_an_export_of_format_2_keeps_its_bands_and_holds_the_averaged_weights():
    export, run = STORED.with_name("export_2"), STORED.with_name("version_4") / "banded"
    assert runs.read_report(export)["mechanism"]["bands"] == 2
    assert runs.read_report(export)["epsilon"] == runs.read_report(run)["epsilon"]
    assert digests.sha256(runs.load_model(export).weights) == digests.sha256(runs.load_model(run).weights)


def test_the_report_does_not_trust_privacy_json(exported):
    edit_json((folder := exported()) / "privacy.json", {"epsilon": 1e-9})
    assert runs.read_report(folder) == report.of_lineage(PRIVATE).as_dict()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda entry: entry | {"lineage": {"foreign": [], "runs": []}}, "does not match its digest"),
        (lambda entry: None, "not the record that was written"),
        (lambda entry: ABSENT, "is missing, though privacy.json"),
        (lambda entry: files.seal({"version": 1, "lineage": {"runs": [{}]}}), "no valid lineage"),
        (lambda entry: files.seal({"version": 99}), "format version 99.*Upgrade"),
    ],
)
def test_a_damaged_lineage_is_refused(exported, spoil, words):
    path = exported() / "config.json"
    edit_json(path, {"vaultgemma": spoil(json.loads(path.read_text())["vaultgemma"])})
    for read in (runs.read_model, runs.read_report):
        with pytest.raises(InputError, match=words):
            read(path.parent)
