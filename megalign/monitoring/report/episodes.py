"""Read the turns of a saved episode as the messages that the report shows."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megalign.data.fields import content_text
from megalign.data.images.parts import DIGEST_KEY, image_parts
from megalign.monitoring.report.json_lines import finite_or_none

MESSAGES_SHOWN = 40
"""A longer episode is shown without its middle."""


@dataclass(frozen=True)
class SavedMessage:
    role: str
    content: str
    reasoning: str
    tool_calls: tuple[str, ...]
    """Each call, written as `name(arguments)`."""
    turn: int | None = None
    """The number of the turn, from 1, if the model has sampled this message."""
    reward: float | None = None
    cut_off: bool = False
    images: tuple[str, ...] = ()
    """The hash of each image in the message."""


@dataclass(frozen=True)
class SavedEpisode:
    turns: int
    ending: str
    """Why the episode has ended, such as `done` or `max_turns`."""
    entries: list[SavedMessage | str]
    """The messages in order. A string between them is a remark of the report's own."""


def parse_episode(line: dict[str, Any]) -> SavedEpisode | None:
    """Return the episode in a line of saved answers, or None if the line holds a single answer."""
    if not line.get("turns"):
        return None
    try:
        entries = [*_entries(line["turns"]), *map(_parse_message, line.get("last_messages") or ())]
    except (LookupError, TypeError, AttributeError):
        raise ValueError("turns is not a list of turns, each with its messages and its reply") from None
    if len(entries) > MESSAGES_SHOWN:
        entries[MESSAGES_SHOWN // 2 : -MESSAGES_SHOWN // 2] = ["The middle of the episode is left out."]
    return SavedEpisode(len(line["turns"]), str(line.get("ending") or ""), entries)


def _entries(turns: list[dict[str, Any]]) -> Iterator[SavedMessage | str]:
    """Yield what each turn has added to the chat, and a remark where a turn has not continued the one before."""
    length = 0
    for number, turn in enumerate(turns, 1):
        if (kept := turn["kept_messages"]) < length:
            yield f"Turn {number} rewrites the history. It keeps the first {kept} of the {length} messages so far."
        yield from map(_parse_message, turn["messages"])
        reward = finite_or_none("a turn's reward", turn.get("reward"))
        yield replace(_parse_message(turn["reply"]), turn=number, reward=reward, cut_off=turn.get("finish") == "length")
        length = kept + len(turn["messages"]) + 1


def _parse_message(message: dict[str, Any]) -> SavedMessage:
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    calls = tuple(f"{each['name']}({json.dumps(each.get('arguments', {}), ensure_ascii=False)})" for each in functions)
    images = tuple(str(part.get(DIGEST_KEY)) for part in image_parts([message]))
    content = content_text(message["content"]) if images else str(message.get("content") or "")
    return SavedMessage(
        str(message["role"]), content, str(message.get("reasoning_content") or ""), calls, images=images
    )
