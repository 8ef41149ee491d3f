"""Tokenise an episode's prompts, with the sampled ids in place of every earlier answer that a prompt repeats.

A text has many tokenisations, and a model does not always sample the tokenizer's own. Encoding its answer again would
give it a history that it never wrote, and would make the trainer compute that history a second time.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from megalign.data.chat import ChatEncoder
from megalign.data.template import MARK, MARKED_TURN, QUESTION

DECODING_CONTEXT = 8
"""The number of prompt tokens that are decoded with an answer, since SentencePiece drops a text's leading space."""
RECENT_CALLS = 8
"""The number of calls whose whole prompts are kept, so that a prompt which continues one reuses its ids."""


@dataclass(frozen=True)
class _EarlierAnswer:
    """An answer, as text and as ids. Its stop token is left to the chat template."""

    header: str
    """The text that precedes it in a prompt, from the last control marker on."""
    text: str
    tokens: list[int]


class PromptTokenizer:
    """The tokenizer of one episode, which remembers that episode's answers."""

    def __init__(self, encoder: ChatEncoder, max_tokens: int) -> None:
        """A very long text is tokenised only until it is known to have more than `max_tokens` tokens."""
        self.encoder, self.max_tokens = encoder, max_tokens
        self.answers: list[_EarlierAnswer] = []
        self.recent_calls = deque[tuple[str, list[int]]](maxlen=RECENT_CALLS)
        """The text and the ids of each recent prompt, followed by those of its answer."""
        stops = [self._decode([token]) for token in encoder.stop_tokens]
        ends = *stops, encoder.closing.rstrip(), encoder.template.before_next_question
        self.turn_ends = tuple(filter(None, ends)) or ("",)

    def remember(self, prompt_text: str, prompt: list[int], sampled: list[int]) -> None:
        """Record that the model has answered the prompt with the ids `sampled`."""
        tokens = sampled[:-1] if sampled[-1] in self.encoder.stop_tokens else sampled
        context = prompt[-DECODING_CONTEXT:]
        text = self._decode(context + tokens).removeprefix(self._decode(context))
        headers = dict.fromkeys([self._header(prompt_text, prompt), *self._history_headers])
        self.answers += [_EarlierAnswer(header, text, tokens) for header in headers]
        self.recent_calls.append((prompt_text + text, prompt + tokens))

    def encode(self, text: str) -> list[int]:
        """Return the ids of a prompt that `ChatEncoder.render_prompt` has written."""
        ids, position = self._longest_continued_call(text)
        # After a rewritten part of the history, such as a summary, the text may still repeat some answers.
        for start, answer in sorted(self._repeated_answers(text, position), key=lambda found: found[0]):
            if start > position:
                ids += self._encode_part(text, position, start) + answer.tokens
                position = start + len(answer.text)
        return ids + self._encode_part(text, position, len(text))

    @cached_property
    def _history_headers(self) -> list[str]:
        """The header of an earlier turn, if the template writes any. It may differ from that of the generation prompt.

        Without thinking, Qwen3's generation prompt ends with an empty block of reasoning, which earlier turns lack.
        """
        text = self.encoder.template.probe([QUESTION, MARKED_TURN, QUESTION], generation_prompt=True)
        before, found, _ = text.partition(MARK)
        return [self._header(before, self.encoder.marker_tokenizer.encode(before)[0])] if before and found else []

    def _header(self, text: str, ids: list[int]) -> str:
        """Return the end of `text`, whose tokens are `ids`, from its last control marker on."""
        markers = self.encoder.marker_tokenizer.markers
        last_marker = next((markers[token] for token in reversed(ids) if token in markers), text)
        return text[max(0, text.rfind(last_marker)) :]

    def _longest_continued_call(self, text: str) -> tuple[list[int], int]:
        """Return the ids and the characters of the longest recent prompt and answer with which `text` begins."""
        for whole, ids in sorted(self.recent_calls, key=lambda call: -len(call[0])):
            if text.startswith(whole) and text.startswith(self.turn_ends, len(whole)):
                return ids.copy(), len(whole)
        return [], 0

    def _repeated_answers(self, text: str, position: int) -> Iterator[tuple[int, _EarlierAnswer]]:
        """Yield each answer that is a whole turn of `text` after `position`, with the index of its first character.

        A message that only quotes a turn does not match, because the control markers in a message are escaped.
        """
        for answer in self.answers:
            turn, found = answer.header + answer.text, position - 1
            while (found := text.find(turn, found + 1)) >= 0:
                if text.startswith(self.turn_ends, found + len(turn)):
                    yield found + len(answer.header), answer

    def _encode_part(self, text: str, start: int, stop: int) -> list[int]:
        """Tokenise `text[start:stop]`. A later part is put after another text, or SentencePiece would add a space."""
        encode = self.encoder.marker_tokenizer.encode
        for context in ("\n", "0") if start else ():
            known, ids = encode(context)[0], encode(context + text[start:stop], self.max_tokens)[0]
            if ids[: len(known)] == known:
                return ids[len(known) :]
        return encode(text[start:stop], self.max_tokens)[0]

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self.encoder.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
