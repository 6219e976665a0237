"""A model's tokenizer files, in both directions."""

from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.data import tokenizer_json
from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.errors import InputError
from vaultgemma.huggingface.source import Source

_SETTINGS = "tokenizer_config.json"


def read(source: Source) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether transformers puts BOS before a text."""
    name = next((name for name in (tokenizer_json.FILE_NAME, tokenizers.FILE_NAME) if source.find(name)), None)
    if name is None:
        raise source.lacks(
            f"tokenizer ({tokenizer_json.FILE_NAME} or {tokenizers.FILE_NAME})",
            "Save the model's tokenizer there with its save_pretrained.",
        )
    try:
        tokenizer = tokenizers.of_content(source.content(name) or b"")
    except (RuntimeError, ValueError):
        raise InputError(f"{source.name}/{name} is not a tokenizer. Copy or download it again.") from None
    if isinstance(tokenizer, tokenizer_json.JsonTokenizer):
        return tokenizer, tokenizer.adds_prefix()
    return tokenizer, bool((source.record(_SETTINGS) or {}).get("add_bos_token", True))
