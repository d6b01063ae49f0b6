"""Settling on the set of moves whose whole model is right and no slower."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from optimizer.choosing.finals import Finals
from optimizer.choosing.moves import Move
from optimizer.clock import Clock
from optimizer.model.storage import Model
from optimizer.report import Latency
from optimizer.timing.bench import Bench
from optimizer.timing.race import Effort, Race
from optimizer.timing.session import RunFailed

_NO_SLOWER = 0.995
_MOST_LEFT_OUT = 4
_FIRST_SECONDS, _FINAL_SECONDS, _OTHER_SIZE_SECONDS = 6.0, 10.0, 3.0


@dataclass
class Finalist:
    moves: list[Move]
    model: Model
    error: float | None = None
    allowed: float | None = None
    races: list[Race] = field(default_factory=list)
    latencies: list[Latency] = field(default_factory=list)
    fault: str | None = None

    @property
    def is_accurate(self) -> bool:
        return self.error is None or self.error <= (self.allowed or 0)


class Confirmation:
    def __init__(
        self,
        finals: Finals,
        bench: Bench,
        clock: Clock,
        build: Callable[[Sequence[Move]], Model],
        *,
        check: bool,
    ) -> None:
        self._finals, self._bench, self._clock = finals, bench, clock
        self._build, self._check = build, check
        self._timed = bench.name != "static"

    def settle(self, moves: list[Move]) -> Finalist:
        """The best finalist. If it has a fault, nothing is fit to replace the original."""
        best = self._try(moves)
        if not best.is_accurate:
            kept = self._accurate_part(moves)
            best = best if kept is None else self._try(kept)
        families = list(
            dict.fromkeys(move.algorithm for move in sorted(best.moves, key=lambda m: m.gain))
        )
        for family in families[:_MOST_LEFT_OUT] if self._timed and best.is_accurate else ():
            if not self._disappoints(best) or not self._clock.allows(self._cost):
                break
            other = self._try([move for move in best.moves if move.algorithm != family])
            if _merit(other) > _merit(best):
                best = other
        return best

    @property
    def _cost(self) -> float:
        return self._finals.least_seconds

    def _disappoints(self, finalist: Finalist) -> bool:
        """Whether the whole gains far less than its parts did, so that one may be a loss."""
        if finalist.fault or not finalist.races:
            return True
        first, expected = finalist.races[0], sum(move.gain for move in finalist.moves) / 1e3
        return first.before * (1 - 1 / first.high) < expected / 2 and expected > first.before / 50

    def _try(self, moves: list[Move], *, timed: bool = True) -> Finalist:
        finalist, finals = Finalist(moves, self._build(moves)), self._finals
        try:
            with finals.file(finalist.model) as path:
                if self._check:
                    finalist.error = finals.error(path)
                    finalist.allowed = finals.allowed(finalist.error)
                if not finalist.is_accurate:
                    finalist.fault = f"it changes an output by {finalist.error:.0e}"
                elif timed and self._timed:
                    self._race(finalist, path)
        except RunFailed as failure:
            finalist.error, finalist.fault = math.inf, f"the runtime fails on it: {failure}"
        return finalist

    def _race(self, finalist: Finalist, path: str) -> None:
        finals, clock = self._finals, self._clock
        for entry in range(len(finals.feeds)):
            asked = entry < finals.asked
            shares = 2 * (len(finals.feeds) - entry)
            seconds = clock.share(_FIRST_SECONDS if asked else _OTHER_SIZE_SECONDS, shares)
            found = finals.race(path, entry, Effort(seconds, 10, 0.005))
            if asked and not found.loses:
                # The first race chose this model, so its figure leans high. Fresh runs decide.
                seconds = clock.share(_FINAL_SECONDS, shares - 1)
                margin = max(0.005, min(found.speedup - 1, 0.2) / 10)
                found = finals.race(path, entry, Effort(seconds, 15, margin, stop_when_clear=False))
            finalist.races.append(found)
            finalist.latencies.append(finals.latency(entry, found))
            if found.speedup < _NO_SLOWER if asked else found.high < _NO_SLOWER:
                finalist.fault = "the whole model is slower" + (
                    "" if asked else " at a second size"
                )
                return
        if (second := self._bench.second) is not None:
            effort = Effort(clock.share(_OTHER_SIZE_SECONDS, 1), 10, 0.005)
            if finals.race(path, 0, effort, second).loses:
                finalist.fault = "the whole model is slower in ONNX Runtime's CUDA provider"
        if not finalist.races[0].wins and any(move.algorithm for move in finalist.moves):
            finalist.fault = finalist.fault or "the whole model is not clearly faster"

    def _accurate_part(self, moves: list[Move]) -> list[Move] | None:
        """Find the moves that the check rejects by halving, and keep the others."""
        if not self._try([], timed=False).is_accurate:
            return None

        def extend(kept: list[Move], more: list[Move], fault: str | None = None) -> list[Move]:
            if not more or not self._clock.allows(2 * self._cost):
                return kept
            if (fault := fault or self._try(kept + more, timed=False).fault) is None:
                return kept + more
            if len(more) == 1:
                more[0].record.rejected = fault
                more[0].is_wrong = True
                return kept
            half = len(more) // 2
            return extend(extend(kept, more[:half]), more[half:])

        return extend([], moves, "it changes an output" if len(moves) > 1 else None)


def _merit(finalist: Finalist) -> float:
    return 0.0 if finalist.fault else finalist.races[0].speedup
