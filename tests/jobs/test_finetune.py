"""One command from conversations to a model and its adapter: its choices, its resumes and its refusals."""

import dataclasses
import json
import logging
import os
import shutil
import sys

import pytest
from typer.testing import CliRunner

from tests.data import chat_models
from tests.huggingface import chatting, folders
from vaultgemma import config as configs
from vaultgemma import runs
from vaultgemma.cli.main import app
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.jobs import finetune as job
from vaultgemma.jobs import finetune_plan

_SMALL = dataclasses.replace(chatting.PLAIN, layers=1, sequence_length=64)
_QUICK = {"privacy.steps": 4, "privacy.batch_size": 8}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chatting.publish(tmp_path_factory.mktemp("base") / "model", config=_SMALL)


def chats(path, count=40, answer="Is the order correct?"):
    records = ({"who": n // 2, "messages": chat_models.turns(f"{n} latte please", answer)} for n in range(count))
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def command(*arguments):
    return json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False).stdout)


def chosen(units, cores=1, **overrides):
    return finetune_plan.choose(units, cores, overrides)


def test_the_choices_follow_the_declared_number_and_not_the_text(base, tmp_path, monkeypatch, caplog):
    def train(config, stop):
        raise InterruptedError(config.privacy, config.optimizer)

    def choices(name, count, answer):
        inputs = chats(tmp_path / f"{name}.jsonl", count, answer)
        with pytest.raises(InterruptedError) as stopped:
            job.finetune(base, inputs, tmp_path / name, epsilon=4, user_field="who", declared_units=300, workers=1)
        return stopped.value.args

    monkeypatch.setattr(job.loop, "train", train)
    monkeypatch.setattr(finetune_plan, "cores", lambda: 1)
    few, many = choices("few", 10, "Yes"), choices("many", 60, "Is the order correct? Yes, thanks!")
    assert few == many == (chosen(300).privacy, chosen(300).optimizer)
    full = chosen(300, cores=2).privacy
    assert f"add privacy.batch_size={full.batch_size} privacy.steps={full.steps}." in caplog.text


@pytest.mark.parametrize("cores", [1, 8, None])
def test_more_units_get_no_smaller_a_plan_and_any_number_gets_one(cores):
    counts = [1, 3, 50, 4000, 10**6, 10**9]
    plans = [chosen(units, cores).privacy for units in counts]
    assert all(1 <= plan.batch_size <= units for plan, units in zip(plans, counts, strict=True))
    seen = [plan.batch_size * plan.steps for plan in plans]
    assert seen == sorted(seen) and seen[-1] == seen[-2] > seen[2]


