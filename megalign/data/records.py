"""Detect a row's format, and read its fields into a prompt and answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from megalign.data.fields import (
    Message,
    as_binary_label,
    as_first_release_read,
    as_list,
    as_messages,
    as_number,
    as_object,
    as_text,
    content_text,
    is_missing,
    mapped_fields,
    plain_keys,
    structured,
    with_more_text,
)
from megalign.data.location import Row
from megalign.data.settings import RESERVED_TEMPLATE_KWARGS, Data, Format
from megalign.settings import MAX_GROUP_SIZE

Answer = list[Message] | str
"""The messages that continue the prompt, or a complete text to which no chat template is applied."""

PROMPT_KEYS = ["prompt", "messages", "instruction", "question", "problem", "chosen", "conversations", "input", "text"]
"""The fields that may hold a prompt, in order of precedence."""
FULL_PROMPT_KEYS = ("prompt", "messages", "instruction", "question", "problem", "conversations")
"""The fields that can only be a prompt, unlike `chosen`, `input` and `text`."""
LABEL_KEYS = ("label", "preference", "kto_tag", "score")
AMBIGUOUS_KEYS = ("prompt", "input", "output", "question", "response")
"""The fields that are too common for any one of them to show which format a row was meant to be in."""
TEMPLATE_KWARGS_KEYS = ("apply_chat_template_kwargs", "template_kwargs", "chat_template_kwargs")
"""The fields that may hold a row's variables for the chat template. A later one overrides an earlier one."""
TOKENIZER_ARGUMENTS = {
    "self",
    "conversations",
    "max_length",
    "padding",
    "return_dict",
    "return_tensors",
    "tokenizer_kwargs",
    "truncation",
}
"""More arguments that `apply_chat_template` consumes itself, and that a row therefore may not set."""


@dataclass(frozen=True)
class Record:
    """A row in the form that all the formats are converted to."""

    format: Format
    fields: Row
    """The row's fields, with normalised keys and with `data.columns` applied."""
    prompt: list[Message]
    answers: Sequence[Answer]
    tools: list[Any] | None
    ranks: list[float] | None
    """One number per answer, higher for a better one, or None if the row does not compare its answers."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The row's own variables for the chat template, which override `data.template_kwargs`."""

    @property
    def is_rated(self) -> bool:
        """Whether the ranks are scores that the row gives, and not only an order."""
        return self.ranks is not None and self.format in ("responses", "text2text")


def _normalised_fields(row: Row, settings: Data) -> Row:
    """Return the row's fields with `data.columns` applied.

    A mapped prompt or label replaces the row's own prompt or label, whichever field holds that.
    """
    replaced = [key for keys in (FULL_PROMPT_KEYS, LABEL_KEYS) if settings.columns.keys() & keys for key in keys]
    unmapped = {key: value for key, value in plain_keys(row).items() if key not in replaced}
    fields = plain_keys(unmapped | mapped_fields(row, settings.columns))
    return as_first_release_read(fields) if settings.legacy else fields


def read_record(row: Row, settings: Data) -> Record:
    """Read a row in `data.format`, or in the format that is detected. Raise `ValueError` if it does not fit."""
    fields = _normalised_fields(row, settings)
    mapped_answer_keys = settings.columns.keys() - {"prompt", "instruction", "question", "input"}
    row_format = (
        settings.format
        or _detect_format(mapped_answer_keys, fields)
        or _detect_format({*fields, *settings.columns}, fields)
        # With its empty fields counted, the row may still show which field the error has to name.
        or _detect_format({*plain_keys(dict.fromkeys(row, "")), *settings.columns}, fields)
    )
    if row_format is None:
        known = "; ".join(" + ".join(required) for required, _ in FORMATS.values())
        raise ValueError(
            f"the fields ({', '.join(row)}) are of no known format: {known}. Map other names with data.columns"
        )
    required, read = FORMATS[row_format]
    if missing := [key for key in required if key not in fields]:
        column = settings.columns.get(missing[0], missing[0])
        if any(isinstance(value, float) for key, value in row.items() if str(key).strip().lower() == column.lower()):
            raise ValueError(f"{column!r} must be text, not NaN, which marks a missing value")
        raise ValueError(f"the row has no {column!r}, which the {row_format} format needs")
    if settings.legacy and row_format == "alpaca" and not settings.columns:
        # The first release left the context out.
        fields.pop("context", None)
    prompt, answers, ranks = read(fields)
    chats = [answer for answer in answers if not isinstance(answer, str)]
    if not all(any(message["role"] == "assistant" for message in chat) for chat in chats):
        raise ValueError("there is no assistant turn to train on")
    if len(chats) == 1 and fields.get("reasoning_content"):
        last = next(message for message in reversed(chats[0]) if message["role"] == "assistant")
        last["reasoning_content"] = as_text(fields["reasoning_content"], "reasoning_content")
    if "context" in settings.columns:
        prompt = _with_context(prompt, fields)
    template_kwargs = {} if settings.legacy else _template_kwargs(fields)
    return Record(row_format, fields, prompt, answers, _tool_schemas(fields), ranks, template_kwargs)


