"""Finds card, bank and national numbers by their shape and check digits. Owns stdnum."""

import re
from collections.abc import Callable, Iterator

from stdnum import iban, luhn
from stdnum.br import cpf
from stdnum.ch import ssn as ahv
from stdnum.cn import ric
from stdnum.es import dni, nie
from stdnum.fi import hetu
from stdnum.fr import nir
from stdnum.it import codicefiscale
from stdnum.kr import rrn
from stdnum.mx import curp
from stdnum.se import personnummer
from stdnum.th import pin

from vaultgemma.data.filters.personal.spans import Span

_END = r"(?!\w|[.-]\d)"

_CARD = re.compile(
    r"(?<!\w)(?<!\d[.-])(?=[3-6]|2[2-7]|8[12])"
    r"(?:\d{13,19}|(?<!\b\d{4} )\d{4}([ .-])(?:\d{4}\1\d{4}\1(?:\d{4}(\1\d{3})?|\d)|\d{6}\1\d{4,5})"
    rf"(?! \d{{4}}\b(?![/-]))){_END}",
    re.ASCII,
)
_IBAN = re.compile(r"(?<!\w)[a-z]{2}\d\d(?=((?:[ -]?[a-z0-9]){11,30}))", re.ASCII | re.IGNORECASE)
_GROUP = re.compile(r"[a-zA-Z0-9]+")

_NATIONAL: dict[str, Callable[[str], bool]] = {
    r"\d{3}-\d\d-\d{4}": bool,  # United States; it has no check digit.
    r"[A-CEGHJ-PR-TW-Z]{2}(?:\d{6}| \d\d \d\d \d\d | \d{6} )[A-D]": bool,  # United Kingdom; nor has this.
    r"\d{3}\.\d{3}\.\d{3}-\d\d": cpf.is_valid,
    r"756\.\d{4}\.\d{4}\.\d\d": ahv.is_valid,
    r"\d{17}[\dXx]": ric.is_valid,
    r"\d{8}-?[A-Z]": dni.is_valid,
    r"[XYZ]-?\d{7}-?[A-Z]": nie.is_valid,
    r"\d{6}[-A]\d{3}[\dA-Y]": lambda number: hetu.is_valid(number) or personnummer.is_valid(number),
    r"[12] \d\d \d\d \d[\dAB] \d{3} \d{3} \d\d|[12]\d{14}": nir.is_valid,
    r"[A-Z]{6}\d\d[A-Z]\d\d[A-Z]\d{3}[A-Z]": codicefiscale.is_valid,
    r"\d{6}-\d{7}": rrn.is_valid,
    r"[A-Z]{4}\d{6}[HM][A-Z]{5}[\dA-Z]\d": curp.is_valid,
    r"(?:19|20)\d{6}-\d{4}": personnummer.is_valid,
    r"\d[ -]\d{4}[ -]\d{5}[ -]\d\d[ -]\d": pin.is_valid,
}
_CHECKS = list(_NATIONAL.values())
_ANY_NATIONAL = re.compile(
    rf"(?=[\dA-Z])(?<!\w)(?<!\d[.-])(?:{'|'.join(f'({shape})' for shape in _NATIONAL)}){_END}", re.ASCII
)


def cards(text: str, start: int, end: int) -> Iterator[Span]:
    for match in _CARD.finditer(text, start, end):
        # The last three digits are either part of the number or its security code.
        stops = [match.end(), match.start(2)] if match[2] else [match.end()]
        for stop in stops:
            groups = _GROUP.findall(text, match.start(), stop)
            # One row of counts in ten passes the Luhn check, as in "WBC 4500 5200 6100 4800".
            rounded = match[1] == " " and all(group.endswith("0") for group in groups)
            if not rounded and luhn.is_valid("".join(groups)):
                yield Span(match.start(), stop, "card")
                break


def ibans(text: str, start: int, end: int) -> Iterator[Span]:
    for match in _IBAN.finditer(text, start, end):
        number = match[0]
        for group in _GROUP.finditer(text, *match.span(1)):
            number += group[0]
            if len(number) >= 15 and _has_iban_check_digits(number) and iban.is_valid(number, check_country=False):
                yield Span(match.start(), group.end(), "iban")
                break


def _has_iban_check_digits(number: str) -> bool:
    """Many times faster than stdnum's whole check, which a list of diagnosis codes would call for every code."""
    return int("".join([str(int(character, 36)) for character in number[4:] + number[:4]])) % 97 == 1


def national_ids(text: str, start: int, end: int) -> Iterator[Span]:
    for match in _ANY_NATIONAL.finditer(text, start, end):
        if match.lastindex and _CHECKS[match.lastindex - 1](match[0]):
            yield Span(*match.span(), "national_id")
