"""The rows of an online method: chats that the model has yet to answer."""

import copy
import json
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from megalign.data.fields import Message, content_text, plain_keys
from megalign.data.images.image import ImageSpan
from megalign.data.images.parts import DIGEST_KEY, map_images
from megalign.data.location import Row, RowLocation
from megalign.data.sample import Group, Sample


class Prompt(Sample):
    """A sample with no scored token, together with everything that a reward may need to know about its row.

    Two prompts are equal if they come from the same location.
    """

    chat: list[Message]
    """The messages to answer. There may be none in a row for an environment or an agent, which makes its own."""
    tools: list[Any] | None
    row: Row
    """The row's fields. Each of its images is a content part (`data/images/parts.py`), as in `chat`."""
    row_with_nulls: Row
    """The same as `row`, except that a row of a Parquet file or of a dataset has its nulls here."""
    location: RowLocation
    row_number: int | None = None
    """The row's number from 0 through all the files of its set. A prompt that is not from a `Dataset` has none."""

    @classmethod
    def create(
        cls,
        tokens: Any,
        chat: list[Message],
        tools: list[Any] | None,
        row: Row,
        location: RowLocation,
        row_with_nulls: Row | None = None,
        images: Sequence[ImageSpan] = (),
    ) -> Self:
        """Return a prompt with the token ids `tokens`, `[length]`."""
        prompt = cls(tokens, np.zeros(len(tokens)), images=images)
        vars(prompt).update(chat=chat, tools=tools, row=row, row_with_nulls=row_with_nulls or row, location=location)
        return prompt

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prompt) and self.location == other.location

    def __hash__(self) -> int:
        return hash(self.location)

    @property
    def text(self) -> str:
        """The text of the last user message."""
        return last_question(self.chat)

    @property
    def data_source(self) -> str | None:
        """The row's `data_source`, with which verl's rows name their dataset, or None if it has none."""
        return data_source_of(self.row)

    def digest(self) -> bytes:
        """Return a hash of the tokens and of the whole row, since a reward may read any of its fields."""
        text = json.dumps(self.row, sort_keys=True)
        if DIGEST_KEY in text:
            # An image counts by its content, wherever it is stored.
            text = json.dumps(map_images(self.row, lambda part: part[DIGEST_KEY]), sort_keys=True)
        return blake2b(super().digest() + text.encode(), digest_size=16).digest()

    def with_chat(self, chat: list[Message]) -> Self:
        """Return a copy that has other messages."""
        prompt = copy.copy(self)
        vars(prompt)["chat"] = chat
        return prompt

    def with_answer(self, tokens: Sequence[int], scored: ArrayLike = True, **values: Any) -> Sample:
        """Return the sample that consists of this prompt followed by `tokens`, `[answer length]`.

        `scored` is one boolean or a mask, `[answer length]`, which is false at the tokens that the model did not write.
        """
        mask = np.concatenate([self.mask, np.broadcast_to(scored, len(tokens))])
        return Sample(np.concatenate([self.tokens, tokens]), mask, values, images=self.images)


def data_source_of(row: Row) -> str | None:
    return str(plain_keys(row).get("data_source", "")) or None


def last_question(chat: list[Message]) -> str:
    """Return the text of the last user message, or "" if there is none."""
    return next((content_text(message["content"]) for message in reversed(chat) if message["role"] == "user"), "")


def group_prompts(groups: Sequence[Group]) -> list[Prompt]:
    """Return the prompt of each group. Every group of an online method's dataset is a single `Prompt`."""
    return [cast(Prompt, prompt) for (prompt,) in groups]
