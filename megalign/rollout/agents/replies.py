"""Write a model's answers as the reply to a request of OpenAI's chat completions API, whole or as a stream."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megalign.data.fields import Message
from megalign.data.markers import any_of
from megalign.generation.generator import Completion
from megalign.rollout.agents.api import ChatHandler, ChatRequest, ContextExceeded, RequestBody
from megalign.tools.parsing.messages import MessageParser, ParsedTurn

MAX_CORRECTIONS = 2
"""How often in a row the model is told that its tool call is malformed, before the client gets that call as text."""

Json = dict[str, Any]


@dataclass(frozen=True)
class ReplyWriter:
    """The writer of the reply to one request."""

    parser: MessageParser
    handler: ChatHandler
    body: RequestBody
    request: ChatRequest

    async def reply(self, model_name: str) -> Json:
        """Call the model, and return a `chat.completion` object."""
        result = await self.handler(self.request)
        choices, tokens = [], 0
        for index, completion in enumerate(result.completions):
            turn, attempts = await self._well_formed_turn(result.prompt, completion)
            choices.append(self._choice(index, result.prompt, turn.message, attempts[-1]))
            tokens += sum(len(attempt.tokens) for attempt in attempts)
        usage = {"prompt_tokens": len(result.prompt), "completion_tokens": tokens}
        return {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": model_name,
            "choices": choices,
            "usage": usage | {"total_tokens": sum(usage.values())},
        }

    async def _well_formed_turn(self, prompt: list[int], completion: Completion) -> tuple[ParsedTurn, list[Completion]]:
        """Parse an answer. If its tool call is malformed, tell the model so, and let it answer again.

        Return the last turn, and all the attempts. The API has no way to report such a call, so a client could not
        tell the model itself.
        """
        turn, attempts, messages = self._parse(prompt, completion), [completion], self.request.messages
        while turn.error and len(attempts) <= MAX_CORRECTIONS:
            messages = [*messages, turn.message, {"role": "user", "content": turn.error}]
            try:
                result = await self.handler(replace(self.request, messages=messages, n=1))
            except (ContextExceeded, ValueError):
                break
            attempts += result.completions
            turn = self._parse(result.prompt, attempts[-1])
        return turn, attempts

    def _parse(self, prompt: list[int], completion: Completion) -> ParsedTurn:
        text = self.parser.decode(completion)
        if stop := any_of(self.request.stop).search(text):
            text = text[: stop.start()]
        may_call = self.body.may_call_tools and completion.finish == "stop"
        return self.parser.parse_text(prompt, text, self.request.tools, may_call=may_call)

    def _choice(self, index: int, prompt: list[int], parsed: Message, completion: Completion) -> Json:
        message = {key: value for key, value in parsed.items() if key != "tool_calls"}
        if calls := parsed.get("tool_calls"):
            calls = calls if self.body.parallel_tool_calls else calls[:1]
            message["content"] = message["content"] or None
            message["tool_calls"] = [
                _tool_call(call["function"], [prompt, completion.tokens, index, number])
                for number, call in enumerate(calls)
            ]
        return {
            "index": index,
            "message": message,
            "logprobs": {"content": self._logprobs(completion)} if self.body.logprobs else None,
            "finish_reason": "tool_calls" if calls else completion.finish,
        }

    def _logprobs(self, completion: Completion) -> list[Json]:
        texts = self.parser.tokenizer.batch_decode([[token] for token in completion.tokens])
        return [
            {"token": text, "logprob": logprob, "bytes": None, "top_logprobs": []}
            for text, logprob in zip(texts, completion.logprobs, strict=True)
        ]


def _tool_call(function: Json, origin: list[Any]) -> Json:
    """Return a call as the API gives it, with an id that depends only on `origin`.

    Some templates write the id into later prompts, which must not depend on timing. Mistral's needs nine characters.
    """
    call_id = hashlib.sha256(repr(origin).encode()).hexdigest()[:9]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def as_event_stream(reply: Json, include_usage: bool) -> str:
    """Return a whole reply as server-sent events, each with a `chat.completion.chunk` object."""
    header = {key: reply[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks = [header | {"choices": [part]} for choice in reply["choices"] for part in _streamed_parts(choice)]
    if include_usage:
        chunks.append(header | {"choices": [], "usage": reply["usage"]})
    return "".join(f"data: {event}\n\n" for event in [*map(json.dumps, chunks), "[DONE]"])


def _streamed_parts(choice: Json) -> Iterator[Json]:
    message, part = choice["message"], {"index": choice["index"], "logprobs": None, "finish_reason": None}
    yield part | {"delta": {"role": "assistant", "content": None if message["content"] is None else ""}}
    for key in ("reasoning_content", "content"):
        if message.get(key):
            yield part | {"delta": {key: message[key]}}
    for number, call in enumerate(message.get("tool_calls", ())):
        yield part | {"delta": {"tool_calls": [{"index": number, **call}]}}
    yield part | {"delta": {}, "logprobs": choice["logprobs"], "finish_reason": choice["finish_reason"]}
