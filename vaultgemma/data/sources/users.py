"""One spelling for each user id. Two people in one unit are both protected; one person in two units is not."""

import contextlib
import itertools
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
# Marks that writers of their script may leave out. Any other, such as a vowel sign or a voicing mark, spells the name.
_OPTIONAL = re.compile(
    "[\u0300-\u036f\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff\ufe20-\ufe2f"  # Accents.
    "\u0483-\u0489\u2de0-\u2dff\ua66f-\ua69f"  # Church Slavonic.
    "\u0590-\u074f\u07eb-\u08ff\ufb1e"  # Vowel points and tones of Hebrew, Arabic, Syriac and their neighbours.
    "\u0951-\u0954\u1cd0-\u1cff\ua8e0-\ua8f1\u135d-\u135f\u302a-\u302f"  # Chant, length and tone.
    "\u17b4\u17b5\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef]"  # Invisible.
)
_NUKTA, _VIRAMA = 7, 9  # Combining classes.
# The two signs of a nasal vowel stand for each other, and a tatweel only stretches a word.
_VARIANTS = str.maketrans("\u0901\u0981\u0a70\u0a81", "\u0902\u0982\u0a02\u0a82", "\u0640")
_LONG_NUMBER = 8  # Digits.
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
        text = _folded(text)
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
            return _of_decimals(whole, fraction)
        if text.endswith(".000"):
            raise BadIdError("ends in .000, which may be decimals or thousands. Export the ids as plain digits")
    return _letters_and_digits(text)


def _of_decimals(whole: str, fraction: str) -> str:
    """The zeros that end 4711.10 are digits if another file writes 4711-10, and are none if it writes 4711.1."""
    as_number = _letters_and_digits(whole + fraction.rstrip("0"))
    is_whole = not fraction.strip("0")
    if is_whole and Decimal(_PUNCTUATION.sub("", whole)) >= 2**53:
        raise BadIdError(_ROUNDED)
    # Programs print a whole number with one, two, or six and more decimals.
    if as_number == _letters_and_digits(whole + fraction) or (is_whole and len(fraction) not in (3, 4, 5)):
        return as_number
    raise BadIdError(
        "ends in a zero after a point or a comma, which may be a decimal or a digit of the id. "
        "Export the ids as plain digits"
    )


def _of_number(number: Decimal) -> str:
    whole, _, fraction = f"{number:f}".partition(".")
    return _letters_and_digits(whole + fraction.rstrip("0"))


def _folded(text: str) -> str:
    """Without case, optional marks, invisible characters and width, and with ASCII digits."""
    # UTF-8 that some program once read as Windows-1252 or Latin-1.
    for encoding in ("cp1252", "latin-1"):
        with contextlib.suppress(UnicodeError):
            text = text.encode(encoding).decode()
    # By way of upper case, so that the Turkish dotless i meets its capital.
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).upper().casefold())
    kept = (char for char in text.translate(_VARIANTS) if not _is_optional(char))
    return "".join(str(unicodedata.decimal(char, char)) for char in kept)


def _is_optional(char: str) -> bool:
    if _is_mark(char):
        return bool(_OPTIONAL.match(char)) or unicodedata.combining(char) == _NUKTA
    return unicodedata.category(char) == "Cf"


def _is_mark(char: str) -> bool:
    return unicodedata.category(char).startswith("M")


def _letters_and_digits(text: str) -> str:
    if not (text := _PUNCTUATION.sub("", text) if text.isascii() else _letters_with_marks(text)):
        raise BadIdError(_NO_ID)
    if not text.isdigit():
        return text
    # 19900101.1230 loses its last zero wherever it is read as a number. Ids of one length still all stay apart.
    digits = text.lstrip("0") or "0"
    return digits[:_LONG_NUMBER] + digits[_LONG_NUMBER:].rstrip("0")


def _letters_with_marks(text: str) -> str:
    kept: list[str] = []
    for are_marks, run in itertools.groupby((char for char in text if char.isalnum() or _is_mark(char)), _is_mark):
        chars = list(run)
        # In Thai, Khmer and Burmese, a letter's marks look the same in any order, and when one is typed twice.
        kept += sorted(set(chars)) if are_marks else chars
    if kept and unicodedata.combining(kept[-1]) == _VIRAMA:  # It is optional at the end of a name.
        kept.pop()
    return "".join(kept)
