"""The model's side of one episode: turn each chat into a model call, enforce the limits, and record the calls."""

import asyncio
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count, takewhile
from typing import Any, NoReturn

import numpy as np

from megalign.data.chat import ChatEncoder, EncodedChat
from megalign.data.fields import Message
from megalign.data.images.image import Image, ImageSpan
from megalign.data.images.parts import chat_images
from megalign.data.location import Row
from megalign.data.sample import Sample
from megalign.generation.generator import Completion, Request, Submit
from megalign.generation.servers.generation_server import ContextFullError
from megalign.generation.settings import Sampling
from megalign.rollout.episodes.prompt_ids import PromptTokenizer
from megalign.rollout.episodes.trajectory import Ending, ModelCall
from megalign.settings import narrow_to
from megalign.tools.parsing.messages import MessageParser

REASONS = {
    "max_turns": "it has used all its turns (rollout.max_turns)",
    "max_tokens": "it has used all its tokens (rollout.max_new_tokens)",
    "context": "its chat does not fit the context (rollout.max_context)",
    "template": "the chat template refuses one of the model's own turns",
}


class LimitReached(Exception):
    """The episode has ended, so the model cannot be called again."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(f"The episode has ended: {REASONS.get(ending, ending)}.")
        self.ending = ending


class ChatRefusedError(ValueError):
    """The chat template or the tokenizer cannot make a prompt of a chat."""


class ChatModel:
    """What all of a model's conversations share. Use it from one thread only, as its tokenizer requires."""

    def __init__(self, encoder: ChatEncoder, context: int) -> None:
        """`context` is the maximum number of tokens in one call, prompt included."""
        # An observation stays text even if the data's messages are meant to hold markers.
        settings = encoder.settings.model_copy(update={"markers": "text"})
        arguments = encoder.tokenizer, encoder.template_kwargs, encoder.stop_tokens, settings, encoder.image_processor
        self.encoder = ChatEncoder(*arguments).limited_to(context)
        self.context, self.parser = context, MessageParser(self.encoder)


