"""Parse and check a request's arrays on rank 0, so that a bad request never reaches the other ranks."""

from base64 import b64decode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from megalign.data.images.image import Image, ImageSpan
from megalign.errors import UserError
from megalign.generation.servers.protocol import SentImage
from megalign.hf.checkpoint import HfCheckpoint
from megalign.rpc.protocol import split_rows
from megalign.serving.settings import Serve
from megalign.serving.triton_server import Arrays, TensorSpec

Rows = list[NDArray[np.int64]]
"""The token ids of several rows, each of shape [length]."""

MAX_MAGNITUDE = 1e9
"""The largest magnitude of a return or a value. Its square has to stay far inside the range of fp32."""
MAX_BYTES_PER_TOKEN = 64
"""A text with more bytes than this per token of the model's context is refused without being tokenised."""
CACHED_IMAGES = 32
"""The number of recent images that are not decoded again to check them. Each turn of an episode sends its images."""
TEXT_OR_TOKENS = {
    "sentences": TensorSpec(bytes, optional=True),
    "tokens": TensorSpec(np.int64, optional=True),
    "sequence_lengths": TensorSpec(np.int64, optional=True),
}


def required_inputs(inputs: Arrays, *names: str) -> list[NDArray[Any]]:
    if missing := [name for name in names if name not in inputs]:
        raise UserError(f"the input {missing[0]} is missing")
    return [inputs[name] for name in names]


def parse_json[T](adapter: TypeAdapter[T], text: bytes, name: str) -> T:
    try:
        return adapter.validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{'.'.join([name, *map(str, problem['loc'])])}: {problem['msg']}"[:400]) from None


def single_column(array: NDArray[Any], name: str) -> NDArray[Any]:
    """Return an input of shape [rows, 1] as [rows], and refuse any other shape."""
    if array.shape[1:] != (1,):
        raise UserError(f"{name} must have the shape [rows, 1], not {list(array.shape)}")
    return array[:, 0]


def check_numbers(array: NDArray[Any], name: str, shape: tuple[int, ...]) -> None:
    """Refuse an array that does not have this shape, or that holds a number which is not finite or is too large."""
    if array.shape != shape:
        raise UserError(f"{name} must have the shape {list(shape)}, not {list(array.shape)}")
    in_range = np.abs(array) <= MAX_MAGNITUDE
    if not in_range.all():
        value = array[~in_range][0]
        raise UserError(f"{name} holds {value}: each number must be finite, and at most {MAX_MAGNITUDE:g} in size")


@lru_cache(CACHED_IMAGES)
def _open_image(content: str, max_tokens: int | None, max_pixels: int) -> Image:
    try:
        return Image.open(b64decode(content, validate=True), max_tokens, max_pixels)
    except ValueError:
        raise UserError("an image's content must be its file in base64") from None


@dataclass(frozen=True)
class RequestReader:
    """A reader of requests, which checks their tokens against a model's vocabulary size and context length."""

    tokenizer: Any
    vocabulary: int
    context: int
    limits: Serve

    @classmethod
    def for_model(cls, model: HfCheckpoint, limits: Serve) -> Self:
        tokenizer = model.tokenizer()
        tokenizer.truncation_side = "left"
        return cls(tokenizer, model.config.vocab_size, model.config.max_position_embeddings, limits)

    def read_text_or_tokens(self, inputs: Arrays) -> tuple[Rows, int]:
        """Return a request's rows without their padding, and its padded width.

        The request has either `sentences` [rows, 1], or `tokens` [rows, width] and `sequence_lengths` [rows, 1].
        """
        if ("sentences" in inputs) == ("tokens" in inputs):
            raise UserError("send either sentences, or tokens with sequence_lengths")
        if "sentences" in inputs:
            rows = self.check_rows([self._encode(text) for text in single_column(inputs["sentences"], "sentences")])
            return rows, max(map(len, rows))
        tokens, lengths = required_inputs(inputs, "tokens", "sequence_lengths")
        self.check_ids(tokens)
        lengths = single_column(lengths, "sequence_lengths")
        width = tokens.shape[1]
        if len(lengths) != len(tokens) or not 1 <= lengths.min() <= lengths.max() <= width:
            raise UserError(f"sequence_lengths must give each of the {len(tokens)} rows a length from 1 to {width}")
        return self.check_rows([row[:length] for row, length in zip(tokens, lengths, strict=True)]), width

    def read_concatenated(self, inputs: Arrays) -> Rows:
        """Return the rows of a control call, which sends them end to end as `tokens` [total] with `lengths` [rows]."""
        tokens, lengths = required_inputs(inputs, "tokens", "lengths")
        self.check_size(len(lengths), len(tokens))
        if not 1 <= lengths.min() <= lengths.max() <= len(tokens) or lengths.sum() != len(tokens):
            raise UserError(f"lengths must each be at least 1, and add up to the {len(tokens)} tokens")
        return self.check_rows(split_rows(tokens, lengths))

    def read_images(self, images: Sequence[SentImage], max_pixels: int) -> tuple[ImageSpan, ...]:
        """Check the images of one prompt, and return their spans."""
        self.check_image_bytes(sum(len(each.content.rstrip("=")) * 3 // 4 for each in images))
        return tuple(
            ImageSpan(_open_image(each.content, each.max_tokens, max_pixels), each.start, each.stop) for each in images
        )

    def check_image_bytes(self, size: int) -> None:
        if size > (limit := self.limits.max_image_bytes):
            raise UserError(f"a prompt's images have {size} bytes, over serve.max_image_bytes={limit}")

    def check_rows(self, rows: Rows) -> Rows:
        """Check the rows' number, lengths and token ids, and return them."""
        self.check_size(len(rows), sum(map(len, rows)))
        for index, row in enumerate(rows):
            self.check_length(index, len(row))
        self.check_ids(np.concatenate(rows))
        return rows

    def check_length(self, index: int, length: int) -> None:
        if not 1 <= length <= self.context:
            raise UserError(f"row {index} has {length} tokens, and the model takes 1 to {self.context}")

    def check_size(self, rows: int, tokens: int) -> None:
        for key, count in [("rows", rows), ("tokens", tokens)]:
            if count > (limit := getattr(self.limits, f"max_{key}")):
                raise UserError(f"the request has {count} {key}, over serve.max_{key}={limit}")

    def check_ids(self, tokens: NDArray[Any]) -> None:
        """Refuse token ids, of any shape, that are too many or lie outside the vocabulary."""
        self.check_size(0, tokens.size)
        for token in (tokens.min(), tokens.max()):
            if not 0 <= token < self.vocabulary:
                raise UserError(f"token id {token} is outside the model's vocabulary of {self.vocabulary}")

    def check_text(self, text: bytes) -> None:
        if len(text) > (limit := max(2**20, MAX_BYTES_PER_TOKEN * self.context)):
            raise UserError(f"a text has {len(text)} bytes, over the limit of {limit}")

    def _encode(self, content: bytes) -> NDArray[np.int64]:
        """Return a text's token ids, of shape [length]. A text that already starts with BOS gets no second one."""
        self.check_text(content)
        try:
            text = content.decode()
        except UnicodeDecodeError:
            raise UserError("sentences must be UTF-8") from None
        if not text:
            raise UserError("a sentence is empty")
        bos = self.tokenizer.bos_token
        special = not (bos and text.startswith(bos))
        return np.array(self.tokenizer.encode(text, add_special_tokens=special, verbose=False), np.int64)
