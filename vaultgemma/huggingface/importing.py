"""A Hugging Face folder or repository as a model of ours."""

from vaultgemma.errors import InputError
from vaultgemma.huggingface import configuration, tokenizing, weights
from vaultgemma.huggingface.source import CONFIG, Source
from vaultgemma.pretrained import Model
from vaultgemma.privacy.lineage import Lineage


def read_model(source: Source) -> Model:
    """The small files come first, so that a model that we cannot run is refused before its weights are fetched."""
    record = configuration.read_file(source)
    config = configuration.parse(record, source, 0)
    tokenizer, adds_bos = tokenizing.read(source)
    if tokenizer.vocab_size > config.vocab_size:
        raise InputError(
            f"{source.name}: the tokenizer needs {tokenizer.vocab_size} ids with its end token, and vocab_size "
            f"in {CONFIG} is {config.vocab_size}. Put the model's own tokenizer there."
        )
    config = configuration.parse(record, source, tokenizer.bos_id)
    ends = {
        token
        for name in (CONFIG, "generation_config.json")
        for token in configuration.end_ids(source.record(name) or {}, f"{source.name}/{name}", config.vocab_size)
    }
    lineage = Lineage(foreign=(source.public_name,))
    return Model(
        config, weights.read(source, config), tokenizer, lineage, adds_bos, tuple(sorted(ends - {tokenizer.eos_id}))
    )
