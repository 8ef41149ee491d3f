"""Run a user's agent against the run's OpenAI endpoint, and answer its requests from its episode's conversation."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache, partial

from megalign.data.location import Row
from megalign.rollout.agents.api import ChatRequest, ChatResult, ContextExceeded
from megalign.rollout.agents.endpoint import ChatEndpoint
from megalign.rollout.episodes.conversation import ChatModel, Conversation, LimitReached
from megalign.rollout.episodes.process import raise_open_file_limit
from megalign.rollout.episodes.workers import ProcessLostError, UserCodeError, WorkerSession

MODEL_NAME = "policy"
"""The name under which an agent finds the model."""

type RunAgent = Callable[[Conversation, WorkerSession, Row], Awaitable[float]]
"""A function that runs the agent for one episode, and returns its reward."""


@asynccontextmanager
async def serve_agents(model: ChatModel, warn: Callable[[str], None]) -> AsyncIterator[RunAgent]:
    """Serve the endpoint on the running event loop, and yield the function that runs an agent against it."""
    raise_open_file_limit()
    async with ChatEndpoint(MODEL_NAME, model.encoder, warn=warn) as endpoint:
        yield partial(_run_agent, endpoint, warn_once=cache(warn))


async def _run_agent(
    endpoint: ChatEndpoint,
    conversation: Conversation,
    session: WorkerSession,
    row: Row,
    warn_once: Callable[[str], None],
) -> float:
    reward = 0.0
    try:
        with endpoint.session(partial(_answer, conversation)) as api_key:
            reward = (await session.call("act", [endpoint.base_url, api_key, row], conversation.idle_seconds))["reward"]
    except UserCodeError as error:
        # When an episode reaches a limit, the agent's next request raises an exception, which the agent need not catch.
        # An agent that then hangs, or returns the wrong type, has still failed.
        is_expected = conversation.generator_error or (conversation.ending and str(error).startswith("raised "))
        if isinstance(error, ProcessLostError) or not is_expected:
            raise
        if not conversation.generator_error:
            warn_once(
                f"warning: an episode reached the limit {conversation.ending} before its agent returned, so the "
                "agent's reward is 0. The metrics ended/* count such episodes; see docs/environments.md#limits"
            )
    if conversation.generator_error:
        raise conversation.generator_error
    return reward


async def _answer(conversation: Conversation, request: ChatRequest) -> ChatResult:
    arguments = request.messages, request.tools, request.max_tokens, request.stop, request.template_kwargs
    tasks = [asyncio.create_task(conversation.complete(*arguments)) for _ in range(request.n)]
    try:
        prompts, calls = zip(*await asyncio.gather(*tasks), strict=True)
    except LimitReached as limit:
        raise ContextExceeded(str(limit)) from None
    finally:
        # The agent never sees the other answers of a request that fails, so they must not be trained on.
        for task in tasks:
            task.cancel()
    return ChatResult(prompts[0], [call.completion for call in calls])
