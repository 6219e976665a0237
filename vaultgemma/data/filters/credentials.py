"""Finds passwords, keys and tokens."""

import re
from collections.abc import Iterator

from vaultgemma.data.filters.spans import Span

# Prefixes, and what follows them. A pattern runs only on a text that holds one of its prefixes.
_TOKENS = {
    ("AKIA", "ASIA"): r"[A-Z0-9]{16}\b",
    ("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "hf_", "npm_", "whsec_"): r"\w{30,}",
    ("sk_live_", "sk_test_", "rk_live_", "rk_test_"): r"\w{16,}",
    ("sk-", "glpat-", "xoxb-", "xoxp-", "xoxa-", "xoxs-", "xapp-", "pypi-"): r"(?=[\w-]{0,60}[A-Z0-9])[\w-]{20,}",
    ("AIza", "ya29.", "GOCSPX-"): r"[\w-]{24,}",
    ("SG.", "eyJ"): r"[\w-]{10,}+\.[\w-]{10,}+(?:\.[\w-]++){0,3}",
}
_PREFIXED = [
    (prefix, re.compile(rf"{re.escape(prefix)}(?<![\w-]{re.escape(prefix)}){rest}", re.ASCII))
    for prefixes, rest in _TOKENS.items()
    for prefix in prefixes
]
_LONG_WORD = re.compile(r"[A-Z0-9_-][\w.-]{15}", re.ASCII)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:(?:[^-]++|-(?!----))*+-----END [A-Z0-9 ]{1,40}-----|(?:(?:\s|\\n){0,8}+[A-Za-z0-9+/=]{16,}+)*+)"
)
_IN_URL = re.compile(r"://[^\s/:@]{0,128}+:([^\s/@]{1,256}+)@")
_IN_HEADER = [
    (hint, re.compile(rf"{hint}([\w.~+/-]{{16,}}+=*)", re.ASCII)) for hint in ("bearer ", "authorization: basic ")
]
_PASSWORDS = ("password", "passwd", "passphrase", "passcode", "pwd", "passwort", "contraseña", "mot de passe", "密码")
_KEYS = (
    "secret",
    "token",
    "apikey",
    "api key",
    "api-key",
    "_key",
    "accesskey",
    "access key",
    "secret key",
    "accountkey",
)
_VALUE = (
    r"""["']?[ \t]{0,8}+(=>|:=|[:=]|(?<= )(?:is:?|was|-) )[ \t]{0,8}+"""
    r"""(?:"([^"\n]{4,256}+)"|'([^'\n]{4,256}+)'|([^\s"']{4,}+))"""
)
_ASSIGNED = [(label, re.compile(label + _VALUE)) for label in (*_PASSWORDS, *_KEYS)]
_NOT_A_WORD = re.compile(r"[0-9_!@#$%^&*+=]|[a-z][A-Z]")


def secrets(text: str, lower: str) -> Iterator[Span]:
    for prefix, pattern in _PREFIXED if _LONG_WORD.search(text) else ():
        if prefix in text:
            yield from (Span(*match.span(), "secret") for match in pattern.finditer(text))
    yield from (Span(*match.span(), "secret") for match in _PRIVATE_KEY.finditer(text))
    yield from (Span(*match.span(1), "secret") for match in _IN_URL.finditer(text))
    for hint, pattern in _IN_HEADER:
        for match in pattern.finditer(lower) if hint in lower else ():
            if _NOT_A_WORD.search(text, *match.span(1)):
                yield Span(*match.span(1), "secret")
    for label, pattern in _ASSIGNED:
        if label in lower:
            yield from _assigned(text, pattern.finditer(lower), is_password=label in _PASSWORDS)


def _assigned(text: str, matches: Iterator[re.Match[str]], *, is_password: bool) -> Iterator[Span]:
    for match in matches:
        start, end = match.span(match.lastindex or 0)
        quoted = match[4] is None
        value = text[start:end] if quoted else text[start:end].rstrip(".,;)")
        if is_password and (quoted or not match[1].endswith(" ")):
            found = bool(value)
        else:
            # "The password is required" and "the secret: exercise" are prose.
            found = len(value) >= (4 if is_password else 8) and bool(_NOT_A_WORD.search(value))
        if found:
            yield Span(start, start + len(value), "secret")
