"""Render chats with a tokenizer's chat template, and learn how the template writes a turn by rendering small chats."""

import json
import re
from contextlib import suppress
from datetime import date
from functools import cached_property
from os.path import commonprefix
from string import ascii_letters
from typing import Any

from transformers import PreTrainedTokenizerBase

from megalign.data.fields import Message, content_parts, structured
from megalign.data.images.parts import chat_images, image_parts, map_chat_images
from megalign.data.images.processor import ImageProcessor
from megalign.data.markers import ESCAPE, any_of
from megalign.errors import UserError

MARK = "\ue000megalign\ue000"
"""A string that no real text contains. It is rendered as a message's content to see what the template puts around it.
"""
OTHER_MARK = "\ue001megalign\ue001"
MARKED_TURN = {"role": "assistant", "content": MARK}
QUESTION = {"role": "user", "content": "?"}
"""A minimal user message for probing the template."""
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}, "required": []}},
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The keys under which a message may hold its reasoning. Datasets and templates do not agree on one."""
INLINE_REASONING = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)
"""The reasoning at the start of an assistant's content. Its opening tag may have been part of the prompt."""
NO_VISION_TOWER = "there is an image, but the model has no vision tower that is supported (see docs/images.md)"
FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set written = namespace(text=format) %}"
    "{% for code in megalign_date if code in format %}"
    "{% set written.text = written.text.replace(code, megalign_date[code]) %}"
    "{% endfor %}{{ written.text }}{% endmacro %}\n"
)
"""A macro that hides the clock of `transformers`, which does not let a caller pass a function to a template."""


