"""Call a Triton worker. This module implements Triton's HTTP format, so a run needs neither PyTriton nor NumPy 1."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megalign.errors import UserError
from megalign.hf.checkpoint import HfCheckpoint
from megalign.rpc.endpoint import Endpoint
from megalign.rpc.protocol import CONTROL, PROTOCOL_VERSION, DescribeCall, WorkerDescription, digest
from megalign.settings import Settings

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
PIECE_BYTES = 2**18
"""The size of the pieces in which a request's body is sent.

Sending a body in one piece copies all of it. malloc keeps freed memory in a separate arena for each thread, so every
thread that had sent a request would go on holding as much memory as a whole body.
"""
TRITON_DTYPES = {"bool": "BOOL", "uint8": "UINT8", "int64": "INT64", "float32": "FP32", "object": "BYTES"}


def infer(endpoint: Endpoint, model: str, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """Send arrays of any shape to the Triton model `model`, and return its outputs by name.

    Each output is either a flat fp32 array, or the bytes of one string.
    """
    blocks = [_serialise(array) for array in inputs.values()]
    input_specs = [
        {"name": name, "shape": array.shape, "datatype": TRITON_DTYPES[array.dtype.name]}
        | {"parameters": {"binary_data_size": len(block)}}
        for (name, array), block in zip(inputs.items(), blocks, strict=True)
    ]
    header = json.dumps({"inputs": input_specs, "parameters": {"binary_data_output": True}}).encode()
    parts = [header, *blocks]
    headers = {JSON_LENGTH_HEADER: str(len(header)), "Content-Length": str(sum(map(len, parts)))}
    body = (part[at : at + PIECE_BYTES] for part in parts for at in range(0, len(part), PIECE_BYTES))
    response = endpoint.request("POST", f"/v2/models/{model}/infer", content=body, headers=headers)
    start = int(response.headers[JSON_LENGTH_HEADER])
    outputs = {}
    for output in json.loads(response.content[:start])["outputs"]:
        end = start + output["parameters"]["binary_data_size"]
        block = response.content[start:end]
        start = end
        outputs[output["name"]] = block[4:] if output["datatype"] == "BYTES" else np.frombuffer(block, np.float32)
    return outputs


def _serialise(array: NDArray[Any]) -> bytes | memoryview:
    """Return an array in Triton's binary format, where each string is preceded by its length in 4 bytes."""
    if array.dtype.hasobject:
        return b"".join(len(text).to_bytes(4, "little") + text for text in array.flat)
    return np.ascontiguousarray(array).view(np.uint8).reshape(-1).data


def encode_messages(*calls: Settings) -> NDArray[Any]:
    """Return the messages as an array of JSON byte strings, of shape [messages]."""
    return np.array([json.dumps(each.model_dump()).encode() for each in calls], object)


def call(endpoint: Endpoint, message: Settings, **arrays: NDArray[Any]) -> dict[str, Any]:
    """Send a control message with its arrays. Return the reply's JSON fields and output arrays in one dict."""
    outputs = infer(endpoint, CONTROL, {"call": encode_messages(message), **arrays})
    return dict(json.loads(outputs.pop("reply"))) | outputs


def describe(endpoint: Endpoint) -> WorkerDescription:
    """Ask a worker what it serves, and refuse one that uses another protocol version."""
    reply = call(endpoint, DescribeCall())
    if reply["protocol"] != PROTOCOL_VERSION:
        raise UserError(f"the worker at {endpoint.url} runs another release of megalign, with a different protocol")
    return WorkerDescription.model_validate(reply)


class WorkerRequirements:
    """What a worker must have in common with the run's model in order to receive its token ids."""

    def __init__(self, kind: str, model: HfCheckpoint) -> None:
        self.kind, self.model, self.tokenizer = kind, model, digest(model.tokenizer().get_vocab())

    def check(self, endpoint: Endpoint) -> None:
        """Raise `UserError` if the worker's kind, tokenizer, vocabulary size or tensor shapes do not match."""
        description, model = describe(endpoint), self.model
        worker = f"the {self.kind} at {endpoint.url}, {description.model},"
        if description.kind != self.kind:
            raise UserError(f"{endpoint.url} is a {description.kind} worker, not a {self.kind} worker")
        if description.tokenizer != self.tokenizer:
            raise UserError(f"{worker} must have the tokenizer of {model.name}: it reads the same ids")
        if description.vocabulary < (needed := model.config.vocab_size):
            raise UserError(f"{worker} has {description.vocabulary} token ids, and the model can sample {needed}")
        if self.kind == "policy" and description.shapes != digest(model.architecture.shapes):
            raise UserError(f"{worker} must have the tensors of {model.name}: it takes its weights")
