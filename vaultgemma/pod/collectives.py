"""The collectives of a compiled step, read from its optimised HLO text."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from vaultgemma.errors import RunError
from vaultgemma.privacy.gradient import LOOP

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = (.*?) ([a-z][a-z-]*)\((.*)$", re.MULTILINE)
_CALLEE = re.compile(r"\b(?:body|calls|to_apply|\w+_computation)=%([\w.-]+)|branch_computations=\{([^}]*)\}")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_KINDS = re.compile(r"(all-reduce|all-gather|reduce-scatter|(?:ragged-)?all-to-all|collective-(?:permute|broadcast))")


class Collective(NamedTuple):
    kind: str
    across_slices: bool
    in_microbatch_loop: bool
    runs: int  # In one step.
    bytes_sent: int  # By one chip in one run, if the chips form a ring.


def find(hlo: str, microbatches: int, chips_per_slice: int, slices: int) -> list[Collective]:
    """Every collective that the program reaches, for a step whose loop runs over so many microbatches."""
    computations = {}
    for text in re.split(r"\n(?=ENTRY |%)", hlo):
        if header := re.match(r"(?:ENTRY )?%([\w.-]+)", text):
            computations[header[1]] = text
    has_the_loop = False
    seen_chains: set[str] = set()

    def walk(name: str, runs: int, in_loop: bool) -> Iterator[Collective]:
        nonlocal has_the_loop
        for shape, operation, rest in _INSTRUCTION.findall(computations[name]):
            if operation == "while":
                body = _first(r"body=%([\w.-]+)", rest)
                if f'{LOOP}/while"' in rest:
                    has_the_loop = True
                    yield from walk(body, runs * microbatches, True)
                else:
                    condition = computations[_first(r"condition=%([\w.-]+)", rest)]
                    trips = int(_first(r"constant\((\d+)\)", condition, default="1"))
                    yield from walk(body, runs * trips, in_loop)
            elif operation == "send" and "megascale" in rest:
                kind = _first(r'transfer_type="(\w+)"', rest).lower().replace("_", "-")
                yield Collective(kind, True, in_loop, runs, _sent(kind, _sizes(shape)[0], slices))
            elif (found := _KINDS.match(operation)) and not operation.endswith("-done"):
                # An asynchronous collective is repeated in each of the fusions that it overlaps.
                chain = _first(r'chain_id="(\d+)"', rest)
                if chain and chain in seen_chains:
                    continue
                seen_chains.add(chain)
                kind, sizes = found[1], _sizes(shape)
                # The shape of an asynchronous start lists its operand beside its result, except for an all-reduce.
                size = max(sizes) if operation.endswith("-start") and kind != "all-reduce" else sum(sizes)
                yield Collective(kind, False, in_loop, runs, _sent(kind, size, _group(rest, chips_per_slice)))
            else:
                for callee in _callees(rest):
                    yield from walk(callee, runs, in_loop)

    collectives = list(walk(_first(r"(?m)^ENTRY %([\w.-]+)", hlo), 1, False))
    if not has_the_loop:  # Or a change in the compiler's text would be reported as a loop without collectives.
        raise RunError("The microbatch loop cannot be found in the compiled step. Use the pinned version of JAX.")
    return collectives


def _first(pattern: str, text: str, default: str = "") -> str:
    """What the pattern's group holds at its first match."""
    match = re.search(pattern, text)
    return match[1] if match else default


def _callees(attributes: str) -> Iterator[str]:
    for one, branches in _CALLEE.findall(attributes):
        if one:
            yield one
        else:
            yield from re.findall(r"%([\w.-]+)", branches)


def _sizes(shape: str) -> list[int]:
    """The bytes of each array in a shape, which may be a tuple. A predicate takes one byte."""
    sizes = []
    for bits, axes in _ARRAY.findall(shape):
        values = math.prod(int(length) for length in axes.split(",") if length)
        sizes.append(int(bits or 8) // 8 * values)
    return sizes


def _group(attributes: str, everyone: int) -> int:
    """How many chips take part in a collective together."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    reshaped = re.search(r"replica_groups=\[\d+,(\d+)\]", attributes)
    return int(reshaped[1]) if reshaped else everyone


def _sent(kind: str, result: int, group: int) -> int:
    """The bytes that each chip of a ring of `group` sends, for a result of so many bytes."""
    passes = {"all-reduce": 2, "reduce-scatter": group}.get(kind, 1)
    return result if kind == "collective-permute" else passes * result * (group - 1) // group
