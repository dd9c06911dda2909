"""Choosing between a region's program and its own code, by how long each has taken."""

from __future__ import annotations

import math

_CLEAR_GAIN = 2.0
_LONG_SECONDS = 0.01
_MOST_PATIENCE = 64.0
_DRIFT = 1.1  # An estimate falls at once and rises slowly, since noise only adds time.


class Timing:
    """For operands of about one size. Threads may race on it, which only blurs the estimates."""

    __slots__ = ("_credit", "_is_warm", "_patience", "_rates", "is_due", "runs", "size")

    def __init__(self) -> None:
        self._rates = [math.inf, math.inf]  # Seconds for each element: plainly, and by the program.
        self.runs = [0, 0]
        self.size = 1
        self.is_due = True  # The program is to be tried next.
        self._credit = 0.0  # The seconds until the slower way gets another try.
        self._patience = 1.0
        self._is_warm = False  # The slower way has had the first of its two tries in a row.

    def seconds(self, by_program: bool) -> float:
        return self._rates[by_program] * self.size

    @property
    def pays(self) -> bool:
        return self._rates[1] < self._rates[0]

    def prefers_program(self, may_gain: bool) -> bool:
        plain, program = self._rates
        if not (may_gain and self.runs[0]):
            return False
        if self.is_due or (program * _CLEAR_GAIN < plain and self._is_sure()):
            return True
        return (program < plain) == (self._credit > 0)

    def _is_sure(self) -> bool:
        """A first run meets cold memory, and a short one may have lost its core for a while."""
        return self.runs[0] > 1 + (self.seconds(False) < _LONG_SECONDS)

    def note(self, by_program: bool, seconds: float, size: int, count: int = 1) -> None:
        """`count` says how many runs like it have passed."""
        self.size, rates, was_faster = size or 1, self._rates, self.pays
        rates[by_program] = min(seconds / self.size, rates[by_program] * _DRIFT)
        self.runs[by_program] += 1
        was_trial, self.is_due = by_program and self.is_due, self.is_due and not by_program
        if self.runs[1] == 0 or (was_faster == by_program and not was_trial):
            self._credit -= seconds * count
        elif was_trial or self._is_warm:
            self._credit, self._is_warm = 2 * self._patience * seconds, False
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        else:  # A way that has not been taken lately finds its memory and threads cold.
            self._is_warm = True

    def note_failure(self, seconds: float, size: int) -> None:
        """The region's own code had to run after the program."""
        self.note(True, seconds + self.seconds(False), size)

    def try_again(self, _: object) -> None:
        self.is_due = True
