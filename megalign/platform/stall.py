"""Notice that this rank gets no further, say where every rank is, and exit, so that a scheduler can start anew."""

import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NoReturn

from megalign.platform import ranks

ANSWER_SECONDS = 20.0
"""The longest that the first rank to notice waits for the others to notice too."""
FRAMES = 8
SILENT = "no answer: frozen, dead, or still at work"
TICK_SECONDS = 0.5

_moved = threading.Event()


def progress() -> None:
    _moved.set()


@contextmanager
def watched(limit: float | None, doing: Callable[[], str]) -> Iterator[None]:
    """Inside, `progress` has to be called at least once in every `limit` seconds."""
    over, worker = threading.Event(), threading.get_ident()

    def watch(limit: float) -> None:
        # Ticks are counted, because a clock would go on while the job is suspended.
        idle = 0.0
        while not over.wait(TICK_SECONDS):
            idle = 0 if _moved.is_set() else idle + TICK_SECONDS
            _moved.clear()
            if idle >= limit:
                frames = traceback.extract_stack(sys._current_frames()[worker], FRAMES)
                lines = [f"\n    {frame.filename}:{frame.lineno} in {frame.name}" for frame in reversed(frames)]
                _give_up(limit, doing() + "".join(lines))

    if limit:
        threading.Thread(target=watch, args=(limit,), daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _give_up(limit: float, place: str) -> NoReturn:
    patience, places = min(max(limit, 2), ANSWER_SECONDS), {ranks.rank(): place}

    def collect() -> None:
        store, deadline = ranks.store(), time.monotonic() + patience
        store.set(f"stalled {ranks.rank()}", place)
        if store.add("stalls", 1) > 1:
            # The first rank's exit makes the launcher end this one.
            threading.Event().wait()
        while store.add("stalls", 0) < ranks.world_size() and time.monotonic() < deadline:
            time.sleep(0.1)
        keys = {rank: f"stalled {rank}" for rank in range(ranks.world_size())}
        places.update({rank: store.get(key).decode() for rank, key in keys.items() if store.check([key])})

    # The store may live in the very rank that is frozen.
    (collector := threading.Thread(target=collect, daemon=True)).start()
    collector.join(2 * patience)
    try:
        print(describe(limit, [places.get(rank, SILENT) for rank in range(ranks.world_size())]), file=sys.stderr)
        sys.stderr.flush()
    finally:
        os._exit(1)


def describe(limit: float, places: list[str]) -> str:
    """`places` has one for each rank. The rarest comes first: it is usually what the others wait for."""
    found = defaultdict(list)
    for rank, place in enumerate(places):
        found[place].append(rank)
    lines = [f"{_ranges(members)}: {place}" for place, members in sorted(found.items(), key=lambda each: len(each[1]))]
    return "\n".join([f"error: no progress for {limit:g} s (watch.stall); the same command goes on", *lines])


def _ranges(members: list[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(members), lambda each: each[1] - each[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in runs)
    return f"ranks {listed}" if members[1:] else f"rank {listed}"
