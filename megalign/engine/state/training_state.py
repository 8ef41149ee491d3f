"""Save and load an engine's fp32 weights and Adam's moments. Each tensor is stored whole, whatever the layout."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from uuid import uuid4

import torch
from pydantic import BaseModel, NonNegativeInt, ValidationError
from torch import Tensor

import megalign.platform.patches.import_megatron  # noqa: F401
from megalign.bridge.export import check_unoccupied, write_files
from megalign.bridge.model import MegatronModel
from megalign.bridge.model_spec import ModelSpec
from megalign.bridge.weights import LocalParameter
from megalign.engine.optimizer import Optimizer
from megalign.engine.state.shards import ShardLayout
from megalign.engine.state.storage import ShardReader, Shards, ShardSnapshot
from megalign.errors import UserError, as_user_error
from megalign.hf.architecture import is_expert
from megalign.hf.families import is_vision
from megalign.platform import ranks
from megalign.platform.device import device
from megalign.platform.disk import atomic_rename, checksum

from megatron.core import parallel_state

STATE_FILE = "engine.json"


class _StateFile(BaseModel):
    update_count: NonNegativeInt
    checksums: dict[str, int] = {}
    """The CRC-32 of each file. A run's checkpoint keeps these in its own index instead."""


def snapshot(model: MegatronModel, optimizer: Optimizer) -> ShardSnapshot:
    state_file = _StateFile(update_count=optimizer.updates).model_dump_json().encode()
    return ShardSnapshot(_shards(model, optimizer, writing=True), {STATE_FILE: state_file})


def save(folder: Path, state: ShardSnapshot, other_files: Mapping[str, bytes]) -> None:
    """Write a snapshot from every rank. The folder appears complete or not at all."""
    folder = folder.resolve()
    check_unoccupied(folder)
    partial = folder.with_name(f".{folder.name}.{ranks.broadcast(uuid4().hex[:8])}")

    def finish(checksums: dict[str, int]) -> None:
        stored = _StateFile.model_validate_json(state.files[STATE_FILE])
        stored.checksums = {name: crc for name, crc in checksums.items() if name != STATE_FILE}
        write_files(partial, {**other_files, STATE_FILE: stored.model_dump_json(indent=1).encode()})
        atomic_rename(partial, folder)

    try:
        with as_user_error(f"save to {folder}"):
            checksums = state.write(partial)
        ranks.on_rank_0(lambda: finish(checksums))
    finally:
        if ranks.rank() == 0:
            shutil.rmtree(partial, ignore_errors=True)


def verified_update_count(folder: Path) -> int:
    """Check the files' checksums, with the work split over the ranks, and return the stored update count."""
    with ranks.failing_together():
        with as_user_error(f"read {folder / STATE_FILE}", ValidationError):
            stored = _StateFile.model_validate_json((folder / STATE_FILE).read_bytes())
        for name, expected in sorted(stored.checksums.items())[ranks.rank() :: ranks.world_size()]:
            path = folder / Path(name).name
            with as_user_error(f"read {path}"):
                if checksum(path) != expected:
                    raise UserError(f"the state in {folder} is damaged: the checksum of {path.name} is wrong")
    return stored.update_count


def load(model: MegatronModel, optimizer: Optimizer, folder: Path, update_count: int) -> None:
    """Load the weights and the moments. A state of another model is refused before anything is overwritten."""
    shards = _shards(model, optimizer, writing=False)
    local_shapes = {key: tuple(rectangles[0].global_shape) for key, rectangles in shards.items()}
    shapes = {key: shape for part in ranks.gather(local_shapes) for key, shape in part.items()}
    with ranks.failing_together():
        reader = ShardReader(folder)
        _check_same_model(folder, reader.shapes(), shapes)
        reader.fill(shards)
    optimizer.resume(update_count)


def _check_same_model(
    folder: Path, stored: Mapping[str, tuple[int, ...]], expected: Mapping[str, tuple[int, ...]]
) -> None:
    # Every trained parameter has a first moment. The stored weights also include some that are never trained.
    prefix = "exp_avg."
    for key in sorted(key for key in stored.keys() | expected.keys() if key.startswith(prefix)):
        if stored.get(key) != expected.get(key):
            in_state, in_engine = (
                f"shape {list(each[key])}" if key in each else "no such parameter" for each in (stored, expected)
            )
            raise UserError(
                f"the state in {folder} belongs to another model or other LoRA settings: "
                f"for {key.removeprefix(prefix)}, it has {in_state}, and this engine trains {in_engine}"
            )


def stored_weights(spec: ModelSpec, folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Stream a checkpoint's weights under their Hugging Face names, through a one-rank model on the meta device."""
    model, reader = MegatronModel(spec, on_meta_device=True), ShardReader(folder)

    def read(local: LocalParameter) -> Tensor:
        full = torch.empty(local.parameter.numel())
        key = f"weight.{local.key}"
        reader.fill({key: _shard_layout(model, local).sharded_tensors(key, full, 0)})
        return full.view(local.parameter.shape).to(device(), local.parameter.dtype)

    return model.weights.stream(read, model.trained if model.adapters else model.base + model.tower_slots)


def _shard_layout(model: MegatronModel, local: LocalParameter) -> ShardLayout:
    return ShardLayout.of(local, model.checkpoint.architecture.vocab_size)


def _shards(model: MegatronModel, optimizer: Optimizer, writing: bool) -> Shards:
    """Return this rank's shards of the state. Every copy of a replicated tensor is read, but only one is written.

    The weights that LoRA freezes are left out, because the base model has them.
    """
    by_parameter = {local.parameter: local for local in model.trained}
    parts = [(by_parameter[parameter], start, tensors) for parameter, start, tensors in optimizer.shards()]
    if writing and not model.adapters and parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0:
        frozen = [local for local in model.base if not local.parameter.requires_grad]
        parts += [(local, 0, {"weight": local.parameter.detach().flatten()}) for local in frozen]
    shards = {}
    for local, start, tensors in parts:
        layout = _shard_layout(model, local)
        is_sharded = layout.split is not None or is_expert(local.name)
        is_copy = local.tied or (is_vision(local.name) and parallel_state.get_pipeline_model_parallel_rank() > 0)
        if writing and (is_copy or (not is_sharded and parallel_state.get_tensor_model_parallel_rank())):
            continue
        for state_name, flat in tensors.items():
            key = f"{state_name}.{local.key}"
            if rectangles := layout.sharded_tensors(key, flat, start):
                shards[key] = rectangles
    return shards
