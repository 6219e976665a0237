"""Made-up personal data, in the forms that the rules were written for, and notes that hold none."""

import random
import string


def key(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length - 2)) + "A7"


def private_key(end=True):
    name = "RSA PRIVATE KEY"
    return f"-----BEGIN {name}-----\n{key(64)}\n{key(60)}==" + (f"\n-----END {name}-----" if end else "")


# Kind: (sentence, value).
FORMS = {
    "email": [
        ("Write to {}.", "jane.doe@example.com"),
        ("From: Jane <{}>", "J_Doe+lab@mail.example.co.uk"),
        ("See mailto:{}?subject=x", "o'neil@example.org"),
        ("Correo: {}", "josé.muñoz@clínica.example"),
        ("请发邮件到{}谢谢", "wang123@example.cn"),
        ("Write to {} today", "jane [at] example [dot] com"),
        ("Write to {} today", "jane(at)example.org"),
        ("Write to {} today", "jane dot doe at example dot com"),
        ("Write to {} today", "jane @ example.com"),
        ("/reset?user={}&step=2", "jane%40example.com"),
        ("メール：{}", "ｔａｒｏ＠ｅｘａｍｐｌｅ．ｊｐ"),
    ],
    "phone": [
        ("Her daughter, {}, was told.", "(617) 555-0142"),
        ("Her daughter, {}, was told.", "617-555-0142"),
        ("Her daughter, {}, was told.", "617.555.0142"),
        ("Her daughter, {}, was told.", "617 555 0142"),
        ("Her daughter, {}, was told.", "1-800-555-0199 ext. 12"),
        ("Her daughter, {}, was told.", "617\u2011555\u20110142"),
        ("Her daughter, {}, was told.", "+1 (555) 123-4567"),
        ("Her daughter, {}, was told.", "+44 (0)20 7946 0958"),
        ("Her daughter, {}, was told.", "+4915123456789"),
        ("Her daughter, {}, was told.", "0049 30 1234567"),
        ("Her daughter, {}, was told.", "020 7946 0958"),
        ("Sa fille, {}, est venue.", "01 99 00 45 67"),
        ("Sua filha, {}, veio.", "(11) 91234-5678"),
        ("娘は{}です。", "090-1234-5678"),
        ("Try {} 3 times", "+33 1 99 00 45 67"),
        ("Call {} 24 hours a day.", "617-555-0142"),
        ("Phone: {}", "6175550142"),
        ("Call her back at {}.", "555-0142"),
        ("Tel. (home): {}", "612 34 56 78"),
        ("联系电话：{}。", "13812345678"),
    ],
    "card": [
        ("Paid with {}.", "4111 1111 1111 1111"),
        ("Paid with {} 12/27", "5555-5555-5555-4444"),
        ("Paid with {} 737", "4111 1111 1111 1111"),
        ("Paid with {}.", "4012888888881881"),
        ("Paid with {}.", "3782 822463 10005"),
        ("Ann,{},12/27", "2223003122003222"),
        ("Credit card no. {}", "1234 5678 9012 3456"),
    ],
    "iban": [
        ("Pay to {} by May.", "DE89 3704 0044 0532 0130 00"),
        ("Pay to {}.", "GB82WEST12345698765432"),
        ("Pay to {} BIC", "BE68 5390 0754 7034"),
        ("Pay to {}.", "fr14 2004 1010 0505 0001 3m02 606"),
        ("Pay to {}.", "NL91-ABNA-0417-1643-00"),
    ],
    "ip_address": [
        ("Login from {}.", "203.0.113.7"),
        ("http://{}:8080/x", "192.0.2.1"),
        ("Login from {}.", "2001:db8::8a2e:370:7334"),
        ("Login from [{}]:443", "2001:0DB8:0000:0000:0000:FF00:0042:8329"),
        ("Login from {}: denied", "fe80::1"),
    ],
    "national_id": [
        ("Ann Lee, {}, agreed.", "123-45-6789"),
        ("SSN: {}", "123456789"),
        ("Her social security number is {}.", "123 45 6789"),
        ("NHS No. {}", "943 476 5919"),
        ("Passport # {}", "X1234567"),
        ("Driver's license: {}", "D123-4567-8901"),
        ("Ann Lee, {}, agreed.", "AB 12 34 56 C"),
        ("Ana, {}, firmó.", "12345678Z"),
        ("Ana, {}, assinou.", "111.444.777-35"),
        ("Mario, {}, firma.", "RSSMRA85T10A562S"),
        ("王某，{}，同意。", "11010519491231002X"),
    ],
    "record_number": [
        ("MRN: {}", "00482913"),
        ("(MRN{})", "4482913"),
        ("Medical record number {}, seen today.", "44-82-913"),
        ('{{"patient_id": "{}"}}', "PT-2021-00417"),
        ("Acct #{}", "V00123456789"),
        ("Member ID is {}.", "XJH123456789"),
        ("Medicare number: {}", "1EG4-TE5-MK73"),
        ("**Hospital No:** {}", "448 291 3301"),
        ("住院号：{}。", "20231187"),
    ],
    "secret": [
        ("Use {} here", "AKIA" + key(16, string.ascii_uppercase)),
        ("Use {} here", "ghp_" + key(36)),
        ("Use {} here", "sk-proj-" + key(48)),
        ("Use {} here", "xoxb-" + key(40)),
        ("Use {} here", ".".join(["eyJ" + key(20), "eyJ" + key(40), key(43)])),
        ("Key:\n{}\nThanks", private_key()),
        ("Key:\n{}\nThanks", private_key(end=False)),
        ("postgres://app:{}/x", key(12) + "@db.example.com"),
        ("Authorization: Bearer {}", key(32)),
        ("DB_PASSWORD={}", key(10)),
        ("Password: {}", "swordfish"),
        ("My password is {}.", "Tulip42!"),
        ('{{"api_key": "{}"}}', key(32)),
        ("aws_secret_access_key = {}", key(40)),
    ],
}

