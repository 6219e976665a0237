"""Training and scoring on conversations, against a loss that is written out here."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests import small
from tests.data import chat_models
from tests.data.chat_models import prepared, turns
from tests.huggingface import folders
from tests.running import Run
from vaultgemma import runs
from vaultgemma.data import chat, example
from vaultgemma.data.sequences import Sequences
from vaultgemma.evals.loss import evaluate_loss
from vaultgemma.huggingface.exporting import export
from vaultgemma.model import decoder

MODEL = dataclasses.replace(folders.LLAMA, layers=1, vocab_size=304, sequence_length=64)
TALKS = [turns("Tea?", "Yes, thanks!", "Milk?", "No.", system="Hi"), turns("One chai", "Yes", system="Hi")]


def written_out(config, weights, tokenizer, messages):
    """The loss of each of the assistant's tokens, given the template's ids before it and nothing else."""
    ids, is_answer, *_ = chat.of(tokenizer).encode(messages)

    @jax.jit
    def log_chances(weights, ids):
        network = decoder.assemble(config, weights)
        return jax.nn.log_softmax(network.output.logits(network(ids)[0]))

    chances = np.asarray(log_chances(weights, np.resize(ids, config.sequence_length)))
    return [-chances[place - 1, ids[place]] for place in np.flatnonzero(is_answer)]


@pytest.mark.parametrize("masks", [pytest.param(False, marks=pytest.mark.slow), True])
def test_an_answer_is_predicted_from_all_the_turns_before_it(tmp_path, masks):
    tokenizer, config = chat_models.load(tmp_path / "model"), dataclasses.replace(MODEL, document_masking=masks)
    prepared([{"messages": TALKS[0]}], tmp_path / "data", tokenizer, sequence_length=64)
    row, weights = Sequences(tmp_path / "data").read(np.arange(1)), small.weights(MODEL)
    losses = np.asarray(jax.jit(functools.partial(decoder.token_losses, config))(weights, row))
    np.testing.assert_allclose(losses[losses != 0], written_out(MODEL, weights, tokenizer, TALKS[0]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ghost", "vmap"])
def test_a_conversation_is_clipped_like_any_unit(method):
    rows = small.rows(4)
    for row in rows[:3]:
        ids = row[row >= 0]
        row[: len(ids)] = example.stored_conversation(ids, np.arange(len(ids)) % 4 >= 2)
    compute = functools.partial(small.clipped_sum, small.MODEL, method, small.mesh(1), 0.1)
    found = jax.jit(compute)(small.weights(), small.batch(rows, 2))
    assert small.distance(found, small.one_at_a_time(rows, 0.1)) < 1e-5


@pytest.mark.slow
def test_a_run_and_eval_score_the_answers_by_default_and_the_run_keeps_the_template(tmp_path):
    base, tokenizer = tmp_path / "base", chat_models.load(tmp_path / "tokenizer")
    export(folders.model(MODEL, tokenizer=tokenizer), base)
    chat_models.write(folders.disown(base))
    records = [{"user": user % 40, "messages": turns(f"Cup {user}", "Yes", system="Hi")} for user in range(90)]
    users = {"unit": "user", "user_field": "user", "public_count": True}
    prepared(records, tmp_path / "train", base, sequence_length=64, **users)
    prepared([{"messages": talk} for talk in TALKS], tmp_path / "heldout", base, sequence_length=64, public=True)

    run = Run(tmp_path, tmp_path / "run")
    result = run.train(f"train.init_from={base}", "privacy.max_batch_size=24", "privacy.batch_size=4")
    model = runs.load_model(run.path)
    losses = [loss for talk in TALKS for loss in written_out(model.config, model.weights, tokenizer, talk)]
    found = evaluate_loss(model, tmp_path / "heldout")
    assert found.tokens == len(losses)
    assert (found.loss, result.heldout_loss) == pytest.approx((np.mean(losses),) * 2, rel=1e-5)
    assert (model.tokenizer.eos_id, model.tokenizer.profile.template) == (tokenizer.eos_id, chat_models.CHATML)
