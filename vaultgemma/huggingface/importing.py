"""A Hugging Face folder or repository as a model of ours."""

import dataclasses

from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.data.tokenizer_json import JsonTokenizer
from vaultgemma.errors import InputError
from vaultgemma.huggingface import configuration, guarantee, packaging, tokenizing, weights
from vaultgemma.huggingface.source import CONFIG, GENERATION_CONFIG, Source
from vaultgemma.model.pretrained import Model
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.lineage import Lineage


def read_model(source: Source) -> Model:
    """The small files come first, so that a model that we cannot run is refused before its weights are fetched."""
    record = configuration.read_file(source)
    config = configuration.parse(record, source)
    stamp = guarantee.read_stamp(source)
    tokenizer, prefix = tokenizing.read(source)
    _check_fit(source, config, tokenizer, prefix)
    # Where the files disagree, the token that the tokenizer adds is the one that transformers feeds the model.
    if prefix:
        config = dataclasses.replace(config, bos_id=prefix[0])
    elif record.get("bos_token_id") is None:
        config = dataclasses.replace(config, bos_id=tokenizer.bos_id)
    ends = _end_ids(source, CONFIG, config) + _end_ids(source, GENERATION_CONFIG, config)
    stop_ids = tuple(token for token in dict.fromkeys(ends) if token != tokenizer.eos_id)
    arrays = weights.read(source, config)
    lineage = stamp.lineage_of(arrays, source.public_name) if stamp else Lineage(foreign=(source.public_name,))
    totals = tuple(guarantee.read_accounts(source))
    model = Model(config, arrays, tokenizer, lineage, adds_bos=bool(prefix), stop_ids=stop_ids, accounts=totals)
    kept = packaging.read(source, record, config.family, str(arrays["embedding.table"].dtype))
    return dataclasses.replace(model, about=stamp.about if stamp else model.about, packaging=kept)


def with_tokenizer_of(source: Source, model: Model) -> Model:
    """An adapter's folder may have a tokenizer and generation settings of its own, which replace its base's."""
    generation = packaging.read_generation(source) or model.packaging.generation
    ends = [*model.stop_ids, *_end_ids(source, GENERATION_CONFIG, model.config)]
    if tokenizing.is_in(source):
        tokenizer, prefix = tokenizing.read(source)
        _check_fit(source, model.config, tokenizer, prefix)
        ends.append(model.tokenizer.eos_id)
        model = dataclasses.replace(model, tokenizer=tokenizer, adds_bos=bool(prefix))
    stop_ids = tuple(token for token in dict.fromkeys(ends) if token != model.tokenizer.eos_id)
    kept = dataclasses.replace(model.packaging, generation=generation)
    return dataclasses.replace(model, stop_ids=stop_ids, packaging=kept)


def read_lineage(source: Source) -> Lineage:
    """The lineage is that of the weights as they are now, and is never taken from privacy.json."""
    record = configuration.read_file(source)
    if (stamp := guarantee.read_stamp(source)) is None:
        return Lineage(foreign=(source.public_name,))
    return stamp.lineage_of(weights.read(source, configuration.parse(record, source)), source.public_name)


def _check_fit(source: Source, config: ModelConfig, tokenizer: Tokenizer, prefix: list[int]) -> None:
    # Tokenizers often gain a padding or image token for which the model has no row.
    needed = tokenizer.ids_in_use() if isinstance(tokenizer, JsonTokenizer) else tokenizer.vocab_size
    if needed > config.vocab_size:
        raise InputError(
            f"{source.name}: the tokenizer needs {needed} ids with its end token, and vocab_size in "
            f"{CONFIG} is {config.vocab_size}. Put the model's own tokenizer there."
        )
    if len(prefix) > 1:
        raise InputError(
            f"{source.name}: the tokenizer puts {len(prefix)} tokens before a text, and more than BOS is not "
            "supported. Use another model."
        )


def _end_ids(source: Source, name: str, config: ModelConfig) -> list[int]:
    """The tokens that end a text, according to the JSON file `name`."""
    value = (source.record(name) or {}).get("eos_token_id")
    if value is None:
        return []
    ids = value if isinstance(value, list) else [value]
    if not all(type(token) is int and 0 <= token < config.vocab_size for token in ids):
        raise InputError(f"{source.name}/{name}: eos_token_id is {value!r}; set it to ids under {config.vocab_size}.")
    return ids
