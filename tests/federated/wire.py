"""Messages as plain headers that nothing checks, so that a test can read any of them and write wrong ones."""

import json
from typing import NamedTuple

from vaultgemma.federated.transport import messages


class Raw(NamedTuple):
    header: dict
    payload: memoryview

    @property
    def kind(self):
        return self.header["kind"]


def pack(kind, payload=b"", **header):
    return messages.seal(json.dumps({"version": messages.VERSION, "kind": kind} | header).encode(), payload)


def unpack(content):
    header, payload = messages.unseal(content)
    return Raw(json.loads(header), payload)
