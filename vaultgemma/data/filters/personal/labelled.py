"""Finds numbers that only the words before them give away, as in "MRN 4417820"."""

import re
from collections.abc import Container, Iterator

from vaultgemma.data.filters.personal.spans import Span

_NUMBER = r"\.?[ _-]?(?:number|num|nbr|no|nr|id|identifier|#)"
_LABELS = {
    "phone": (
        r"(?:tele|cell ?)?phone|ph(?=[.:# ]{1,3}\(?\d{3})|fax|mob(?:ile?)?|cell|pager|whatsapp|call(?:ed|back)?|dial"
        r"|ring|text|sms|tty|contact|reach(?:ed|able)?|t[eé]l[eé]?(?:phone|fono|fone|fon|foon)?|handy"
        r"|m[oó]vil|celular|portable|тел(?:ефон)?"
    ),
    "card": rf"(?:credit|debit|payment|bank) card|card{_NUMBER}|visa|master ?card|amex",
    "national_id": (
        r"ssn|ss ?#|soc(?:ial|\.)? sec(?:urity)?|social insurance|national insurance|nino|nhs|itin"
        r"|id(?:entity)? card|passport"
        rf"|(?:national|tax|taxpayer|personal|state|government|citizen|identity|identification|sin|tin|ein){_NUMBER}"
        r"|driv(?:er'?s?|ing) licen[cs]e|aadhaa?r|pan card|bsn|cpf|dni|nif|curp|pesel|personnummer|codice fiscale"
        r"|steuer-?id|s[eé]curit[eé] sociale|снилс|инн|паспорт"
    ),
    "record_number": (
        r"mrn|csn|chart|medical record|health record|npi|dea|mbi|medicare|medicaid|acct|accession|uhid"
        r"|(?:patient|pt|record|chart|hospital|unit|account|member(?:ship)?|subscriber|policy|group|insurance|claim"
        r"|case|encounter|visit|admission|specimen|employee|student|customer|licen[cs]e|beneficiary|health plan|file"
        rf"|routing|serial|mr|rx|prescription){_NUMBER}"
        r"|fallnummer|patientennummer|dossier|historia cl[ií]nica"
    ),
}
# In Korean, Chinese, Japanese, Thai, Lao, Khmer and Burmese. They are tried only at a character that is not ASCII.
_ASIAN_LABELS = {
    "phone": (
        r"전화|휴대폰|연락처|电话|電話|手机|手機|传真|傳真|致电|致電|拨打|撥打|联系方式|聯絡方式|携帯|連絡先|ファックス"
        r"|โทร(?: ?ศัพท์|สาร)?|เบอร์|มือ ?ถือ|ໂທ(?:ລະສັບ)?|ມື ?ຖື|ទូរស័[ពប]្ទ|ទូរសព្ទ|ဖုန်း"
    ),
    "card": (
        r"카드 ?번호|信用卡|银行卡|銀行卡|卡[号號]|クレジットカード|カード番号"
        r"|บัตร ?(?:เครดิต|เดบิต)|ບັດ ?ເຄຣດິດ|ប័ណ្ណ ?ឥណទាន|កាត ?ឥណទាន|ခရက်ဒစ် ?ကတ်"
    ),
    "national_id": (
        r"주민등록|여권|身份[证證]|身分證|护照|護照|驾驶证|社保卡|マイナンバー|個人番号|パスポート|旅券|免許証"
        r"|ประชาชน|หนังสือ ?เดินทาง|พาสปอร์ต|ບັດ ?ປະຈ(?:ຳ|ໍາ) ?ຕົວ|ໜັງສື ?ຜ່ານແດນ|អត្តសញ្ញាណ ?ប័ណ្ណ|លិខិត ?ឆ្លងដែន"
        r"|မှတ်ပုံတင်|နိုင်ငံကူး ?လက်မှတ်"
    ),
    "record_number": (
        r"환자 ?번호|(?:病历|病歷|病案|住院|门诊|門診|患者编|患者編|[账帐帳賬])[号號]"
        r"|カルテ|(?:患者|診察券|保険証|口座)(?:番号|id)"
        r"|เวชระเบียน|(?:เลขที่|เลข|รหัส|ประจำตัว) ?(?:ผู้ป่วย|บัญชี)|(?:ເລກ|ລະຫັດ) ?(?:ຄົນເຈັບ|ບັນຊີ)"
        r"|លេខ ?(?:អ្នកជំងឺ|គណនី)|(?:လူနာ|အကောင့်) ?(?:နံပါတ်|အမှတ်)"
    ),
}
_KINDS = "|".join(f"(?P<{kind}>{_LABELS[kind]}|(?![ -~])(?:{_ASIAN_LABELS[kind]}))" for kind in _LABELS)
_LETTER = "[a-zà-ÿа-я]"
# A label may begin and end anywhere but between two such letters: 护照E1234567 is a label and its value.
_LABEL = re.compile(rf"(?!(?<={_LETTER}){_LETTER})(?=\w)(?:{_KINDS})(?!(?<={_LETTER}){_LETTER})")

_FILLER = (
    r"number|num|no|nr|id|is|was|n[°º]|n[uú]m[eé]ro|[号號][码碼]?|字號|番号|번호|是|为|為|は|는"
    r"|หมายเลข|เลขที่|เลข|ติดต่อ|ที่|คือ|ເລກທີ|ເລກ|ແມ່ນ|លេខ|គឺ|နံပါတ်|အမှတ်|မှာ|သည်"
)
_PHONE_FILLER = rf"{_FILLER}|at|on|me|us|her|him|them|back|home|work|office|[a-z]{{3,12}}(?=,)"
_GAP = r"""[\s:#.=*_|"'>,【】-]{0,12}+"""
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
        rf"(?:{_GAP}(?:{_PHONE_FILLER if kind == 'phone' else _FILLER})(?:(?<![a-z])|(?![a-z]))){{0,4}}"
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
    r"|[\d.-]{1,15} ?(?:mg|mcg|ml|cc|g|kg|iu|units|cells|copies|/[uµμ]l)\b",
    re.ASCII,
)


def numbers(lower: str, start: int, end: int, *, kinds: Container[str]) -> Iterator[Span]:
    for label in _LABEL.finditer(lower, start, end):
        kind = label.lastgroup or ""
        if kind in kinds and (match := _AFTER_LABEL[kind].match(lower, label.end())):
            enough = len(_DIGIT.findall(match[1])) >= _MIN_DIGITS[kind]
            if enough and not _DATE_OR_AMOUNT.match(lower, match.start(1)):
                first = match.start(1)
                if match[1].startswith("(") and ")" not in match[1]:  # That bracket is the sentence's.
                    first += 1
                yield Span(first, match.end(), kind)