def read_prompt(row: Row, settings: Data) -> tuple[list[Message], list[Any] | None]:
    """Return the chat that a row of any format asks to have continued, and its tools. Stored answers are left out."""
    fields = _normalised_fields(row, settings)
    prompt_keys = [*(key for key in settings.columns if key in PROMPT_KEYS), *PROMPT_KEYS]
    if settings.format:
        format_keys = [key for key in FORMATS[settings.format][0] if key in PROMPT_KEYS]
        prompt_keys = format_keys or prompt_keys
        if settings.format == "preference":
            prompt_keys = ["prompt", "conversations", *prompt_keys]
    chat = _read_chat_prompt(fields, prompt_keys)
    while chat and chat[-1]["role"] == "assistant":
        chat = chat[:-1]
    if not any(message["role"] == "user" for message in chat):
        raise ValueError("the row has no user turn to answer")
    return _with_context(chat, fields) if "context" in settings.columns else chat, _tool_schemas(fields)


def read_tools(row: Row, settings: Data) -> list[Any] | None:
    """Return the schemas in a row's `tools`. Raise `ValueError` if they cannot be read."""
    return _tool_schemas(_normalised_fields(row, settings))


def read_template_kwargs(row: Row, settings: Data) -> dict[str, Any]:
    """Return a row's own variables for the chat template. Raise `ValueError` if they cannot be used."""
    return _template_kwargs(_normalised_fields(row, settings))


def _template_kwargs(fields: Row) -> dict[str, Any]:
    """Collect the template's variables. verl's and OpenAI's rows have one of them as a field of its own."""
    variables: dict[str, Any] = {}
    if fields.get("enable_thinking", "") != "":
        variables["enable_thinking"] = as_binary_label(fields["enable_thinking"], "enable_thinking")
    if fields.get("reasoning_effort"):
        variables["reasoning_effort"] = as_text(fields["reasoning_effort"], "reasoning_effort")
    for key in TEMPLATE_KWARGS_KEYS:
        given = structured(fields.get(key) or {})
        if not isinstance(given, dict):
            raise ValueError(f'{key!r} must be an object, such as {{"enable_thinking": false}}')
        # The names keep their case, because a template's variables are case-sensitive.
        given = {name: value for name, value in given.items() if not is_missing(value)}
        if reserved := sorted(given.keys() & (RESERVED_TEMPLATE_KWARGS | TOKENIZER_ARGUMENTS)):
            raise ValueError(f"{key!r} may not set {reserved[0]!r}, which is not a variable of the chat template")
        variables |= given
    return variables


def read_context(fields: Row) -> str:
    """Return the row's `context` as one text, which is empty if there is none."""
    context = fields.get("context") or ""
    is_texts = isinstance(context, list) and all(isinstance(each, str) for each in context)
    return "\n".join(context) if is_texts else as_text(context, "context")


def _detect_format(evidence: Any, fields: Row) -> Format | None:
    """Return the first format whose required fields are all present, or else the first that is partly present.

    Only formats that require one of the keys in `evidence` are considered. A partial match lets the error name the
    missing field.
    """
    formats = {name: keys for name, (keys, _) in FORMATS.items() if any(key in evidence for key in keys)}
    complete = [name for name, keys in formats.items() if all(key in fields or key in evidence for key in keys)]
    partial = [
        name for name, keys in formats.items() if any(key in evidence and key not in AMBIGUOUS_KEYS for key in keys)
    ]
    # Many datasets carry a `text` beside the fields that it was made from.
    row_format = next(iter([name for name in complete if name != "text"] + partial), None)
    # These two formats would silently ignore a prompt that the row has.
    loses_a_prompt = row_format in ("text", "text2text") and any(
        key in fields and key in evidence for key in FULL_PROMPT_KEYS
    )
    return None if loses_a_prompt else row_format