def call_turn(calls: list[tuple[str, Any]], first_id: int = 0) -> Message:
    """Return an assistant message that makes the given `(function name, arguments)` calls.

    The ids have nine characters, because Mistral's template requires that.
    """
    tool_calls = [
        {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls, first_id)
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


def tool_replies(turn: Message, contents: list[str]) -> list[Message]:
    """Return the messages that answer the calls of a `call_turn` with `contents`."""
    return [
        {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": content}
        for call, content in zip(turn["tool_calls"], contents, strict=True)
    ]


def keyed_reasoning(message: Message) -> Any:
    """Return the reasoning that a message holds under one of `REASONING_KEYS`, or None."""
    return next((message[key] for key in REASONING_KEYS if message.get(key)), None)


def without_reasoning(message: Message) -> Message:
    """Return a message without its `REASONING_KEYS`."""
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def with_function(call: Message, **changes: Any) -> Message:
    """Return a tool call or a tool with these fields changed, whether or not they are nested under `function`."""
    function = call.get("function")
    return call | {"function": function | changes} if isinstance(function, dict) else call | changes


def reads_the_clock(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether the chat template asks for today's date."""
    return "strftime_now" in str(tokenizer.chat_template)


class ChatTemplate:
    """A tokenizer's chat template with its variables, the date that it writes, and the texts of the stop tokens."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        variables: dict[str, Any],
        day: date,
        stops: list[str],
        image_processor: ImageProcessor | None = None,
        is_replaced: bool = False,
    ) -> None:
        """A chat with images gets the template of `image_processor`, unless the run has replaced the model's own."""
        self.tokenizer, self.variables, self.day, self.stops = tokenizer, variables, day, any_of(stops)
        self.image_processor, self.is_replaced = image_processor, is_replaced

    def render(self, chat: list[Message], tools: list[Any] | None, generation_prompt: bool = False) -> str:
        """Return `chat` as the template writes it. Raise `ValueError` if the template is missing or refuses it."""
        if not self.tokenizer.chat_template:
            raise ValueError("the model has no chat template; data.chat_template takes a file, or a model that has one")
        chat = [self._adapt(message) for message in chat]
        if image_parts(chat):
            return self._render_with_images(chat, tools, generation_prompt)
        return self._apply(chat, tools, generation_prompt)

    def probe(self, chat: list[Message], generation_prompt: bool = False) -> str:
        """Render a chat of our own, with a tool if the template needs one. Return "" if the template refuses it."""
        for tools in (None, [PROBE_TOOL]):
            with suppress(ValueError):
                return self.render(chat, tools, generation_prompt)
        return ""

    @cached_property
    def closing(self) -> str:
        """The text that the template writes after the content of a chat's last message, if that is an assistant's."""
        return self.probe([QUESTION, MARKED_TURN]).partition(MARK)[2]

    @cached_property
    def before_next_question(self) -> str:
        """The text that the template writes between an assistant's content and that of the next user message."""
        text = self.probe([QUESTION, MARKED_TURN, QUESTION | {"content": OTHER_MARK}], generation_prompt=True)
        return text.partition(MARK)[2].partition(OTHER_MARK)[0]

    @cached_property
    def strips_inline_reasoning(self) -> bool:
        """Whether the template takes a `<think>` block out of an assistant's content, and so expects one there."""
        turn = MARKED_TURN | {"content": f"<think>\n{MARK}\n</think>\n\n{OTHER_MARK}"}
        return turn["content"] not in self.probe([QUESTION, turn, QUESTION], generation_prompt=True)

    def up_to_stop(self, text: str, makes_calls: bool) -> str:
        """Cut the text of a chat's last turn after its stop token, or add the one that the template writes later."""
        first_stop = self.stops.search(self.closing)
        text = text.removesuffix(self.closing[first_stop.end() :] if first_stop else "")
        if stops := list(self.stops.finditer(text)):
            return text[: stops[-1].end()]
        return text + ((makes_calls and self._stop_after_calls) or self._stop_after_answer)

    @cached_property
    def _stop_after_answer(self) -> str:
        """The text that ends an answer. Some templates end a turn only with the marker of the next role."""
        if stop := self.stops.search(self.closing):
            return stop[0]
        return self._through_first_stop(self.before_next_question, self.closing)

    @cached_property
    def _stop_after_calls(self) -> str:
        """The text through the first stop token that the template writes between a tool call and its result."""
        turn = call_turn([("f", "{}")])
        alone, answered = self.probe([QUESTION, turn]), self.probe([QUESTION, turn, *tool_replies(turn, [MARK])])
        before_result, found, _ = answered.partition(MARK)
        return self._through_first_stop(before_result, alone) if found and answered.startswith(alone) else ""

    def _through_first_stop(self, text: str, written: str) -> str:
        """Return what `text` adds to `written`, through the first stop token. Return "" if it adds no stop token."""
        start = len(commonprefix([text, written]))
        return text[start : stop.end()] if (stop := self.stops.search(text, start)) else ""

    def is_applied_to(self, text: str) -> bool:
        """Return whether `text` both begins and ends as the template's own rendering of a prompt does."""
        openings, ending = self._prompt_frame
        text = text.strip()
        if not ending or not text.startswith(openings):
            return False
        # The generation prompt may be missing, or may have been written with other settings for reasoning.
        start = text.rfind(_first_tag(ending))
        return start > 0 and ending.startswith(re.sub(r"(<think>\s*)?(</think>)?\Z", "", text[start:]).strip())

    @cached_property
    def _prompt_frame(self) -> tuple[tuple[str, ...], str]:
        """The tags with which a rendered prompt may begin, and the text that follows its last question."""
        head, _, tail = self.probe([QUESTION | {"content": MARK}], generation_prompt=True).partition(MARK)
        bos = self.tokenizer.bos_token or ""
        user_header = self.before_next_question.removeprefix(self.closing)
        openings = (_first_tag(each) for each in (head, head.removeprefix(bos), user_header))
        return tuple(filter(None, openings)), tail.strip()

    def _render_with_images(self, chat: list[Message], tools: list[Any] | None, generation_prompt: bool) -> str:
        """Render a chat, and replace each image's placeholder with the text that the processor would put there.

        That text must be tokenised together with its neighbours, since Gemma's begins and ends with newlines.
        """
        if (processor := self.image_processor) is None:
            raise ValueError(NO_VISION_TOWER)
        placeholder, images = processor.placeholder, chat_images(chat)
        source = None if self.is_replaced else processor.hf.chat_template
        # A template must not see where an image is stored, since some print whatever they are given.
        bare = map_chat_images(chat, lambda _: {"type": "image"})
        first, *others = self._apply(bare, tools, generation_prompt, source).split(placeholder)
        if len(others) != len(images):
            raise ValueError(
                f"the chat template writes {placeholder} {len(others)} times for {len(images)} images; it may not take "
                "images at all, or only in a user's messages"
            )
        try:
            return first + "".join(
                processor.layout(image).text + text for image, text in zip(images, others, strict=True)
            )
        except UserError as error:
            raise ValueError(str(error)) from error

    @cached_property
    def _needs_parts(self) -> dict[str | None, bool]:
        """For each template that has been tried, whether it writes a message's text only if that is a content part."""
        return {}

    def _apply(self, chat: list[Message], tools: list[Any] | None, generation_prompt: bool, source: Any = None) -> str:
        """Render a chat with the template `source`, or else the tokenizer's, in the form that the template reads."""
        source = source if isinstance(source, str) else None
        if source not in self._needs_parts:
            as_text, as_parts = (self._writes(content, source) for content in (MARK, content_parts(MARK)))
            self._needs_parts[source] = as_parts and not as_text
        if self._needs_parts[source]:
            chat = [
                each | {"content": content_parts(each["content"]) or [{"type": "text", "text": ""}]} for each in chat
            ]
        return self._run_template(chat, tools, generation_prompt, source)

    def _writes(self, content: Any, source: str | None) -> bool:
        with suppress(ValueError):
            return MARK in self._run_template([QUESTION | {"content": content}], None, False, source)
        return False

    def _adapt(self, message: Message) -> Message:
        """Copy a message's reasoning to every key for it, and give its tool calls the form that the template needs."""
        if reasoning := keyed_reasoning(message):
            message = dict.fromkeys(REASONING_KEYS, reasoning) | message
        if not (calls := message.get("tool_calls")):
            return message
        if not self._takes_arguments_as_text:
            message = message | {"tool_calls": [_with_parsed_arguments(call) for call in calls]}
        elif self._refuses_arguments_as_object:
            message = message | {"tool_calls": [_with_json_arguments(call) for call in calls]}
        return message

    def _render_call(self, arguments: Any) -> str:
        """Render a call with these arguments, without adapting them. Return "" if the template refuses it."""
        with suppress(ValueError):
            return self._apply([QUESTION, call_turn([("f", arguments)])], None, generation_prompt=False)
        return ""

    @cached_property
    def _refuses_arguments_as_object(self) -> bool:
        return not self._render_call({"a": "b"})

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Whether the template expects a tool call's arguments as JSON text, as OpenAI's format has them.

        Most templates expect an object, and would quote such text a second time.
        """
        arguments = '{"a":"b"}'
        return arguments in self._render_call(arguments)

    @cached_property
    def _date_fields(self) -> dict[str, str]:
        """The text of each code of `strftime` on the template's day. It is empty if the template writes no date."""
        codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in ascii_letters]
        return {code: self.day.strftime(code) for code in codes} if reads_the_clock(self.tokenizer) else {}

    def _run_template(
        self, chat: list[Message], tools: list[Any] | None, generation_prompt: bool, source: str | None
    ) -> str:
        variables = self.variables | {"chat_template": source} if source else self.variables
        try:
            if self._date_fields:
                source = FIXED_CLOCK + self.tokenizer.get_chat_template(source, tools)
                variables = variables | {"chat_template": source, "megalign_date": self._date_fields}
            text = self.tokenizer.apply_chat_template(
                chat, tools=tools, tokenize=False, add_generation_prompt=generation_prompt, **variables
            )
        except Exception as error:
            raise ValueError(f"the chat template refuses this chat: {str(error).replace(ESCAPE, '')}") from error
        # A template that prints an object, or writes JSON in ASCII, spells the escape character out.
        spelt = ascii(ESCAPE)[1:-1]
        return text.replace(spelt, ESCAPE) if spelt in text and _has_escape([chat, tools, variables]) else str(text)


def _has_escape(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_escape, [*value, *value.values()] if isinstance(value, dict) else value))
    return isinstance(value, str) and ESCAPE in value


def _first_tag(text: str) -> str:
    """Return the tag with which `text` begins, such as `<s>` or `[INST]`, or else its first line."""
    tag = re.match(r"<[^<>]+>|\[[^\[\]]+\]|.*", text.lstrip())
    return tag[0].strip() if tag else ""


def _with_json_arguments(call: Message) -> Message:
    arguments = call.get("function", call).get("arguments")
    return (
        with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
        if isinstance(arguments, dict)
        else call
    )


def _with_parsed_arguments(call: Message) -> Message:
    arguments = call.get("function", call).get("arguments")
    return with_function(call, arguments=structured(arguments.strip() or "{}")) if isinstance(arguments, str) else call
