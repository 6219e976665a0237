"""What the server and the relay check before they import Flower."""

import importlib.metadata
import logging
import os
import re
from typing import NamedTuple

from vaultgemma.errors import InputError

_RELEASE = "1.42"  # As in pyproject.toml. We use parts that Flower does not keep stable.
_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_DATABASE": ":flwr-in-memory:",
}


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def address(text: str, setting: str) -> Address:
    parts = re.fullmatch(r"(?:((?:[\w-]{1,63}\.)*[\w-]{1,63})|\[([0-9a-fA-F:]+)\]):(\d{1,5})", text, re.ASCII)
    if not parts or not 0 < int(parts[3]) < 2**16:
        raise InputError(f"{setting} is {text!r}; write a name or an address and a port, as HOST:PORT.")
    return Address(parts[1] or parts[2], int(parts[3]))


def import_flower() -> None:
    """Import Flower with its telemetry and its log off, or say how to install it."""
    try:
        installed = importlib.metadata.version("flwr")
    except importlib.metadata.PackageNotFoundError:
        installed = "none"
    if not installed.startswith(f"{_RELEASE}."):
        raise InputError(
            f"This command needs Flower {_RELEASE}, and found {installed}. Install the extra `flower`: "
            "run it as `tools/run --extra flower vaultgemma ...`, or `pip install '.[flower]'` in the checkout."
        )
    os.environ.update(_SWITCHES)  # Flower reads them when it is imported.
    importlib.import_module("flwr")
    logging.getLogger("flwr").disabled = True  # It repeats whole public keys, and whatever a peer has sent.