def test_what_is_asked_for_is_kept_and_the_rest_adapts():
    usual, larger = chosen(4000), chosen(4000, privacy={"batch_size": 16})
    assert larger.privacy.batch_size == 16 and larger.privacy.steps > usual.privacy.steps
    assert larger.optimizer.learning_rate < usual.optimizer.learning_rate
    assert chosen(4000, optimizer={"learning_rate": 0.123}).optimizer.learning_rate == 0.123
    with pytest.raises(InputError, match=r"Set optimizer\.learning_rate"):
        chosen(4000, model={"lora_rank": 0})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "epsilon.* is not given"),
        (["--epsilon", "nan"], "epsilon.* is nan"),
        (["--epsilon", "4", "privacy.enabled=false"], "NOT private"),
        (["--epsilon", "4", "debug.raw_metrics=true"], "NOT be private"),
        (["--epsilon", "4", "privacy.epsilon=8"], "takes privacy.epsilon from"),
        (["--epsilon", "4", "run.dir=elsewhere"], "takes run.dir from"),
        (["--epsilon", "4", "privacy.step=8"], "Did you mean privacy.steps"),
        (["--epsilon", "4", "--epsilon", "8"], "more than once"),
    ],
)
def test_a_wrong_request_is_refused_before_anything_is_written(base, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        command("finetune", base, chats(tmp_path / "chats.jsonl"), "--out", tmp_path / "out", *arguments)
    assert not (tmp_path / "out").exists()


def test_a_folder_that_is_not_its_own_is_left_alone(base, tmp_path):
    inputs = chats(tmp_path / "chats.jsonl")
    with pytest.raises(InputError, match="holds files that finetune did not write"):
        job.finetune(base, inputs, tmp_path, epsilon=4)
    with pytest.raises(InputError, match="lies in the input"):
        job.finetune(base, tmp_path, tmp_path / "out", epsilon=4)
    shutil.copytree(base, tmp_path / "out/model")
    with pytest.raises(InputError, match="is not from a run"):
        job.finetune(base, inputs, tmp_path / "out", epsilon=4)


def test_a_model_without_a_template_and_flags_for_prepared_data_are_refused(base, tmp_path):
    inputs, plain = (
        chats(tmp_path / "chats.jsonl"),
        chatting.publish(tmp_path / "plain", config=_SMALL, chat_template=None),
    )
    with pytest.raises(InputError, match="has no chat template"):
        job.finetune(plain, inputs, tmp_path / "out", epsilon=4)
    prepare(inputs, tmp_path / "data", tokenizer=base, chat=True, unit="document", sequence_length=64, workers=1)
    with pytest.raises(InputError, match="prepared already"):
        job.finetune(base, tmp_path / "data", tmp_path / "out", epsilon=4, user_field="who")


@pytest.mark.parametrize(
    "others", [[{"id": 1}, {"id": 1}], [{"id": 1, "who": 1}, {"id": 2, "who": 2}], [{"id": 1}, {"id": 2}]]
)
def test_a_field_that_may_name_a_person_is_not_passed_over(base, tmp_path, monkeypatch, others):
    records = (json.dumps(other | {"messages": chat_models.turns("Tea?", "Yes")}) for other in others)
    (inputs := tmp_path / "chats.jsonl").write_text("\n".join(records))
    monkeypatch.setattr(job.loop, "train", lambda config, stop: sys.exit(Sequences(config.data.train).unit))
    is_plain = others == [{"id": 1}, {"id": 2}]
    with pytest.raises(SystemExit if is_plain else InputError, match="^document$" if is_plain else "other fields"):
        job.finetune(base, inputs, tmp_path / "out", epsilon=4, workers=1)


def test_jobs_beside_each_other_share_the_account_of_their_text(base, tmp_path):
    inputs, flags = chats(tmp_path / "chats.jsonl"), {"workers": 1, "sequence_length": 64}
    prepare(inputs, tmp_path / "first/private_data", tokenizer=base, chat=True, unit="document", budget=1, **flags)
    with pytest.raises(InputError, match="cap"):
        job.dry_run(base, inputs, tmp_path / "second", {"privacy.enabled": False}, unit="document", **flags)


def test_a_folder_that_is_named_as_a_job_s_shares_the_account_of_its_neighbours(base, tmp_path):
    inputs = chats(tmp_path / "chats.jsonl")
    flags = {"tokenizer": base, "chat": True, "unit": "document", "workers": 1, "sequence_length": 64}
    prepare(inputs, tmp_path / "data/first", budget=1, **flags)
    prepare(inputs, tmp_path / "data/private_data", **flags)
    assert command("report", tmp_path / "data/private_data")["budget"] == 1


def test_the_times_of_the_exports_do_not_show_how_long_the_steps_took(base, tmp_path, monkeypatch):
    def train(config, stop):
        (out / "run").mkdir()
        os.utime(out / "run", (1000, 1000))  # As a run leaves it: dated back to when its start began.
        monkeypatch.setattr(job.runs, "read_model", lambda _: tuned)
        names = [field.name for field in dataclasses.fields(job.loop.Result)]
        return job.loop.Result(**dict.fromkeys(names) | {"finished": True})

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(job.loop, "train", train)
    tuned, out = chatting.tuned(base), tmp_path / "out"
    job.finetune(base, chats(tmp_path / "chats.jsonl"), out, epsilon=4, unit="document", workers=1)
    paths = [out, out / "model", out / "adapter", *out.glob("model/**/*"), *out.glob("adapter/**/*")]
    assert len(paths) > 10 and {path.stat().st_mtime for path in paths} == {1000}


@pytest.mark.slow
def test_a_job_is_planned_stopped_resumed_and_exported(base, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    inputs, out = chats(tmp_path / "chats.jsonl"), tmp_path / "out"
    given = ["finetune", base, inputs, "--out", out, "--user-field", "who", "--declared-units", 30, "--epsilon", 4]
    with caplog.at_level(logging.INFO, "vaultgemma"):
        plan = command(*given, *configs.described(_QUICK), "--dry-run")
    assert "4 steps of 8 users" in caplog.text and "Expected time" in caplog.text and plan["expected_seconds"] > 0
    assert [path.name for path in out.iterdir()] == ["private_data"] and not command("report", plan["data"])["runs"]

    stopped = command(*given, *configs.described(_QUICK), "train.stop_after=2")
    assert (stopped["step"], stopped["model"], stopped["adapter"]) == (2, None, None) and not (out / "model").exists()

    other = chatting.publish(tmp_path / "other", dtype="float32", config=_SMALL)
    for arguments, message in [
        ([*given[:-1], 8], "began with .*epsilon.*4"),
        ([*given, "optimizer.learning_rate=0.5"], r"began with optimizer\.learning_rate="),
        ([*given, "optimizer.learning_rate=0.5", "train.resume_from=3"], "resume_from|step 3"),
        ([*given, "--seq-len", 48], "not prepared with the same"),
        (["finetune", other, *given[2:]], "began from"),
        ([*given[:2], chats(tmp_path / "more.jsonl", 41), *given[3:]], "from other records"),
    ]:
        with pytest.raises(InputError, match=message):
            command(*arguments)

    monkeypatch.setattr(finetune_plan, "_RATE", 1.0)
    monkeypatch.setattr(job, "_SEQUENCE_LENGTH", 32)
    done = command(*given)
    assert (done["step"], done["finished"], done["learning_rate"]) == (4, True, plan["learning_rate"])
    assert done["epsilon"] == plan["planned_epsilon"] <= 4 and len(command("report", done["data"])["runs"]) == 1
    for name in ("model", "adapter"):
        assert runs.read_report(done[name])["epsilon"] == done["epsilon"]
    assert not folders.same_weights(runs.read_model(done["model"]).weights, runs.read_model(base).weights)

    shutil.rmtree(done["adapter"])  # As a kill between the two exports leaves it. The text is no longer needed.
    again = command("finetune", base, done["data"], "--out", out, "--epsilon", 4)
    assert again["weights_digest"] == done["weights_digest"] and (out / "adapter/adapter_config.json").is_file()
    manifest = json.loads((out / "private_data/manifest.json").read_text())
    shared = [path for path in out.rglob("*") if path.is_file() and "private_data" not in path.parts]
    assert not any(manifest["fingerprint"].encode() in path.read_bytes() for path in shared)
