"""Measure the filters: recall on planted data, changes to clean text, and speed beside datatrove's Gopher filter.

usage: python -m tools.bench_filters MEDQUAD.jsonl.gz MTS_DIALOG.csv BENCHMARKS [--only PART]...

Run it in a checkout. The part `personal` needs faker, `speed` needs datatrove, spacy and regex, and `names`, which runs
only on request, needs faker and the ner extra. docs/results.md has the results.
"""

import argparse
import collections
import csv
import gzip
import json
import random
import re
import statistics
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.data.filters import planted
from vaultgemma.data.filters import duplicates, words
from vaultgemma.data.filters.chain import Filters
from vaultgemma.data.filters.contamination import read_items
from vaultgemma.data.filters.settings import FilterConfig

CONFIG = FilterConfig()
LOCALES = "en_US en_GB en_CA en_IN de_DE fr_FR es_ES it_IT nl_NL pl_PL sv_SE pt_BR ru_RU zh_CN ko_KR"
# No rule was adjusted to these sentences. Whoever does that must replace them, or the figures are not held out.
UNLABELLED = ["They gave us {} and left.", "Okafor\t{}\tdischarged", "Updated: {}; see above"]
LABELLED = {
    "phone": ["Home phone no: {}", "You can text me on {}!", "Pharmacy line {}", "Mobile (preferred) {}", "T: {}"],
    "national_id": ["SSN on file: {}", "ID card no {}", "Citizen ID = {}", "His national identity number, {}, is new."],
    "record_number": ["Med Rec #: {}", "Patient No. {}", "Encounter ID\t{}", "Her MRN is {}.", "Lab ref {}"],
    "secret": ["api-key: {}", "The wifi password is {}", "--password {}", 'authToken = "{}";', "Passcode:{}"],
}


class Data(NamedTuple):
    medquad: list[str]
    mts: list[dict[str, str]]
    benchmarks: Path


def share(hits: list[bool]) -> str:
    return f"{sum(hits)}/{len(hits)} = {100 * sum(hits) / len(hits):.1f}%"


def hosts(data: Data, count: int) -> list[str]:
    """Random documents that the filters leave alone."""
    filters = Filters(CONFIG, [data.benchmarks])
    return [text for text in random.Random(0).sample(data.medquad, count) if filters.apply(text).text == text]


def halves(host: str, rng: random.Random) -> tuple[str, str]:
    cut = rng.choice([match.end() for match in re.finditer(r"\. |\n|$", host)])
    return host[:cut] + " ", " " + host[cut:]


def is_removed(filters: Filters, host: str, sentence: str, value: str, rng: random.Random) -> bool:
    """Whether the document is kept, with no letter or digit of the value left in it."""
    left, right = halves(host, rng)
    verdict = filters.apply(left + sentence.format(value) + right)
    rest = re.sub(r"\[[A-Z_]+\]|\W", "", verdict.text.removeprefix(left).removesuffix(right))
    allowed = iter(sentence.format(""))
    return not verdict.dropped and all(character in allowed for character in rest)


def held_out() -> Iterator[tuple[str, str, str]]:
    from faker import Faker

    rng = random.Random(0)
    Faker.seed(1)
    for locale in LOCALES.split():
        fake = Faker(locale)
        for _ in range(40):
            values = {
                "email": fake.email(safe=False),
                "phone": fake.phone_number(),
                "card": fake.credit_card_number(),
                "iban": fake.iban(),
                "ip_address": rng.choice([fake.ipv4, fake.ipv6])(),
                "national_id": fake.ssn(),
                "record_number": fake.bothify(rng.choice(["#######", "??-######", "###-###-###", "?####?##"])).upper(),
                "secret": rng.choice([fake.password, fake.sha1, fake.uuid4])(),
            }
            for kind, value in values.items():
                if kind in LABELLED:
                    yield f"{kind}, after a cue", rng.choice(LABELLED[kind]), value
                yield f"{kind}, alone", rng.choice(UNLABELLED), value


def personal(data: Data) -> None:
    filters, rng, texts = Filters(CONFIG), random.Random(0), hosts(data, 500)
    tuned = [(kind, *form) for kind, forms in planted.FORMS.items() for form in forms for _ in range(10)]
    for name, cases in (("tuned", tuned), ("held out", held_out())):
        hits = collections.defaultdict(list)
        for kind, sentence, value in cases:
            hits[kind].append(is_removed(filters, rng.choice(texts), sentence, value, rng))
        for kind in hits:
            print(f"{name}, {kind}: {share(hits[kind])}")