NOTES = [
    "None.",
    "BP 120/80",
    "++",
    "-",
    "\uf0b7 Afebrile",
    "T 98.6 HR 72 RR 16 BP 120/80 SpO2 98% Wt 81.5 kg",
    "WBC 4500 5200 6100 4800\nPlt 250 310 275\nNa 139 141 138 140 137",
    "CK 450 620 1345; lipase 250 310 1204 U/L",
    "Intake 240 360 1200 mL; output 250 300 1150; balance +350 200",
    "Given at 0800 1200 1600 2000. Checks 08 12 16 20 24. 0800 120 80",
    "Metformin 500-1000 mg; titrate 250-500-1000 mg; vitamin D 50000 IU; penicillin 2400000 units",
    "Seen 2021-03-04 10:30:15, 03/04/2021, 04.03.2021 1030, 01-02-2020 0800 and 20210304103015.",
    "ICD-10 E11.9, I10, S72.001A, Z79.4; ICD-9 250.00 401.9; CPT 99213 93000; LOINC 4548-4; SNOMED 44054006",
    "NDC 0002-3227-30, 00093-0058-01 and 50090-2875-0",
    "Called 03/04/2021. Last contact 2021-03-04. Cell count 4500000. Medicare 2019-2020. Group no. 2.",
    "MD called at 0800 120/80. Call 0800-1700. Viral load reached 1000000. Dial 1-800-MEDICARE.",
    "OD +2.25 -1.50 x 180, OS +1.75 -0.75 170. Pulses +2 2 2 2.",
    "pH 7.35 40 95 24; pH 7.35-7.45; ABG 7.41/38/92/24",
    "Thrombin is EC 3.4.21.5; see section 4.2.1.3 and version 1.2.3.4. BCR::ABL1, c.1521_1523del, rs113993960, 46,XX",
    "NCT01234567, PMID 12345678, doi:10.1001/jama.2020.1585, OMIM 219700, NM_000492.4, chr7:117559590-117559593",
    "O2 @ 2L, 2 tabs@8.30am. The password is required. The secret: exercise. Bearer of-bad-news-again.",
    "+--------------------+----------+\n".join(f"| Test {i:<13} | {i * 7 % 11:<8} |\n" for i in range(40)),
    "\n".join(f"{hour:02}:00 BP 120/80 HR 72 RR 16 T 37.0 SpO2 98 alert" for hour in range(24)),
    "\n".join(f"{part}: ______________________________" for part in "Name Date Allergies Drugs Diet Signed".split()),
    "患者男性，65岁，因胸痛3小时入院。血压150/90mmHg，心率88次/分。" + "".join(map(chr, range(0x4E00, 0x5200))),
    "Пациент жалуется на головную боль. АД 130/85.",
    "मरीज़ को तीन दिन से बुखार है।",
    "ผู้ป่วยมีไข้สามวัน",
    "المريض يعاني من صداع منذ ٣ أيام",
]
