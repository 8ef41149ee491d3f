"""Run episodes on an event loop in a background thread of rank 0. No episode waits for another."""

import asyncio
import threading
import time
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from megalign.data.fields import Message, content_text
from megalign.data.images.parts import image_parts
from megalign.data.images.rows import RowImages
from megalign.data.prompts import Prompt
from megalign.errors import RolloutError, UserError
from megalign.generation.generator import Submit
from megalign.generation.settings import Sampling
from megalign.rollout.episodes.conversation import ChatModel, ChatRefusedError, Conversation, LimitReached
from megalign.rollout.episodes.environment import StepResult
from megalign.rollout.episodes.settings import EpisodeSettings
from megalign.rollout.episodes.tools import ToolConversation, ToolEnvironment
from megalign.rollout.episodes.trajectory import Ending, Trajectory
from megalign.rollout.episodes.workers import (
    GRACE_SECONDS,
    EpisodeWorkers,
    ProcessLostError,
    UserCodeError,
    WorkerEnvironment,
    WorkerSession,
)
from megalign.run_context import RunContext
from megalign.tools.chat import ChatTools
from megalign.tools.toolbox import Toolbox


class EpisodeError(RolloutError, UserError):
    """An environment or an agent has failed, under `rollout.on_error=stop`."""


@dataclass(eq=False)
class _Episode:
    """An episode that is under way, with what it has earned so far."""

    prompt: Prompt
    conversation: Conversation
    step_rewards: list[float] = field(default_factory=list)
    agent_reward: float = 0.0
    last_messages: Sequence[Message] = ()
    started: float = field(default_factory=time.monotonic)