def names(data: Data) -> None:
    from faker import Faker

    Faker.seed(0)
    filters, rng = Filters(FilterConfig(names=True)), random.Random(0)
    fake = Faker(["en_US", "en_GB", "en_IN", "de_DE", "es_ES"])
    notes = [note for row in data.mts if len(note := row["section_text"]) < 200]
    notes = [note for note in rng.sample(notes, 40) if filters.apply(note).text == note]
    sentences = ["Seen with her son, {}.", "Patient: {}", "Dictated by Dr. {} today."]
    for style, case in (("as written", str), ("upper case", str.upper), ("lower case", str.lower)):
        values = [case(f"{fake.first_name()} {fake.last_name()}") for _ in range(60)]
        print(style, share([is_removed(filters, rng.choice(notes), rng.choice(sentences), v, rng) for v in values]))
    texts, start = hosts(data, 60), time.process_time()
    print("MedQuAD documents changed:", share([filters.apply(text).text != text for text in texts]))
    print(f"{size(texts) / 1e3 / (time.process_time() - start):.1f} kB/s")


def near_copies(texts: list[str]) -> dict[int, int]:
    """Each dropped document and the one it matched: in every bucket, all are compared with the earliest."""
    sketches = np.stack([duplicates.sketch(text) for text in texts])
    matched = {}
    for keys in duplicates.band_keys(sketches).T:
        _, earliest, bucket = np.unique(keys, return_index=True, return_inverse=True)
        later = np.flatnonzero(earliest[bucket] != np.arange(len(keys)))
        for index in later[duplicates.are_near(sketches[later], sketches[earliest[bucket[later]]], CONFIG)]:
            matched.setdefault(int(index), int(earliest[bucket[index]]))
    return matched


def jaccard(first: str, second: str) -> float:
    a, b = (set(words.ngrams(words.hashes(words.fold(t)), duplicates.SHINGLE_WORDS).tolist()) for t in (first, second))
    return len(a & b) / len(a | b) if a | b else 1


def edited(text: str, rate: float, rng: random.Random) -> str:
    parts = text.split()
    for place in rng.sample(range(len(parts)), max(round(rate * len(parts)), 1)):
        parts[place] = rng.choice(["", "indeed", f"{parts[place]} also"])
    return " ".join(parts)


