"""The worker processes that run a user's environment or agent, as the episodes' event loop in rank 0 sees them."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from megalign.data.fields import Message
from megalign.data.location import Row
from megalign.data.settings import Data
from megalign.errors import UserError
from megalign.platform.thread_pool import DaemonThreadPool
from megalign.platform.user_code.pool import START_SECONDS, FunctionProcess, Reply
from megalign.rollout.episodes.environment import Environment, StepResult
from megalign.rollout.episodes.settings import EpisodeSettings

MAX_ISOLATED_EPISODES = 16
"""The most episodes that run in a process of their own at once, after a shared process has been lost."""
GRACE_SECONDS = 3
"""How long a process has to show that it is alive, or to close an episode whose call was abandoned."""


class UserCodeError(Exception):
    """An environment or an agent has raised an exception, hung, or returned the wrong thing."""


class ProcessLostError(UserCodeError):
    """A worker process has crashed or frozen. Any of its episodes may be the cause."""


def check_user_code(settings: EpisodeSettings) -> None:
    """Raise `UserError` unless the environment or the agent can be loaded."""
    worker = EpisodeWorker(settings)
    try:
        if error := worker.greeting.result().get("error"):
            raise UserError(f"rollout.{settings.user_code_kind} cannot be loaded: {error}")
    finally:
        worker.kill()


class EpisodeWorker:
    """One process, with the thread that sends it requests. Sending blocks if the process is frozen."""

    def __init__(self, settings: EpisodeSettings) -> None:
        argument = json.dumps([settings.user_code_kind, settings.user_code])
        self.process, self.sender = FunctionProcess("megalign.rollout.episodes.process", argument), DaemonThreadPool()
        self.greeting = self.sender.submit(self.process.request_reply, None, START_SECONDS, "to load")
        self.numbers = itertools.count()
        self.episodes = 0
        self.is_retired = False
        """Whether the process takes no further episodes, and is killed once it has none."""
        self.loss_reason = "crashed its process"
        """The reason that an error message gives if the process is lost."""
        self.is_reported = False
        """Whether the user has been warned that the process was lost."""

    async def request(self, episode: int, method: str, *arguments: Any) -> Reply | None:
        """Return the process's reply, or None if the process is lost."""
        request = {"episode": episode, "method": method, "arguments": arguments}
        try:
            sent = await asyncio.wrap_future(self.sender.submit(self.process.send, request, next(self.numbers)))
            reply = await asyncio.shield(asyncio.wrap_future(sent))
        except OSError:
            reply = None
        return reply

    @property
    def is_usable(self) -> bool:
        return not self.is_retired and self.process.is_alive

    def kill(self) -> None:
        self.sender.close()
        self.process.kill()


class WorkerSession:
    """One episode's use of a worker."""

    def __init__(self, worker: EpisodeWorker, timeout: float) -> None:
        self.worker, self.timeout, self.number = worker, timeout, next(worker.numbers)
        self.has_abandoned_call = False

    async def call(self, method: str, arguments: list[Any], idle_seconds: Callable[[], float]) -> Reply:
        """Run a method of `EpisodeThread`. It counts as hung once `idle_seconds()` has reached the timeout."""
        place = "" if method == "act" else f" in {method}"
        request = asyncio.create_task(self.worker.request(self.number, method, *arguments))
        try:
            while not request.done() and (seconds := self.timeout - idle_seconds()) > 0:
                await asyncio.wait([request], timeout=seconds)
        finally:
            is_abandoned = request.cancel()
            self.has_abandoned_call |= is_abandoned
        if is_abandoned:
            hung = f"gave no answer in {self.timeout:g} s (rollout.step_timeout)"
            if await self._request_within(GRACE_SECONDS, "ping") is not None:
                raise UserCodeError(hung + place)
            self.worker.loss_reason = hung
            self.worker.process.kill()
        if is_abandoned or (reply := request.result()) is None:
            raise ProcessLostError(self.worker.loss_reason + place)
        if "error" in reply:
            raise UserCodeError(reply["error"] + place)
        return reply

    async def close(self, quickly: bool) -> str | None:
        """End the episode in the process, and return the error of the environment's `close`, if it has one.

        With `quickly`, the environment gets only `GRACE_SECONDS` to close.
        """
        # An abandoned call may still be running, or may have started processes. Only killing the worker ends those.
        self.worker.is_retired |= self.has_abandoned_call
        quickly |= self.has_abandoned_call
        reply = await self._request_within(GRACE_SECONDS if quickly else self.timeout, "close")
        self.worker.is_retired |= reply is None
        return None if reply is None else reply.get("error")

    async def _request_within(self, seconds: float, method: str) -> Reply | None:
        try:
            return await asyncio.wait_for(self.worker.request(self.number, method), seconds)
        except TimeoutError:
            return None


