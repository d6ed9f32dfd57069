"""Inputs whose reduction every rank can work out alone, with no help from the code under test.

Each element is of one of 256 kinds, drawn at random, so a shifted result does not look right. A
kind gives each rank a whole number. Only a few ranks, the deciders, affect its result; the rest
hold a neutral value. So nothing is rounded or overflows, in any order, dtype or number of ranks.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from horovod.runner.benchmark.dtypes import Dtype

_KINDS = 256
_BLOCK = 1 << 18  # Elements at a time, which bounds the check's own memory.
_WORDS: dict[int, Literal["B", "H", "I", "Q"]] = {1: "B", 2: "H", 4: "I", 8: "Q"}
_DECIDERS = {"sum": 8, "average": 2, "product": 2, "min": 1, "max": 1}
# NCCL rounds an average's factor, its terms and their sum, and we round what is expected.
_ROUNDINGS = 5


def _team_count(op: str, ranks: int) -> int:
    return math.ceil(ranks / _DECIDERS[op])


def rounds_needed(op: str, ranks: int, count: int) -> int:
    """Enough rounds for each rank to decide some element, and for a stale result to be wrong."""
    return max(2, math.ceil(_team_count(op, ranks) / min(count, _KINDS)))


class ReferenceData:
    """One round's input on one rank, and its result. No result is zero."""

    def __init__(self, dtype: Dtype, op: str, rank: int, ranks: int, count: int, turn: int) -> None:
        self._dtype, self._op, self._count = dtype, op, count
        self._seed = f"{count} {turn}"
        draw = random.Random(self._seed).randint
        teams, kinds = _team_count(op, ranks), min(count, _KINDS)
        self._inputs: list[float] = []
        self._results: list[float] = []
        for kind in range(kinds):
            team = range((kind + turn * kinds) % teams, ranks, teams)
            values, neutral, result = self._draw(draw, len(team), ranks)
            self._inputs.append(values[team.index(rank)] if rank in team else neutral)
            self._results.append(result)

    def _draw(
        self, draw: Callable[[int, int], int], deciders: int, ranks: int
    ) -> tuple[list[int], int, float]:
        """The deciding ranks' values, every other rank's, and the result."""
        most = self._dtype.exact_to
        if self._op == "product":
            values = [draw(2, math.isqrt(most)) for _ in range(deciders)]
            return values, 1, math.prod(values)
        if self._op in ("min", "max"):
            low, high = draw(1, most // 2), draw(most // 2 + 1, most)
            return ([low], high, low) if self._op == "min" else ([high], low, high)
        if self._op == "average":
            most //= 16  # So that a sum that is off by one lies beyond any rounding.
        values = [draw(1, most // deciders) for _ in range(deciders)]
        return values, 0, sum(values) / ranks if self._op == "average" else sum(values)

    def _blocks(self, values: Sequence[float]) -> Iterator[tuple[int, bytes, bytearray]]:
        """Each block's offset in bytes, its elements' kinds, and those kinds' `values`."""
        size = self._dtype.size
        encoded = b"".join(map(self._dtype.encode, values)).ljust(_KINDS * size, b"\0")
        generator = random.Random(f"kinds {self._seed}")
        for start in range(0, self._count, _BLOCK):
            length = min(_BLOCK, self._count - start)
            each_once = bytes(range(len(values) if start == 0 else 0))
            kinds = each_once + generator.randbytes(length - len(each_once))
            data = bytearray(length * size)
            for byte in range(size):
                data[byte::size] = kinds.translate(encoded[byte::size])
            yield start * size, kinds, data

    def write_input(self, memory: memoryview) -> None:
        for offset, _, data in self._blocks(self._inputs):
            memory[offset : offset + len(data)] = data

    def count_wrong(self, memory: memoryview) -> int:
        wrong = 0
        for offset, kinds, expected in self._blocks(self._results):
            found = memory[offset : offset + len(expected)]
            if expected != found:
                words = found.cast(_WORDS[self._dtype.size])
                pairs = Counter(zip(kinds, words, strict=True))
                wrong += sum(times for pair, times in pairs.items() if not self._is_right(*pair))
        return wrong

    def _is_right(self, kind: int, word: int) -> bool:
        found = self._dtype.decode(word.to_bytes(self._dtype.size, "little"))
        result = self._results[kind]
        slack = result * _ROUNDINGS / self._dtype.exact_to if self._op == "average" else 0
        return abs(found - result) <= slack
