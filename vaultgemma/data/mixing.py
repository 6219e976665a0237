"""Mix prepared folders. A mix names its sources and the stretches that it takes of each, and copies no tokens."""

import contextlib
import itertools
import json
import logging
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vaultgemma.data import passages, public, sequences, thinning
from vaultgemma.data.sequences import MANIFEST, Sequences, Source
from vaultgemma.errors import InputError, check_range
from vaultgemma.runtime.markup import in_markdown
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
_CARD = "DATA_CARD.md"
_MOST_SHARED = 0.02  # Of a private source's text. Unrelated ones share some quotations and notices.
_KEPT_KEYS = ("version", "id", "group_key")  # Of a manifest: those that a repeated mix takes from the earlier one.

# What a mix can add to the report's list of what is outside the guarantee.
_LENGTHS = (
    "The mean length of each private source's {unit}s, rounded to steps of 4.4%. It set how many the mix takes, so it "
    "is disclosed like their number, and the guarantee takes it as given."
)
_USERS = (
    "A person who is a user in several of the mix's sources, and so has the weaker guarantee of that many units. It "
    "is declared that nobody is, and nothing checks that."
)
_OVERLAP = "Any text that the mix's private sources share, which is in a unit of each. That was allowed, unchecked."


@dataclass(frozen=True, kw_only=True)
class Taken:
    """What a mix takes of one of the folders that it was given."""

    path: str
    id: str
    weight: float | None
    units: int
    sequences: int
    tokens: int
    tokens_estimated: bool  # From the number of sequences, for a part of very many documents or users.
    share: float  # Of the mix's tokens.
    kept: float  # The share of the folder's units.


@dataclass(frozen=True, kw_only=True)
class Mixed:
    """As private as the text: only the ids and the number of units are ever disclosed."""

    path: str
    id: str
    unit: str
    units: int
    sequences: int
    tokens: int
    sources: list[Taken]
    padded: bool = False  # Whether it hides who is present. Its units and its sources' then include blanks.

    def in_words(self) -> str:
        owners = "" if self.unit == "sequence" else f" of {self.units:,} {self.unit}s"
        lines = [f"{self.path} mixes {self.sequences:,} sequences ({self.tokens:,} tokens){owners}:"]
        for source in self.sources:
            part = "whole" if source.kept == 1 else f"thinned to {source.kept:.1%}"
            lines.append(f"- {source.path}, {part}: {_tokens(source)} tokens, or {source.share:.1%} of the mix.")
        whole = [source.path for source in self.sources if source.kept == 1]
        if 0 < len(whole) < len(self.sources):
            lines.append(f"With these weights, more would repeat {' and '.join(whole)}. A source is never repeated.")
        if self.padded:
            lines.append(
                f"The {self.unit}s include blank ones. The other counts hint at how many, so keep them private."
            )
        return "\n".join([*lines, f"Keep the sources: the mix holds no tokens. Its card is {self.path}/{_CARD}."])


class _Part(NamedTuple):
    source: Source
    stretches: np.ndarray
    tokens: int
    is_estimate: bool


