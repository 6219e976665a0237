"""Finds telephone numbers by their shape. Owns phonenumbers."""

import re
from collections.abc import Iterator

import phonenumbers

from vaultgemma.data.filters.personal.spans import Span
from vaultgemma.errors import InputError

_START = r"(?=[\d(+])(?<![\w+])(?<!\d[.-])"
_END = r"(?:,? ?(?:x|ext\.? ?|extension )\d{1,6})?(?!\w|[.-]\d)"
_UNIT = r"(?! ?(?:mg|mcg|ml|mL|cc|g|kg|IU|units|kcal|[pnm]?(?:U|g|mol)/[dm]?[lL])\b)"
_NORTH_AMERICAN = re.compile(
    rf"{_START}(?:(?:\+?1|001)[ .-]?)?"
    rf"(?:\(\d{{3}}\)[ -]?\d{{3}}[ .-]?|\d{{3}}(?:[ ./-]\d{{3}}-|\.\d{{3}}\.))\d{{4}}{_END}{_UNIT}",
    re.ASCII,
)
# A row of results can have this shape too, as in "CK 450 620 1345".
_SPACED = re.compile(
    rf"{_START}(?<!\d )(?<![A-Z]{{2}} )(?<![A-Z]{{2}}: )(?:1 )?[2-9]\d\d [2-9]\d\d \d{{3}}[1-9]{_END}(?! \d){_UNIT}",
    re.ASCII,
)
# "+2.25 -1.50 180" is the power of a lens.
_INTERNATIONAL = re.compile(
    r"(?=[(+0])(?<![\w+])(?<!\d[.-])(?:\(?\+ ?|(?<!\d )00(?=[1-9]\d{0,2}[ -]))(?!\d{1,2}\.\d\d?[ /])"
    r"([1-9](?:[ ()./-]{0,3}+\d){7,16})",
    re.ASCII,
)
_NATIONAL = re.compile(
    rf"{_START}(?<!\d )(?:\(\d{{2,5}}\) ?|0[1-9]\d{{0,3}}[ ./-])"
    rf"\d{{2,8}}(?:[ .-]\d{{2,5}}){{0,3}}+(?!\w|[ .:/-]\d){_UNIT}",
    re.ASCII,
)
_DATE = re.compile(r"\d\d([./-])\d\d\1(?:19|20)\d\d\b")
_DIGITS = re.compile("[0-9]+")


def parse_regions(setting: str | None) -> list[str]:
    regions = (setting or "").upper().replace(",", " ").split()
    for region in regions:
        if region not in phonenumbers.SUPPORTED_REGIONS:
            raise InputError(f"phone_regions has {region}; give two-letter country codes, such as GB,DE.")
    return regions


def phones(text: str, start: int, end: int, *, regions: list[str]) -> Iterator[Span]:
    for match in _NORTH_AMERICAN.finditer(text, start, end):
        yield Span(*match.span(), "phone")
    for match in _SPACED.finditer(text, start, end):
        if (number := _parse(match[0], "US")) and phonenumbers.is_valid_number(number):
            yield Span(*match.span(), "phone")
    for match in _INTERNATIONAL.finditer(text, start, end):
        if stop := _international_end(text, *match.span(1)):
            yield Span(match.start(), stop, "phone")
    for match in _NATIONAL.finditer(text, start, end):
        groups = _DIGITS.findall(match[0])
        plausible = 9 <= sum(map(len, groups)) <= 12 and not _DATE.match(match[0])
        if plausible and any(_is_written_in(region, groups) for region in regions):
            yield Span(*match.span(), "phone")


def _international_end(text: str, start: int, end: int) -> int | None:
    """Where the number ends, since another may follow it: the longest valid reading, or else the longest possible."""
    possible = None
    for group in reversed(list(_DIGITS.finditer(text, start, end))):
        digits = "".join(_DIGITS.findall(text, start, group.end()))
        if len(digits) < 8:
            break
        if number := _parse(f"+{digits}", None):
            if phonenumbers.is_valid_number(number):
                return group.end()
            if phonenumbers.is_possible_number_with_reason(number) == phonenumbers.ValidationResult.IS_POSSIBLE:
                possible = possible or group.end()
    return possible


def _is_written_in(region: str, groups: list[str]) -> bool:
    """Valid, and grouped as is usual there. Validity alone would accept most rows of times and drug codes."""
    number = _parse("".join(groups), region)
    if number is None or not phonenumbers.is_valid_number(number):
        return False
    usual = _DIGITS.findall(phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.NATIONAL))
    return groups == usual or (groups[0] == usual[0] and len(groups) <= 3 and min(map(len, groups[1:])) >= 3)


def _parse(text: str, region: str | None) -> phonenumbers.PhoneNumber | None:
    try:
        return phonenumbers.parse(text, region)
    except phonenumbers.NumberParseException:
        return None
