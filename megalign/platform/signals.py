"""The signals that ask a run to save and stop."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

STOP = (signal.SIGTERM, signal.SIGUSR1)

_received: list[signal.Signals] = []


def received() -> signal.Signals | None:
    return _received[0] if _received else None


def listen(react: Callable[[signal.Signals], None] = _received.append) -> None:
    """From now on, only note them, unless `react` does more."""
    for number in STOP:
        signal.signal(number, lambda number, _: react(signal.Signals(number)))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP)


def spare_children() -> None:
    """Processes that this one forks from now on die of them as usual, even of one sent before they have run."""

    def in_child() -> None:
        for number in STOP:
            signal.signal(number, signal.SIG_DFL)
        unblock()

    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, STOP)
    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, STOP)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)


@contextmanager
def listening(react: Callable[[signal.Signals], None] = _received.append) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in STOP}
    listen(react)
    try:
        yield
    finally:
        _received.clear()
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def held() -> Iterator[None]:
    """A process that starts inside gets them only once it listens: until then, they would kill it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