def mix(
    data: Sequence[str | Path],
    out: str | Path,
    *,
    weights: Sequence[float] | None = None,
    tokens: float | None = None,
    weigh: str | None = None,
    disjoint_users: bool = False,
    allow_overlap: bool = False,
) -> Mixed:
    """Write the folder `out`, which can stand wherever a prepared folder can.

    The same call again leaves the mix as it is, but for noting where its sources are now. Any other is refused.

    Args:
        data: Prepared folders or mixes, with one tokenizer, sequence length and unit.
        out: The folder to create.
        weights: Each folder's share. Without them, all of every folder is taken.
        tokens: The size of the mix. By default it is the most that the weights allow without repeating a unit.
        weigh: What the weights are shares of: "tokens", or "units", which depend on no text. The default is tokens,
            but private documents and users have none: shares of their tokens disclose their rounded mean length.
        disjoint_users: Declare that no person is a user in two of the folders.
        allow_overlap: Accept private folders that share much of their text.
    """
    data = [data] if isinstance(data, str | Path) else data
    _check_request(len(data), weights, tokens, weigh)
    folder, inputs = files.stored_path(out), [Sequences(name) for name in data]
    _check_alike(inputs)
    for each in inputs:
        public.check_still_declared(each)
    sources = [source for each in inputs for source in each.sources]
    private = [source for source in sources if not public.is_public(source)]
    _check_distinct(sources)
    assumptions = [assumption for each in inputs for assumption in each.assumptions]
    assumptions += _about_users(inputs, private, is_declared=disjoint_users)
    assumptions += _about_overlap(inputs, private, is_allowed=allow_overlap)

    kept = [Fraction(1)] * len(inputs)
    if weights is not None:
        assumptions += _about_lengths(inputs[0].unit, private, weigh)
        kept = _kept(inputs, private, weights, tokens, weigh or "tokens")
    parts = [_parts(each, share) for each, share in zip(inputs, kept, strict=True)]

    manifest = _manifest(folder, inputs, [*itertools.chain(*parts)], private, assumptions)
    earlier = _earlier(folder, manifest)
    manifest |= {key: earlier[key] for key in _KEPT_KEYS} if earlier else {}
    mixed = _summary(str(out), manifest, inputs, weights, parts)
    if manifest != earlier:
        card = _card(mixed, manifest, public.not_private(manifest["not_private"], sources))
        _write(folder, manifest, _lead(inputs), card)
    return mixed


def _check_request(count: int, weights: Sequence[float] | None, tokens: float | None, weigh: str | None) -> None:
    if weigh not in (None, "tokens", "units"):
        raise InputError(f"--weigh is {weigh!r}. Choose tokens or units.")
    check_range("--tokens", tokens, at_least=1)
    if count < (2 if tokens is None else 1):
        raise InputError("A mix needs at least two prepared folders, or one and a weight and --tokens to thin it to.")
    if weights is None:
        if tokens is not None or weigh is not None:
            raise InputError("--tokens and --weigh need --weights, without which all of each folder is taken.")
        return
    if len(weights) != count:
        raise InputError(
            f"There are {count} folders, and --weights has {len(weights)}. Give a number for each, with commas and no "
            "spaces, as in 5,3,2."
        )
    for weight in weights:
        check_range("A number in --weights", weight, above=0)
    if tokens is not None and weigh == "units":
        raise InputError("--tokens would make the mix depend on its tokens, which --weigh units avoids. Remove one.")


def _check_alike(inputs: list[Sequences]) -> None:
    first = inputs[0]
    for other in inputs[1:]:
        for flag, ours, theirs in [
            ("--tokenizer", first.tokenizer.identity[:12], other.tokenizer.identity[:12]),
            ("--seq-len", first.sequence_length, other.sequence_length),
            ("--unit", first.unit, other.unit),
        ]:
            if ours != theirs:
                raise InputError(
                    f"{first.folder} and {other.folder} differ in {flag} ({ours} and {theirs}), and a run has only "
                    "one. Prepare one of them again as the other was."
                )
        if first.tokenizer.eos_id != other.tokenizer.eos_id:
            raise InputError(
                f"{first.folder} ends its documents with the id {first.tokenizer.eos_id}, and {other.folder} with "
                f"{other.tokenizer.eos_id}. Prepare both again, with the model itself as --tokenizer."
            )
    chats = [each for each in inputs if each.has_conversations]
    for other in chats[1:]:
        if other.tokenizer.profile.template != chats[0].tokenizer.profile.template:
            raise InputError(
                f"{chats[0].folder} and {other.folder} were written by different chat templates, and a model has only "
                "one. Prepare one of them again as the other was."
            )


def _lead(inputs: list[Sequences]) -> Sequences:
    """The input whose tokenizer the mix keeps: one that has the template of its conversations, if there are any."""
    return max(inputs, key=lambda each: (each.has_conversations, bool(each.tokenizer.profile)))


