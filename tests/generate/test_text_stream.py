import itertools

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.generate.pieces import piece_tokenizer
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.data.tokenizer_json import JsonTokenizer
from vaultgemma.generate.texts import TextStream


def fallback_tokenizer():
    """A tokenizer.json like Llama 2's."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz"]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(pieces, itertools.count())), [], byte_fallback=True))
    changes, parts = tokenizers.normalizers, tokenizers.decoders
    inner.normalizer = changes.Sequence([changes.Prepend("▁"), changes.Replace(" ", "▁")])
    inner.decoder = parts.Sequence([parts.Replace("▁", " "), parts.ByteFallback(), parts.Fuse(), parts.Strip(" ", 1)])
    return JsonTokenizer(inner.to_str().encode())


def pieces_of(tokenizer, prompt, tokens, stop=()):
    text, pieces = TextStream(tokenizer, prompt, stop), []
    for token in tokens:
        if not text.is_stopped:
            pieces.append(text.add(token))
    return [*pieces, text.finish()]


@pytest.mark.parametrize("make", [ByteTokenizer, piece_tokenizer, fallback_tokenizer])
@pytest.mark.parametrize("prompt", ["the", "the 表"])
def test_pieces_are_whole_characters_and_keep_their_spaces(make, prompt):
    tokenizer, text = make(), " patient 表示 \U0001f9ea ж dose"
    begun = tokenizer.encode(prompt)
    pieces = pieces_of(tokenizer, begun, tokenizer.encode(prompt + text)[len(begun) :])
    assert "".join(pieces) == text and {"表", "示", "\U0001f9ea", "ж"} <= set(pieces)


def test_a_token_without_text_does_not_cost_the_next_its_space():
    tokenizer = piece_tokenizer()
    tokens = [tokenizer.bos_id, *tokenizer.encode("patient")]
    assert "".join(pieces_of(tokenizer, tokenizer.encode("the"), tokens)) == " patient"


@pytest.mark.parametrize("make", [ByteTokenizer, piece_tokenizer, fallback_tokenizer])
def test_a_broken_last_character_spoils_no_other(make):
    tokenizer = make()
    text = "".join(pieces_of(tokenizer, [], tokenizer.encode("a 表示")[:-1]))
    assert text.endswith("\ufffd") and text.rstrip("\ufffd") == "a 表"


def test_a_stop_string_is_held_back_and_may_end_within_a_token():
    plain, pieces = ByteTokenizer(), piece_tokenizer()
    assert pieces_of(plain, [], plain.encode("a<b<>c"), ["<>"]) == ["a", "", "<b", "", "", ""]
    assert pieces_of(plain, plain.encode("<"), plain.encode("><"), ["<>"]) == [">", "", "<"]
    assert "".join(pieces_of(pieces, [], pieces.encode("the patient was"), ["ien", "e pa"])) == "th"


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("ab表", max_size=12), st.lists(st.text("ab表", min_size=1, max_size=3), max_size=3))
def test_the_text_ends_before_the_first_stop_to_be_complete(text, stops):
    read = next((text[:end] for end in range(len(text)) if text[:end].endswith(tuple(stops))), text)
    expected = read[: min((read.index(stop) for stop in stops if stop in read), default=None)]
    assert "".join(pieces_of(ByteTokenizer(), [], ByteTokenizer().encode(text), stops)) == expected