def _read_chat_prompt(fields: Row, prompt_keys: Sequence[str]) -> list[Message]:
    """Read the prompt from the first of `prompt_keys` that the row has."""
    key = next((key for key in prompt_keys if key in fields), None)
    if key is None:
        names = ", ".join(dict.fromkeys(prompt_keys))
        raise ValueError(f"the fields ({', '.join(fields)}) hold no prompt, which is one of {names}")
    if key == "chosen":
        return _read_preference({"rejected": fields["chosen"]} | fields)[0]
    if key == "instruction":
        chat = _read_instruction(fields)
    elif isinstance(fields[key], dict) and "messages" in (inner := plain_keys(fields[key])):
        fields |= inner
        chat = _read_messages(fields, "messages")
    else:
        value = structured(fields[key]) if key in ("messages", "conversations") else fields[key]
        chat = _with_system_prompt(fields, as_messages(value, key, "user"))
    takes_context = key == "instruction" or (key == "question" and not isinstance(fields[key], list | dict))
    return _with_context(chat, fields) if takes_context else chat


def _with_context(chat: list[Message], fields: Row) -> list[Message]:
    """Append the row's `context` to the last message, unless it already ends with it."""
    if (
        not chat
        or not (context := read_context(fields))
        or content_text(chat[-1]["content"]).endswith(f"\n\n{context}")
    ):
        return chat
    return [*chat[:-1], with_more_text(chat[-1], f"\n\n{context}")]


def _read_messages(fields: Row, key: str) -> list[Message]:
    return _with_system_prompt(fields, as_messages(as_list(fields[key], key), key, "user"))


