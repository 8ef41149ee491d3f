"""Split what a model wrote into its reasoning and its final answer, with `parse_response` of `transformers`.

That function is driven by a *response template*: a dict with one entry under `fields` for each part of a message, which
gives the markers around that part. The templates for tool calls are in `parsing/formats.py`.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import parse_response

from megalign.data.markers import any_of
from megalign.data.template import REASONING_KEYS
from megalign.generation.generator import Completion

CONTEXT_TOKENS = 256
"""The number of tokens before a turn that are read to see whether the prompt has opened its reasoning."""
MARKER = r"<[^<>\s]+>|\[[^\[\]\s]+\]|◁[^◁▷\s]+▷"
"""The pattern of a marker in a rendered chat, such as `<think>` or `[THINK]`."""

_QUESTION, _REASONING, _ANSWER = "\ue000question", "\ue000reasoning", "\ue000answer"
_TEXT = {"content": "text", "content_args": {"strip": False}, "repeats": True}


def _response_template(**fields: dict[str, Any]) -> dict[str, Any]:
    # An anchor is required, but never used: the text that is parsed begins inside the assistant's turn.
    return {"start_anchor": _QUESTION, "fields": {name: _TEXT | markers for name, markers in fields.items()}}


CHANNEL = "<|channel|>"
ANALYSIS_CHANNEL = "<|channel|>analysis<|message|>"
_MESSAGE_ENDS = ["<|end|>", "<|call|>", "<|return|>"]
CHANNELS_TEMPLATE = _response_template(
    reasoning={"open_pattern": r"<\|channel\|>(?!\s*final).{0,200}?<\|message\|>", "close": _MESSAGE_ENDS},
    content={"open_pattern": r"<\|channel\|>\s*final.{0,200}?<\|message\|>", "close": _MESSAGE_ENDS},
)
"""The response template of the Harmony format of gpt-oss. Every channel but `final` counts as reasoning."""


@dataclass(frozen=True)
class Response:
    """The text of one answer, whole and in its parts."""

    completion: str
    """All that the model wrote, without special tokens."""
    reasoning: str
    final_answer: str
    """What the model wrote outside its reasoning. It is empty if the reasoning was never finished."""
    tokens: Sequence[int] = field(default=(), compare=False, repr=False)
    """The answer's ids, for a reward function that reads TRL's `completion_ids`."""


def _parse_tagged(text: str, opening: str = "", markers: Sequence[tuple[str, str]] = ()) -> tuple[str, str]:
    """Return the reasoning and the content of a turn that puts its reasoning between `<think>` tags or `markers`.

    `opening` is the part of the reasoning that the prompt has written already, from its opening marker on.
    """
    opens, closes = zip(("<think>", "</think>"), *markers, strict=True)
    any_marker = "|".join(map(re.escape, opens + closes))
    first_marker = re.search(any_marker, text)
    # Some models close a block of reasoning that neither they nor the prompt have opened.
    if not opening and first_marker and first_marker[0] in closes:
        opening = opens[0]
    template = _response_template(reasoning={"open": list(opens), "close": list(closes)}, content={})
    reasoning, content = _parse(opening + text, template)
    is_unfinished = re.findall(any_marker, opening + text)[-1:] in [[each] for each in opens]
    return reasoning, "" if is_unfinished else content


def _parse(text: str, template: dict[str, Any]) -> tuple[str, str]:
    message = parse_response(text, template, prefix="")
    return "\n".join(message.get("reasoning", [])), "".join(message.get("content", []))


def as_response(answer: Response | str) -> Response:
    """Return a response as it is. Split plain text, which comes without a prompt, at its `<think>` tags."""
    if isinstance(answer, Response):
        return answer
    reasoning, content = _parse_tagged(answer)
    return Response(answer, reasoning.strip(), content.strip())


class ResponseParser:
    """Parses the answers of one model. It learns the model's reasoning markers from its tokenizer and chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.has_channels = CHANNEL in tokenizer.get_added_vocab() or CHANNEL in str(tokenizer.chat_template)
        self.markers = _declared_markers(tokenizer) + ([] if self.has_channels else _rendered_markers(tokenizer))
        self.opens = ["<think>", ANALYSIS_CHANNEL, *(start for start, _ in self.markers)]
        self.closes = ["</think>", *(end for _, end in self.markers)]
        self.generation_prompt = _render(tokenizer, generation_prompt=True)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.special = any_of(special)

    def parse_turns(self, turns: Sequence[tuple[Sequence[int], Completion]], tokens: Sequence[int]) -> Response:
        """Parse an episode's turns, each with its prompt. The final answer is that of the last turn."""
        parsed = [
            self.parse_tokens(prompt, turn.tokens[: -1 if turn.finish == "stop" else None]) for prompt, turn in turns
        ]
        reasoning = "\n".join(turn.reasoning for turn in parsed if turn.reasoning)
        completion = "\n".join(turn.completion for turn in parsed)
        return Response(completion, reasoning, parsed[-1].final_answer if parsed else "", list(map(int, tokens)))

    def parse_tokens(self, prompt: Sequence[int], tokens: Sequence[int]) -> Response:
        """Parse one turn from its ids, which do not include the stop token."""
        response = self._split(prompt, self._decode(tokens), self._decode(tokens, skip_special_tokens=True))
        return replace(response, tokens=list(map(int, tokens)))

    def parse(self, prompt: Sequence[int], text: str, completion: str | None = None) -> Response:
        """Parse one turn from its text. `completion` is that text without special tokens, if it has any."""
        response = self._split(prompt, text, text if completion is None else completion)
        return replace(response, tokens=self.tokenizer.encode(text, add_special_tokens=False))

    def _split(self, prompt: Sequence[int], text: str, completion: str) -> Response:
        opening = self.open_reasoning(prompt)
        in_channels = self.has_channels and CHANNEL in opening + text
        parts = _parse(opening + text, CHANNELS_TEMPLATE) if in_channels else _parse_tagged(text, opening, self.markers)
        reasoning, content = (self.special.sub("", part) for part in parts)
        if in_channels or any(marker in text and marker not in completion for marker in self.opens + self.closes):
            # The markers are special tokens. Without them, the reasoning would run into the answer.
            completion = f"<think>{reasoning}" if reasoning else ""
            completion += f"</think>{content}" if reasoning and content else content
        return Response(completion, reasoning.strip(), content.strip())

    def split_channels(self, text: str) -> tuple[str, str]:
        """Return the reasoning and the content of a turn in the Harmony format."""
        return _parse(text, CHANNELS_TEMPLATE) if CHANNEL in text else ("", text)

    def open_reasoning(self, prompt_tokens: Sequence[int]) -> str:
        """Return the end of a prompt from the marker on that opens the answer's reasoning, or "" if there is none.

        A marker counts only at the very end or in the generation prompt, because a message may mention one too.
        """
        prompt = self._decode(prompt_tokens[-CONTEXT_TOKENS:])
        written_by_template = self.generation_prompt if prompt.endswith(self.generation_prompt) else ""
        for marker in self.opens:
            _, found, rest = prompt.rpartition(marker)
            is_closed = any(end in rest for end in self.closes + _MESSAGE_ENDS)
            if found and not is_closed and (not rest.strip() or marker in written_by_template):
                return found + rest
        return ""

    def _decode(self, tokens: Sequence[int], **options: bool) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False, **options))


