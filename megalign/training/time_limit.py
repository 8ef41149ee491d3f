"""Decide when a run has to stop, in order to save before `train.time_limit` has passed."""

import time

WORK_MARGIN = 1.5
"""The next piece of work may take this many times as long as the longest so far."""
SAVE_MARGIN = 2.5
"""A stop may have to wait for a running save and then make its own, so it allows this many times a save's duration."""


class TimeLimit:
    """A deadline, with the duration of the longest piece of work so far, such as a step."""

    def __init__(self, deadline: float | None) -> None:
        self.deadline = deadline
        self.work_started: float | None = None
        self.longest_work = 0.0

    def too_late_to_start(self, save_seconds: float) -> bool:
        """Return whether another piece of work would leave no time to save. Call it before each piece, to time them.

        The first piece is always allowed. Otherwise a short limit would stop every attempt where the last one stopped.
        """
        previous, now = self.work_started, time.time()
        self.work_started = now
        if previous is None:
            return False
        self.longest_work = max(self.longest_work, now - previous)
        return self.must_save_now(save_seconds, WORK_MARGIN * self.longest_work)

    def must_save_now(self, save_seconds: float, work_seconds: float = 0.0) -> bool:
        return bool(self.deadline and time.time() + work_seconds + SAVE_MARGIN * save_seconds > self.deadline)

    def exclude_elapsed_time(self) -> None:
        """Leave the time since the last check out of the estimate, because no later piece of work will be like it."""
        self.work_started = self.work_started and time.time()
