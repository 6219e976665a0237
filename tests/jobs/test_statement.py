"""The page says what the report says, names what a reader needs, and holds nothing that is as private as the text."""

import dataclasses
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests import small
from tests.huggingface.folders import PRIVATE, QUERY, RUN, disown, edit_tensors, model, tensors
from tests.running import prepare_text
from vaultgemma import runs
from vaultgemma.checkpoints import about as abouts
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data.accounts import Accounts
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.evals.auditing import results
from vaultgemma.huggingface.exporting import export
from vaultgemma.jobs import statement
from vaultgemma.privacy import accounting, federation, page
from vaultgemma.privacy import statement as words
from vaultgemma.privacy.about import UNRECORDED, About, Named, Public, software
from vaultgemma.privacy.account import Item
from vaultgemma.privacy.ledger import Ledger, Plan, Start, other_silos_of
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.privacy.options.selection import Search
from vaultgemma.privacy.report import AccountTotal
from vaultgemma.storage import digests
from vaultgemma.train.validation import name_in_accounts

STORED = Path(__file__).parent.parent / "stored"
HOSTILE = '</title></style><script>x</script><img src=x>{{ 7 * 7 }}"&amp;\u202e\x1b'
AUDIT = {
    "epsilon_lower_bound": 0.6,
    "epsilon": 1.0,
    "largest_possible_bound": 3.0,
    "confidence": 0.95,
    "kind": "gradient",
    "finished": True,
    "from_private_data": False,
    "audit_dir": "/home/zelda/audit",
    "canaries": 7351,
    "mechanism": dataclasses.asdict(RUN.mechanism),
    "software": [software()],
}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self._parts = path.read_text(encoding="utf-8"), [], []
        self.feed(self.source)
        self.text = " ".join("".join(self._parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if "body" in dict(self.tags):
            self._parts.append(data)


@pytest.fixture
def page_of(tmp_path):
    def page_of(model, **options):
        statement.write(model, tmp_path / "page.html", **options)
        return Page(tmp_path / "page.html")

    return page_of


@pytest.fixture
def exported(tmp_path):
    def exported(name="export", **fields):
        export(model(**{"lineage": PRIVATE} | fields), tmp_path / name)
        return tmp_path / name

    return exported


def total(**fields):
    usual = {"data_id": RUN.data_id, "unit": "sequence", "entries": 4, "delta": 1e-5, "budget": 5.0, "notes": []}
    return AccountTotal(**usual | {"epsilon": 4.07, "planned_epsilon": 4.4321} | fields)


def test_a_run_and_its_export_have_a_page_with_nothing_private(run, ask, page_of, tmp_path):
    result = run.train("train.stop_after=4")
    assert ask("report", run.path, "--html", "new/page.html") == ask("report", run.path)
    found, report = Page(tmp_path / "new/page.html"), run.report()
    (account,) = report["accounts"]
    for expected in (
        "model run, trained on the data set train.",
        f"This model {words.claim(report['planned_epsilon'], report['delta'])}",
        f"total {words.claim(account['planned_epsilon'], account['delta'])}",
        "Each passage of text, and not each person",
        "It does not protect whether a passage is in the data",
        "tested on: heldout.",
        f"digest {result.weights_digest}",
        f"Trained with{software()} Page",
        "4 of 6 planned steps. These are the weights of step 4.",
        "No audit is attached",
        "SignatureDate",
    ):
        assert expected in found.text
    assert words.format_epsilon(report["epsilon"]) not in found.text
    data = Sequences(run.corpus / "train")
    for private in (data.fingerprint[:12], data.group_key.hex()[:12], str(run.corpus), str(tmp_path), "16,000"):
        assert private not in found.source

    earlier = page_of(f"{run.path}@2").text
    assert digests.sha256(runs.read_model(f"{run.path}@2").weights) in earlier and "weights of step 2." in earlier
    export(runs.read_model(run.path), tmp_path / "out")
    of_export = page_of(tmp_path / "out").text
    assert result.weights_digest in of_export and f"Trained with{software()} Page" in of_export
    assert "when the model was exported" in of_export and "the model was tested on." in of_export


def test_every_start_adds_to_what_a_run_records(tmp_path, page_of):
    records = [{"mrn": f"ZELDA{number}", "text": "Seen today."} for number in range(37)]
    options = {"sequence_length": 8, "tokenizer": "bytes", "filters": False, "workers": 1}
    prepare(records, tmp_path / "clinic", unit="user", user_field="mrn", **options)
    data, folder = Sequences(tmp_path / "clinic"), RunFolder(tmp_path / "run")
    plan = dataclasses.replace(RUN.mechanism, unit="user", paddings=data.paddings)
    start = Start(
        source="/home/zelda/first",
        weights_digest="d" * 64,
        model={},
        stop_ids=[],
        lineage=PRIVATE,
        earlier_data="public",
    )
    ledger = Ledger.create(folder.ledger, Plan(mechanism=plan, data_id=data.id, settings={}, start=start))
    abouts.note(folder, ledger, {"train": {"loss": "ours:loss"}, "data": {"heldout": "/home/zelda/leaflets/"}}, data)
    ledger.spend(2)
    abouts.note(folder, ledger, {"data": {"heldout_sets": ["a=/home/zelda/web"]}}, data)
    found = page_of(folder.path)
    for expected in (
        "the data set clinic",
        "the same id in the column mrn.",
        "tested on: leaflets, web.",
        "The data of 1 earlier run behind",
        "(the loss ours:loss)",
        "first, which descend from owner/base",
        "d" * 64,
        "No weights are stored",
    ):
        assert expected in found.text
    assert ("It also protects whether a" in found.text) == bool(data.paddings)
    assert "zelda" not in found.source.lower() and not re.search(r"\b37\b", found.text)
    with pytest.raises(InputError, match="prepared with 'mrn'"):
        page_of(folder.path, user_field="name")

    (folder.path / "about.json").write_text("{")
    abouts.note(folder, ledger, {}, data)
    assert abouts.read(folder, ledger).software == (UNRECORDED, software())


def test_validation_data_has_a_total_only_from_an_account_that_holds_the_runs_scores(tmp_path, page_of):
    prepare_text("Set aside for testing.", tmp_path / "aside")
    data, folder = Sequences(tmp_path / "aside"), RunFolder(tmp_path / "run")
    ledger = Ledger.create(folder.ledger, Plan(mechanism=RUN.mechanism, data_id=RUN.data_id, settings={}))
    abouts.note(folder, ledger, {}, data, data)
    folder.config.write_text(json.dumps({"data": {"validation": str(data.folder)}}))
    assert re.search(r"Private validation data aside, id .* its own account\.", page_of(folder.path).text)
    Accounts(data).enter([Item(kind="score", name=name_in_accounts(folder), mechanism=RUN.mechanism, taken_by="a")])
    assert f"whose total is {words.claim(accounting.epsilon(RUN.mechanism), 1e-5)}." in page_of(folder.path).text


def test_an_export_keeps_no_name_of_the_owners_folders(exported, page_of):
    named = About(data=(Named(RUN.data_id, "hiv-clinic"),), public=(Public("heldout", "hiv-web"),), start_name="hiv-1")
    folder = exported(about=dataclasses.replace(named, validation=(Named("v", "hiv-aside"),)))
    assert not any(b"hiv-" in path.read_bytes() for path in folder.iterdir())
    assert "Ward 3 (given by whoever made this page)" in page_of(folder, data_name="Ward 3").text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("version_1/adamw", "the data set train."),
        pytest.param("version_3/lora", "With the adapters merged", marks=pytest.mark.slow),
        ("version_6/mixed", "a mix of notes, letters"),
        ("export_1", "starting weights owner/base learned"),
        ("federation_1/run", "across 2 sites"),
        ("federation_1/run/model", "across 2 sites"),
        ("federation_1/run/silos/a", "held by the site a"),
    ],
)
def test_what_was_stored_has_a_page(name, expected, tmp_path, monkeypatch, page_of):
    shutil.copytree(STORED / name.partition("/")[0], top := tmp_path / name.partition("/")[0])
    monkeypatch.chdir(top)
    found = page_of(tmp_path / name).text
    assert expected in found and UNRECORDED in found
    if (then := tmp_path / f"{name}.json").exists():
        assert json.loads(then.read_text())["weights_digest"] in found


