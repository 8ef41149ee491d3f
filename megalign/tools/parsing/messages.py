"""Turn the tokens of one model turn into an assistant message, with its reasoning, its content and its tool calls."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_template_utils import render_jinja_template

from megalign.data.chat import ChatEncoder
from megalign.data.fields import Message
from megalign.data.location import is_too_deep
from megalign.data.markers import any_of
from megalign.data.template import MARK, QUESTION, call_turn
from megalign.generation.generator import Completion
from megalign.tools.parsing.arguments import cast_arguments
from megalign.tools.parsing.formats import FORMATS, PLAIN_JSON, CallFormat
from megalign.tools.responses import ResponseParser

Call = tuple[str, dict[str, Any]]
"""A tool's name, and the arguments that it is called with."""
PROBE_CALL: Call = ("probe", {"city": "Oslo"})


@dataclass(frozen=True)
class ParsedTurn:
    """What a model wrote in one turn."""

    message: Message
    """An assistant message with `content`, and with `reasoning_content` and `tool_calls` if the turn has any."""
    error: str | None = None
    """The message for the model if a call is malformed. All the turn's calls then stay text in the content."""


class MalformedCallError(ValueError):
    """A text begins a tool call that cannot be read. The message says why, in words for the model."""


class MessageParser:
    """Parses the turns of one model. It finds the format of tool calls by rendering one with the chat template."""

    def __init__(self, chats: ChatEncoder) -> None:
        self.tokenizer, self.stop_tokens = chats.tokenizer, chats.stop_tokens
        self.responses = ResponseParser(chats.tokenizer)
        self.format = _find_format(chats)

    @property
    def reads_calls(self) -> bool:
        """Whether the chat template writes tool calls in a format that can be read."""
        return self.format is not None

    def parse(
        self, prompt: Sequence[int], completion: Completion, tools: list[Any] | None, first_id: int = 0
    ) -> ParsedTurn:
        """Parse the answer to `prompt`, and number its calls from `first_id`. A truncated turn makes no calls."""
        return self.parse_text(prompt, self.decode(completion), tools, first_id, completion.finish == "stop")

    def decode(self, completion: Completion) -> str:
        """Return a completion's text with its markers, but without its stop token."""
        tokens = completion.tokens
        tokens = tokens[:-1] if tokens and tokens[-1] in self.stop_tokens else tokens
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def parse_text(
        self, prompt: Sequence[int], text: str, tools: list[Any] | None, first_id: int = 0, may_call: bool = True
    ) -> ParsedTurn:
        """Parse a turn from its text. Unless `may_call` is set, whatever looks like a call stays text."""
        opening = self.responses.open_reasoning(prompt)
        reasoning, content, is_unfinished = self._split_reasoning(opening, text)
        calls, error = list[Call](), None
        if may_call and self.format:
            try:
                content, calls = _read_calls(self.format, content, tools or [])
            except MalformedCallError as reason:
                error = f"Error: the tool call is malformed, because {reason}. No tool was run."
        if self.responses.has_channels:
            reasoning, answer = self.responses.split_channels(opening + content)
            content = content.rpartition("<|end|>")[2] if error else answer
        elif is_unfinished:
            # Some models go from their reasoning to a call without closing the reasoning.
            reasoning, content, error = content, "", None
        # A malformed call keeps its markers, so that the model is shown what it wrote.
        if not error or self.responses.has_channels:
            content = self.responses.special.sub("", content)
        message = call_turn(calls, first_id) if calls else {"role": "assistant"}
        message["content"] = content.strip() if calls else content
        if reasoning := self.responses.special.sub("", reasoning).strip():
            message["reasoning_content"] = reasoning
        return ParsedTurn(message, error)

    def _split_reasoning(self, opening: str, text: str) -> tuple[str, str, bool]:
        """Return the reasoning at the start of a turn, the text after it, and whether the reasoning is never closed.

        If it is never closed, all of it is returned as the text. `opening` is what the prompt has written of it.
        """
        if self.responses.has_channels:
            return "", text, False
        whole = (opening + text).lstrip()
        start = any_of(self.responses.opens).match(whole)
        whole = whole[start.end() :] if start else whole
        if not (end := any_of(self.responses.closes).search(whole)):
            return "", whole if start else text, bool(start)
        reasoning = whole[: end.start()]
        # Some models close a block of reasoning that nobody has opened. But an argument may hold that marker too.
        if not start and self.format:
            try:
                _read_calls(self.format, reasoning, [])
            except MalformedCallError:
                return "", text, False
        return reasoning, whole[end.end() :].lstrip(), False


def _find_format(chats: ChatEncoder) -> CallFormat | None:
    """Return the first format that reads back a call which the chat template has rendered."""
    rendered = _render_probe_call(chats)
    fields = (getattr(chats.tokenizer, "response_template", None) or {}).get("fields", {})
    own = [CallFormat("the tokenizer's", fields["tool_calls"])] if "tool_calls" in fields else []
    for call_format in [*FORMATS, *own, PLAIN_JSON]:
        with suppress(MalformedCallError):
            if _read_calls(call_format, rendered, [])[1] == [PROBE_CALL]:
                return call_format
    return None


def _render_probe_call(chats: ChatEncoder) -> str:
    """Return what the chat template writes after a question that is answered with `PROBE_CALL`."""
    question, (name, arguments) = QUESTION | {"content": MARK}, PROBE_CALL
    rendered = chats.template.probe([question, call_turn([PROBE_CALL])])
    if name not in rendered:
        # Some of DeepSeek's templates write calls only beside a content of None, which `apply_chat_template` drops.
        turn = call_turn([(name, json.dumps(arguments))]) | {"content": None}
        with suppress(Exception):
            (rendered,), _ = render_jinja_template([[question, turn]], chat_template=chats.tokenizer.chat_template)
    return rendered.partition(MARK)[2]


def _read_calls(call_format: CallFormat, text: str, tools: list[Any]) -> tuple[str, list[Call]]:
    """Return the text outside the calls, and the calls. Raise `MalformedCallError` if any of them cannot be read."""
    try:
        parsed = parse_response(text, call_format.response_template, prefix="")
        matches = [match if isinstance(match, list) else [match] for match in parsed.get("tool_calls", [])]
        calls = [_read_call(call_format, call, tools) for match in matches for call in match]
    except MalformedCallError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, json.JSONDecodeError):
            raise MalformedCallError(f"its JSON is invalid ({cause.msg.removesuffix(' at')})") from error
        raise MalformedCallError("its arguments cannot be read") from error
    content = parsed.get("content", "")
    if re.search(call_format.marker, content):
        raise MalformedCallError("it does not follow the format of a call")
    return content, calls


def _read_call(call_format: CallFormat, call: Any, tools: list[Any]) -> Call:
    """Return the name and the typed arguments of a call that a response template has matched."""
    call = call.get("function", call) if isinstance(call, dict) else None
    name = call.get("name", call.get("tool_name")) if isinstance(call, dict) else None
    if not isinstance(name, str) or not name:
        raise MalformedCallError("it does not name a tool")
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = call_format.read_arguments(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise MalformedCallError("its arguments are not pairs of a name and a value")
    arguments = cast_arguments(name, arguments, tools, call_format.writes_values_as_text)
    if is_too_deep(arguments):
        raise MalformedCallError("its arguments are nested too deeply")
    return name, arguments