class Conversation:
    """The model calls of one episode. They may overlap, but must all be made on one event loop."""

    def __init__(
        self,
        model: ChatModel,
        submit: Submit,
        sampling: Sampling,
        seed: Sequence[int],
        row: Row | None = None,
        max_turns: int | None = None,
        max_turn_tokens: int | None = None,
    ) -> None:
        """`seed` identifies the episode, and `sampling.max_new_tokens` limits all its calls together.

        `row` may hold variables for the chat template.
        """
        self.model, self.submit, self.seed, self.row = model, submit, tuple(seed), row or {}
        self.sampling = narrow_to(sampling, Sampling)
        self.max_turns, self.max_turn_tokens = max_turns, max_turn_tokens or sampling.max_new_tokens
        self.calls: list[ModelCall] = []
        self.ending: Ending | None = None
        """The limit that has ended the episode, if one has."""
        self.generator_error: Exception | None = None
        """The failure of a call in the generator. It is not the fault of whoever made the call."""
        self._in_flight: dict[asyncio.Future[list[Completion]], int] = {}
        """The most tokens that each unfinished call may generate."""
        self._seeds: set[tuple[int, ...]] = set()
        self._images: dict[Image, Image] = {}
        """One copy of each image, which all the calls share."""
        self._chat: list[Message] = []
        self._branch: Sample | None = None
        """The latest call's prompt and answer, which `_chat` has as messages."""
        self._last_active = time.monotonic()

    def idle_seconds(self) -> float:
        """Return how long the model has been waiting for the episode's next call."""
        return 0.0 if self._in_flight else time.monotonic() - self._last_active

    def end(self, ending: Ending) -> NoReturn:
        """End the episode, unless it has ended already, and raise `LimitReached`."""
        self.ending = self.ending or ending
        raise LimitReached(self.ending)

    def check_turns(self) -> None:
        """Raise `LimitReached` unless the episode has a turn left."""
        if self.ending or (self.max_turns and len(self.calls) + len(self._in_flight) >= self.max_turns):
            self.end("max_turns")

    async def complete(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> tuple[list[int], ModelCall]:
        """Generate the assistant's next turn, record the call, and return its prompt's ids and the call.

        `variables` are for the chat template. Raise `LimitReached` if the episode has ended, and `ChatRefusedError` if
        `messages` give no prompt.
        """
        self.check_turns()
        try:
            encoded, remember = self._build_prompt(messages, tools, dict(variables or {}))
        except ValueError as error:
            if self._refuses_own_turn(messages, tools, dict(variables or {})):
                self.end("template")
            raise ChatRefusedError(str(error)) from error
        prompt = encoded.tokens
        images = tuple(replace(span, image=self._images.setdefault(span.image, span.image)) for span in encoded.images)
        limit = await self._token_limit(prompt, min(max_tokens or self.max_turn_tokens, self.max_turn_tokens))
        changes = {"samples": 1, "max_new_tokens": limit, "stop": (*self.sampling.stop, *stop)}
        completion = await self._generate(prompt, images, self.sampling.model_copy(update=changes))
        remember(completion.tokens)

        earlier_tool_calls = sum(len(call.reply.get("tool_calls", ())) for call in self.calls)
        parsed = self.model.parser.parse(prompt, completion, tools, first_id=earlier_tool_calls)
        kept = sum(1 for _ in takewhile(bool, map(_is_same_message, self._chat, messages)))
        call = ModelCall.after(self._branch, prompt, completion, images)
        call = replace(
            call, kept_messages=kept, messages=messages[kept:], reply=parsed.message, call_error=parsed.error
        )
        self.calls.append(call)
        self._chat, self._branch = [*messages, parsed.message], call.branch(self._branch)
        return prompt, call

    @cached_property
    def _tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self.model.encoder.for_row(self.row), self.model.context)

    def _build_prompt(
        self, messages: list[Message], tools: list[Any] | None, variables: dict[str, Any]
    ) -> tuple[EncodedChat, Callable[[list[int]], None]]:
        """Return a chat's prompt, and the function that must be given the ids that are sampled after it."""
        text = self._tokenizer.encoder.with_variables(variables).render_prompt(messages, tools)
        if not (prompt := self._tokenizer.encode(text)):
            raise ValueError("the chat template made no tokens of this chat")
        # An image token that the model has sampled is escaped in the text, so each one here belongs to an image.
        images = self.model.encoder.locate_images(prompt, chat_images(messages))
        return EncodedChat(prompt, images), lambda sampled: self._tokenizer.remember(text, prompt, sampled)

    def _refuses_own_turn(self, messages: list[Message], tools: list[Any] | None, variables: dict[str, Any]) -> bool:
        """Return whether the template refuses the model's last turn in a chat, as Llama 3's does two calls at once."""

        def renders(chat: list[Message]) -> bool:
            try:
                self._tokenizer.encoder.with_variables(variables).render_prompt(chat, tools)
            except ValueError:
                return False
            return True

        for index in reversed(range(len(messages))):
            for call in self.calls:
                if _is_same_message(messages[index], call.reply):
                    return renders(messages[:index]) and not renders([*messages[:index], call.reply])
        return False

    def _tokens_used(self, prompt: list[int]) -> int:
        """Return the number of tokens that count against the episode's limit before a call with `prompt`."""
        return sum(len(call.completion.tokens) for call in self.calls)

    async def _token_limit(self, prompt: list[int], wanted: int) -> int:
        """Return how many tokens a call may generate. Wait for other calls if they might use some of those."""
        wanted = min(wanted, self.model.context - len(prompt))
        while True:
            self.check_turns()
            left = self.sampling.max_new_tokens - self._tokens_used(prompt) - sum(self._in_flight.values())
            if left >= wanted or not self._in_flight:
                break
            await asyncio.wait(self._in_flight, return_when=asyncio.FIRST_COMPLETED)
        if min(left, wanted) <= 0:
            self.end("max_tokens" if left <= 0 else "context")
        return min(left, wanted)

    async def _generate(self, prompt: list[int], images: tuple[ImageSpan, ...], sampling: Sampling) -> Completion:
        # Overlapping calls arrive in any order, so a turn is identified by its prompt and not by its number.
        turn = zlib.crc32(np.array(prompt, np.int32).tobytes() + b"".join(span.image.key for span in images))
        seed = next(each for repeat in count(1) if (each := (*self.seed, turn, repeat)) not in self._seeds)
        self._seeds.add(seed)
        answers = asyncio.wrap_future(self.submit(Request(prompt, sampling, seed, session=self.seed, images=images)))
        self._in_flight[answers] = sampling.max_new_tokens
        try:
            (completion,) = await answers
        except asyncio.CancelledError:
            # A client that has timed out sends the call again, and must get the same random numbers.
            self._seeds.remove(seed)
            raise
        except ContextFullError:
            self.end("context")
        except Exception as error:
            self.generator_error = error
            raise
        finally:
            self._last_active = time.monotonic()
            del self._in_flight[answers]
        return completion


def _is_same_message(first: Message, second: Message) -> bool:
    """Compare what two messages say. A client that sends a reply back may add keys, and have other ids for calls."""

    def said(message: Message) -> object:
        calls = [call.get("function") for call in message.get("tool_calls") or ()]
        return message["role"], message["content"] or "", calls

    return said(first) == said(second)
