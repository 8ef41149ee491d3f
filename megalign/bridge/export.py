"""Write a stream of weights as a folder that `transformers` loads."""

import copy
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from uuid import uuid4

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megalign.bridge.checkpoint import INDEX, WEIGHTS, Checkpoint

SHARD_BYTES = 2 * 2**30


def write_model(folder: Path, source: Checkpoint, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> None:
    """The folder appears complete or not at all, and one shard is in memory at a time."""
    partial = folder.with_name(f".{folder.name}.{uuid4().hex[:8]}")
    partial.mkdir(parents=True)
    try:
        _write_weights(partial, weights)
        config = copy.deepcopy(source.config)
        config.dtype = dtype
        config.save_pretrained(partial)
        # safetensors makes files that only their owner can read, whatever the umask.
        for weights_file in partial.glob("*.safetensors"):
            shutil.copymode(partial / "config.json", weights_file)
        if (generation := source.folder / "generation_config.json").is_file():
            shutil.copyfile(generation, partial / generation.name)
        if source.has_tokenizer():
            source.tokenizer().save_pretrained(partial)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _shards(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor.cpu()
        size += tensor.nbytes
    yield shard


def _write_weights(folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
    contents, size = [], 0
    for number, shard in enumerate(_shards(weights), 1):
        try:
            save_file(shard, folder / str(number), metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        contents.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
    files: dict[str, str] = {}
    for number, names in enumerate(contents, 1):
        file = f"model-{number:05}-of-{len(contents):05}.safetensors" if len(contents) > 1 else WEIGHTS
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    if len(contents) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2))
