"""Distribute requests over generation servers, any of which may fail or restart. This runs on rank 0 only.

A server moves through these states. It is given requests only while it is ready.

    checking -> outdated -> refitting -> ready -> outdated, when the run has new weights
    any failure -> checking, or dropped once the retries are used up
    dropped -> checking, when the run has new weights
"""

import secrets
import threading
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from megalign.errors import MegalignError, ServersLostError, UserError, WorkerError
from megalign.generation.continuation import continuation, join
from megalign.generation.generator import Completion, Request
from megalign.generation.servers.generation_server import Aborted, ContextFullError, GenerationServer
from megalign.platform.thread_pool import DaemonThreadPool, first_results
from megalign.rpc.endpoint import FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS, InputRefusedError, ServerUnavailableError

MAX_SESSIONS = 100_000
"""The number of recent sessions whose server is remembered."""


@dataclass(eq=False)
class _Task:
    """One call of a server that a request needs: for all its answers, or for the rest of one that was aborted."""

    request: Request
    future: Future[list[Completion]]
    answers: list[Completion]
    """The request's answers so far. All its tasks share this list."""
    sample: int | None = None
    """The number of the answer that the task continues."""
    failures: int = 0

    @property
    def size(self) -> int:
        return self.request.sampling.samples if self.sample is None else 1


@dataclass(eq=False)
class _Member:
    """A server, and what the pool knows of it."""

    server: GenerationServer
    state: Literal["checking", "outdated", "refitting", "ready", "dropped"]
    thread: DaemonThreadPool = field(default_factory=DaemonThreadPool)
    """The thread that checks the server."""
    running: dict[_Task, None] = field(default_factory=dict)
    """The tasks in flight, in order. The reply to a task that has been removed from here is discarded."""
    load: int = 0
    """The number of answers in flight."""
    outages: int = 0
    failures: int = 0
    """The number of outages since the server's last good reply."""
    error: Exception | None = None


