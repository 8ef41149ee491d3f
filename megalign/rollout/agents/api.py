"""Read a request of OpenAI's chat completions API, and define the errors with which one is refused."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt, ValidationError

from megalign.data.fields import Message, as_messages, structured
from megalign.data.location import is_too_deep
from megalign.data.records import read_template_kwargs
from megalign.data.settings import Data
from megalign.data.template import with_function
from megalign.errors import first_line
from megalign.generation.generator import Completion
from megalign.generation.settings import TopP
from megalign.settings import one_or_many

MAX_CHOICES = 128
"""OpenAI's limit on `n`."""


class ApiError(Exception):
    """The refusal of a request, with the HTTP status and the `code` that OpenAI's API gives it."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class ContextExceeded(ApiError):
    """The chat leaves no room for an answer. Agents know this error, so it also reports an episode's other limits."""

    def __init__(self, message: str) -> None:
        super().__init__(message, code="context_length_exceeded", param="messages")


@dataclass(frozen=True)
class ChatRequest:
    """A request that has been checked. A tool call in `messages` has its arguments as an object."""

    messages: list[Message]
    tools: list[Any] | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    n: int = 1
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    """Those of `temperature`, `top_p` and `top_k` that the request sets. A training run uses its own instead."""
    seed: int | None = None


@dataclass(frozen=True)
class ChatResult:
    """The ids of a request's prompt, and its `n` answers."""

    prompt: list[int]
    completions: list[Completion]


type ChatHandler = Callable[[ChatRequest], Awaitable[ChatResult]]
"""A function that generates a request's answers. It raises `ValueError` if the messages give no prompt."""


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class RequestBody(BaseModel):
    """The JSON body of a request. Clients add many keys of their own, so an unknown key is not an error."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[list[str], one_or_many(str)] = []
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: NonNegativeFloat | None = None
    top_p: TopP | None = None
    top_k: int | None = None
    seed: int | None = None
    logprobs: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def may_call_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def ignored_keys(self) -> list[str]:
        """Return the keys that the request sets to constrain the answer, and that have no effect here."""
        extra = self.model_extra or {}
        keys = [
            key for key in ("frequency_penalty", "presence_penalty", "logit_bias", "top_logprobs") if extra.get(key)
        ]
        keys += ["response_format"] if extra.get("response_format") not in (None, {"type": "text"}) else []
        return keys + ([] if self.tool_choice in ("none", "auto") else ["tool_choice"])

    def chat_request(self) -> ChatRequest:
        """Return what the model is asked for. Raise `ApiError` for a message or a tool that cannot be used."""
        for index, tool in enumerate(self.tools or []):
            if not isinstance(function := tool.get("function"), dict) or not isinstance(function.get("name"), str):
                raise ApiError("A tool must be a function with a name.", code="invalid_value", param=f"tools[{index}]")
        try:
            variables = self.model_dump(include={"reasoning_effort", "chat_template_kwargs"})
            template_kwargs = read_template_kwargs(variables, Data.model_construct())
        except ValueError as error:
            raise ApiError(str(error), code="invalid_value", param="chat_template_kwargs") from error
        sampling = self.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        # vLLM's clients send 0 or -1 for no limit.
        sampling |= {"top_k": self.top_k} if self.top_k and self.top_k > 0 else {}
        return ChatRequest(
            [_read_message(message, index) for index, message in enumerate(self.messages)],
            self.tools or None,
            self.max_completion_tokens or self.max_tokens,
            tuple(filter(None, self.stop)),
            self.n,
            template_kwargs,
            sampling,
            self.seed,
        )


def read_body(text: bytes) -> RequestBody:
    """Parse and check a request's body, or raise `ApiError`."""
    try:
        body = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The request's body is not JSON: {first_line(error)}") from error
    if not isinstance(body, dict) or is_too_deep(body):
        raise ApiError("The request's body must be a JSON object that is not nested too deeply.")
    if body.get("functions"):
        raise ApiError("Send `tools` instead of `functions`.", code="unsupported_parameter", param="functions")
    try:
        return RequestBody.model_validate({key: value for key, value in body.items() if value is not None})
    except ValidationError as errors:
        first = errors.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        code = "missing_required_parameter" if first["type"] == "missing" else "invalid_value"
        raise ApiError(f"Invalid {param!r}: {first['msg']}.", code=code, param=param) from errors


def _read_message(given: dict[str, Any], index: int) -> Message:
    """Return a message as chat templates expect it: with normalised content, and objects for its calls' arguments."""
    if given.get("role") == "assistant" and given.get("content") is None:
        given = given | {"content": ""}
    try:
        (message,) = as_messages(given, "messages", "user")
    except ValueError as error:
        raise ApiError(f"Invalid message: {error}.", code="invalid_value", param=f"messages[{index}]") from error
    if calls := message.pop("tool_calls", None):
        # Arguments are parsed before markers are escaped, since JSON text can spell a marker in many ways.
        message["tool_calls"] = [
            with_function(call, arguments=structured(call.get("function", call).get("arguments") or {}))
            for call in calls
        ]
    return message