def test_text_that_was_trained_on_first_is_listed_as_public(exported, page_of):
    run = dataclasses.replace(RUN, public_ids=("c0",), assumptions=(words.public_text("web", ["c0"]),))
    found = page_of(exported(lineage=Lineage(runs=(run,)))).text
    assert re.search("declared public.* The training text 'web' .* What lies outside", found)


def test_a_search_is_named_and_the_claim_counts_it(exported, page_of):
    search = Search(keys=("optimizer.learning_rate",), trial=RUN.mechanism, trial_ids=("1", "2"), score=RUN.mechanism)
    found = page_of(exported(lineage=Lineage(runs=(dataclasses.replace(RUN, search=search),)))).text
    trained, whole = (words.format_epsilon(accounting.composed([(RUN.mechanism, 4)] * n, 1e-5)) for n in (3, 4))
    assert f"This model ε = {whole}," in found and "also counts the 2 trial runs" in found
    assert f"2 trials chose optimizer.learning_rate. The trials and this run have ε = {trained}." in found


def test_a_tokenizer_of_private_text_is_not_called_public(exported, page_of):
    about, quoting = About(public=(Public("tokenizer"),)), (words.PRIVATE_TOKENIZER,)
    assert "(its tokenizer)" in page_of(exported(about=about)).text
    lineage = Lineage(runs=(dataclasses.replace(RUN, not_private=quoting),))
    assert "(its tokenizer)" not in page_of(exported("other", about=about, lineage=lineage)).text


