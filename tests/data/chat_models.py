"""Chat models' tokenizers and templates, written here with the habits of the well-known ones."""

import functools
import itertools
import json

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.huggingface import tokenizing
from vaultgemma.huggingface.source import Source

LINES = ["One chai latte please, with 2 shots.", "Is the order correct?\n\nYes, thanks!", "user assistant system model"]

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Only the last answer keeps its thoughts, so a shorter conversation is no prefix of a longer one.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% set parts = m.content.split('</think>') %}"
    "{% set thought = parts[0].split('<think>')[-1] if parts[1:] else m.reasoning_content | default('') %}"
    "{% if m.role == 'assistant' and loop.last %}<think>\n{{ thought.strip('\n') }}\n</think>\n\n"
    "{% endif %}{{ parts[-1].lstrip('\n') }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# No header precedes an answer, and the system's message moves into the last question.
INST = (
    "{{ bos_token }}{% set ns = namespace(system='') %}{% for m in messages %}"
    "{% if m.role == 'system' %}{% set ns.system = m.content + '\n\n' %}{% continue %}{% endif %}"
    "{% if m.role == 'user' %}[INST] {{ ns.system if loop.revindex <= 2 }}{{ m.content }}[/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
# It trims, refuses a system turn, and ends a turn with a token that the model's settings do not list.
TURNS = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('No system turn here') }}{% endif %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
TAGGED = (
    "Today is {{ strftime_now('%d %b %Y') }}.\n{% for m in messages %}\n<|im_start|>{{ m.role }}\n"
    "  {% if m.role == 'assistant' %}\n  {% generation %}\n{{ m.content }}<|im_end|>\n  {% endgeneration %}\n"
    "  {% else %}\n{{ m.content }}<|im_end|>\n  {% endif %}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A dated system turn always comes first, and every message is trimmed.
HEADERS = (
    "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
    "{% macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>\n\n{% endmacro %}"
    "{{ header('system') }}Date: {{ strftime_now('%Y') }}\n\n{{ messages[0].content | trim if has_system }}<|eot_id|>"
    "{% for m in messages[has_system | int :] %}{{ header(m.role) + m.content | trim }}<|eot_id|>{% endfor %}"
    "{{ header('assistant') if add_generation_prompt }}"
)
_HEADER = ["<bos>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
_IM = ["<|im_start|>", "<|im_end|>"]
# The template, the special tokens, the one that ends a text, and whether a space is put before a text.
KINDS = {
    "chatml": (CHATML, ["<|endoftext|>", *_IM], "<|im_end|>", False),
    "only_im_end": (CHATML, _IM, "<|im_end|>", False),
    "thinking": (THINKING, ["<|endoftext|>", *_IM], "<|im_end|>", False),
    "inst": (INST, ["<s>", "</s>", "[INST]", "[/INST]"], "</s>", True),
    "turns": (TURNS, ["<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>"], "<eos>", False),
    "headers": (HEADERS, _HEADER, "<|eot_id|>", False),
    "tagged": (TAGGED, ["<|endoftext|>", *_IM], "<|im_end|>", False),
}


@functools.cache
def _tokenizer_json(kind):
    _, special, _, has_prefix = KINDS[kind]
    made = Tokenizer(models.BPE())
    if has_prefix:
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        made.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), [*map(chr, range(33, 127)), "\n"]
    else:
        made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        made.normalizer, alphabet = normalizers.NFKC(), pre_tokenizers.ByteLevel.alphabet()
    size = len(alphabet) + 40
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator(LINES, trainer)
    made.add_tokens([AddedToken(name, normalized=not has_prefix) for name in ("<think>", "</think>", "<b>", "\t\t")])
    return made.to_str()


def write(folder, kind="chatml", **settings):
    """The tokenizer's files, as `save_pretrained` leaves them."""
    template, special, eos, _ = KINDS[kind]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(_tokenizer_json(kind))
    bos = next((name for name in special if name in ("<s>", "<bos>")), None)
    own = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, "eos_token": eos, "bos_token": bos}
    (folder / "tokenizer_config.json").write_text(json.dumps(own | settings))
    return folder


def load(folder, kind="chatml", **settings):
    return tokenizing.read(Source(write(folder, kind, **settings)))[0]


def prepared(records, out, tokenizer, **options):
    """From a file, or from a list of records."""
    options = {"sequence_length": 128, "chat": True, "filters": False, "workers": 1, "unit": "document"} | options
    return prepare(records, out, tokenizer=tokenizer, **options)


def scored(tokenizer, ids, mask):
    """The text of each stretch of scored tokens."""
    groups = itertools.groupby(zip(ids.tolist(), mask, strict=True), lambda pair: pair[1])
    return [spelled(tokenizer, [token for token, _ in group]) for is_scored, group in groups if is_scored]


def units_of(folder, **options):
    """For each unit, each sequence's whole text and its scored stretches."""
    data = Sequences(folder, **options)

    def sequence(index):
        row = data.read(np.array(index))
        return spelled(data.tokenizer, row.tokens[~row.is_padding]), scored(data.tokenizer, row.tokens, row.loss_mask)

    return [list(map(sequence, span)) for span in data.spans(np.arange(data.units))]


def spelled(tokenizer, ids):
    """With the markers."""
    return Tokenizer.from_str(json.dumps(tokenizer.description())).decode(list(ids), skip_special_tokens=False)


def turns(*texts, system=None):
    """A conversation, in which the user speaks first."""
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return messages if system is None else [{"role": "system", "content": system}, *messages]