class EpisodeRunner:
    """The scheduler of a run's episodes. Any thread may call its public methods."""

    def __init__(self, settings: EpisodeSettings, model: ChatModel, toolbox: Toolbox, context: RunContext) -> None:
        self.settings, self.model, self.toolbox, self.context = settings, model, toolbox, context
        self.chat_tools = ChatTools(model.encoder)
        self.workers = EpisodeWorkers(settings)
        self.slots = asyncio.Semaphore(settings.max_concurrent_episodes)
        self.under_way: set[_Episode] = set()
        self.tasks: set[asyncio.Task[Any]] = set()
        self.exit_stack = AsyncExitStack()
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, name="episodes", daemon=True)
        self.thread.start()
        if settings.agent:
            # Only agents need the web server, which is slow to import.
            from megalign.rollout.episodes.agents import serve_agents

            self.run_agent = self._on_loop(
                self.exit_stack.enter_async_context(serve_agents(model, context.print))
            ).result()

    def start(
        self, prompt: Prompt, sampling: Sampling, seed: Sequence[int], submit: Submit
    ) -> Future[list[Trajectory]]:
        """Start `sampling.samples` episodes of the prompt that `seed` identifies. Cancelling the future ends them."""
        return self._on_loop(self._run_group(prompt, sampling, seed, submit))

    def start_all(
        self, prompts: Sequence[Prompt], sampling: Sampling, seed: Sequence[int], submit: Submit
    ) -> Future[list[list[Trajectory]]]:
        """Start the episodes of each prompt, with its index appended to `seed`. One failure ends all of them."""
        groups = (self._run_group(prompt, sampling, [*seed, index], submit) for index, prompt in enumerate(prompts))
        return self._on_loop(self._all(groups))

    def longest_wait(self) -> float:
        """Return the most seconds for which the model has been waiting for a tool, an environment or an agent."""
        return max((episode.conversation.idle_seconds() for episode in self.under_way.copy()), default=0.0)

    def close(self) -> None:
        """End the episodes that are under way, and every process that has run the user's code."""
        try:
            self._on_loop(self._shut_down()).result()
        finally:
            self.workers.close()
            self.loop.call_soon_threadsafe(self.loop.stop)
            self.thread.join()
            self.loop.close()

    def _on_loop[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def _shut_down(self) -> None:
        for task in self.tasks:
            if not task.cancelling():
                task.cancel()
        if self.tasks:
            # Each environment gets a moment to close.
            await asyncio.wait(self.tasks, timeout=GRACE_SECONDS + 1)
        await self.exit_stack.aclose()

    async def _all[T](self, works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Run `works` at once, and return their results. If one fails, cancel the others."""
        tasks = [asyncio.create_task(work) for work in works]
        for task in tasks:
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()

    async def _run_group(
        self, prompt: Prompt, sampling: Sampling, seed: Sequence[int], submit: Submit
    ) -> list[Trajectory]:
        numbers = range(1, sampling.samples + 1)
        return await self._all(self._run_episode(prompt, sampling, [*seed, number], submit) for number in numbers)

    async def _run_episode(self, prompt: Prompt, sampling: Sampling, seed: Sequence[int], submit: Submit) -> Trajectory:
        settings = self.settings
        arguments: dict[str, Any] = {"model": self.model, "submit": submit, "sampling": sampling, "seed": seed}
        arguments |= {"row": prompt.row, "max_turns": settings.max_turns, "max_turn_tokens": settings.max_turn_tokens}
        async with self.slots:
            if settings.tools:
                arguments["max_turns"] = min(settings.tool_rounds + 1, settings.max_turns or settings.tool_rounds + 1)
                conversation = ToolConversation(prompt, self.chat_tools, **arguments)
                episode = _Episode(prompt, conversation)
                return await self._within_limits(
                    episode, self._play(episode, ToolEnvironment(self.toolbox, conversation))
                )
            return await self._run_user_code(prompt, arguments)

    async def _run_user_code(self, prompt: Prompt, arguments: dict[str, Any], isolated: bool = False) -> Trajectory:
        """Run an episode in a worker, with a conversation that is made from `arguments`, and apply `on_error`.

        If a shared worker is lost, the episode starts again in a process of its own, where only a faulty one fails.
        """
        settings, episode = self.settings, None
        try:
            async with self.workers.session(isolated) as session:
                episode = _Episode(prompt, conversation := Conversation(**arguments))
                if settings.agent:
                    return await self._within_limits(episode, self._act(episode, session))
                environment = WorkerEnvironment(session, conversation.idle_seconds, self.model.encoder.settings)
                return await self._within_limits(episode, self._play(episode, environment))
        except UserCodeError as error:
            if isinstance(error, ProcessLostError) and not isolated:
                self._warn_of_lost_worker(session)
                return await self._run_user_code(prompt, arguments, isolated=True)
            kind, name = settings.user_code_kind, str(settings.user_code).rpartition(":")[2]
            reason = f"{kind} {name} {error}, on the row of {prompt.location}"
            if settings.on_error == "stop":
                advice = "With rollout.on_error=skip, such episodes are counted and left out"
                raise EpisodeError(f"{reason}. {advice}") from None
            return self._trajectory(episode, "error", reason) if episode else Trajectory([], "error", error=reason)

    def _warn_of_lost_worker(self, session: WorkerSession) -> None:
        if not session.worker.is_reported:
            session.worker.is_reported = True
            self.context.print(
                f"warning: a process of the {self.settings.user_code_kind} has crashed or frozen, so each of its "
                "episodes starts again in a process of its own"
            )

    async def _within_limits(self, episode: _Episode, work: Coroutine[Any, Any, None]) -> Trajectory:
        """Run an episode's `work` until it is done or reaches a limit, and return the episode's trajectory."""
        conversation = episode.conversation
        self.under_way.add(episode)
        try:
            with suppress(LimitReached):
                async with asyncio.timeout(self.settings.episode_timeout) as timeout:
                    await work
        except TimeoutError:
            if not timeout.expired():
                raise
            conversation.ending = conversation.ending or "timeout"
        finally:
            self.under_way.discard(episode)
        return self._trajectory(episode, conversation.ending or "done")

    def _trajectory(self, episode: _Episode, ending: Ending, error: str | None = None) -> Trajectory:
        has_reward = self.settings.user_code and not error
        reward = sum(episode.step_rewards) + episode.agent_reward if has_reward else None
        calls, seconds = list(episode.conversation.calls), time.monotonic() - episode.started
        step_rewards = episode.step_rewards if self.settings.environment else []
        return Trajectory(calls, ending, reward, step_rewards, episode.last_messages, error, seconds)

    async def _play(self, episode: _Episode, environment: ToolEnvironment | WorkerEnvironment) -> None:
        """Let the model and an environment take turns, until the environment is done."""
        conversation, chat = episode.conversation, await environment.reset(episode.prompt.row)
        if self.model.encoder.image_processor:
            chat = self._with_row_images(chat, episode.prompt)
        tools = episode.prompt.tools if environment.tools is None else list(environment.tools)
        if environment.tools and not self.model.parser.reads_calls:
            raise UserCodeError(
                "has tools, but the chat template writes no tool calls (set data.chat_template to one that does)"
            )
        result = StepResult()
        while not result.done:
            try:
                _, call = await conversation.complete(chat, tools or None)
            except ChatRefusedError as error:
                raise UserCodeError(f"gave messages that make no prompt: {error}") from None
            episode.last_messages = ()
            if call.call_error and tools:
                result = StepResult([{"role": "user", "content": call.call_error}])
            else:
                result = await environment.step(call.reply)
            episode.step_rewards.append(result.reward)
            episode.last_messages, chat = result.messages, [*chat, call.reply, *result.messages]

    def _with_row_images(self, chat: list[Message], prompt: Prompt) -> list[Message]:
        """Give an episode's opening messages the row's images, if they have places for them or ask the row's question.

        Otherwise the images stay out, since the environment may mean to show them later, or never.
        """
        images = RowImages(self.model.encoder.settings)
        asks_question = _first_question(chat) == _first_question(prompt.chat) and not image_parts(chat)
        try:
            is_wanted = images.has_places(chat, prompt.row) or (asks_question and prompt.images)
            return images.placed(chat, prompt.row) if is_wanted else chat
        except ValueError as error:
            raise UserCodeError(f"gave messages that make no prompt: {error}") from None

    async def _act(self, episode: _Episode, session: WorkerSession) -> None:
        episode.agent_reward = await self.run_agent(episode.conversation, session, episode.prompt.row)


def _first_question(chat: list[Message]) -> str | None:
    return next((content_text(message["content"]) for message in chat if message["role"] == "user"), None)