def test_a_federation_gives_each_silos_claim_and_that_of_someone_in_all(exported, page_of):
    silos = [dataclasses.replace(RUN, run_id=name, silo=name, data_id=name) for name in ("north", "south")]
    lineage = federation.joined(Lineage(), silos, [("north", "south")])
    found, report = page_of(exported(lineage=lineage)).text, federation.report_of(lineage)
    assert f"at every site {report.claim}" in found and f"southsequence {report.silos[1].claim}" in found


def test_shared_noise_gives_both_figures_on_the_page_and_the_card(exported, page_of):
    silos = small.sharing_silos(3, honest=2)
    lineage = federation.joined(Lineage(), silos, [("s0", "s1", "s2")])
    folder, report = exported(lineage=lineage), federation.report_of(lineage)
    found, card = page_of(folder).text, (folder / "README.md").read_text(encoding="utf-8")
    assert f"at every site {report.claim} It trusts nobody" in found
    assert f"at every site {words.claim(report.planned_epsilon_if_honest, report.delta)}" in found
    own = f"If honest: ε = {words.format_epsilon(report.silos[0].planned_epsilon_if_honest)}"
    assert f"{report.silos[0].claim}{own}" in found and "at most 1 of the 3 sites is dishonest" in found
    assert own in card and report.silos[0].claim in card and "at most 1 of the 3 silos is dishonest" in card

    own_copy = page_of(exported("own", lineage=Lineage((other_silos_of("s0"),), (silos[0],)))).text
    assert f"This model {report.silos[0].claim}" in own_copy and "not for this site’s own copy" in own_copy
    edit_tensors(folder, {QUERY: tensors(folder)[QUERY] + 1})
    assert runs.read_report(folder)["planned_epsilon_if_honest"] is None and "onest" not in page_of(folder).text


@pytest.mark.parametrize("fault", ["seed", "baseline", "changed", "foreign"])
def test_a_model_without_a_guarantee_says_so_first_and_claims_nothing(fault, exported, page_of):
    broken = {
        "seed": {"not_private": ("A known seed.",)},
        "baseline": {"mechanism": small.mechanism(noise=0, clip=None)},
    }
    folder = exported(lineage=Lineage(runs=(dataclasses.replace(RUN, **broken.get(fault, {})),)))
    if fault == "changed":
        edit_tensors(folder, {QUERY: tensors(folder)[QUERY] + 1})
    found = page_of(disown(folder) if fault == "foreign" else folder)
    assert found.text.startswith("NOT PRIVATE") and runs.read_report(folder)["not_private_because"][0] in found.text
    assert "ε =" not in found.text and "differential privacy" not in found.text and "svg" not in dict(found.tags)


