"""Write a stream of weights as a folder that `transformers` loads, or as an adapter that `peft` loads."""

import json
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megalign.bridge.adapters import Adapters
from megalign.errors import UserError
from megalign.hf.checkpoint import CONFIG, WEIGHTS_FILE, WEIGHTS_INDEX
from megalign.hf.unused_tensors import UNUSED_FILE
from megalign.platform import ranks
from megalign.platform.disk import atomic_rename, is_occupied

SHARD_BYTES = 2 * 2**30


def write_model(
    folder: Path,
    weights: Iterable[tuple[str, Tensor]],
    description: Mapping[str, bytes],
    staging: Path | None = None,
) -> None:
    """Write a model folder, which appears complete or not at all. Only one shard is in memory at a time.

    `description` is the result of `config_files`. A `staging` folder survives an interruption, and a second call with
    the same weights keeps the shards that it already holds.
    """
    with atomic_folder(folder, staging) as partial:
        _write_weights(partial, weights)
        write_files(partial, description)


def write_adapter(
    folder: Path,
    base: str,
    adapters: Adapters,
    trained: Iterable[tuple[str, Tensor]],
    description: Mapping[str, bytes] | None = None,
) -> None:
    """Write a `peft` adapter. With `description`, include the tokenizer, from which `peft` learns of added tokens."""
    with atomic_folder(folder) as partial:
        files = {name: content for name, content in (description or {}).items() if name not in (CONFIG, UNUSED_FILE)}
        write_files(partial, files)
        _save(adapters.peft_tensors(trained), partial / "adapter_model.safetensors")
        (partial / "adapter_config.json").write_text(adapters.peft_config(base), encoding="utf-8")


def write_from_rank_0(folder: Path, weights: Iterator[tuple[str, Tensor]], write: Callable[[Path], None]) -> None:
    """Call `write` on rank 0, while the other ranks read `weights` to the end. If it fails, every rank raises."""
    folder = folder.resolve()
    failure = None
    check_unoccupied(folder)
    if ranks.rank() == 0:
        try:
            write(folder)
        except (OSError, UserError) as error:
            failure = f"cannot save to {folder}: {error}"
    deque(weights, maxlen=0)
    if failure := ranks.gather(failure)[0]:
        raise UserError(failure)


def check_unoccupied(folder: Path) -> None:
    """Raise on every rank unless `folder` is new or empty."""
    if ranks.on_rank_0(lambda: is_occupied(folder)):
        raise UserError(f"cannot save to {folder}: it exists and is not empty")


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def count_shards(staging: Path) -> int:
    """Return the number of shards that an interrupted `write_model` has left in its staging folder."""
    return sum(path.name.isdigit() for path in staging.glob("*"))


@contextmanager
def atomic_folder(folder: Path, staging: Path | None = None) -> Iterator[Path]:
    """Yield a folder to write in, and rename it to `folder` on success. Only a given `staging` survives a failure."""
    partial = staging or folder.with_name(f".{folder.name}.{uuid4().hex[:8]}")
    partial.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        # safetensors makes files that only their owner can read, whatever the umask.
        for weights_file in partial.glob("*.safetensors"):
            shutil.copymode(next(partial.glob("*config.json")), weights_file)
        atomic_rename(partial, folder)
    finally:
        if not staging:
            shutil.rmtree(partial, ignore_errors=True)


def _shards(weights: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Group the weights into shards of at most `limit` bytes. A larger tensor gets a shard of its own.

    Each shard is emptied when the next one is requested.
    """
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _has_shard(path: Path, shard: dict[str, Tensor]) -> bool:
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return set(file.keys()) == shard.keys()
    return False


def _write_weights(folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Write shards under plain numbers, then give them their final names once the number of shards is known."""
    shard_names = []
    size = 0
    for number, shard in enumerate(_shards(((name, tensor.cpu()) for name, tensor in weights), SHARD_BYTES), 1):
        if not _has_shard(folder / str(number), shard):
            _save(shard, folder / "next")
            atomic_rename(folder / "next", folder / str(number))
        shard_names.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
    for leftover in set(folder.iterdir()) - {folder / str(number) for number in range(1, len(shard_names) + 1)}:
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()
    files: dict[str, str] = {}
    for number, names in enumerate(shard_names, 1):
        file = f"model-{number:05}-of-{len(shard_names):05}.safetensors" if len(shard_names) > 1 else WEIGHTS_FILE
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    if len(shard_names) > 1:
        (folder / WEIGHTS_INDEX).write_text(
            json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2)
        )
