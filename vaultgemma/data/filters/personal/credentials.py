"""Finds passwords, keys and tokens."""

import functools
import re
from collections.abc import Iterator

from vaultgemma.data.filters.personal.spans import Span
from vaultgemma.data.filters.words import ADJOINING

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
_IN_URL = re.compile(rf"://[^\s/:@{ADJOINING}]{{0,128}}+:([^\s/@{ADJOINING}]{{1,256}}+)@")
_IN_HEADER = [
    (hint, re.compile(rf"{hint}([\w.~+/-]{{16,}}+=*)", re.ASCII)) for hint in ("bearer ", "authorization: basic ")
]
_PASSWORDS = (
    *("password", "passwd", "passphrase", "passcode", "pwd", "passwort", "contraseña", "mot de passe"),
    *("密码", "密碼", "口令", "パスワード", "パスコード", "暗証番号", "비밀번호"),
    *("รหัสผ่าน", "รหัส ผ่าน", "พาสเวิร์ด", "ລະຫັດຜ່ານ", "ລະຫັດ ຜ່ານ", "សម្ងាត់", "စကားဝှက်"),
)
_KEYS = (
    *("secret", "token", "apikey", "api key", "api-key", "_key", "accesskey", "access key", "secret key", "accountkey"),
    *("密钥", "密鑰", "金鑰", "令牌", "トークン", "apiキー", "アクセスキー", "シークレット", "โทเค็น", "ໂທເຄັນ"),
)
_ADJOINING = re.compile(f"[{ADJOINING}]")
_WHICH = f"(?:ของ|ຂອງ|របស់)[{ADJOINING}]{{1,8}}?|ใหม่|ໃໝ່|ថ្មី|已?(?:[修更]?改|[设設][置定]|重置)"  # Mine, or the new one.
_IS = f"(?:(?:{_WHICH}) ?)?(?:是|为|為|は|が|는|คือ|ແມ່ນ|គឺ|မှာ|သည်)"
_SIGN = r"=>|:=|[:=]"
_VALUE = rf"""[ \t]{{0,8}}+(?:"([^"\n]{{4,256}}+)"|'([^'\n]{{4,256}}+)'|([^\s"'{ADJOINING}]{{4,}}+))"""
_NOT_A_WORD = re.compile(r"[0-9_!@#$%^&*+=]|[a-z][A-Z]")
_WIDE_PUNCTUATION = re.compile("(?<=[!-~])[，；：！？（）]")
# A number with its counter, as in 密码为8-16位: "the password has 8 to 16 characters".
_AMOUNT = re.compile(r"[\d.~-]{1,10} ?(?:[位个個年月日天次桁]|文字|字|자리|ตัว|หลัก|ຕົວ|តួ|ខ្ទង់|လုံး)")


def secrets(written: str, text: str, lower: str) -> Iterator[Span]:
    """`text` is what was `written` in plain characters, and `lower` is that in lower case."""
    if _LONG_WORD.search(text):
        for prefix, pattern in _PREFIXED:
            if prefix in text:
                yield from (Span(*match.span(), "secret") for match in pattern.finditer(text))
    yield from (Span(*match.span(), "secret") for match in _PRIVATE_KEY.finditer(text))
    yield from (Span(*match.span(1), "secret") for match in _IN_URL.finditer(text))
    for hint, pattern in _IN_HEADER:
        if hint not in lower:
            continue
        for match in pattern.finditer(lower):
            if _NOT_A_WORD.search(text, *match.span(1)):
                yield Span(*match.span(1), "secret")
    for label in (*_PASSWORDS, *_KEYS):
        if label not in lower:
            continue
        for match in _assignment(label).finditer(lower):
            start, end = _value_of(match, written)
            if _is_secret(text[start:end], match, is_password=label in _PASSWORDS):
                yield Span(start, end, "secret")


@functools.cache  # Only when a text has the label: all of them take a while to compile.
def _assignment(label: str) -> re.Pattern[str]:
    link = f"{_SIGN}|(?<= )(?:is:?|was|-) |{_IS}:?"
    if _ADJOINING.match(label[-1]):
        link += "|"  # The value may follow at once.
    return re.compile(rf"""{label}["']?[ \t]{{0,8}}+({link}){_VALUE}""")


def _value_of(match: re.Match[str], written: str) -> tuple[int, int]:
    start, end = match.span(match.lastindex or 0)
    if match[4] is None:
        return start, end
    if stop := _WIDE_PUNCTUATION.search(written, start, end):
        end = stop.start()
    return start, start + len(match.string[start:end].rstrip(".,;)"))


def _is_secret(value: str, match: re.Match[str], *, is_password: bool) -> bool:
    is_quoted, has_sign = match[4] is None, match[1].endswith((":", "=", ">"))
    if not is_quoted and _AMOUNT.match(match.string, match.start(4)):
        return False
    if is_password and (has_sign or (is_quoted and match[1])):
        return bool(value)
    # "The password is required" and "the secret: exercise" are prose.
    return len(value) >= (4 if is_password else 8) and bool(_NOT_A_WORD.search(value))
