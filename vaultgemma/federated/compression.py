"""A vector of float32 as bytes, a block at a time. It has its noise by then, so nothing here affects privacy."""

import math
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from vaultgemma.federated.settings import Compression
from vaultgemma.federated.transport.messages import ProtocolError

BLOCK = 2**16  # So that an index within a block takes two bytes.
_GROUP = 1024  # Values that share an 8-bit scale.


def blocks(size: int) -> Iterator[slice]:
    return (slice(start, min(start + BLOCK, size)) for start in range(0, size, BLOCK))


class Codec:
    """Encodes vectors of `size` values, always in `length` bytes. `fraction` is the share that top-k keeps."""

    def __init__(self, method: Compression, fraction: float, size: int) -> None:
        self._method, self._fraction, self._size = method, fraction, size
        self.length = sum(self._length(block.stop - block.start) for block in blocks(size))

    def encode(self, values: np.ndarray) -> bytes:
        return b"".join(self._encode(values[block]) for block in blocks(self._size))

    def decode(self, file: BinaryIO) -> Iterator[tuple[slice, np.ndarray]]:
        """Each block's place and values."""
        file.seek(0)
        for block in blocks(self._size):
            count = block.stop - block.start
            yield block, self._decode(file.read(self._length(count)), count)

    def _kept(self, count: int) -> int:
        return math.ceil(self._fraction * count)

    def _length(self, count: int) -> int:
        if self._method == "topk":
            return 6 * self._kept(count)  # Four bytes for a value, and two for its index.
        if self._method == "int8":
            return 4 * math.ceil(count / _GROUP) + count
        return 4 * count

    def _encode(self, values: np.ndarray) -> bytes:
        if self._method == "none":
            return values.astype("<f4").tobytes()
        if self._method == "topk":
            kept = self._kept(len(values))
            places = np.sort(np.argpartition(np.abs(values), -kept)[-kept:])
            return values[places].astype("<f4").tobytes() + places.astype("<u2").tobytes()
        scales = (np.maximum.reduceat(np.abs(values), range(0, len(values), _GROUP)) / 127).astype("<f4")
        levels = values / np.repeat(np.maximum(scales, np.finfo(np.float32).tiny), _GROUP)[: len(values)]
        return scales.tobytes() + np.rint(levels).astype(np.int8).tobytes()

    def _decode(self, content: bytes, count: int) -> np.ndarray:
        if self._method == "none":
            return np.frombuffer(content, "<f4")
        if self._method == "topk":
            kept, values = self._kept(count), np.zeros(count, np.float32)
            places = np.frombuffer(content, "<u2", offset=4 * kept)
            if places.max() >= count:
                raise ProtocolError("its update has an index beyond the weights")
            values[places] = np.frombuffer(content, "<f4", kept)
            return values
        scales = np.frombuffer(content[:-count], "<f4")
        with np.errstate(over="ignore", invalid="ignore"):  # The server looks for what is not finite.
            return np.repeat(scales, _GROUP)[:count] * np.frombuffer(content[-count:], np.int8)
