"""Convert a row's values, as people write them, to text, numbers, labels, lists, objects and messages.

Each `as_*` function raises `ValueError` for a value that it cannot convert, and names the field `key` in the message.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any, Self

from megalign.data.location import Row, is_too_deep

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}
BINARY_LABELS = dict.fromkeys(["true", "yes", "1", "chosen", "desirable", "good"], True)
BINARY_LABELS |= dict.fromkeys(["false", "no", "0", "-1", "rejected", "undesirable", "bad"], False)
LOSS_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training")
"""The keys with which a message says whether to train on it.

`weight` is OpenAI's, `loss` and `loss_scale` are ms-swift's, `loss_weight` is LLaMA-Factory's, and the rest axolotl's.
"""
SPAN_KEYS = ("train_detail", "training_detail")
"""The keys under which axolotl lists a message's spans of characters, each with its own `train`."""
MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"}, {"messages"})
"""The sets of keys, any one of which marks an object as a message or a chat."""
TEXT_PART_TYPES = ("text", "input_text", "output_text")
IMAGE_PART_TYPES = ("image", "image_url", "input_image")
IMAGE_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "base64", "path", "value")
"""The keys under which a content part, or an object in a column of images, may hold its image. The first one counts."""
MESSAGE_START = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value|messages|system|tool_calls)["']\s*:""", re.I)
PYTHON_TOKEN = re.compile(
    r"""(?P<numpy>,\s*dtype=[^)]{1,20}(?=\))|(?:array|np\.\w+)(?=\())"""
    r"""|[uUrR]?(?P<quote>"{3}|'{3}|["'])(?:\\.|(?!(?P=quote)).)*+(?P=quote)?|[-+.\w]+|\S""",
    re.DOTALL,
)
"""A string, a number, a name or a punctuation mark, or else the text that NumPy prints around a nested array."""
MAX_PYTHON_TOKENS = 200_000
"""The limit on text that is parsed as Python prints it, since Python's parser takes far more memory than JSON's."""
MAX_NUMBER = 1e15
"""The limit on a number's magnitude. Training is in fp32, and may square the number."""


class WrittenFloat(float):
    """A number that remembers how a file wrote it, so that `3.10` stays `3.10` where text is needed."""

    text: str

    @classmethod
    def parse(cls, text: str) -> Self | float:
        """Return the number in `text`, as a plain float if Python prints it the same way."""
        if repr(number := float(text)) == text:
            return number
        written = cls(number)
        written.text = text
        return written


JSON_DECODER = json.JSONDecoder(strict=False, parse_float=WrittenFloat.parse)


def is_missing(value: Any) -> bool:
    """Return whether a value is null or NaN, with which the export of a table fills its gaps."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def plain_keys(fields: Row) -> Row:
    """Strip the keys and put them in lower case, and drop the missing values."""
    return {str(key).strip().lower(): value for key, value in fields.items() if not is_missing(value)}


def mapped_fields(row: Row, columns: Mapping[str, str]) -> Row:
    """Return the fields that `data.columns` takes from a row, with None for each one that is missing.

    A dotted column name, such as `answers.text.0`, leads into nested objects and lists.
    """
    fields = plain_keys(row)
    mapped = {}
    for field, column in columns.items():
        name = column.strip().lower()
        value: Any = fields
        for key in [name] if name in fields else name.split("."):
            value = structured(value)
            inner = dict(enumerate(value)) if isinstance(value, list) else value
            value = plain_keys(inner).get(key) if isinstance(inner, dict) else None
        mapped[field] = value
    return mapped


def structured(value: Any) -> Any:
    """Parse text that holds a list or an object, in JSON or as Python prints it. Return any other value unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (JSON_DECODER.decode, _parse_python):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                parsed = parse(value.strip())
                return value if not isinstance(parsed, list | dict) or is_too_deep(parsed) else parsed
    return value


