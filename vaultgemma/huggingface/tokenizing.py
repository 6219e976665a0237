"""A model's tokenizer files, in both directions."""

import hashlib
import json
import logging
from pathlib import Path

from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data import tokenizer_json
from vaultgemma.data.tokenizer import ByteTokenizer, PieceTokenizer, Tokenizer
from vaultgemma.data.tokenizer_json import JsonTokenizer
from vaultgemma.data.tokenizer_profile import Profile
from vaultgemma.errors import InputError
from vaultgemma.huggingface import conversion, profile
from vaultgemma.huggingface.source import OUR_KEY, Source, write_json
from vaultgemma.model.pretrained import Model
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
_VERSION = 1
_SETTINGS = "tokenizer_config.json"
_FILES = (tokenizer_json.FILE_NAME, tokenizers.FILE_NAME)
# Prepared data knows its tokenizer by the digest of its file, so an export keeps that file beside the converted one.
_ORIGINAL = "original"


def read(source: Source) -> tuple[Tokenizer, list[int]]:
    """The tokenizer, and the ids that transformers puts before a text."""
    name = next((name for name in _FILES if source.find(name)), None)
    if name is None:
        raise source.lacks(f"tokenizer ({' or '.join(_FILES)})", "Save the model's own there with its save_pretrained.")
    tokenizer = _load(source, name)
    if isinstance(tokenizer, JsonTokenizer):
        prefix = tokenizer.prefix()
        tokenizer = _original(source, tokenizer) or tokenizer
    else:
        prefix = [tokenizer.bos_id] if (source.record(_SETTINGS) or {}).get("add_bos_token") else []
    return tokenizer.with_profile(profile.read(source, tokenizer)), prefix


def is_in(source: Source) -> bool:
    return any(source.find(name) for name in _FILES)


def _load(source: Source, name: str) -> Tokenizer:
    content = source.content(name) or b""
    try:
        tokenizer = tokenizers.of_content(content)
        tokenizer.encode(tokenizers.PROBE)
    except (RuntimeError, ValueError):
        raise InputError(f"{source.name}/{name} is not a usable tokenizer. Copy or download it again.") from None
    return tokenizer


def _original(source: Source, converted: JsonTokenizer) -> Tokenizer | None:
    """What our export converted, unless the tokenizer has been saved anew since."""
    note = source.sealed(_SETTINGS, _VERSION)
    if note is None or note.get("converted") != converted.identity:
        return None
    if note.get("original") == tokenizers.BYTES:
        return ByteTokenizer()
    for name in _FILES:
        path = f"{_ORIGINAL}/{name}"
        if source.find(path):
            kept = _load(source, path)
            if kept.identity == note.get("original"):
                return kept
    return None


def write(folder: Path, model: Model) -> None:
    """Write tokenizer.json and its settings, and keep the tokenizer's own file in a folder beside them."""
    tokenizer, kept = model.tokenizer, model.packaging
    description = conversion.describe(tokenizer, model.config.bos_id, model.adds_bos)
    content = json.dumps(description, ensure_ascii=False).encode()
    (folder / tokenizer_json.FILE_NAME).write_bytes(content)
    tokenizer.with_profile(Profile()).save_in(folder / _ORIGINAL)
    # llama.cpp's converter wants this here. From tokenizer.json alone, it would lose the pieces' scores.
    if pieces := tokenizer.without_paths() if isinstance(tokenizer, PieceTokenizer) else kept.pieces:
        (folder / tokenizers.FILE_NAME).write_bytes(pieces)
    _warn_of_faults(tokenizer, JsonTokenizer(content))
    note = {"version": _VERSION, "original": tokenizer.identity, "converted": hashlib.sha256(content).hexdigest()}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # A model's own class would rebuild the pipeline its own way.
        **kept.tokenizer_settings,
        **_special_tokens(model, conversion.names(description)),
        "add_bos_token": model.adds_bos,  # Without it, llama.cpp goes by the kind of tokenizer.
        "model_max_length": model.config.window,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        # In training, a literal "<eos>" was text. But with this, a template's own markers would be text too.
        "split_special_tokens": not tokenizer.profile.template,
    }
    if isinstance(tokenizer, PieceTokenizer):  # llama.cpp reads it here and not in the model, and would add a space.
        settings["add_prefix_space"] = tokenizer.parsed().normalizer_spec.add_dummy_prefix
    if template := tokenizer.profile.template:
        # In one place only: transformers prefers a chat_template.jinja to this, and llama.cpp the reverse.
        named = [
            {"name": name, "template": text} for name, text in {"default": template, **kept.other_templates}.items()
        ]
        settings["chat_template"] = named if kept.other_templates else template
    write_json(folder / _SETTINGS, settings | {OUR_KEY: files.seal(note)})


def _special_tokens(model: Model, names: dict[int, str]) -> dict[str, str]:
    """The base model's. A template may ask which there are, so a chat model gains none that it can do without."""
    profile, end = model.tokenizer.profile, names[model.tokenizer.eos_id]
    pads = [name for index, name in names.items() if name == "<pad>" and index < model.config.vocab_size]
    tokens = {"eos_token": end}
    if not profile.template:
        tokens |= {"bos_token": names[model.config.bos_id], "pad_token": pads[0] if pads else end}
    tokens |= profile.special_tokens
    return tokens | {"bos_token": names[model.config.bos_id]} if model.adds_bos else tokens


def _warn_of_faults(tokenizer: Tokenizer, converted: JsonTokenizer) -> None:
    own_words = tokenizer.decode(range(0, tokenizer.vocab_size, 1 + tokenizer.vocab_size // 2000))
    if any(converted.encode(text) != tokenizer.encode(text) for text in (tokenizers.PROBE, own_words)):
        _log.warning(
            "The exported %s gives other ids than the model's tokenizer for some text. Use the one in %s/.",
            tokenizer_json.FILE_NAME,
            _ORIGINAL,
        )
    if isinstance(tokenizer, PieceTokenizer) and tokenizer.names_files():
        _log.warning(
            "%s/%s names the files that it was trained on. If those paths are private, delete it before you publish.",
            _ORIGINAL,
            tokenizers.FILE_NAME,
        )
