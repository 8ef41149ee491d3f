"""The signals that ask a run to save and stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP = (signal.SIGTERM, signal.SIGUSR1)

_received: list[signal.Signals] = []


def received() -> signal.Signals | None:
    return _received[0] if _received else None


def listen(react: Callable[[signal.Signals], None] = _received.append) -> None:
    """From now on, only note them, unless `react` does more."""
    for number in STOP:
        signal.signal(number, lambda number, _: react(signal.Signals(number)))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP)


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
