"""Map a function over a long stream, with a forked process on each of this machine's cores."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import batched, chain, islice
from typing import Any

from megalign.errors import OutOfMemoryError
from megalign.platform import signals

MAX_PROCESSES = 32
MIN_CHUNKS = 4
"""A stream with fewer chunks is handled in this process, which is quicker than starting others."""

_work: list[Callable[[Any], Any]] = []


def map_in_processes[T, R](work: Callable[[tuple[T, ...]], R], items: Iterable[T], size: int) -> Iterator[R]:
    """Yield `work(chunk)` for each chunk of `size` items, in order. Only a few chunks are read ahead."""
    chunks = batched(items, size)
    count = min(MAX_PROCESSES, len(os.sched_getaffinity(0)))
    first = list(islice(chunks, MIN_CHUNKS))
    if count == 1 or len(first) < MIN_CHUNKS:
        yield from map(work, chain(first, chunks))
        return
    # A forked process inherits `work`, with its tokenizer, without pickling it or importing anything again.
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _initialise_worker, (work,))
    pending = deque[Future[R]]()
    try:
        for chunk in chain(first, chunks):
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                pending.append(pool.submit(_run, chunk))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        # The pool would wait for ever for the others, which ignore its SIGTERM.
        for process in list(pool._processes.values()):  # noqa: SLF001
            process.kill()
        raise OutOfMemoryError("a worker process was killed; the system may have run out of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _initialise_worker(work: Callable[[Any], Any]) -> None:
    _work.append(work)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # The parent's OpenMP threads do not survive the fork, so an image processor would wait for them for ever.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A scheduler signals every process of a job, but only the parent should decide when to stop.
    for number in signals.STOP:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=die_with_parent, daemon=True).start()


def _run(chunk: Any) -> Any:
    return _work[-1](chunk)


def die_with_parent() -> None:
    """Block until the parent process ends, and then exit. Run this on a daemon thread."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
