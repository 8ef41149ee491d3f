"""Find a chat template's markers, and the tokens that end an assistant's turn, by rendering small chats with it."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from megalign.data.chat import ChatEncoder
from megalign.data.fields import Message
from megalign.data.template import MARK, MARKED_TURN, QUESTION, call_turn

NEXT_MARK = MARK.upper()
"""The content of the message that follows the marked one."""
MARKED_QUESTION = QUESTION | {"content": MARK}
NEXT_QUESTION = QUESTION | {"content": NEXT_MARK}
REASONING_TURN = MARKED_TURN | {"reasoning_content": "Hm."}
CALL = call_turn([("f", {"x": MARK})])
TWO_CALLS = call_turn([("f", {"x": "1"}), ("f", {"x": MARK})])
RESULT = {"role": "tool", "name": "f", "tool_call_id": CALL["tool_calls"][0]["id"], "content": NEXT_MARK}
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": PARAMETERS}}]

BARRED = re.compile(r'<(?:[|\uff5c][\w\u2581./:"-]+[|\uff5c]?|[\w\u2581./:-]+[|\uff5c])>')
"""A name in angle brackets with a bar on either side, such as `<|user|>` or `<turn|>`. DeepSeek's bars are wide."""
CAPITALS = re.compile(r"\[/?[A-Z][A-Z_]{2,}\]")
"""A name such as `[TOOL_CALLS]`."""
BRACKETED = re.compile(r"[<\[\]][^\s<>\[\]\ue000]{1,40}[>\[\]]")
"""Any short word between brackets of any kind, such as `<sop>`, `[gMASK]` or `[e~[`."""


def find_markers(chats: ChatEncoder) -> list[str]:
    """Return the strings that a template evidently means as special tokens. A template file does not list them.

    Pairs of tags such as `<think>` and `</think>` are left out. They work as text, and a special token would be missing
    from the decoded answer that a reward reads.
    """
    plain = _render(chats, [QUESTION, MARKED_TURN, QUESTION], generation_prompt=True)
    other_chats = [
        [QUESTION | {"role": "system"}, QUESTION, REASONING_TURN],
        [QUESTION, CALL, RESULT],
    ]
    rendered = " ".join([plain, *(_render(chats, chat, TOOLS) for chat in other_chats)])
    # A template may assemble a token from parts, or use it only in a branch that these chats do not reach.
    text = f"{rendered} {chats.tokenizer.chat_template}"

    def is_text(word: str) -> bool:
        # A template may open the reasoning, and leave it to the model to close it.
        is_paired_tag = word.startswith("<") and f"</{word[1:].removeprefix('/')}" in f"{text} </think>"
        return is_paired_tag or re.fullmatch(r"\[(/?[A-Z]?[a-z_]+|\d+)\]", word) is not None

    markers = [*BARRED.findall(text), *CAPITALS.findall(rendered)]
    markers += [word for word in BRACKETED.findall(plain) if not is_text(word)]
    # Whatever its form, a marker that directly follows an answer has to be one token, so that it can stop generation.
    for after_answer in (_after_mark(chats, [QUESTION, MARKED_TURN]), plain.partition(MARK)[2]):
        if closing := BRACKETED.match(after_answer.lstrip()):
            markers.append(closing[0])
    return list(dict.fromkeys(markers))


def find_turn_ends(chats: ChatEncoder, known: Collection[int]) -> list[int]:
    """Return the ids that end a last turn, a turn before a user's message, and a turn that calls a tool.

    `known` holds the model's own stop tokens. A turn that the template follows with one of them needs no other.
    """
    tokenizer = chats.tokenizer
    markers = {number for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    markers -= {tokenizer.unk_token_id}

    def markers_in(text: str) -> list[int]:
        tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for token in tokens if token in markers or token in known]

    # A token that an unfinished turn may hold cannot stop it. GPT-OSS ends earlier answers as it ends its reasoning.
    within_answer = set(markers_in(_before_mark(chats, REASONING_TURN)))
    within_calls = within_answer | set(markers_in(_before_mark(chats, TWO_CALLS) or _before_mark(chats, CALL)))
    after_question = markers_in(_after_mark(chats, [MARKED_QUESTION, MARKED_TURN | {"content": NEXT_MARK}]))[:1]
    before_question = markers_in(_after_mark(chats, [QUESTION, MARKED_TURN, NEXT_QUESTION]))
    after_call = _after_mark(chats, [QUESTION, CALL, RESULT]) or _after_mark(chats, [QUESTION, CALL])
    # A last turn ends with the last marker of its text. Where another message follows, its header comes after the end.
    endings = [
        (markers_in(_after_mark(chats, [QUESTION, MARKED_TURN]))[::-1], within_answer),
        (list(takewhile(lambda token: token not in within_answer, before_question)), within_answer),
        (markers_in(after_call), within_calls),
    ]
    ends: list[int] = []
    for following, within in endings:
        candidates = [token for token in following if token not in within]
        ends += (
            [token for token in following if token in known or token in ends]
            or [token for token in candidates if token in after_question or token == tokenizer.eos_token_id]
            or candidates
        )[:1]
    return list(dict.fromkeys(ends))


def _render(
    chats: ChatEncoder, chat: list[Message], tools: list[Any] | None = None, generation_prompt: bool = False
) -> str:
    """Return the rendered chat, or an empty string if the template refuses it. Some templates insist on tools."""
    for attempt in (tools, None if tools else TOOLS):
        with suppress(ValueError):
            return chats.render(chat, attempt, generation_prompt)
    return ""


def _after_mark(chats: ChatEncoder, chat: list[Message]) -> str:
    """Return the text that follows the chat's marked content, up to the next message's content or to the end."""
    return _render(chats, chat).partition(MARK)[2].partition(NEXT_MARK)[0]


def _before_mark(chats: ChatEncoder, turn: Message) -> str:
    """Return the text that the model generates in `turn` before its marked content."""
    prompt = _render(chats, [QUESTION], generation_prompt=True)
    before, mark, _ = _render(chats, [QUESTION, turn]).partition(MARK)
    return before[len(commonprefix([prompt, before])) :] if mark else ""
