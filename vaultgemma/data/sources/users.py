"""One spelling for each user id. Two people in one unit are both protected; one person in two units is not."""

import contextlib
import re
import unicodedata
import uuid
from decimal import Decimal
from typing import Any

import numpy as np

_PLACEHOLDERS = re.compile(r"(?i:null|\(null\)|none|undefined|#?n/a|#[a-z/0]+[!?])|NA|<NA>|NaN|nan|NAN|NaT|\\N")
# A point or a plus is required, or a hexadecimal id such as 12e45 would pass for a number.
_SCIENTIFIC = re.compile(r"\d(?:[.,]\d{1,40}e[+-]?|e\+)\d{1,3}")
_FRACTION = re.compile(r"(\d[\d ,']*)\.(\d+)|(\d[\d .']*),(\d+)")
_PUNCTUATION = re.compile(r"[\W_]+")
_AROUND_NUMBERS = " \t\r\n\"'=+-"
_NO_ID = "has no value. Give every record the id of its owner, or remove the record"
_ROUNDED = "is a floating-point number that may have lost digits. Export the ids as text or as integers"


class BadIdError(Exception):
    """What is wrong with the id, as the end of a sentence that does not quote it."""


def canonical(value: Any) -> str:
    """Guarantee: a function of the id alone, and the same for every spelling that docs/inputs.md lists."""
    if isinstance(value, str):
        return _of_text(value)
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeError):
            # Sixteen bytes that do not print are a UUID, even if they happen to be valid UTF-8.
            if (text := value.rstrip(b"\0").decode()).isprintable() or len(value) != 16:
                return _of_text(text)
        return _of_text(value.hex())
    if isinstance(value, float | np.floating):
        if not np.isfinite(value):
            raise BadIdError(_NO_ID)
        if abs(np.spacing(value)) > 1:
            raise BadIdError(_ROUNDED)
        return _of_number(Decimal(str(value)))
    if isinstance(value, Decimal):
        return _of_number(value)
    if isinstance(value, int | np.integer | uuid.UUID) and not isinstance(value, bool):
        return _letters_and_digits(str(value))
    raise BadIdError(_NO_ID if value is None else "is neither text nor a number. Name the id itself with --user-field")


def _of_text(text: str) -> str:
    if not text.isascii():
        text = _without_marks(text)
    if _PLACEHOLDERS.fullmatch(text.strip()):
        raise BadIdError(_NO_ID)
    text = text.lower().strip(_AROUND_NUMBERS)
    if _SCIENTIFIC.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        # A spreadsheet writes a number of 12 digits or more with only its first few.
        if number >= 2**53 or (number >= 10**11 and len(number.as_tuple().digits) <= number.adjusted()):
            raise BadIdError(_ROUNDED)
        return _of_number(number)
    if parts := _FRACTION.fullmatch(text):
        whole, fraction = (part for part in parts.groups() if part)
        if len(whole) > 3 or len(fraction) != 3:
            text = whole + fraction.rstrip("0")
            if not fraction.strip("0") and Decimal(_letters_and_digits(whole)) >= 2**53:
                raise BadIdError(_ROUNDED)
        elif text.endswith(".000"):
            raise BadIdError("ends in .000, which may be decimals or thousands. Export the ids as plain digits")
    return _letters_and_digits(text)


def _of_number(number: Decimal) -> str:
    whole, _, fraction = f"{number:f}".partition(".")
    return _letters_and_digits(whole + fraction.rstrip("0"))


def _without_marks(text: str) -> str:
    """Without case, accents, invisible characters and width, and with ASCII digits."""
    # UTF-8 that some program once read as Windows-1252 or Latin-1.
    for encoding in ("cp1252", "latin-1"):
        with contextlib.suppress(UnicodeError):
            text = text.encode(encoding).decode()
    # By way of upper case, so that the Turkish dotless i meets its capital.
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).upper().casefold())
    kept = (char for char in text if unicodedata.category(char) not in ("Mn", "Cf"))
    return "".join(str(unicodedata.decimal(char, char)) for char in kept)


def _letters_and_digits(text: str) -> str:
    if not (text := _PUNCTUATION.sub("", text)):
        raise BadIdError(_NO_ID)
    return (text.lstrip("0") or "0") if text.isdigit() else text