def _check_distinct(sources: list[Source]) -> None:
    """Guarantee: no unit is in the mix twice, which would double its chance of being sampled."""
    for first, second in itertools.combinations(sources, 2):
        # An audit's copy of a mix is one folder that stands for several.
        ours, theirs = ({each.id, *each.manifest.get("source_ids", ())} for each in (first, second))
        if ours & theirs:
            names = " and ".join(dict.fromkeys([str(first.folder), str(second.folder)]))
            raise InputError(
                f"One prepared folder would be in the mix twice: {names}. Its units would then be sampled more often "
                "than ε allows for. Name it once, and in no mix beside it."
            )
        if sequences.is_same_text(first.manifest, second.manifest):
            raise InputError(
                f"{first.folder} and {second.folder} were prepared from the same text, which would then be sampled "
                "more often than ε allows for. Leave one out."
            )


def _unchecked_pairs(inputs: list[Sequences], private: list[Source]) -> list[tuple[Source, Source]]:
    """Of private sources that no earlier mix has joined. Public text needs no protection, however often it occurs."""
    groups = [[source for source in each.sources if source in private] for each in inputs]
    return [pair for ours, theirs in itertools.combinations(groups, 2) for pair in itertools.product(ours, theirs)]


def _about_users(inputs: list[Sequences], private: list[Source], *, is_declared: bool) -> list[str]:
    """Guarantee: a person can be two units only if the owner has declared that nobody is, and the report says so."""
    if inputs[0].unit != "user":
        if is_declared:
            raise InputError(f"--disjoint-users is about users, and these folders have {inputs[0].unit}s. Remove it.")
        return []
    if not (pairs := _unchecked_pairs(inputs, private)):
        return []
    if not is_declared:
        raise InputError(
            f"A person may be a user in both {pairs[0][0].folder} and {pairs[0][1].folder}, and would then be two "
            "units, with a weaker guarantee than ε. Prepared folders keep no ids to tell. Give their inputs to one "
            "`vaultgemma prepare`, which joins each user's records. If nobody is in two of them, pass --disjoint-users."
        )
    return [_USERS]


def _about_overlap(inputs: list[Sequences], private: list[Source], *, is_allowed: bool) -> list[str]:
    """Guarantee: what the report will say follows from the request, and not from what the text turns out to hold."""
    pairs = _unchecked_pairs(inputs, private)
    if is_allowed:
        return [_OVERLAP] if pairs else []
    tables = {source.id: public.passages_of(source) for source in private if pairs}
    for first, second in pairs:
        if (share := passages.shared_share(tables[first.id], tables[second.id])) > _MOST_SHARED:
            raise InputError(
                f"{first.folder} and {second.folder} share about {share:.0%} of the smaller one's text, which would "
                "be in two units, with a weaker guarantee than ε. Prepare them together, or leave that text out of "
                "one. To accept that, pass --allow-overlap."
            )
    return []


def _about_lengths(unit: str, private: list[Source], weigh: str | None) -> list[str]:
    """Guarantee: private text decides how many units a mix has only if the owner has asked for that."""
    private = [source for source in private if not source.is_packed]
    if not private or weigh == "units":
        return []
    if padded := [source for source in private if source.manifest.get("paddings")]:
        raise InputError(
            f"{padded[0].folder} hides how many {unit}s it has, and its tokens would show that in the size of the mix. "
            "Pass `--weigh units`, or prepare it with `--public-count`."
        )
    if weigh is None:
        raise InputError(
            f"{private[0].folder} holds private {unit}s. With shares of tokens, their mean length would decide how "
            f"many the mix takes, and every report shows that number, so one long {unit} could show in it. Pass "
            f"`--weigh units` for shares of {unit}s, which depend on no text. To declare each source's rounded mean "
            "length public, pass `--weigh tokens`."
        )
    return [_LENGTHS.format(unit=unit)]