def _parse_python(text: str) -> Any:
    """Parse a value as Python or NumPy prints it. pandas and `datasets` write a list to CSV in those ways.

    NumPy puts no commas between an array's items, and Python's parser would join `['a' 'b']` into one string.
    """
    matches = list(islice(PYTHON_TOKEN.finditer(text), MAX_PYTHON_TOKENS + 1))
    if len(matches) > MAX_PYTHON_TOKENS:
        raise ValueError("the text is too long to parse")
    tokens = [match[0] for match in matches if not match["numpy"]]
    pieces, open_brackets = [], []
    for token, following in pairwise([*tokens, ")"]):
        pieces.append(token)
        if token in "[{(":
            open_brackets.append(token)
        elif token in "]})":
            del open_brackets[-1:]
        is_between_items = open_brackets[-1:] == ["["] and token not in "[," and following not in "],"
        if is_between_items or (token, following) == ("}", "{"):
            pieces.append(",")
    with warnings.catch_warnings(action="ignore"):
        # The round trip turns tuples into lists, and refuses whatever JSON cannot hold.
        return json.loads(json.dumps(ast.literal_eval(" ".join(pieces))))


def is_serialised_chat(text: str) -> bool:
    """Return whether `text` is a message, or a list of messages, in JSON or as Python prints it."""
    if not MESSAGE_START.match(text):
        return False
    value = structured(text)
    items = [
        plain_keys(each) if isinstance(each, dict) else {} for each in (value if isinstance(value, list) else [value])
    ]
    return all(any(keys <= item.keys() for keys in MESSAGE_KEYS) for item in items)


def _preview(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)[:60]


def as_text(value: Any, key: str) -> str:
    """Convert a string, a number or a list of text parts (OpenAI's or LLaMA-Factory's) to text."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        parts = [plain_keys(part) if isinstance(part, dict) else {} for part in value]
        types = [str(part.get("type")).lower() for part in parts]
        if kind := next((kind for kind in ("video", "audio") if any(kind in each for each in types)), None):
            raise ValueError(f"{kind} is not supported, only text and images")
        if all(each in TEXT_PART_TYPES for each in types):
            return "".join(as_text(part.get("text", part.get("value")), key) for part in parts)
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, int | float) and not is_missing(value):
        return json.dumps(value)
    raise ValueError(f"{key!r} must be text, not {_preview(value)}")


def as_content(value: Any, key: str) -> str | list[Row]:
    """Convert a message's content to text, or to a list of parts if it has an image. Its images are not yet loaded."""
    parts = [plain_keys(part) if isinstance(part, dict) else {} for part in value] if isinstance(value, list) else []
    if not any(str(part.get("type")).lower() in IMAGE_PART_TYPES for part in parts):
        return as_text(value, key)
    return [
        part | {"type": "image"}
        if str(part.get("type")).lower() in IMAGE_PART_TYPES
        else {"type": "text", "text": as_text([given], key)}
        for part, given in zip(parts, value, strict=True)
    ]


def content_text(content: str | list[Row]) -> str:
    """Return the text of a message's content, without its images."""
    return content if isinstance(content, str) else "".join(part["text"] for part in content if part["type"] == "text")


def content_parts(content: str | list[Row]) -> list[Row]:
    """Return a message's content as a list of parts. An empty text has none."""
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def with_more_text(message: Message, text: str) -> Message:
    """Return a message with `text` at the end of its content."""
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": content + text}
    if content[-1]["type"] == "text":
        content, text = content[:-1], content[-1]["text"] + text
    return message | {"content": content + content_parts(text)}


def as_number(value: Any, key: str) -> float:
    """Convert a value to a float. A decimal comma is accepted, except in the ambiguous form `1,234`."""
    parsed = math.nan
    with suppress(ValueError, TypeError, OverflowError):
        is_decimal = isinstance(value, str) and re.fullmatch(r"\s*[-+]?\d+,(\d\d?|\d{4,})\s*", value)
        parsed = float(value.replace(",", ".") if is_decimal else value)
    if not abs(parsed) < MAX_NUMBER:
        raise ValueError(f"{key!r} must be a number such as 1234.5, below {MAX_NUMBER:g}, not {_preview(value)}")
    return parsed


def as_binary_label(value: Any, key: str) -> bool:
    parsed = BINARY_LABELS.get(str(value).strip().lower().removesuffix(".0"))
    if parsed is None:
        raise ValueError(f"{key!r} must be true or false, not {_preview(value)}")
    return parsed


def as_list(value: Any, key: str) -> list[Any]:
    if not isinstance(value := structured(value), list):
        raise ValueError(f"{key!r} must be a list, not {_preview(value)}")
    return value


def as_object(value: Any, key: str) -> Row:
    if not isinstance(value := structured(value), dict):
        raise ValueError(f"{key!r} must be an object, not {_preview(value)}")
    return plain_keys(value)


