"""A prepared folder of any size, whose shards are all links to one."""

import json

import numpy as np

from vaultgemma.data import shards
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import MANIFEST
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.storage import files


def virtual_folder(folder, count, per_shard, sequence_length):
    """`count` shards. Every token of a record is its place in its shard, in the 32 bits of a large vocabulary."""
    (folder.parent / "seed.txt").write_text("a")
    prepare([folder.parent / "seed.txt"], folder, sequence_length=sequence_length, tokenizer=ByteTokenizer())
    first = shards.path_of(folder, "sequences", 0)
    shards.write_shard(first, (np.full(sequence_length, place, "<u4").tobytes() for place in range(per_shard)))
    for shard in range(1, count):
        shards.path_of(folder, "sequences", shard).symlink_to(first.name)
    manifest = files.read_sealed(folder / MANIFEST, 99)
    manifest["dtype"] = "<u4"
    manifest |= {"sequences": count * per_shard, "units": count * per_shard, "records_per_shard": per_shard}
    (folder / MANIFEST).write_text(json.dumps(files.seal(manifest)))
    return folder