def test_the_total_stands_beside_the_runs_claim_in_the_page_and_the_card(exported, page_of):
    folder = exported(accounts=(total(),))
    found = page_of(folder)
    assert "total ε = 4.433, δ = 1e-05" in found.text and "4 runs or scores" in found.text and "ε = 5" in found.text
    assert "total of ε = 4.433" in (folder / "README.md").read_text()
    assert [attributes["class"] for tag, attributes in found.tags if tag == "polyline"] == ["total", "model"]
    assert re.search(r"<td>10</td><td><strong>\d+</strong></td>\s*<td>842</td>", found.source)  # 10 e^4.4321, and δ.
    exposed = page_of(exported("other", accounts=(total(planned_epsilon=None, notes=["One has no guarantee."]),)))
    assert "No finite total" in exposed.text and "One has no guarantee." in exposed.text


def test_users_text_stays_text_and_the_page_loads_nothing(exported, page_of, tmp_path):
    run = dataclasses.replace(RUN, run_id=HOSTILE, data_id=HOSTILE, silo=HOSTILE, assumptions=(HOSTILE,))
    run = dataclasses.replace(run, mechanism=dataclasses.replace(run.mechanism, unit="user"))
    about = About(software=(HOSTILE,), columns=(HOSTILE,), losses=(HOSTILE,), start_digest=HOSTILE)
    lineage = Lineage(foreign=("a" + HOSTILE[1:],), runs=(run,))
    folder = exported("<b>", lineage=lineage, about=about, accounts=(total(notes=[HOSTILE]),))
    (tmp_path / "audit.json").write_text(json.dumps(AUDIT | {"kind": HOSTILE}))
    found = page_of(folder, data_name=HOSTILE, audits=[tmp_path / "audit.json"])
    assert found.text.count(HOSTILE[:-2] + r"\u202e\x1b") >= 12 and "model <b>," in found.text
    assert not {"script", "img", "b", "a", "link"} & set(dict(found.tags))
    assert not re.search("[\u202e\x1b]|https?:|url\\(|@import", found.source)


def test_all_that_lies_outside_has_everyday_words():
    sentences = [each for unit in ("user", "document", "sequence") for each in words.outside_the_guarantee(unit)]
    for sentence in (*sentences, words.REPLY_TIMES):
        assert sentence.startswith(tuple(page.EVERYDAY)), "Word it for the page too, in privacy/page.py."


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "Not refuted. .* at least 0.600.* the very software that trained this model, with the same privacy"),
        ({"epsilon_lower_bound": 1.2}, "^An audit found more leakage.* Refuted. "),
        ({"largest_possible_bound": 0.9, "finished": False}, "Says nothing.* Not even a perfect.* stopped early"),
        ({"epsilon": None}, "Says nothing.* claimed no ε"),
        (
            {"software": ["other"], "mechanism": dataclasses.asdict(small.mechanism())},
            "another version.* other privacy",
        ),
        ({"software": None, "mechanism": None}, "not known whether.* settings that were not recorded"),
    ],
)
def test_an_audit_is_shown_with_what_ties_it_to_the_run(changes, expected, exported, page_of, tmp_path):
    results.keep(tmp_path / "audit", AUDIT | changes)
    found = page_of(exported(about=About(software=(software(),))), audits=[tmp_path / "audit"])
    assert re.search(expected, found.text) and not re.search("zelda|7,?351", found.text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_audits_json_may_be_saved_by_any_shell(encoding, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(AUDIT) + "\r\n", encoding=encoding)
    assert results.read(tmp_path / "a.json", [RUN.mechanism], About()).verdict == "consistent"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--html p.html --audit mixed.json", "as private as the text"),
        ("--html p.html --audit export/privacy.json", "is not an audit's result"),
        ("--html p.html --audit export/model.safetensors", "is not an audit's result"),
        ("--html p.html --audit export", "has no result"),
        ("--html p.html --audit absent", "cannot be read"),
        ("--html p.html --user-field mrn", "unit is not the user"),
        ("--html p.html --data-name=", "from 1 to 200"),
        ("--html export/privacy.json", "is not an HTML file"),
        ("--html export", "is not an HTML file"),
        ("--html export/privacy.json/p.html", "cannot be created"),
        ("--audit mixed.json", "Add --html"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(flags, expected, exported, call, tmp_path):
    before = (exported() / "privacy.json").read_bytes()
    (tmp_path / "mixed.json").write_text(json.dumps(AUDIT | {"from_private_data": True}))
    status, _, errors = call(f"report export {flags}")
    assert status == 2 and expected in errors
    assert not (tmp_path / "p.html").exists() and (tmp_path / "export/privacy.json").read_bytes() == before
