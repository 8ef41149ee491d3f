"""From a row's fields, in any of the formats, to chats."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from megalign.data.files import Place, read_rows
from megalign.data.settings import Format

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
PROMPT_KEYS = ["prompt", "messages", "instruction", "question", "problem", "chosen", "input", "text"]


@dataclass(frozen=True)
class Record:
    """A prompt, and one continuation of it (or two: chosen, rejected) whose assistant turns are scored."""

    place: Place
    format: Format
    prompt: list[Message]
    answers: list[list[Message]]
    tools: list[Any] | None


def read_records(path: str, format: Format | None = None) -> Iterator[Record]:
    for place, row in read_rows(path):
        try:
            fields = plain_keys(row)
            found = format or _detect(fields)
            required, read = FORMATS[found]
            if missing := [key for key in required if key not in fields]:
                raise ValueError(f"the row has no {missing[0]!r}, which the {found} format needs")
            prompt, answers = read(fields)
            if not all(any(message["role"] == "assistant" for message in answer) for answer in answers):
                raise ValueError("there is no assistant turn to train on")
            yield Record(place, found, prompt, answers, _tools(fields.get("tools")))
        except ValueError as error:
            raise place.error(error) from error


def read_prompt(row: dict[str, Any], format: Format | None = None) -> tuple[list[Message], list[Any] | None]:
    """The chat that a row of any format asks to have continued, and its tools. Stored answers are left out."""
    fields = plain_keys(row)
    keys = {"preference": ["chosen"], "messages": ["messages"], "alpaca": ["instruction"], "completion": ["prompt"]}
    wanted = ["prompt"] * (format == "preference") + keys[format] if format else PROMPT_KEYS
    key = next((key for key in wanted if key in fields), None)
    if key is None:
        raise ValueError(f"the fields ({', '.join(fields)}) hold no prompt, which is one of {', '.join(wanted)}")
    if key == "instruction":
        chat = _alpaca(fields | {"output": ""})[0]
    elif key == "chosen":
        chat = _preference({"rejected": fields["chosen"]} | fields)[0]
    else:
        chat = _system(fields, _turns(fields, key, "user"))
    if key in ("instruction", "question") and isinstance(fields[key], str) and fields.get("context"):
        chat[-1] = chat[-1] | {"content": f"{chat[-1]['content']}\n\n{_text(fields['context'], 'context')}"}
    while chat and chat[-1]["role"] == "assistant":
        chat = chat[:-1]
    if not any(message["role"] == "user" for message in chat):
        raise ValueError(f"{key!r} has no user turn to answer")
    return chat, _tools(fields.get("tools"))


def plain_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Keys in lower case, without those that a table's export filled with null."""
    return {key.strip().lower(): value for key, value in fields.items() if value is not None}


def _detect(fields: dict[str, Any]) -> Format:
    for name, (required, _) in FORMATS.items():
        if any(key in fields for key in required if key not in ("prompt", "output")):
            return name
    known = "; ".join(" + ".join(required) for required, _ in FORMATS.values())
    raise ValueError(f"the fields ({', '.join(fields)}) are of no known format: {known}")


def _text(value: Any, key: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(_text(part.get("text"), key) for part in value)
    if isinstance(value, int | float) and value == value:
        return json.dumps(value)
    if not isinstance(value, str):
        raise ValueError(f"{key!r} must be text, not {json.dumps(value)[:60]}")
    return value


def _message(value: Any, key: str) -> Message:
    if not isinstance(value, dict):
        raise ValueError(f"{key!r} must hold messages, each an object with a role and content")
    message = plain_keys(value)
    role = str(message.get("role")).strip().lower()
    if role not in ROLES:
        raise ValueError(f"a message in {key!r} has the role {message.get('role')!r}, not one of {', '.join(ROLES)}")
    content = message.get("content", "" if message.get("tool_calls") else None)
    return message | {"role": role, "content": _text(content, "content")}


def _turns(fields: dict[str, Any], key: str, role: str) -> list[Message]:
    """A list of messages as it is, or text as one turn of `role`."""
    value = fields[key]
    if isinstance(value, list | dict):
        return [_message(item, key) for item in (value if isinstance(value, list) else [value])]
    return [{"role": role, "content": _text(value, key)}]


def _system(fields: dict[str, Any], prompt: list[Message]) -> list[Message]:
    has_its_own = bool(prompt) and prompt[0]["role"] == "system"
    return _turns(fields, "system", "system") + prompt if fields.get("system") and not has_its_own else prompt


def _tools(value: Any) -> list[Any] | None:
    tools = json.loads(value) if value and isinstance(value, str) else value
    if tools and not isinstance(tools, list):
        raise ValueError("'tools' must be a list")
    return tools or None


Chats = tuple[list[Message], list[list[Message]]]


def _messages(fields: dict[str, Any]) -> Chats:
    if not isinstance(fields["messages"], list):
        raise ValueError("'messages' must be a list")
    return [], [_system(fields, _turns(fields, "messages", "user"))]


def _alpaca(fields: dict[str, Any]) -> Chats:
    parts = [_text(fields.get(key, ""), key) for key in ("instruction", "input")]
    history = fields.get("history") or []
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise ValueError("'history' must be a list of [question, answer] pairs")
    texts = [*(_text(text, "history") for turn in history for text in turn), "\n\n".join(filter(None, parts))]
    prompt = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]
    return _system(fields, prompt), [_turns(fields, "output", "assistant")]


def _completion(fields: dict[str, Any]) -> Chats:
    return _system(fields, _turns(fields, "prompt", "user")), [_turns(fields, "completion", "assistant")]


def _preference(fields: dict[str, Any]) -> Chats:
    chosen, rejected = (_turns(fields, key, "assistant") for key in ("chosen", "rejected"))
    # Many datasets repeat the prompt at the start of both answers.
    if chosen and chosen[0]["role"] != "assistant":
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        if not shared:
            raise ValueError("'chosen' and 'rejected' are whole chats that do not begin alike")
        return _system(fields, chosen[:shared]), [chosen[shared:], rejected[shared:]]
    if "prompt" not in fields:
        raise ValueError("the row has no 'prompt', which the preference format needs")
    return _system(fields, _turns(fields, "prompt", "user")), [chosen, rejected]


# In the order of detection: preference data often carries `messages` too.
FORMATS: dict[Format, tuple[tuple[str, ...], Callable[[dict[str, Any]], Chats]]] = {
    "preference": (("chosen", "rejected"), _preference),
    "messages": (("messages",), _messages),
    "alpaca": (("instruction", "output"), _alpaca),
    "completion": (("prompt", "completion"), _completion),
}
