"""Generate with a policy worker, which `megalign serve policy` starts."""

import itertools
import json
import secrets
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import Any

from megalign.generation.generator import Completion, Request
from megalign.generation.servers.generation_server import GenerationServer
from megalign.generation.servers.protocol import (
    ANSWERS,
    CollectCall,
    NumberedRequest,
    SentImage,
    SubmitCall,
    decode_answer,
)
from megalign.generation.settings import Sampling
from megalign.platform.thread_pool import DaemonThreadPool
from megalign.rpc.endpoint import Endpoint, InputRefusedError, ServerUnavailableError
from megalign.rpc.protocol import in_requests
from megalign.rpc.triton_client import WorkerRequirements, call, encode_messages, infer
from megalign.settings import narrow_to


class TritonPolicy(GenerationServer):
    """The client of one policy worker. One thread submits the waiting requests, and another collects the outcomes."""

    def __init__(self, endpoint: Endpoint, stops: list[int], expected: WorkerRequirements) -> None:
        super().__init__(endpoint, stops)
        self.expected = expected
        self._name, self._numbers = secrets.token_hex(16), itertools.count()
        self._unsent = deque[NumberedRequest]()
        self._outcomes: dict[int, Future[dict[str, Any]]] = {}
        self._accepted = set[int]()
        self._submitter, self._collector = DaemonThreadPool(), DaemonThreadPool()

    def check(self) -> None:
        self.expected.check(self.endpoint)

    def generate(self, request: Request) -> list[Completion]:
        url, timeout, number = self.endpoint.url, self.endpoint.timeout, next(self._numbers)
        sampling, stops = narrow_to(request.sampling, Sampling), list(request.stop_tokens or self.stops)
        fields = {"number": number, "prompt": request.prompt, "sampling": sampling, "stops": stops}
        message = NumberedRequest.model_validate(
            fields | {"seed": request.seed, "images": list(map(SentImage.of, request.images))}
        )
        self._outcomes[number] = future = Future[dict[str, Any]]()
        self._unsent.append(message)
        self._submitter.submit(self._submit_unsent)
        try:
            outcome = future.result(timeout)
        except TimeoutError:
            raise ServerUnavailableError(f"{url} gave no answer in {timeout:g} s (rollout.timeout)") from None
        finally:
            del self._outcomes[number]
        if "refused" in outcome:
            raise InputRefusedError(f"{url} refuses a request: {outcome['refused']}")
        if "failed" in outcome:
            raise ServerUnavailableError(f"{url} could not answer: {outcome['failed']}")
        return list(map(decode_answer, outcome["answers"]))

    def close(self) -> None:
        self._submitter.close()
        self._collector.close()
        self._fail(self._outcomes.copy(), ServerUnavailableError("the client is closed"))
        super().close()

    def _submit_unsent(self) -> None:
        unsent = [self._unsent.popleft() for _ in range(len(self._unsent))]
        for requests in in_requests(unsent, lambda request: sum(len(image.content) for image in request.images)):
            numbers = [request.number for request in requests]
            with self._failing(numbers):
                call(self.endpoint, SubmitCall(client=self._name, requests=requests))
                self._accepted.update(numbers)
                self._collector.submit(self._collect)

    def _collect(self) -> None:
        while waiting := [number for number in self._accepted.copy() if self._is_waiting(number)]:
            with self._failing(waiting):
                message = encode_messages(CollectCall(client=self._name, waiting=waiting))
                for number, outcome in json.loads(infer(self.endpoint, ANSWERS, {"call": message})["reply"]).items():
                    if future := self._outcomes.get(int(number)):
                        with suppress(InvalidStateError):
                            future.set_result(outcome)

    def _is_waiting(self, number: int) -> bool:
        """Return whether an accepted request has no outcome yet, and forget it otherwise."""
        if (future := self._outcomes.get(number)) and not future.done():
            return True
        self._accepted.discard(number)
        return False

    @contextmanager
    def _failing(self, numbers: list[int]) -> Iterator[None]:
        """Give the error of a call to the requests that depend on it."""
        try:
            with self.endpoint.reporting_malformed_replies():
                yield
        except Exception as error:
            self._fail(numbers, error)

    def _fail(self, numbers: Iterable[int], error: Exception) -> None:
        for future in filter(None, map(self._outcomes.get, numbers)):
            with suppress(InvalidStateError):
                future.set_exception(error)