def _declared_markers(tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, str]]:
    """Return the markers that the tokenizer's own response template gives for reasoning, if they are plain strings."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for key in REASONING_KEYS:
        match fields.get(key):
            case {"open": str(start), "close": str(end)} if start.strip() and end.strip():
                return [(start.strip(), end.strip())]
    return []


def _rendered_markers(tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, str]]:
    """Return the markers that the chat template writes around a message's reasoning, if it writes any."""
    turn = {"role": "assistant", "content": _ANSWER}
    rendered = _render(tokenizer, turn | dict.fromkeys(REASONING_KEYS, _REASONING))
    # A word may follow the opening marker, as in Gemma's `<|channel>thought`.
    if not (match := re.search(rf"((?:{MARKER})\w*)\s*{_REASONING}\s*({MARKER}).*{_ANSWER}", rendered, re.DOTALL)):
        return []
    # What begins every turn, with or without reasoning, is no marker of it.
    start, end, without_reasoning = match[1], match[2], _render(tokenizer, turn)
    return [] if start in without_reasoning and end not in without_reasoning else [(start, end)]


def _render(tokenizer: PreTrainedTokenizerBase, *turns: dict[str, str], generation_prompt: bool = False) -> str:
    """Return what the chat template writes after a user's message, or "" if it refuses the chat."""
    chat = [{"role": "user", "content": _QUESTION}, *turns]
    with suppress(Exception):
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=generation_prompt)
        return str(text).partition(_QUESTION)[2]
    return ""
