"""The messages that a run exchanges with reward and critic workers, and the encoding that all workers share.

These extend NeMo-Aligner's protocol. A policy worker's messages are in `generation/servers/protocol.py`.
"""

import json
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megalign.engine.settings import Optim
from megalign.errors import UserError
from megalign.settings import Settings, omit_if_empty

PROTOCOL_VERSION = 1
TOKEN = "MEGALIGN_TOKEN"
"""The environment variable that holds the bearer token which a run and its servers share."""
CONTROL = "megalign"
"""The name of the Triton model that receives the `...Call` messages."""
CHATS = "megalign_reward"
"""The name of the Triton model that scores chats sent as text."""
REQUEST_IMAGE_BYTES = 2**24
"""Images are sent together until they take this many bytes, which keeps a request within Triton's limit."""

SaveName = Annotated[str, Field(pattern=r"^step_\d{1,18}\.[0-9a-f]{8}$")]


class DescribeCall(Settings):
    """A request for the worker's `WorkerDescription`."""

    call: Literal["describe"] = "describe"


class WorkerDescription(Settings):
    """What a worker serves, so that a run can check that it is compatible."""

    protocol: int = PROTOCOL_VERSION
    kind: str
    model: str
    tokenizer: str
    """The `digest` of the tokenizer's vocabulary."""
    vocabulary: int
    """The number of token ids that the model accepts."""
    shapes: str
    """The `digest` of the model's tensor names and shapes."""
    scores_chats: bool = False
    version: int = 0
    """The version of a policy's weights, or the number of updates that a critic has made."""
    reads_images: bool = False
    """Whether a critic has a vision tower."""
    scores_images: bool = False
    """Whether the reward model has a vision tower."""

    serializer = omit_if_empty("reads_images", "scores_images")


class BeginCall(Settings):
    """A request that assigns a critic to one run. The critic loads `save`, or its initial weights if that is None."""

    call: Literal["begin"] = "begin"
    session: str
    save: SaveName | None
    optim: Optim
    clip: PositiveFloat


class ImagePlace(Settings):
    """An `ImageSpan` in one of a call's rows. An `ImagesCall` brings the image itself."""

    row: NonNegativeInt
    digest: str = Field(pattern=r"^[0-9a-f]{32}$")
    max_tokens: Annotated[int, Field(gt=0, lt=2**31)] | None
    start: NonNegativeInt
    stop: PositiveInt


class ImagesCall(Settings):
    """The files of images that the critic's last reply has listed as `missing`, each in base64."""

    call: Literal["images"] = "images"
    session: str
    contents: list[str] = Field(repr=False)


class ValuesCall(Settings):
    """A request for the critic's value estimates of the tokens sent with it."""

    call: Literal["values"] = "values"
    session: str
    images: list[ImagePlace] = []

    serializer = omit_if_empty("images")


class TrainCall(Settings):
    """A request for one optimizer update of the critic."""

    call: Literal["train"] = "train"
    session: str
    number: PositiveInt
    """The number of this update. Repeating the last number returns the same reply and changes nothing."""
    lr: NonNegativeFloat
    images: list[ImagePlace] = []

    serializer = omit_if_empty("images")


class SaveCall(Settings):
    """A request that the critic save a checkpoint under `name`."""

    call: Literal["save"] = "save"
    session: str
    name: SaveName
    run: str = Field(min_length=1)
    keep: list[int]
    """The steps of that run whose checkpoints must be kept."""


class ChatToScore(Settings):
    """A prompt's messages and one completion, for a reward worker to score."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[Any] | None = None
    completion: str
    images: list[str] = Field([], repr=False)
    """An image file in base64 for each content part `{"type": "image"}` of the messages."""

    serializer = omit_if_empty("images")


def authorization() -> str | None:
    """Return the value of the `Authorization` header, or None if no bearer token is set."""
    token = os.environ.get(TOKEN, "").strip()
    if token and not (token.isascii() and token.isprintable()):
        raise UserError(f"{TOKEN} must be printable ASCII")
    return f"Bearer {token}" if token else None


def save_name(step: int) -> str:
    """Return a new, unique name for a critic's checkpoint of `step`."""
    return f"step_{step}.{secrets.token_hex(4)}"


def digest(table: Mapping[str, Any]) -> str:
    """Return the SHA-256 hash of a mapping, such as a vocabulary or a model's tensor shapes."""
    return sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()


def concatenate_rows(rows: Sequence[ArrayLike], dtype: type) -> NDArray[Any]:
    """Concatenate rows, each of shape [length], into one array of shape [total length]."""
    return np.concatenate(rows).astype(dtype, copy=False)


def in_requests[T](items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Split items, each with images of `size` bytes, into the lists that one request each can carry."""
    request: list[T] = []
    total = 0
    for item in items:
        total += size(item)
        if request and total > REQUEST_IMAGE_BYTES:
            yield request
            request, total = [], size(item)
        request.append(item)
    if request:
        yield request


def flat_tokens(rows: Sequence[Any]) -> dict[str, NDArray[Any]]:
    """Encode rows of token ids as two arrays: `tokens` [total length] and `lengths` [rows]."""
    return {"tokens": concatenate_rows(rows, np.int64), "lengths": np.array([len(row) for row in rows], np.int64)}


def split_rows(values: NDArray[Any], lengths: ArrayLike) -> list[NDArray[Any]]:
    """Split `values` [total length] into one array per entry of `lengths` [rows]."""
    return np.split(values, np.cumsum(lengths)[:-1])
