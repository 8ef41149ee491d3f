"""Find out what a chat template leaves out of a chat, such as its reasoning or its tool calls, to warn of it.

Each text of the chat is replaced with a numbered word, and the words that are missing after rendering were left out.
"""

import re
from itertools import count
from typing import Any

from megalign.data.fields import Message, content_text
from megalign.data.template import INLINE_REASONING, ChatTemplate, keyed_reasoning, with_function, without_reasoning
from megalign.data.turns import ChatTurns

PART_NAMES = {
    "system": "a system prompt",
    "developer": "a system prompt",
    "tool": "tool results",
    "ipython": "tool results",
}
"""What the content of a message is called when a template leaves it out, by the message's role."""
PART = re.compile(r"megalignpart\d+x")
"""The text that stands for one part of a chat, to see whether the template writes that part."""
CACHED_SHAPES = 1024


class OmissionFinder:
    """The check of one chat template. Its result depends only on a chat's shape, so each shape is rendered once."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._by_shape: dict[object, list[str]] = {}

    def find(
        self, chat: list[Message], tools: list[Any] | None, turns: list[int], is_prompt: bool, whole: bool
    ) -> list[str]:
        """Return the kinds of content that the chat has but its sample lacks.

        `turns` are the indices of the scored messages. With `whole`, the sample is one rendering of the whole chat.
        """
        chat, tools, parts = _with_numbered_parts(chat, tools)
        messages = tuple((message["role"], message["content"]) for message in chat)
        shape = messages, tuple(parts.values()), tuple(turns), is_prompt, whole
        if shape not in self._by_shape:
            if len(self._by_shape) >= CACHED_SHAPES:
                self._by_shape.clear()
            try:
                written = _parts_in(self.template.render(chat, tools, generation_prompt=is_prompt))
                if turns and not whole:
                    texts = ChatTurns(self.template, chat, tools).texts(turns)
                    context = _parts_in([each.added for each in texts]) | (written & _parts_in(chat[turns[-1] :]))
                    # What belongs to a scored turn counts only where it is scored.
                    written = context - _parts_in([chat[turn] for turn in turns])
                    written |= _parts_in([each.answer for each in texts])
            except ValueError:
                # The template accepts the real chat, and nothing more can be learnt about it.
                written = set(parts)
            self._by_shape[shape] = sorted({name for part, name in parts.items() if part not in written})
        return self._by_shape[shape]


def _parts_in(value: object) -> set[str]:
    return set(PART.findall(str(value)))


def _with_numbered_parts(
    chat: list[Message], tools: list[Any] | None
) -> tuple[list[Message], list[Any] | None, dict[str, str]]:
    """Replace each text and each function's name with a numbered `PART`. Also return the kind of each part."""
    parts: dict[str, str] = {}
    numbers = count()

    def part(name: str) -> str:
        parts[text := f"megalignpart{next(numbers)}x"] = name
        return text

    def numbered(message: Message) -> Message:
        content, is_assistant = content_text(message["content"]), message["role"] == "assistant"
        changed, block = without_reasoning(message), ""
        if is_assistant and keyed_reasoning(message):
            changed["reasoning_content"] = part("reasoning")
        if is_assistant and "</think>" in content and (inline := INLINE_REASONING.match(content)):
            content = content[inline.end() :]
            if inline[1].strip() and not keyed_reasoning(message):
                block = f"<think>\n{part('reasoning')}\n</think>\n\n"
        changed["content"] = block + (part(PART_NAMES.get(message["role"], "text")) if content.strip() else "")
        if calls := changed.pop("tool_calls", None):
            changed["tool_calls"] = [with_function(call, name=part("tool calls")) for call in calls]
        return changed

    chat = [numbered(message) for message in chat]
    tools = tools and [
        with_function(tool, name=part("tool definitions")) if isinstance(tool, dict) else tool for tool in tools
    ]
    return chat, tools, parts
