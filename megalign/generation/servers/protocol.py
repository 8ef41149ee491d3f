"""The messages that a run sends to a policy worker: new weights, and prompts to answer."""

from base64 import b64decode, b64encode
from ipaddress import ip_address
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from megalign.data.images.image import ImageSpan
from megalign.generation.generator import Completion
from megalign.generation.settings import Sampling
from megalign.settings import Settings, omit_if_empty

ANSWERS = "megalign_answers"
"""The name of the Triton model that takes `CollectCall`s. They wait, so they would hold up the other calls."""

SeedInt = Annotated[int, Field(ge=0, lt=2**128)]
IpAddress = Annotated[str, AfterValidator(lambda text: str(ip_address(text)))]


class TensorHeader(Settings):
    name: str
    dtype: Literal["float32", "bfloat16", "float16"]
    shape: tuple[int, ...]


class TensorChunk(TensorHeader):
    """A contiguous range of one tensor's bytes within a bucket."""

    start: NonNegativeInt
    """The offset of the range in the tensor, in bytes."""
    size: PositiveInt
    """The length of the range, in bytes."""


class RefitCall(Settings):
    """The header of one bucket that is sent by HTTP. The bytes travel beside it, in the array `weights`."""

    call: Literal["refit"] = "refit"
    version: PositiveInt
    bucket: NonNegativeInt
    last: bool
    pieces: list[TensorChunk]
    checksum: int
    """The CRC-32 of the bucket's bytes."""


class GenerateCall(Settings):
    """A request for answers to the prompts that are sent with it. The reply waits for all of them."""

    call: Literal["generate"] = "generate"
    version: NonNegativeInt | None = None
    """The weight version to use. A worker that has another version replies with that version and no answers."""
    sampling: Sampling = Sampling()
    seed: list[SeedInt] = Field([0], max_length=64)
    numbers: list[SeedInt] | None = None
    """Each prompt's index in its rollout, which seeds its random numbers."""
    stops: list[NonNegativeInt] | None = Field(None, min_length=1, max_length=256)


class ProfileCall(Settings):
    """A request for the version of the worker's weights, and for the UUID of each rank's GPU."""

    call: Literal["profile"] = "profile"


class JoinCall(Settings):
    """A request that the worker's ranks join a broadcast group, whose store listens at `address` and `port`."""

    call: Literal["join"] = "join"
    group: str = Field(min_length=1, max_length=64)
    backend: Literal["gloo", "nccl"]
    address: IpAddress
    port: int = Field(gt=0, le=65535)
    size: int = Field(ge=2, le=2**20)
    first_rank: PositiveInt


class BeginRefitCall(Settings):
    """A request to stop generating and take new weights by broadcast. It ends any refit that is still open."""

    call: Literal["begin_refit"] = "begin_refit"
    version: PositiveInt
    timeout: PositiveFloat
    """The seconds without a bucket after which the worker gives the refit up."""


class BucketCall(Settings):
    """A request to receive the bucket that is being broadcast: these tensors, end to end."""

    call: Literal["bucket"] = "bucket"
    group: str
    tensors: list[TensorHeader] = Field(min_length=1)


class EndRefitCall(Settings):
    """A request to generate with the weights of `version`, which are complete. None gives up any open refit."""

    call: Literal["end_refit"] = "end_refit"
    version: PositiveInt | None


class SentImage(Settings):
    """An `ImageSpan`. It holds the image's file itself, because a worker opens no path or URL for a client."""

    content: str = Field(repr=False)
    """The encoded image, in base64."""
    max_tokens: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    start: NonNegativeInt
    stop: PositiveInt

    @classmethod
    def of(cls, span: ImageSpan) -> Self:
        content = b64encode(span.image.read()).decode()
        return cls(content=content, max_tokens=span.image.max_tokens, start=span.start, stop=span.stop)


class NumberedRequest(Settings):
    """A generator's `Request`, with the number under which its client collects the answers."""

    number: NonNegativeInt
    prompt: list[int] = Field(min_length=1)
    sampling: Sampling
    seed: list[SeedInt] = Field(max_length=64)
    stops: list[NonNegativeInt] = Field(min_length=1, max_length=256)
    images: list[SentImage] = []

    serializer = omit_if_empty("images")


class SubmitCall(Settings):
    """A call that adds requests to the worker's batch. The reply does not wait for their answers."""

    call: Literal["submit"] = "submit"
    client: str = Field(max_length=64)
    requests: list[NumberedRequest]


class CollectCall(Settings):
    """A request for the outcomes that are ready. If none is, the reply waits for one for a short time."""

    client: str = Field(max_length=64)
    waiting: list[NonNegativeInt]
    """The numbers of the requests that the worker has accepted. It reports those that it does not know as failed."""


def encode_answer(answer: Completion) -> dict[str, Any]:
    experts = None if answer.experts is None else (answer.experts.shape, b64encode(answer.experts.tobytes()).decode())
    return vars(answer) | {"experts": experts}


def decode_answer(fields: dict[str, Any]) -> Completion:
    if experts := fields["experts"]:
        shape, content = experts
        fields = fields | {"experts": np.frombuffer(b64decode(content), np.int16).reshape(shape).copy()}
    return Completion(**fields)