def _read_instruction(fields: Row) -> list[Message]:
    """Read an Alpaca prompt: the `history` turns, then `instruction` and `input` as one user message."""
    parts = [as_text(fields.get(key, ""), key) for key in ("instruction", "input")]
    history = structured(fields.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise ValueError("'history' must be a list of [question, answer] pairs")
    texts = [*(as_text(each, "history") for turn in history for each in turn), "\n\n".join(filter(None, parts))]
    return _with_system_prompt(
        fields, [{"role": role, "content": each} for role, each in zip(cycle(("user", "assistant")), texts)]
    )


def _with_system_prompt(fields: Row, prompt: list[Message]) -> list[Message]:
    """Prepend the row's `system` text to a prompt that has none, and append to it any tools described in prose.

    LMFlow describes tools in prose, for which a chat template has no place but the system prompt.
    """
    has_system_prompt = bool(prompt) and prompt[0]["role"] == "system"
    chat = (
        as_messages(fields["system"], "system", "system") + prompt
        if fields.get("system") and not has_system_prompt
        else prompt
    )
    if descriptions := [tool for tool in _parse_tools(fields) if isinstance(tool, str) and tool]:
        text = "\n".join(descriptions)
        if chat and chat[0]["role"] == "system":
            return [with_more_text({"role": "system", "content": chat[0]["content"]}, f"\n{text}"), *chat[1:]]
        return [{"role": "system", "content": text}, *chat]
    return chat


def _parse_tools(fields: Row) -> list[Any]:
    """Return the row's tools, each a schema or a description in prose."""
    tools = as_list(fields.get("tools") or [], "tools")
    parsed = [structured(tool) for tool in tools]
    if any(isinstance(tool, str) and tool.lstrip().startswith("{") for tool in parsed):
        raise ValueError("one of 'tools' is broken JSON")
    return parsed


def _tool_schemas(fields: Row) -> list[Any] | None:
    """Return the tool schemas for the chat template. ShareGPT's bare functions are wrapped as OpenAI's are."""
    tools = [tool for tool in _parse_tools(fields) if not isinstance(tool, str)]
    if "conversations" in fields and "messages" not in fields:
        tools = [
            each if "function" in as_object(each, "tools") else {"type": "function", "function": each} for each in tools
        ]
    return tools or None


RecordParts = tuple[list[Message], Sequence[Answer], list[float] | None]
"""The prompt, the answers and the ranks of a `Record`."""
FormatReader = Callable[[Row], RecordParts]


def _one_answer_format(prompt: str, answer: str) -> tuple[tuple[str, ...], FormatReader]:
    return (prompt, answer), lambda fields: (
        _read_chat_prompt(fields, [prompt]),
        [as_messages(fields[answer], answer, "assistant")],
        None,
    )


def _whole_chat_format(key: str) -> tuple[tuple[str, ...], FormatReader]:
    return (key,), lambda fields: ([], [_read_messages(fields, key)], None)


def _pair_format(chosen: str, rejected: str) -> tuple[tuple[str, ...], FormatReader]:
    return (chosen, rejected), lambda fields: _read_preference(fields, (chosen, rejected))


def _read_answer(fields: Row, value: Any, key: str) -> list[Message]:
    """Read one answer of a pair.

    LMFlow's `paired_conversation` nests a whole row in each answer, and TARA wraps the text in an object.
    """
    inner = as_object(value, key) if isinstance(value, dict) or key.endswith("_answer") else {}
    if "messages" in inner:
        fields["tools"] = inner.get("tools") or fields.get("tools")
        return _read_messages(inner, "messages")
    return as_messages(inner.get("answer", value), key, "assistant")


def _read_preference(fields: Row, keys: Sequence[str] = ("chosen", "rejected")) -> RecordParts:
    """Read a pair whose prompt is a field of its own, or the common start of two chats or of two texts."""
    chosen, rejected = (_read_answer(fields, fields[key], key) for key in keys)
    # Many datasets repeat the prompt at the start of both answers.
    if chosen and chosen[0]["role"] != "assistant":
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        if not shared:
            raise ValueError(f"{keys[0]!r} and {keys[1]!r} are whole chats that do not begin alike")
        prompt = chosen[:shared] if isinstance(fields[keys[0]], dict) else _with_system_prompt(fields, chosen[:shared])
        return prompt, [chosen[shared:], rejected[shared:]], [1, 0]
    if prompt_keys := _present_prompt_keys(fields):
        prompt = _read_chat_prompt(fields, prompt_keys)
        if prompt_keys[0] in ("messages", "conversations") and prompt[-1:] == chosen:
            prompt = prompt[:-1]
        return prompt, [chosen, rejected], [1, 0]
    texts = [fields[key] for key in keys]
    if not all(isinstance(each, str) for each in texts) or texts[0].split()[:1] != texts[1].split()[:1]:
        raise ValueError("the row has no 'prompt', and its two answers do not begin with a common prompt")
    return [], texts, [1, 0]


def _present_prompt_keys(fields: Row) -> list[str]:
    return [key for key in PROMPT_KEYS if key in fields and key not in ("chosen", "text")]


def _read_answer_list(fields: Row, key: str) -> RecordParts:
    """Read a prompt with the list of answers under `key`. Each is an answer, or an object of `text` and `score`."""
    items = as_list(fields[key], key)
    if len(items) > MAX_GROUP_SIZE:
        raise ValueError(f"the row has {len(items):,} answers, and may have at most {MAX_GROUP_SIZE:,}")
    scores = as_list(fields.get("scores") or [], "scores")
    if items and all(isinstance(item, dict) and "text" in plain_keys(item) for item in items):
        scores = [plain_keys(item).get("score") for item in items]
        items = [plain_keys(item).get("text") for item in items]
    if scores and len(scores) != len(items):
        raise ValueError(f"the row has {len(scores)} scores for {len(items)} answers")
    ranks = [as_number(score, "score") for score in (range(len(items), 0, -1) if key == "ranked" else scores)]
    prompt = _read_chat_prompt(fields, _present_prompt_keys(fields) or ["prompt"])
    return prompt, [as_messages(item, key, "assistant") for item in items], ranks or None


def _read_text2text(fields: Row) -> RecordParts:
    output = fields["output"]
    if isinstance(output, list) and not any(isinstance(item, dict) and "role" in plain_keys(item) for item in output):
        return _read_answer_list(fields, "output")
    return _one_answer_format("input", "output")[1](fields)


FORMATS: dict[Format, tuple[tuple[str, ...], FormatReader]] = {
    "preference": _pair_format("chosen", "rejected"),
    "messages": _whole_chat_format("messages"),
    "alpaca": _one_answer_format("instruction", "output"),
    "completion": _one_answer_format("prompt", "completion"),
    "openai_preference": _pair_format("preferred_output", "non_preferred_output"),
    "nemo_preference": _pair_format("chosen_response", "rejected_response"),
    "tara": _pair_format("pos_answer", "neg_answer"),
    "ranked": (("ranked",), lambda fields: _read_answer_list(fields, "ranked")),
    "responses": (("responses",), lambda fields: _read_answer_list(fields, "responses")),
    "sharegpt": _whole_chat_format("conversations"),
    "dolly": _one_answer_format("instruction", "response"),
    "response": _one_answer_format("prompt", "response"),
    "question": _one_answer_format("question", "answer"),
    "text2text": (("input", "output"), _read_text2text),
    "text": (("text",), lambda fields: ([], [as_text(fields["text"], "text")], None)),
}
"""The required fields and the reader of each format, in the order of detection.

`preference` comes first, because preference data often has `messages` too.
"""
