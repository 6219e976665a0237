"""Any tokenizer of ours as the content of a tokenizer.json that gives the same ids."""

import base64
from typing import Any

from vaultgemma.data.tokenizer import SPACE_MARK, ByteTokenizer, PieceTokenizer, Tokenizer

Description = dict[str, Any]
_NEVER = -1e6  # The score of a Unigram piece that no text may choose.


def describe(tokenizer: Tokenizer, bos_id: int, adds_bos: bool) -> Description:
    """The content of tokenizer.json. With `adds_bos`, it puts the token `bos_id` before every text."""
    if isinstance(tokenizer, ByteTokenizer):
        description = _of_bytes()
    elif isinstance(tokenizer, PieceTokenizer):
        description = _of_pieces(tokenizer.parsed())
    else:
        description = tokenizer.description()
    # A tokenizer that has no EOS of its own was given the id after its last.
    last_named = max(names(description))
    for index in range(last_named + 1, max(tokenizer.eos_id, bos_id) + 1):
        description["added_tokens"].append(_added(index, f"<extra_{index}>"))
    return description | {"version": "1.0", "post_processor": _template(names(description)[bos_id], bos_id, adds_bos)}


def names(description: Description) -> dict[int, str]:
    """Each id's token."""
    vocabulary = description["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    added = {token["id"]: token["content"] for token in description["added_tokens"]}
    return {index: piece for piece, index in vocabulary.items()} | added


def _of_bytes() -> Description:
    special = ["<pad>", "<eos>", "<bos>", "<unk>"]
    # The library spells a printable byte as itself, and the others in order from U+0100.
    hidden = [*range(33), *range(127, 161), 173]
    letters = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "added_tokens": [_added(index, name) for index, name in enumerate(special)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {name: index for index, name in enumerate(special + letters)}, "merges": []},
    }


def _of_pieces(model: Any) -> Description:
    """From a parsed SentencePiece model."""
    kinds, trainer = model.SentencePiece, model.trainer_spec
    # With real spaces in the pieces, a U+2581 in the text falls back to its bytes, as in PieceTokenizer.encode.
    pieces = [(piece.piece.replace(SPACE_MARK, " "), piece.score, piece.type) for piece in model.pieces]
    unknown = next(index for index, (_, _, kind) in enumerate(pieces) if kind == kinds.UNKNOWN)
    if trainer.model_type == trainer.UNIGRAM:
        scores = [[name, score if kind == kinds.NORMAL else _NEVER] for name, score, kind in pieces]
        inner = {"type": "Unigram", "vocab": scores, "unk_id": unknown}
    else:
        inner = {
            "type": "BPE",
            "vocab": {name: index for index, (name, _, _) in enumerate(pieces)},
            "merges": _merges({name: score for name, score, kind in pieces if kind == kinds.NORMAL}),
            "unk_token": pieces[unknown][0],
            "fuse_unk": True,
        }
    decoders: list[Description] = [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if model.normalizer_spec.add_dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "added_tokens": [
            _added(index, name, special=kind != kinds.USER_DEFINED)
            for index, (name, _, kind) in enumerate(pieces)
            if kind in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
        ],
        "normalizer": {"type": "Sequence", "normalizers": _normalizers(model)},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": inner | {"byte_fallback": trainer.byte_fallback},
    }


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best piece, so every way to make a piece is a merge."""
    merges = []
    for piece in sorted(scores, key=scores.__getitem__, reverse=True):
        for cut in range(len(piece) - 1, 0, -1):
            left, right = piece[:cut], piece[cut:]
            if left in scores and right in scores:
                merges.append((left, right))
    return merges


def _normalizers(model: Any) -> list[Description]:
    spec = model.normalizer_spec
    steps: list[Description] = []
    if table := spec.precompiled_charsmap:
        steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()})
    if spec.remove_extra_whitespaces:
        steps.append({"type": "Replace", "pattern": {"Regex": r"\A +| +\z|(?<= ) +"}, "content": ""})
    if not model.trainer_spec.byte_fallback:
        steps.append({"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "})
    if spec.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": " "})
    return steps


def _added(index: int, content: str, special: bool = True) -> Description:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": content, "special": special, **flags}


def _template(bos: str, bos_id: int, adds_bos: bool) -> Description:
    """What the library puts around one text, and around a pair."""
    start = [{"SpecialToken": {"id": bos, "type_id": 0}}] if adds_bos else []
    first = [*start, {"Sequence": {"id": "A", "type_id": 0}}]
    second = [*start, {"Sequence": {"id": "B", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": first,
        "pair": first + second,
        "special_tokens": {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}},
    }
