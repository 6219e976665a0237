"""Finds e-mail and IP addresses."""

import ipaddress
import re
from collections.abc import Iterator

from vaultgemma.data.filters.personal.spans import Span

_LETTER = "a-zA-Z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0300-\u052f\u1e00-\u1eff"
_LABEL = rf"[{_LETTER}0-9-]{{1,63}}+"
_DOT = r"(?:\.| ?[\[({<](?:dot|DOT|\.)[\])}>] ?| (?:dot|DOT) )"
_DOMAIN = rf"(?:{_LABEL}{_DOT}){{1,8}}[{_LETTER}]{{2,24}}+"
_WORD_END = f"(?![{_LETTER}0-9_])"  # Not \b, to which the Chinese or Thai that follows is the same word.
_COMMON_END = f"(?:com|org|net|edu|gov){_WORD_END}"
_COUNTRY_END = f"[a-z]{{2}}{_WORD_END}(?<! in| on| of| to| is| at)"
# Each pattern starts at a literal and the mailbox is read backwards from there, so no letter starts a search.
_FROM_AT = (
    ("@", re.compile(rf"@{_DOMAIN}")),
    ("@ ", re.compile(rf"@ (?<= @ )(?:{_LABEL}\.){{1,8}}{_COMMON_END}")),
    ("%40", re.compile(rf"%40{_DOMAIN}")),
    ("", re.compile(rf"[\[({{<](?:at|AT|@)[\])}}>] ?{_DOMAIN}")),
    (" dot ", re.compile(rf" at (?:{_LABEL} dot ){{1,4}}(?:{_COMMON_END}|{_COUNTRY_END})")),
)
_MAILBOX_BACKWARDS = re.compile(rf" ?(?:(?: tod |[{_LETTER}0-9_.%+'-])*[{_LETTER}0-9_])")
_MAILBOX_LENGTH = 80

_IPV4 = re.compile(r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\w|\.\d)", re.ASCII)
_NUMBERING = re.compile(
    r"(?:\b(?:version|ver|v|release|build|section|chapter|clause|ec|table|figure)|§"
    r"|版本[号號]?[为為是]?|第|条款|條款|バージョンは?|버전|เวอร์ชั่?น|รุ่น|ข้อ|ເວີຊັນ|ຂໍ້|កំណែ|ဗားရှင်း)[.: ]{0,2}$",
    re.I | re.ASCII,
)
_COLONS = re.compile(r":[0-9a-fA-F]{0,4}:")
_IPV6 = re.compile(
    r"(?<!\w)(?:[0-9a-f]{1,4}|(?=::))(?::[0-9a-f]{0,4}){2,7}(?:(?:\.\d{1,3}){3})?(?!\w)", re.I | re.ASCII
)


def emails(text: str) -> Iterator[Span]:
    for hint, pattern in _FROM_AT:
        if hint not in text:
            continue
        for match in pattern.finditer(text):
            before = text[max(match.start() - _MAILBOX_LENGTH, 0) : match.start()]
            if hint == "@" and before.endswith(" "):  # "Follow us @clinic.org" has no mailbox.
                continue
            if mailbox := _MAILBOX_BACKWARDS.match(before[::-1]):
                yield Span(match.start() - mailbox.end(), match.end(), "email")


def ipv4(text: str, start: int, end: int) -> Iterator[Span]:
    for match in _IPV4.finditer(text, start, end):
        numbering = _NUMBERING.search(text, max(match.start() - 12, 0), match.start())
        if not numbering and all(int(part) < 256 for part in match[0].split(".")):
            yield Span(*match.span(), "ip_address")


def ipv6(text: str) -> Iterator[Span]:
    if not _COLONS.search(text):
        return
    for match in _IPV6.finditer(text):
        address = match[0] if match[0].endswith("::") else match[0].rstrip(":")
        # A slice such as 10::2, or a gene fusion, is a valid address too.
        if len(address) >= 7 and re.search(r"(?=[a-f]{0,3}\d)\w{4}", address, re.I) and _is_ipv6(address):
            yield Span(match.start(), match.start() + len(address), "ip_address")


def _is_ipv6(address: str) -> bool:
    try:
        ipaddress.IPv6Address(address)
    except ValueError:
        return False
    return True
