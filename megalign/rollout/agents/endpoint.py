"""The HTTP server of OpenAI's chat completions API. A request's key decides which function answers it."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from aiohttp import web

from megalign.data.chat import ChatEncoder
from megalign.data.images.loading import ImageLoader
from megalign.data.images.parts import image_parts
from megalign.data.location import MAX_ROW_CHARACTERS
from megalign.data.template import NO_VISION_TOWER
from megalign.errors import first_line
from megalign.rollout.agents.api import ApiError, ChatHandler, ChatRequest, RequestBody, read_body
from megalign.rollout.agents.replies import ReplyWriter, as_event_stream
from megalign.tools.parsing.messages import MessageParser

MAX_REQUEST_BYTES = MAX_ROW_CHARACTERS
MAX_REQUEST_BYTES_WITH_IMAGES = 2**27
"""The limit for a model that takes images. A request repeats all the earlier images of its chat."""
MAX_IMAGES = 500
BACKLOG = 16384
"""The most connections that may wait to be accepted. All the episodes of a step connect at once."""
SHUTDOWN_SECONDS = 1.0


@dataclass(eq=False)
class _Session:
    """The function that answers the requests with one key, and those requests that are under way."""

    handler: ChatHandler
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)


class ChatEndpoint:
    """The server, which listens inside `async with`. Use it only from the thread of that event loop."""

    def __init__(
        self,
        model_name: str,
        encoder: ChatEncoder,
        host: str = "127.0.0.1",
        port: int = 0,
        warn: Callable[[str], None] = partial(print, flush=True),  # noqa: B008
    ) -> None:
        """A `port` of 0 takes a free one. `warn` prints a line for the user."""
        self.model_name, self.host, self.port, self.warn = model_name, host, port, warn
        self.parser = MessageParser(encoder)
        # A request must not be able to make this machine read a file or fetch a URL.
        self.images = ImageLoader(encoder.settings, embedded_only=True) if encoder.image_processor else None
        self.keyless: ChatHandler | None = None
        """If set, this function answers every request whose key is missing or unknown."""
        self.other_routes: list[web.RouteDef] = []
        """Further routes to serve on the same port."""
        self._sessions: dict[bytes, _Session] = {}
        self._warned_keys: set[str] = set()
        self._started = int(time.time())

    async def __aenter__(self) -> Self:
        limit = MAX_REQUEST_BYTES_WITH_IMAGES if self.images else MAX_REQUEST_BYTES
        app = web.Application(client_max_size=limit, middlewares=[_errors_as_json])
        app.router.add_post("/v1/chat/completions", self._chat_completions)
        app.router.add_get("/v1/models", self._models)
        app.add_routes(self.other_routes)
        # The call of a client that has hung up is cancelled, so that an answer which nobody read is not trained on.
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=SHUTDOWN_SECONDS)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=BACKLOG).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._runner.cleanup()

    @property
    def base_url(self) -> str:
        return f"http://{self.host}:{self.port}/v1"

    @contextmanager
    def session(self, handler: ChatHandler, api_key: str | None = None) -> Iterator[str]:
        """Yield a key, by default a new one, whose requests `handler` answers. Leaving cancels the unfinished ones."""
        api_key = api_key or f"sk-{secrets.token_hex(24)}"
        session = self._sessions[_digest(api_key)] = _Session(handler)
        try:
            yield api_key
        finally:
            del self._sessions[_digest(api_key)]
            for task in session.tasks:
                task.cancel()

    def _session_of(self, request: web.Request) -> _Session:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else ""
        if session := self._sessions.get(_digest(key)):
            return session
        if self.keyless:
            return _Session(self.keyless)
        if not key:
            raise ApiError("The request has no API key. Send it in the header `Authorization: Bearer KEY`.", 401)
        raise _invalid_key()

    async def _models(self, request: web.Request) -> web.Response:
        self._session_of(request)
        model = {"id": self.model_name, "object": "model", "created": self._started, "owned_by": "megalign"}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat_completions(self, request: web.Request) -> web.Response:
        session = self._session_of(request)
        task = asyncio.create_task(self._answer(request, session.handler))
        session.tasks.add(task)
        try:
            await asyncio.wait([task])
        finally:
            session.tasks.discard(task)
            task.cancel()
        if task.cancelled():
            raise _invalid_key()
        return task.result()

    async def _answer(self, request: web.Request, handler: ChatHandler) -> web.Response:
        body = read_body(await request.read())
        writer = ReplyWriter(self.parser, handler, body, await self._with_images(self._fit_to_template(body)))
        for key in body.ignored_keys():
            if key not in self._warned_keys:
                self._warned_keys.add(key)
                self.warn(f"warning: a request sets {key}, which has no effect here: see docs/agents.md#the-api")
        try:
            reply = await writer.reply(self.model_name)
        except ValueError as error:
            raise ApiError(f"The messages give no prompt: {error}", code="invalid_value", param="messages") from error
        if not body.stream:
            return web.json_response(reply)
        events = as_event_stream(reply, bool(body.stream_options.include_usage))
        return web.Response(text=events, content_type="text/event-stream")

    async def _with_images(self, request: ChatRequest) -> ChatRequest:
        """Return a request with its images checked. They are decoded on a thread, so that no other request waits."""
        if not (count := len(image_parts(request.messages))):
            return request
        try:
            if self.images is None:
                raise ValueError(NO_VISION_TOWER)
            if count > MAX_IMAGES:
                raise ValueError(f"a request may have at most {MAX_IMAGES} images")
            return replace(request, messages=await asyncio.to_thread(self.images.load_chat, request.messages))
        except ValueError as error:
            raise ApiError(f"Invalid image: {error}.", code="invalid_image", param="messages") from error

    def _fit_to_template(self, body: RequestBody) -> ChatRequest:
        """Return a body's request, with nothing in it that the chat template would leave out unnoticed."""
        request = body.chat_request()
        if body.may_call_tools and not self.parser.reads_calls:
            message = "The model's chat template writes no tool calls. Set data.chat_template to one that does."
            raise ApiError(message, code="unsupported_parameter", param="tools")
        if "developer" in str(self.parser.tokenizer.chat_template):
            return request
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in request.messages]
        return replace(request, messages=messages)


def _digest(api_key: str) -> bytes:
    """Return the hash by which a key is looked up, so that the time of a lookup tells nothing about a valid key."""
    return hashlib.sha256(api_key.encode(errors="replace")).digest()


def _invalid_key() -> ApiError:
    return ApiError("The API key is incorrect, or its episode has ended.", 401, "invalid_api_key")


@web.middleware
async def _errors_as_json(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """Give every failure the status and the body that it has in OpenAI's API."""
    try:
        return await handler(request)
    except ApiError as error:
        refusal = error
    except web.HTTPRequestEntityTooLarge:
        refusal = ApiError(f"The request is larger than {request.client_max_size:,} bytes.", 413, "request_too_large")
    except web.HTTPException as error:
        routes = "The routes are POST /v1/chat/completions and GET /v1/models."
        refusal = ApiError(f"Unknown URL: {request.method} {request.path}. {routes}", error.status, "unknown_url")
    except Exception as error:
        refusal = ApiError(f"The model could not answer: {first_line(error)}", 500)
    # The generators have already retried whatever is worth it. OpenAI's clients obey this header.
    return web.json_response(refusal.body(), status=refusal.status, headers={"x-should-retry": "false"})