def near(data: Data) -> None:
    rng, dropped = random.Random(0), near_copies(data.medquad)
    originals = [text for i, text in enumerate(data.medquad) if i not in dropped and len(text.split()) >= 50]
    edits: dict[str, Callable[[str], str]] = {
        "case and line breaks": lambda text: textwrap.fill(text.upper(), 60, break_long_words=False),
        "a header and a footer": lambda text: f"Copied from the archive.\n{text}\nLast reviewed in May.",
        "last 5% cut": lambda text: text[: len(text) * 95 // 100],
        "one word": lambda text: edited(text, 0, rng),
        **{f"{n}% of words": lambda text, n=n: edited(text, n / 100, rng) for n in (1, 2, 3, 5)},
    }
    sources = rng.sample(originals, 500 * len(edits))
    copies = [edit(text) for n, edit in enumerate(edits.values()) for text in sources[500 * n : 500 * (n + 1)]]
    dropped = near_copies(data.medquad + copies)
    hits = [len(data.medquad) + i in dropped for i in range(len(copies))]
    for n, name in enumerate(edits):
        print(f"{name}: {share(hits[500 * n : 500 * (n + 1)])}")
    similarity = [jaccard(*pair) for pair in zip(sources, copies, strict=True)]
    for low, high in ((0.95, 1.01), (0.9, 0.95), (0.85, 0.9), (0, 0.85)):
        print(f"Jaccard {low} to {high}:", share([h for h, s in zip(hits, similarity, strict=True) if low <= s < high]))


def contamination(data: Data) -> None:
    filters, rng, texts = Filters(FilterConfig.none(), [data.benchmarks]), random.Random(0), hosts(data, 500)
    forms: dict[str, Callable[[str, list[str]], str]] = {
        "question alone": lambda question, _: question,
        "with answers": lambda question, answers: "\n- ".join([question, *answers]),
        "lower case, no punctuation": lambda question, _: re.sub(r"[^\w\s]", "", question.lower()),
        "one word edited": lambda question, _: edited(question, 0, rng),
    }
    for path in sorted(data.benchmarks.glob("*.jsonl")):
        for name, form in forms.items():
            plants = [form(item.questions[0], item.answers) for item in read_items([path])]
            hits = [bool(filters.apply(plant.join(halves(rng.choice(texts), rng))).dropped) for plant in plants]
            print(f"{path.stem}, {name}: {share(hits)}")


def kind_of_copy(text: str, original: str) -> str:
    """A MedQuAD document is a question, a line break and an answer."""
    answer, other = (words.phrase(t.partition("\n")[2] or t) for t in (text, original))
    if answer == other:
        return "near duplicate, same answer"
    return f"near duplicate, other answer, {'over' if jaccard(text, original) >= CONFIG.near_similarity else 'under'}"


def clean(data: Data) -> None:
    filters = Filters(CONFIG, [data.benchmarks])
    corpora = {"MedQuAD": data.medquad, **{key: [row[key] for row in data.mts] for key in ("section_text", "dialogue")}}
    for name, texts in corpora.items():
        outcomes, kept = collections.defaultdict(list), {}
        for text in texts:
            verdict = filters.apply(text)
            if verdict.dropped or (key := duplicates.exact_key(verdict.text)) in kept:
                outcomes[verdict.dropped or "exact duplicate"].append(text)
                continue
            kept[key] = verdict.text
            if verdict.redactions:
                outcomes[f"redacted: {', '.join(sorted(verdict.redactions))}"].append(text)
        distinct = list(kept.values())
        for index, original in near_copies(distinct).items():
            outcomes[kind_of_copy(distinct[index], distinct[original])].append(distinct[index])
        print(f"{name}: {len(texts)} documents, {size(texts) / 1e6:.2f} MB")
        for outcome, some in sorted(outcomes.items()):
            print(f"  {outcome}: {len(some)} = {len(some) / len(texts):.2%}, {size(some) / size(texts):.2%} of bytes")


def size(texts: list[str]) -> int:
    return sum(len(text.encode(errors="surrogatepass")) for text in texts)


def whole(filters: Filters) -> Callable[[str], object]:
    def work(text: str) -> object:
        text = filters.apply(text).text
        return duplicates.exact_key(text), duplicates.sketch(text)

    return work


def speed(data: Data) -> None:
    from datatrove.data import Document
    from datatrove.pipeline.filters import GopherQualityFilter

    gopher, rates = GopherQualityFilter(), collections.defaultdict(list)
    contenders = {
        "ours": whole(Filters(CONFIG)),
        "ours, with benchmarks": whole(Filters(CONFIG, [data.benchmarks])),
        "Gopher": lambda text: gopher.filter(Document(text=text, id="")),
    }
    rejected = [contenders["Gopher"](row["section_text"]) is not True for row in data.mts]
    print("MTS-Dialog notes that Gopher drops:", share(rejected))
    for part in range(6):
        texts = data.medquad[part::12]
        for name, work in contenders.items():
            start = time.process_time()
            for text in texts:
                work(text)
            rates[name].append(size(texts) / 1e6 / (time.process_time() - start))
    for name, (_, *warm) in rates.items():
        print(f"{name}: {statistics.median(warm):.2f} MB/s ({min(warm):.2f} to {max(warm):.2f})")


def hostile(data: Data) -> None:
    """With thresholds that drop nothing, so that every rule reads all of the text."""
    lenient = FilterConfig(max_garbled=1, max_symbols=1, max_unbroken=1, max_repeated_lines=1, max_repeated_phrases=1)
    work = whole(Filters(lenient, [data.benchmarks]))
    for piece in ("1", "a@", " ", "a", "word ", "1 ", "\u0301\u0316"):
        seconds = []
        for megabytes in (1, 10):
            text, start = "x" + piece * (megabytes * 10**6 // size([piece])), time.process_time()
            work(text)
            seconds.append(time.process_time() - start)
        print(f"{piece!a}: {seconds[0]:.2f} s for 1 MB, {seconds[1]:.2f} s for 10 MB")


def main() -> None:
    parts = {part.__name__: part for part in (personal, near, contamination, clean, speed, hostile, names)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("medquad", "mts_dialog", "benchmarks"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", action="append", choices=parts)
    arguments = parser.parse_args()
    with gzip.open(arguments.medquad) as lines, arguments.mts_dialog.open(encoding="utf-8", newline="") as table:
        data = Data([json.loads(line)["text"] for line in lines], list(csv.DictReader(table)), arguments.benchmarks)
    for name in arguments.only or [name for name in parts if name != "names"]:
        print(f"== {name}", flush=True)
        parts[name](data)


if __name__ == "__main__":
    main()