class EpisodeWorkers:
    """All of a run's worker processes. They are started when they are first needed."""

    def __init__(self, settings: EpisodeSettings) -> None:
        self.settings = settings
        self.shared: list[EpisodeWorker] = []
        self.isolated: list[EpisodeWorker] = []
        """The processes that take one episode at a time."""
        self.isolated_slots = asyncio.Semaphore(MAX_ISOLATED_EPISODES)
        self.isolated_episodes = 0
        """The number of episodes that have such a process, or are waiting for one."""

    @asynccontextmanager
    async def session(self, isolated: bool) -> AsyncIterator[WorkerSession]:
        """Run one episode in a worker. If it is `isolated`, no other episode uses that worker meanwhile."""
        if not isolated:
            async with self._session_among(self.shared, self.settings.episode_workers) as session:
                yield session
            return
        self.isolated_episodes += 1
        try:
            async with self.isolated_slots, self._session_among(self.isolated, MAX_ISOLATED_EPISODES) as session:
                yield session
        finally:
            self.isolated_episodes -= 1
            while self.isolated and not self.isolated_episodes:
                self.isolated.pop().kill()

    def close(self) -> None:
        for worker in [*self.shared, *self.isolated]:
            worker.kill()

    @asynccontextmanager
    async def _session_among(self, workers: list[EpisodeWorker], limit: int) -> AsyncIterator[WorkerSession]:
        """Use the worker with the fewest episodes, or start another if all are busy and there are under `limit`."""
        usable = [worker for worker in workers if worker.is_usable]
        if len(usable) < limit and all(worker.episodes for worker in usable):
            workers.append(EpisodeWorker(self.settings))
            usable = workers[-1:]
        worker = min(usable, key=lambda worker: worker.episodes)
        worker.episodes += 1
        try:
            if error := (await asyncio.shield(asyncio.wrap_future(worker.greeting))).get("error"):
                worker.is_retired = True
                raise UserCodeError(f"cannot be loaded: {error}")
            session = WorkerSession(worker, self.settings.step_timeout)
            try:
                yield session
            except BaseException as failure:
                await session.close(quickly=isinstance(failure, asyncio.CancelledError))
                raise
            if error := await session.close(quickly=False):
                raise UserCodeError(f"{error} in close")
        finally:
            worker.episodes -= 1
            if not worker.is_usable and not worker.episodes:
                workers.remove(worker)
                worker.kill()


class WorkerEnvironment(Environment):
    """The stand-in for a user's environment, which runs in a worker."""

    def __init__(self, session: WorkerSession, idle_seconds: Callable[[], float], data: Data) -> None:
        """The worker checks the images of the environment's messages against the limits in `data`."""
        self.session, self.idle_seconds = session, idle_seconds
        self.image_settings = data.model_dump(include={"max_image_tokens", "max_image_pixels", "image_urls"})

    async def reset(self, row: Row) -> list[Message]:
        reply = await self.session.call("reset", [row, self.image_settings], self.idle_seconds)
        self.tools = reply["tools"]
        return reply["messages"]

    async def step(self, message: Message) -> StepResult:
        reply = await self.session.call("step", [message], self.idle_seconds)
        return StepResult(reply["messages"], reply["reward"], reply["done"])