def _kept(
    inputs: list[Sequences], private: list[Source], weights: Sequence[float], tokens: float | None, weigh: str
) -> list[Fraction]:
    """The share of each folder's units that the weights leave in. Guarantee: none is over 1."""

    def size(source: Source) -> Fraction:
        each = 1 if weigh == "units" else thinning.tokens_per_unit(source, is_public=source not in private)
        return thinning.units_in(source.stretches) * Fraction(each)

    sizes = [sum(map(size, each.sources), Fraction(0)) for each in inputs]
    exact = [Fraction(str(float(weight))) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    total = thinning.largest(sizes, shares)
    if tokens is not None:
        if tokens > total:
            scarce = next(each for each, own, share in zip(inputs, sizes, shares, strict=True) if own / share == total)
            raise InputError(
                f"--tokens asks for {tokens:,.0f}, and with these weights at most {int(total):,} fit: more would "
                f"repeat {scarce.folder}, and every unit must be sampled at one rate. Ask for that many, or lower its "
                f"weight. All the folders together have about {int(sum(sizes)):,}."
            )
        total = Fraction(tokens)
    return [share * total / own for share, own in zip(shares, sizes, strict=True)]


def _parts(data: Sequences, share: Fraction) -> list[_Part]:
    parts = []
    for source in data.sources:
        stretches = thinning.thinned(source, round(share * thinning.units_in(source.stretches)))
        if not len(stretches):
            raise InputError(
                f"These weights would take less than one {data.unit} of {source.folder}. Raise its weight, or leave "
                "it out."
            )
        tokens, is_estimate = thinning.tokens_in(source, stretches, may_read=not files.is_remote(source.folder))
        parts.append(_Part(source, stretches, tokens, is_estimate))
    return parts


def _manifest(
    folder: Path, inputs: list[Sequences], parts: list[_Part], private: list[Source], assumptions: list[str]
) -> dict[str, Any]:
    entries = [_entry(folder, part) | {"public": part.source not in private} for part in parts]
    stretches = np.concatenate([part.stretches for part in parts])
    if not stretches["sequences"]["count"].any():
        raise InputError(f"The filters emptied every {inputs[0].unit} that this mix would take. Make it larger.")
    manifest = {
        "version": sequences.VERSION,
        "id": secrets.token_hex(16),
        "group_key": secrets.token_hex(32),
        "unit": inputs[0].unit,
        "units": thinning.units_in(stretches),
        "sequence_length": inputs[0].sequence_length,
        "tokenizer": inputs[0].tokenizer.identity,
        "tokenizer_profile": _lead(inputs).tokenizer.profile.digest,
        "has_prompts": any(each.has_prompts for each in inputs),
        "sequences": int(stretches["sequences"]["count"].sum()),
        "fingerprint": files.digest({"parts": [[entry["fingerprint"], entry["stretches"]] for entry in entries]}),
        "not_private": [*dict.fromkeys(reason for each in inputs for reason in each.not_private)],
        "assumptions": [*dict.fromkeys(assumptions)],
        "source_ids": [*dict.fromkeys(data_id for each in inputs for data_id in each.source_ids or [each.id])],
        "sources": entries,
    }
    if any(each.has_conversations for each in inputs):
        manifest["has_conversations"] = True
    if paddings := _paddings(private):
        manifest["paddings"] = paddings
    for name in inputs[0].text_digests:  # As if the sources had been prepared together.
        manifest[name] = f"{sum(int(each.text_digests[name], 16) for each in inputs) % 2**256:064x}"
    return manifest


def _paddings(private: list[Source]) -> list[dict[str, Any]]:
    """Guarantee: a mix claims to hide who is present only if every private source does, and pays for each of them."""
    each = [source.manifest.get("paddings", []) for source in private]
    if any(each) and not all(each):
        _log.warning(
            "%s is not padded, so the mix does not hide who is present. Prepare it again to have that.",
            private[each.index([])].folder,
        )
    return [*itertools.chain(*each)] if all(each) else []


def _entry(folder: Path, part: _Part) -> dict[str, Any]:
    here, there = sequences.normal_path(folder), sequences.normal_path(part.source.folder)
    is_beside = files.is_remote(folder) == files.is_remote(part.source.folder)
    return {
        "id": part.source.id,
        "fingerprint": part.source.manifest["fingerprint"],
        "path": there,
        "relative": os.path.relpath(there, here) if is_beside else None,
        "stretches": [" ".join(map(str, (*units, *rows))) for units, rows in part.stretches.tolist()],
    }


def _earlier(folder: Path, manifest: dict[str, Any]) -> dict[str, Any] | None:
    """The manifest of this very mix, if `folder` holds it. Refuses a folder that holds anything else."""
    names = [folder.name] if folder.is_file() else files.entries(folder)
    is_unfinished = files.is_remote(folder) and [name for name in names if not name.startswith("tokenizer")] == [_CARD]
    if not names or is_unfinished:
        files.check_can_create(folder, "--out")
        return None
    with contextlib.suppress(files.DamagedError):
        earlier = sequences.read_manifest(folder)
        if all(earlier.get(key) == value for key, value in manifest.items() if key not in (*_KEPT_KEYS, "sources")):
            return earlier
    raise InputError(f"{folder} already exists, and is not this mix of these folders. Choose another --out.")


def _write(folder: Path, manifest: dict[str, Any], first: Sequences, card: str) -> None:
    """The folder appears whole or not at all. In a bucket, its manifest comes last."""
    in_place = files.is_remote(folder) or bool(files.all_entries(folder))
    target = folder if in_place else files.partial_name(folder.resolve())
    try:
        files.make_private(target)
        files.write(target / _CARD, card.encode(errors="replace"), replace=True)
        first.tokenizer.save_in(target)
        files.write(target / MANIFEST, (json.dumps(files.seal(manifest), indent=2) + "\n").encode(), replace=True)
        if not in_place:
            target.replace(folder.resolve())
            files.sync(target.parent)
    finally:
        if not in_place:
            files.remove(target)


def _summary(
    out: str,
    manifest: dict[str, Any],
    inputs: list[Sequences],
    weights: Sequence[float] | None,
    parts: list[list[_Part]],
) -> Mixed:
    total, sources = sum(part.tokens for part in itertools.chain(*parts)), []
    for place, (data, own) in enumerate(zip(inputs, parts, strict=True)):
        stretches, tokens = np.concatenate([part.stretches for part in own]), sum(part.tokens for part in own)
        taken = Taken(
            path=str(data.folder),
            id=data.id,
            weight=None if weights is None else float(weights[place]),
            units=thinning.units_in(stretches),
            sequences=int(stretches["sequences"]["count"].sum()),
            tokens=tokens,
            tokens_estimated=any(part.is_estimate for part in own),
            share=tokens / total,
            kept=thinning.units_in(stretches) / data.units,
        )
        sources.append(taken)
    counts = {name: manifest[name] for name in ("id", "unit", "units", "sequences")}
    return Mixed(path=out, tokens=total, sources=sources, padded="paddings" in manifest, **counts)


def _card(mixed: Mixed, manifest: dict[str, Any], not_private: list[str]) -> str:
    rows = [["Source", "Id", "Weight", "Tokens", "Share of the mix", "Units", "Share of the source"], ["---"] * 7]
    for source in mixed.sources:
        named = [in_markdown(source.path), f"`{source.id}`", "none" if source.weight is None else f"{source.weight:g}"]
        rows.append([*named, _tokens(source), f"{source.share:.1%}", f"{source.units:,}", f"{source.kept:.1%}"])
    rows.append(["All", "", "", f"{mixed.tokens:,}", "100%", f"{mixed.units:,}", ""])
    sections = [
        "# Data card",
        f"The mix `{mixed.id}`, with the **{mixed.unit}** as the unit of privacy. It holds no tokens, so keep its "
        "sources, whose own cards say how they were prepared. This card is as private as the text: a run discloses "
        f"only the ids and the number of {mixed.unit}s.",
        *(f"**A run that trains on this data is not private.** {reason}" for reason in not_private),
        "## Sources",
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
    ]
    if manifest["assumptions"]:
        sections += ["## Outside the guarantee", "\n".join(f"- {line}" for line in manifest["assumptions"])]
    return "\n\n".join(sections) + "\n"


def _tokens(source: Taken) -> str:
    return f"about {source.tokens:,}" if source.tokens_estimated else f"{source.tokens:,}"