class ServerPool:
    """A set of generation servers behind one queue of requests. Any thread may call `submit`."""

    def __init__(self, servers: Sequence[GenerationServer], batch_size: int, keep_weights: bool = False) -> None:
        """A server gets up to `batch_size` answers at once. With `keep_weights`, none is ever sent any weights."""
        self.servers, self.batch_size, self.keep_weights = list(servers), batch_size, keep_weights
        for server in servers:
            server.keeps_weights = keep_weights
        self._members = [_Member(server, "ready" if keep_weights else "outdated") for server in servers]
        self._waiting = deque[_Task]()
        self._sessions = OrderedDict[tuple[int, ...] | None, _Member]()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        # Start at a random version, so that the weights of another run or an earlier start are never taken for ours.
        self.version = self._first_version = (1 + secrets.randbits(32)) << 20
        """The label of the current weights on the servers."""
        self._reports_versions = False

    def check(self) -> Future[dict[int, None]]:
        """Start to check that every server is compatible with the model."""
        checks = [each.thread.submit(each.server.endpoint.with_retries, each.server.check) for each in self._members]
        return first_results(checks, len(checks))

    def submit(self, request: Request, future: Future[list[Completion]] | None = None) -> Future[list[Completion]]:
        """Queue a request. Its future fails if a server refuses it, but stays pending if all the servers are lost."""
        future = future or Future()
        with self._changed:
            self._waiting.append(_Task(request, future, [Aborted([], [], "length")] * request.sampling.samples))
            self._dispatch()
        return future

    def needs_refit(self) -> bool:
        """Return whether a server is waiting for the current weights."""
        return any(member.state == "outdated" for member in self._members)

    def failure(self) -> WorkerError | None:
        """Return the error that ends the run, if every server has been dropped."""
        with self._changed:
            if any(member.state != "dropped" for member in self._members):
                return None
            reasons = "; ".join(dict.fromkeys(str(member.error) for member in self._members))
        return ServersLostError(f"no server could finish the rollout: {reasons}")

    def set_version(self, number: int | None) -> None:
        """Record that the run has new weights. Their tokens will have `number` in `Completion.versions`.

        The numbers must increase. Without one, the answers have no versions.
        """
        with self._changed:
            self._reports_versions = number is not None
            self.version = self.version + 1 if number is None else self._first_version + number
            for member in self._members:
                if member.state == "dropped":
                    member.state, member.failures = "checking", 0
                    member.thread.submit(self._recover, member, 0)
                elif member.state == "ready" and not self.keep_weights:
                    member.state = "outdated"

    def begin_refit(self) -> list[int]:
        """Return the indices of the servers that need the current weights. `finish_refit` must follow."""
        with self._changed:
            indices = [index for index, member in enumerate(self._members) if member.state == "outdated"]
            for index in indices:
                self._members[index].state = "refitting"
        return indices

    def finish_refit(self, failures: Mapping[int, Exception]) -> None:
        """Put the refitted servers back to work. Those in `failures` may have got only a part of the weights."""
        with self._changed:
            for index, member in enumerate(self._members):
                if member.state == "refitting" and index in failures:
                    # The answers in flight may have continued on a mix of two versions, under the label of either.
                    self._waiting.extendleft(replace(task) for task in reversed(member.running))
                    member.running, member.load, member.server.version = {}, 0, None
                    self._take_out_of_service(member, failures[index])
                elif member.state == "refitting":
                    member.state, member.server.version = "ready", self.version
            self._changed.notify_all()
            self._dispatch()

    def close(self) -> None:
        self._closed.set()
        with self._changed:
            self._changed.notify_all()
            tasks = [*self._waiting, *(task for member in self._members for task in member.running)]
        for task in tasks:
            task.future.cancel()
        for member in self._members:
            member.thread.close()
            member.server.close()

    def _recover(self, member: _Member, delay: float) -> None:
        """Wait until a server is back, and check it again, because another may have been started at its address."""
        if self._closed.wait(delay):
            return
        try:
            member.server.endpoint.with_retries(member.server.check, self._closed)
        except Exception as error:
            with self._changed:
                self._drop(member, error)
        else:
            with self._changed:
                member.state = "ready" if self.keep_weights else "outdated"
                self._dispatch()

    def _run(self, member: _Member, task: _Task, oldest: int, outages: int) -> None:
        """Generate a task's answers on a thread of its own.

        `oldest` and `outages` are the server's version and its count of outages when the task was started.
        """
        server, request = member.server, task.request
        if task.sample is not None:
            request = continuation(request, task.sample, task.answers[task.sample])
        reply: list[Completion] | Exception
        try:
            with server.endpoint.reporting_malformed_replies():
                reply = _checked_shapes(server.generate(request), request)
        except ContextFullError as error:
            # An answer that was aborted near the end of the context ends there.
            reply = [Completion([], [], "length")] if len(request.prompt) > len(task.request.prompt) else error
        except Exception as error:
            reply = error
        with self._changed:
            # A reply that arrives during a refit can be trusted only if that refit succeeds.
            self._changed.wait_for(lambda: member.state != "refitting" or self._closed.is_set())
            if self._closed.is_set() or task not in member.running:
                return
            del member.running[task]
            member.load -= task.size
            outcome: list[Completion] | Exception | None = None
            try:
                if isinstance(reply, Exception):
                    raise reply
                # A server that goes to sleep aborts the cancelled requests that it still has, which is not a failure.
                if not task.future.cancelled():
                    outcome = self._accept(member, task, self._checked_versions(reply, server, oldest))
            except Exception as error:
                outcome = self._retry(member, task, error, is_new_outage=outages == member.outages)
            self._dispatch()
        # The future's callbacks may take other locks, so they run outside ours.
        with suppress(InvalidStateError):
            if isinstance(outcome, Exception):
                task.future.set_exception(outcome)
            elif outcome:
                task.future.set_result(outcome)

    # The methods below need the lock.

    def _dispatch(self) -> None:
        """Start waiting tasks, in order, while a server has room: on the session's server, or else the least busy."""
        while self._waiting and not self._closed.is_set():
            task = self._waiting[0]
            if task.future.done():
                self._waiting.popleft()
                continue
            max_load = max(0, self.batch_size - task.size)
            if not (free := [each for each in self._members if each.state == "ready" and each.load <= max_load]):
                return
            session = task.request.session
            member = self._sessions.pop(session, None)
            if member is None or member not in free:
                member = min(free, key=lambda each: each.load)
            if session is not None:
                self._sessions[session] = member
                if len(self._sessions) > MAX_SESSIONS:
                    self._sessions.popitem(last=False)
            member.running[self._waiting.popleft()] = None
            member.load += task.size
            threading.Thread(target=self._run, args=(member, task, self.version, member.outages), daemon=True).start()

    def _checked_versions(self, answers: list[Completion], server: GenerationServer, oldest: int) -> list[Completion]:
        """Refuse answers from weights that the server should not have had, and number the versions as the run does."""
        url, newest = server.endpoint.url, oldest if self.keep_weights else server.version or 0
        if newest == oldest and any(isinstance(answer, Aborted) for answer in answers):
            raise ServerUnavailableError(f"{url} has aborted an answer")
        if self.keep_weights:
            return [replace(answer, versions=None) for answer in answers]
        numbered = []
        for answer in answers:
            labels = answer.versions or []
            if len(labels) != len(answer.tokens):
                raise WorkerError(f"{url} does not say which version of the weights has sampled each token")
            if not all(oldest <= label <= newest for label in set(labels)):
                raise ServerUnavailableError(f"{url} has lost this run's weights: it restarted, or serves another run")
            versions = [label - self._first_version for label in labels] if self._reports_versions else None
            numbered.append(replace(answer, versions=versions))
        return numbered

    def _accept(self, member: _Member, task: _Task, reply: list[Completion]) -> list[Completion] | None:
        """Store a reply, and queue the rest of each aborted answer. Return the request's answers if all are whole."""
        member.failures = 0
        for sample, part in enumerate(reply, task.sample or 0):
            task.answers[sample] = join(task.request, task.answers[sample], part, member.server.tokenizer)
            if isinstance(task.answers[sample], Aborted):
                self._waiting.appendleft(replace(task, sample=sample))
        return None if any(isinstance(answer, Aborted) for answer in task.answers) else task.answers

    def _retry(self, member: _Member, task: _Task, error: Exception, is_new_outage: bool) -> Exception | None:
        """Queue a failed task again, or return the error with which its request fails."""
        if isinstance(error, InputRefusedError | UserError) or not isinstance(error, MegalignError):
            return error
        if is_new_outage:
            self._take_out_of_service(member, error)
        # Other requests' replies reset a server's count, so a request that always fails needs a count of its own.
        task.failures += 1
        if task.failures > (member.server.endpoint.retries + 1) * len(self._members):
            return WorkerError(f"a request has failed {task.failures} times (rollout.retries): {error}")
        self._waiting.appendleft(task)
        return None

    def _take_out_of_service(self, member: _Member, error: Exception) -> None:
        endpoint = member.server.endpoint
        member.outages += 1
        if not isinstance(error, ServerUnavailableError):
            self._drop(member, error)
        elif member.failures == endpoint.retries:
            self._drop(member, WorkerError(f"{error}, after {member.failures} retries ({endpoint.section}.retries)"))
        elif not self._closed.is_set():
            endpoint.warn(f"{error}; trying again")
            member.state = "checking"
            member.thread.submit(
                self._recover, member, min(FIRST_BACKOFF_SECONDS * 2**member.failures, MAX_BACKOFF_SECONDS)
            )
            member.failures += 1

    def _drop(self, member: _Member, error: Exception) -> None:
        member.state, member.error = "dropped", error
        if not self._closed.is_set() and not self.failure():
            member.server.endpoint.warn(f"{error}; continuing with the other servers")


def _checked_shapes(answers: list[Completion], request: Request) -> list[Completion]:
    if len(answers) != request.sampling.samples:
        raise ValueError(f"it did not give {request.sampling.samples} answers for each prompt")
    for answer in answers:
        minimum = 0 if isinstance(answer, Aborted) else 1
        if not minimum <= len(answer.tokens) == len(answer.logprobs) <= request.sampling.max_new_tokens:
            raise ValueError(f"an answer has {len(answer.tokens)} tokens and {len(answer.logprobs)} log-probs")
    return answers
