"""Keep the outcomes of a policy worker's requests until their clients collect them."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from megalign.errors import UserError
from megalign.generation.generator import Completion
from megalign.generation.servers.protocol import encode_answer

WAIT_SECONDS = 0.5
"""How long a client's call waits for an outcome. Other clients' calls wait behind it."""
ABSENCE_SECONDS = 60.0
"""A client that has not called for this long is taken to have ended, and its requests are dropped."""


@dataclass
class _Client:
    requests: dict[int, Future[list[Completion]]] = field(default_factory=dict)
    last_call: float = field(default_factory=time.monotonic)


class PendingAnswers:
    """The requests that clients have submitted, and whose outcomes they have not collected yet.

    Triton runs a model's calls one at a time, so a call that waited for its answers would keep the others out of the
    batch. A client therefore submits requests in one call, and collects their outcomes in others.
    """

    def __init__(self) -> None:
        self._clients = defaultdict[str, _Client](_Client)
        self._changed = threading.Condition()

    def add(self, client: str, number: int, future: Future[list[Completion]]) -> None:
        with self._changed:
            self._clients[client].requests[number] = future
            self._clients[client].last_call = time.monotonic()
        future.add_done_callback(self._notify)

    def collect(self, client: str, waiting: Sequence[int]) -> dict[int, dict[str, Any]]:
        """Remove and return the outcomes so far. Each has `answers`, or the reason why it was `refused` or `failed`."""
        with self._changed:
            own = self._clients[client]
            own.last_call = time.monotonic()
            lost = {number: {"failed": "it has lost a request"} for number in waiting if number not in own.requests}
            self._changed.wait_for(lambda: lost or any(each.done() for each in own.requests.values()), WAIT_SECONDS)
            done = {number: own.requests.pop(number) for number, each in list(own.requests.items()) if each.done()}
        return lost | {number: _outcome(future) for number, future in done.items()}

    def drop_absent_clients(self) -> None:
        with self._changed:
            oldest = time.monotonic() - ABSENCE_SECONDS
            absent = [self._clients.pop(name) for name, each in list(self._clients.items()) if each.last_call < oldest]
        for future in (future for client in absent for future in client.requests.values()):
            future.cancel()

    def _notify(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()


def _outcome(future: Future[list[Completion]]) -> dict[str, Any]:
    if future.cancelled():
        return {"failed": "it is stopping"}
    if error := future.exception():
        return {"refused" if isinstance(error, UserError) else "failed": str(error)}
    return {"answers": list(map(encode_answer, future.result()))}