def as_messages(value: Any, key: str, role: str) -> list[Message]:
    """Convert a message or a list of them to normalised messages, and text to a single message of `role`."""
    if isinstance(value, list | dict):
        return [_as_message(item, key) for item in (value if isinstance(value, list) else [value])]
    return [{"role": role, "content": as_text(value, key)}]


def _as_message(value: Any, key: str) -> Message:
    """Convert a message in OpenAI's or ShareGPT's style to one with `role`, `content` and any `tool_calls`."""
    if not isinstance(value, dict):
        raise ValueError(f"{key!r} must hold messages, each an object with a role and content")
    message = plain_keys(value)
    if "role" not in message and "from" in message:
        message |= {"role": message.pop("from"), "content": message.pop("value", None)}
    role = str(message.get("role")).strip().lower()
    if role not in ROLES and role not in ROLE_ALIASES:
        known = ", ".join([*ROLES, *ROLE_ALIASES])
        raise ValueError(f"a message in {key!r} has the role {message.get('role')!r}, not one of {known}")
    if "function_call" in message:
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if role == "function_call":
        calls = structured(message.pop("content", None))
        calls = [as_object(call, role) for call in (calls if isinstance(calls, list) else [calls])]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    elif "tool_calls" in message:
        calls = [as_object(call, "tool_calls") for call in as_list(message["tool_calls"] or [], "tool_calls")]
        message["tool_calls"] = [_with_normalised_function(call) for call in calls]
    content = message.get("content", "" if message.get("tool_calls") else None)
    message |= {"role": ROLE_ALIASES.get(role, role), "content": as_content(content, "content")}
    if message["role"] == "assistant" and not isinstance(message["content"], str):
        raise ValueError("an assistant's message has an image, but a model can only write text")
    if message["role"] == "assistant" and not _is_trained(message, content if isinstance(content, list) else []):
        message["weight"] = 0
    return message


def _is_trained(message: Message, parts: list[Row]) -> bool:
    """Return whether an assistant message with these content parts is to be trained on.

    Raise `ValueError` if only some of its text is, because a turn is trained on as a whole.
    """
    if _is_masked(message):
        return False
    spans = [as_object(span, key) for key in SPAN_KEYS for span in as_list(message.get(key) or [], key)]
    masked = {_is_masked(plain_keys(each)) for each in spans or parts}
    if masked == {True}:
        return False
    covered = sum(
        as_number(span.get("end_offset"), "end_offset") + 1 - as_number(span.get("begin_offset"), "begin_offset")
        for span in spans
    )
    if True in masked or (spans and covered < len(message["content"])):
        raise ValueError("only a part of an assistant message is marked for training; mark all of it or none of it")
    return True


def _is_masked(marks: Row) -> bool:
    """Return whether any of `LOSS_KEYS` is false or 0 in a message, or in a part of one."""
    for key in LOSS_KEYS:
        value = marks.get(key, "")
        if value == "":
            continue
        try:
            weight = as_number(BINARY_LABELS.get(str(value).strip().lower(), value), key)
        except ValueError:
            weight = -1
        if weight < 0:
            raise ValueError(f"a message's {key!r} must be true, false or a weight of 0 or more, not {_preview(value)}")
        if weight == 0:
            return True
    return False


def as_first_release_read(value: Any) -> Any:
    """Return a copy of a row's fields without what the first release ignored, so that its runs keep their tokens.

    That release took no notice of how a number was written, nor of any mark on a turn other than `weight: 0`.
    """
    if isinstance(value, WrittenFloat):
        return float(value)
    if isinstance(value, list):
        return [as_first_release_read(each) for each in value]
    if not isinstance(value, dict):
        return value
    ignored: set[str] = set()
    if (message := plain_keys(value)).keys() & {"role", "from"}:
        ignored = {*LOSS_KEYS, *SPAN_KEYS} - ({"weight"} if message.get("weight") == 0 else set())
    elif message.get("type") == "text":
        ignored = set(LOSS_KEYS)
    return {
        key: as_first_release_read(structured(each) if key in ("messages", "conversations") else each)
        for key, each in value.items()
        if str(key).strip().lower() not in ignored
    }


def _with_normalised_function(call: Row) -> Row:
    return call | {"function": as_object(call["function"], "function")} if "function" in call else call
