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
    computations = {
        match[2]: text for text in re.split(r"\n(?=ENTRY |%)", hlo) if (match := re.match(r"(ENTRY )?%([\w.-]+)", text))
    }
    loops, seen = 0, set()

    def walk(name: str, runs: int, in_loop: bool) -> Iterator[Collective]:
        nonlocal loops
        for shape, operation, rest in _INSTRUCTION.findall(computations[name]):
            if operation == "while":
                is_the_loop = f'{LOOP}/while"' in rest
                loops += is_the_loop
                condition = computations[re.findall(r"condition=%([\w.-]+)", rest)[0]]
                trips = microbatches if is_the_loop else int([*re.findall(r"constant\((\d+)\)", condition), 1][0])
                yield from walk(re.findall(r"body=%([\w.-]+)", rest)[0], runs * trips, in_loop or is_the_loop)
            elif operation == "send" and "megascale" in rest:
                kind = "".join(re.findall(r'transfer_type="(\w+)"', rest)).lower().replace("_", "-")
                yield Collective(kind, True, in_loop, runs, _sent(kind, _sizes(shape)[0], slices))
            elif (found := _KINDS.match(operation)) and not operation.endswith("-done"):
                # An asynchronous collective is repeated in each of the fusions that it overlaps.
                if (key := "".join(re.findall(r'chain_id="(\d+)"', rest))) and key in seen:
                    continue
                seen.add(key)
                sizes = _sizes(shape)
                size = max(sizes) if operation.endswith("-start") and found[1] != "all-reduce" else sum(sizes)
                yield Collective(found[1], False, in_loop, runs, _sent(found[1], size, _group(rest, chips_per_slice)))
            else:
                for one, several in _CALLEE.findall(rest):
                    for callee in [one] if one else re.findall(r"%([\w.-]+)", several):
                        yield from walk(callee, runs, in_loop)

    collectives = list(walk(re.findall(r"^ENTRY %([\w.-]+)", hlo, re.MULTILINE)[0], 1, False))
    if not loops:  # Or a change in the compiler's text would be reported as a loop without collectives.
        raise RunError("The microbatch loop cannot be found in the compiled step. Use the pinned version of JAX.")
    return collectives


def _sizes(shape: str) -> list[int]:
    return [
        int(bits or 8) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
        for bits, sizes in _ARRAY.findall(shape)
    ]


def _group(attributes: str, everyone: int) -> int:
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    reshaped = re.search(r"replica_groups=\[\d+,(\d+)\]", attributes)
    return int(reshaped[1]) if reshaped else everyone


def _sent(kind: str, result: int, group: int) -> int:
    passes = {"all-reduce": 2, "reduce-scatter": group}.get(kind, 1)
    return result if kind == "collective-permute" else passes * result * (group - 1) // group
