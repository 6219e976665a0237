"""Reads the small files that configure a filter."""

import codecs
import gzip
import zlib
from pathlib import Path

from vaultgemma.errors import InputError


def read(path: Path, setting: str) -> str:
    """UTF-8, or UTF-16 with a byte-order mark, gzipped or not, with line ends read as \\n."""
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{setting}: {path} is a damaged gzip file. Copy it again.") from None
    except OSError as error:
        raise InputError(f"{setting}: cannot read {path} ({error.strerror}). Give the path of a text file.") from None
    marked = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if marked else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError(f"{setting}: {path} is not UTF-8 text. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
