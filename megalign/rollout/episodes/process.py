"""The entry point of a worker process, which runs the environments or agents of many episodes.

Each episode has a thread and an event loop of its own, so code that blocks delays no other episode, even in an `async`
function.
"""

import asyncio
import inspect
import json
import os
import reprlib
import resource
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, SupportsFloat

from megalign.data.fields import MAX_NUMBER, Message, as_messages
from megalign.data.images.parts import image_parts, is_image_part, with_image_urls
from megalign.data.location import MAX_ROW_CHARACTERS, Row
from megalign.errors import UserError, first_line
from megalign.platform.user_code import user_file
from megalign.platform.user_code.process import CallError, Service, call, serve
from megalign.rollout.episodes.environment import StepResult
from megalign.rollout.episodes.observations import EpisodeImages

Result = dict[str, Any]


def raise_open_file_limit() -> None:
    """Let this process open as many files as it may. Hundreds of episodes need more than the usual 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class EpisodeThread:
    """Runs the user's code for one episode. The rank names the method to run: `reset`, `step`, `act` or `close`."""

    def __init__(self, source: str, target: Any) -> None:
        """`target` is the environment's class or the agent's function, which was loaded from `source`."""
        self.source, self.target = source, target
        self.environment: Any = None
        self.loop, self.inbox = asyncio.new_event_loop(), asyncio.Queue[tuple[str, list[Any], Future[Result]]]()
        self.task: asyncio.Future[Any] | None = None
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, method: str, arguments: list[Any]) -> Future[Result]:
        """Queue a call, from any thread. `close` first cancels an `async` call that is still under way."""
        result = Future[Result]()
        if method == "close":
            self.loop.call_soon_threadsafe(lambda: self.task and self.task.cancel())
        self.loop.call_soon_threadsafe(self.inbox.put_nowait, (method, arguments, result))
        return result

    def reset(self, row: Row, image_settings: dict[str, Any] | None = None) -> Result:
        self.images = EpisodeImages(image_settings or {})
        self.environment = self._call(self.target)
        messages = _checked_messages(
            self._call(self.environment.reset, self.images.opened(row)), "returned", self.images
        )
        tools = self._call(getattr, self.environment, "tools", None)
        if not messages:
            raise CallError("returned no messages")
        if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(t, dict) for t in tools)):
            raise CallError(f"left the tools {reprlib.repr(tools)}, which are not a list of schemas")
        return {"messages": messages, "tools": tools}

    def step(self, message: Message) -> Result:
        result = self._call(self.environment.step, message)
        if not isinstance(result, StepResult):
            raise CallError(f"returned {reprlib.repr(result)}, which is not a StepResult")
        if result.done not in (True, False):
            raise CallError(f"returned done={reprlib.repr(result.done)}, which is not True or False")
        messages = _checked_messages(result.messages, "returned the messages", self.images)
        if not all(map(is_image_part, image_parts(messages))):
            raise CallError("returned an image part with no image")
        return {"messages": messages, "reward": _checked_reward(result.reward), "done": bool(result.done)}

    def act(self, base_url: str, api_key: str, row: Row) -> Result:
        return {"reward": _checked_reward(self._call(self.target, base_url, api_key, with_image_urls(row)))}

    def close(self) -> Result:
        if hasattr(self.environment, "close"):
            self._call(self.environment.close)
        return {}

    def _serve(self) -> None:
        asyncio.set_event_loop(self.loop)
        method = ""
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            while method != "close":
                # The loop also runs between calls, so that the user's background tasks do.
                method, arguments, result = runner.run(self.inbox.get())
                try:
                    result.set_result(_as_json(getattr(self, method)(*arguments)))
                except BaseException as error:
                    reason = str(error) if isinstance(error, CallError) else f"raised {error!r}"
                    result.set_exception(CallError(reason.encode(errors="replace").decode()))

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the user's function, and run it to its end on this episode's loop if it is async."""

        def run() -> Any:
            if not inspect.isawaitable(result := function(*arguments)):
                return result
            self.task = asyncio.ensure_future(result, loop=self.loop)
            return self.loop.run_until_complete(self.task)

        return call(self.source, run)


def _checked_messages(value: Any, how: str, images: EpisodeImages) -> list[Message]:
    try:
        if not isinstance(value, list | tuple):
            raise ValueError("it is not a list of messages")
        return images.loaded(as_messages(list(value), "messages", "user"))
    except (ValueError, TypeError, UserError) as error:
        raise CallError(f"{how} {reprlib.repr(value)}: {first_line(error)}") from error


def _checked_reward(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, SupportsFloat) and abs(float(value)) < MAX_NUMBER:
            return float(value)
    if isinstance(value, dict):
        raise CallError(f"returned the dict {reprlib.repr(value)}, but an episode's reward must be one number")
    raise CallError(f"returned the reward {reprlib.repr(value)}, which is not a number below {MAX_NUMBER:g}")


def _as_json(result: Result) -> Result:
    """Return a result that can be sent to the rank, and tokenised there."""
    try:
        text = json.dumps(result, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise CallError(f"returned something that is not JSON: {first_line(error)}") from error
    # Images have limits of their own.
    image_characters = sum(len(part.get("url", "")) for part in image_parts(result.get("messages", ())))
    if len(text) - image_characters > MAX_ROW_CHARACTERS:
        raise CallError(f"returned more than {MAX_ROW_CHARACTERS:,} characters")
    return json.loads(text.encode(errors="replace"))


def _load(argument: str) -> Service:
    """Load and check the code that the JSON list `[kind, "file.py:name"]` names."""
    kind, source = json.loads(argument)
    raise_open_file_limit()
    # An agent's client must reach the run directly, even on a machine that has a proxy.
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    os.environ["no_proxy"] = no_proxy if no_proxy == "*" else f"{no_proxy},127.0.0.1".lstrip(",")
    target = user_file.load(source)
    if kind == "environment":
        has_methods = all(callable(getattr(target, name, None)) for name in ("reset", "step"))
        if not inspect.isclass(target) or not has_methods or inspect.isabstract(target):
            raise UserError(f"{source} must be a class with the methods reset and step")
    try:
        inspect.signature(target).bind(*["", "", {}] if kind == "agent" else [])
    except (TypeError, ValueError) as error:
        wanted = "a function of (base_url, api_key, row)" if kind == "agent" else "a class that takes no arguments"
        raise UserError(f"{source} must be {wanted}: {first_line(error)}") from error
    return {}, partial(_handle_request, partial(EpisodeThread, source, target), {})


async def _handle_request(
    new_episode: Callable[[], EpisodeThread], episodes: dict[int, EpisodeThread], request: dict[str, Any]
) -> Result:
    number, method = request["episode"], request["method"]
    if method in ("reset", "act"):
        episodes[number] = new_episode()
    if method == "ping" or number not in episodes:
        return {}
    episode = episodes.pop(number) if method == "close" else episodes[number]
    return await asyncio.wrap_future(episode.submit(method, request["arguments"]))


if __name__ == "__main__":
    serve(_load)
