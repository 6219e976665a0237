"""Finds numbers that only the words before them give away, as in "MRN 4417820"."""

import re
from collections.abc import Container, Iterator

from vaultgemma.data.filters.spans import Span

_NUMBER = r"\.?[ _-]?(?:number|num|nbr|no|nr|id|identifier|#)"
_LABELS = {
    "phone": (
        r"(?:tele|cell ?)?phone|ph(?=[.:# ]{1,3}\(?\d{3})|fax|mob(?:ile?)?|cell|pager|whatsapp|call(?:ed|back)?|dial"
        r"|ring|text|sms|tty|contact|reach(?:ed|able)?|t[eé]l[eé]?(?:phone|fono|fone|fon|foon)?|handy"
        r"|m[oó]vil|celular|portable|тел(?:ефон)?|电话|電話|手机|手機|携帯|전화|휴대폰"
    ),
    "card": rf"(?:credit|debit|payment|bank) card|card{_NUMBER}|visa|master ?card|amex|信用卡|卡号",
    "national_id": (
        r"ssn|ss ?#|soc(?:ial|\.)? sec(?:urity)?|social insurance|national insurance|nino|nhs|itin"
        r"|id(?:entity)? card|passport"
        rf"|(?:national|tax|taxpayer|personal|state|government|citizen|identity|identification|sin|tin|ein){_NUMBER}"
        r"|driv(?:er'?s?|ing) licen[cs]e|aadhaa?r|pan card|bsn|cpf|dni|nif|curp|pesel|personnummer|codice fiscale"
        r"|steuer-?id|s[eé]curit[eé] sociale|снилс|инн|паспорт|身份证|身分證|护照|マイナンバー|주민등록"
    ),
    "record_number": (
        r"mrn|csn|chart|medical record|health record|npi|dea|mbi|medicare|medicaid|acct|accession|uhid"
        r"|(?:patient|pt|record|chart|hospital|unit|account|member(?:ship)?|subscriber|policy|group|insurance|claim"
        r"|case|encounter|visit|admission|specimen|employee|student|customer|licen[cs]e|beneficiary|health plan|file"
        rf"|routing|serial|mr|rx|prescription){_NUMBER}"
        r"|fallnummer|patientennummer|dossier|historia cl[ií]nica|病历号|病案号|住院号|カルテ"
    ),
}
_LABEL = re.compile(
    rf"(?<![a-zà-ÿа-я])(?:{'|'.join(f'(?P<{kind}>{labels})' for kind, labels in _LABELS.items())})(?![a-zà-ÿа-я])"
)

_FILLER = r"number|num|no|nr|id|is|was|n[°º]|n[uú]m[eé]ro|号码|号|番号|번호|是|为|は|는"
_PHONE_FILLER = rf"{_FILLER}|at|on|me|us|her|him|them|back|home|work|office|[a-z]{{3,12}}(?=,)"
_GAP = r"""[\s:#.=*_|"'>,-]{0,12}+"""
_CODE = r"(?:[a-z]{1,4}[-/]?){0,2}\d[a-z0-9]{0,24}+(?:[-./][a-z]{0,4}\d[a-z0-9]{0,24}+){0,5}+"
_GROUP_END = r"(?![\w/:]|[.-]\d)"
_VALUES = {
    # Forms without spaces come first, or "call 617-555-0142 24 hours a day" would lose its 24.
    "phone": (
        r"(?:(?:\(\d{2,4}\) ?)?\d{3,4}-\d{4}(?![.-]\d)|\+?\d(?:[.-]?\d){8,14}"
        r"|\(?\+?\d(?:(?:[ .-]|\)[ -]?| ?\(|/(?=\d{3}))?\d){6,14})(?!\d|[/:]\d\d?\b)"
    ),
    "card": r"\d{12,19}(?!\d)|\d{4}(?:[ -]\d{4,6}){2,3}(?!\d)",
    "national_id": (
        rf"(?:[a-z]{{2}} )?\d{{1,4}}(?: \d{{2,6}}{_GROUP_END}){{1,6}}(?: [a-d]\b)?|[a-z]{{0,5}}{_CODE}(?:-[a-z]\b)?"
    ),
    "record_number": rf"\d{{2,4}}(?: \d{{2,4}}{_GROUP_END}){{2,3}}|\d{{3,4}} \d{{3,4}}{_GROUP_END}|(?!1-8\d\d-){_CODE}",
}
_AFTER_LABEL = {
    kind: re.compile(
        rf"(?:{_GAP}(?:{_PHONE_FILLER if kind == 'phone' else _FILLER})(?![a-z])){{0,4}}"
        rf"(?:\)|\.? ?\([a-z ]{{1,10}}\))?{_GAP}\(??({value})",
        re.ASCII,
    )
    for kind, value in _VALUES.items()
}
_MIN_DIGITS = {"phone": 7, "card": 12, "national_id": 4, "record_number": 4}
_DIGIT = re.compile("[0-9]")

_YEAR, _TIME = r"(?:19|20)\d\d", r"[0-2]\d[0-5][05]"
_DATE_OR_AMOUNT = re.compile(
    rf"(?:\d\d?([./-])\d\d?\1(?:\d\d){{1,2}}|{_YEAR}([./-])\d\d?\2\d\d?|{_YEAR}(?:-{_YEAR})?|{_TIME}[ -]{_TIME}"
    r"|\d{1,3}/\d{1,3}|\d{1,4}\.\d{1,2}|\d{1,3}0{4,6})(?![\w-]|[./]\d)"
    r"|[\d.-]{1,15} ?(?:mg|mcg|ml|cc|g|kg|iu|units|cells|copies|/[uµμ]l)\b"
)


def numbers(lower: str, start: int, end: int, *, kinds: Container[str]) -> Iterator[Span]:
    for label in _LABEL.finditer(lower, start, end):
        kind = label.lastgroup or ""
        if kind in kinds and (match := _AFTER_LABEL[kind].match(lower, label.end())):
            enough = len(_DIGIT.findall(match[1])) >= _MIN_DIGITS[kind]
            if enough and not _DATE_OR_AMOUNT.match(lower, match.start(1)):
                opened = match[1].startswith("(") and ")" not in match[1]
                yield Span(match.start(1) + opened, match.end(), kind)
