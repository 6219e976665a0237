"""A prepared folder of any size, whose shards are all links to one."""

import json

import numpy as np

from vaultgemma import files
from vaultgemma.data import packing, shards
from vaultgemma.data.sequences import MANIFEST
from vaultgemma.data.tokenizer import ByteTokenizer


def virtual_folder(folder, count, per_shard, sequence_length):
    """`count` shards. Every token of a record is its place in its shard, in the 32 bits of a large vocabulary."""
    tokenizer = ByteTokenizer()
    tokenizer.vocab_size = 256_000
    folder.mkdir()
    packing.write(folder, [[0]], sequence_length, tokenizer)
    first = shards.path_of(folder, "sequences", 0)
    shards.write_shard(first, (np.full(sequence_length, place, "<u4").tobytes() for place in range(per_shard)))
    for shard in range(1, count):
        shards.path_of(folder, "sequences", shard).symlink_to(first.name)
    manifest = files.read_sealed(folder / MANIFEST, 99)
    manifest |= {"sequences": count * per_shard, "units": count * per_shard, "records_per_shard": per_shard}
    (folder / MANIFEST).write_text(json.dumps(files.seal(manifest)))
    return folder
