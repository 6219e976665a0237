import sys

import pytest

from vaultgemma.data.filters.chain import Filters
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.errors import InputError


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r"vaultgemma\[ner\]"):
        Filters(FilterConfig(names=True))


def save_model(folder, label):
    """A BERT with no layers, whose weights give `label` to "ann" and "lee" alone."""
    import torch
    import transformers

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ann", "lee"]
    config = transformers.BertConfig(
        vocab_size=7, hidden_size=2, num_hidden_layers=0, num_attention_heads=1, id2label={0: "O", 1: label}
    )
    model = transformers.BertForTokenClassification(config)
    with torch.no_grad():
        model.bert.embeddings.word_embeddings.weight.copy_(torch.tensor([[9, 0]] * 5 + [[0, 9]] * 2))
        model.classifier.weight.copy_(torch.eye(2))
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)}).save_pretrained(folder)
    return str(folder)


@pytest.mark.extras
def test_names_are_replaced_all_through_a_long_text(tmp_path):
    filters = Filters(FilterConfig(names=True, names_model=save_model(tmp_path, "I-PER"), repetition=False))
    verdict = filters.apply("\ud800 " + "We saw Ann Lee at 9. " * 500)
    assert verdict.text == "\ud800 " + "We saw [NAME] at 9. " * 500
    assert verdict.redactions == {"name": 500}


@pytest.mark.extras
def test_a_model_that_cannot_find_people_is_refused(tmp_path):
    with pytest.raises(InputError, match="no label for people"):
        Filters(FilterConfig(names=True, names_model=save_model(tmp_path / "places", "I-LOC")))
    with pytest.raises(InputError, match="cannot load"):
        Filters(FilterConfig(names=True, names_model=str(tmp_path)))
