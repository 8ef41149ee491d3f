"""The rows of an online method: chats that are still to be answered."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, cast

import numpy as np

from megalign.data.dataset import INLINE, Loader
from megalign.data.files import Place, read_rows
from megalign.data.records import Message, read_prompt
from megalign.data.sample import Group, Sample


class Prompt(Sample):
    """A sample with nothing to score, and all that a reward may ask about its row."""

    chat: list[Message]
    tools: list[Any] | None
    row: dict[str, Any]
    place: Place

    @property
    def text(self) -> str:
        """The last user turn."""
        return next(message["content"] for message in reversed(self.chat) if message["role"] == "user")

    def digest(self) -> bytes:
        """Of the whole row too, since a reward reads it."""
        return blake2b(super().digest() + json.dumps(self.row, sort_keys=True).encode(), digest_size=16).digest()

    def answered(self, tokens: Sequence[int], **values: Any) -> Sample:
        mask = np.arange(len(self.tokens) + len(tokens)) >= len(self.tokens)
        return Sample(np.concatenate([self.tokens, tokens]), mask, values)


def prompts_of(groups: Sequence[Group]) -> list[Prompt]:
    return [cast(Prompt, prompt) for (prompt,) in groups]


@dataclass(frozen=True)
class PromptLoader(Loader):
    def _groups(self, path: str) -> Iterator[tuple[str, Group | str]]:
        for place, row in self._inline() if path == INLINE and self.settings.prompts else read_rows(path):
            try:
                chat, tools = read_prompt(row, self.settings.format)
                tokens = self.encoder.open_turn(chat, tools)
            except ValueError as error:
                raise place.error(error) from error
            prompt = Prompt(tokens, np.zeros(len(tokens)))
            vars(prompt).update(chat=chat, tools=tools, row=row, place=place)
            self._check_ids([prompt], place)
            fits = len(tokens) <= self.max_length
            yield "prompts", [prompt] if fits else f"longer than data.max_length={self.max_length}"

    def _inline(self) -> Iterator[tuple[Place, dict[str, Any]]]:
        for number, row in enumerate(self.settings.model_dump(mode="json")["prompts"], 1):
            yield Place(INLINE, number, "item"), {"prompt": row} if isinstance(row, str) else row
