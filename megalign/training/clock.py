"""When a run has to stop: on a signal, or in time to save before its limit."""

import time

# Room for a piece of work that runs long, and for a save that is under way as well as the last one.
WORK_MARGIN, SAVE_MARGIN = 1.5, 2.5


class Stop(Exception):
    """Raised on every rank between two pieces of work. What the current step has done so far is dropped."""


class Clock:
    def __init__(self, deadline: float | None) -> None:
        self.deadline = deadline
        self.last: float | None = None
        self.longest = 0.0

    def is_late(self, save_seconds: float) -> bool:
        """Call it before each piece of work: whether one like the longest so far would leave no time to save.

        The first is always allowed, or a short limit would stop every attempt where the last one stopped.
        """
        last, now = self.last, time.time()
        self.last = now
        if last is None:
            return False
        self.longest = max(self.longest, now - last)
        return bool(self.deadline and now + WORK_MARGIN * self.longest + SAVE_MARGIN * save_seconds > self.deadline)
