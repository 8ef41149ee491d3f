"""Load a Megatron model's parameters from Hugging Face tensors, and gather them back."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product, starmap
from typing import Any

import torch
from torch import Tensor

import megalign.platform.patches.import_megatron  # noqa: F401
from megalign.bridge.buckets import Allocate, ReadShard, Shard, TensorInfo, broadcast_tensors, gather_shards
from megalign.bridge.mappings import (
    MEGATRON_LM_HEAD,
    build_registry,
    checkpoint_key,
    expert_number,
    forward_order,
    global_name,
    is_adapter,
)
from megalign.bridge.reordering import to_hf_order, to_megatron_order
from megalign.bridge.stream import PipelinePlace, Selection
from megalign.hf.architecture import EMBEDDING, LM_HEAD, is_expert
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.families import is_vision
from megalign.platform import ranks, stall

from megatron.core import parallel_state

_ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
"""The expert's number in a Hugging Face name. A tensor that stacks all the experts has none."""


@dataclass(frozen=True, eq=False)
class LocalParameter:
    """One of this rank's parameters, with its module and its names."""

    name: str
    """The Megatron name, with layers and experts numbered across the whole model."""
    hf_names: tuple[str, ...]
    """The Hugging Face tensors that it holds. A fused projection holds several."""
    chunk: Any
    module: Any
    parameter: Any
    tied: bool
    """Whether it is the last stage's copy of the embedding."""

    @property
    def key(self) -> str:
        """The parameter's key in a checkpoint, which depends on neither the layout nor the kernels."""
        return checkpoint_key(self.name, self.tied)


@dataclass(frozen=True, eq=False)
class _NamedShard(Shard):
    """This rank's shard of one Hugging Face tensor, or of the fused projection of queries, keys and values."""

    slot: LocalParameter
    name: str


class WeightConverter:
    """The conversion between this rank's parameters and unsharded Hugging Face tensors."""

    def __init__(self, checkpoint: HfCheckpoint, chunks: Sequence[Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` has the shapes of the model's Hugging Face tensors, and of its adapters'."""
        self.checkpoint, self.chunks, self.shapes = checkpoint, list(chunks), shapes
        self.registry = build_registry(checkpoint.architecture)
        self.slots = [self._describe(chunk, *named) for chunk in chunks for named in chunk.named_parameters()]

    @torch.no_grad()
    def load(self, read: Callable[[str], Tensor], slots: Iterable[LocalParameter]) -> None:
        """Fill each parameter with its shard of the unsharded tensors that `read` returns for Hugging Face names."""

        # The cache serves the families that stack all of a layer's experts in a few tensors.
        @lru_cache(maxsize=4)
        def reordered(name: str) -> Tensor:
            return to_megatron_order(self.checkpoint.architecture, name, read(name))

        for slot in slots:
            stall.heartbeat()
            mapping = self.registry.megatron_to_hf_lookup(slot.name)
            if isinstance(names := mapping.hf_param, dict):
                hf_weights: Any = {part: read(name) for part, name in names.items()}
            else:
                hf_weights = reordered(names)
            slot.parameter.copy_(mapping.hf_to_megatron(hf_weights, slot.module).view_as(slot.parameter))

    def stream(
        self, tensor_for: Callable[[LocalParameter], Tensor], slots: Iterable[LocalParameter]
    ) -> Iterator[tuple[str, Tensor]]:
        """Gather a tensor for each parameter, and yield a copy of it, unsharded, under its Hugging Face name.

        `tensor_for` returns a tensor with the local parameter's shape, such as its value or its gradient. Vocabulary
        padding is removed. Every rank must read the iterator to its end.
        """
        return self.select(tensor_for, slots, Selection())

    def select(
        self,
        tensor_for: Callable[[LocalParameter], Tensor],
        slots: Iterable[LocalParameter],
        selection: Selection,
        edit: Callable[[str, Tensor], None] | None = None,
    ) -> Iterator[tuple[str, Tensor]]:
        """Stream like `stream`, as `selection` says. `edit` changes each whole tensor in place, on its own stage."""
        slots = [slot for slot in slots if not slot.tied]
        yield from self._language_model_tensors(
            tensor_for, [s for s in slots if not is_vision(s.name)], selection, edit
        )
        # Every rank holds a whole vision tower. For a reader of single stages, it belongs to the last.
        if not selection.own_stage or self.place.stage == self.place.stages - 1:
            for slot in slots:
                if is_vision(slot.name):
                    tensor = tensor_for(slot).detach()
                    yield slot.name, selection.allocate(tensor.shape, tensor.dtype).copy_(tensor)

    def _language_model_tensors(
        self,
        tensor_for: Callable[[LocalParameter], Tensor],
        slots: Iterable[LocalParameter],
        selection: Selection,
        edit: Callable[[str, Tensor], None] | None,
    ) -> Iterator[tuple[str, Tensor]]:
        ordered = sorted(slots, key=_export_order)
        copy, allocate = selection.copy or edit is not None, selection.allocate
        pipeline = parallel_state.get_pipeline_model_parallel_group()

        def finish(name: str, tensor: Tensor) -> tuple[str, Tensor]:
            stall.heartbeat()
            tensor = to_hf_order(self.checkpoint.architecture, name, tensor).contiguous()
            if edit:
                edit(name, tensor)
            return name, tensor

        def gathered(slots: Sequence[LocalParameter]) -> Iterator[tuple[str, Tensor]]:
            return starmap(finish, self._join_shards(self._shards(tensor_for, slots), copy, allocate))

        if selection.own_stage or pipeline.size() == 1:
            yield from gathered(ordered)
            return
        by_chunk = [[slot for slot in ordered if slot.chunk is chunk] for chunk in self.chunks]
        own = [self._contents(tensor_for, each) for each in by_chunk]
        contents = dict(filter(None, ranks.gather_on_host((pipeline.rank(), own) if self.place.is_first else None)))
        for (index, chunk_slots), stage in product(enumerate(by_chunk), range(pipeline.size())):
            stall.heartbeat()
            tensors = gathered(chunk_slots) if stage == pipeline.rank() else None
            yield from broadcast_tensors(contents[stage][index], tensors, stage, pipeline, allocate)

    @property
    def place(self) -> PipelinePlace:
        pipeline = parallel_state.get_pipeline_model_parallel_group()
        replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        is_first = replica == parallel_state.get_tensor_model_parallel_rank() == 0
        return PipelinePlace(pipeline.rank(), pipeline.size(), is_first)

    def _shards(
        self, tensor_for: Callable[[LocalParameter], Tensor], slots: Sequence[LocalParameter]
    ) -> Iterator[_NamedShard]:
        experts = self.checkpoint.architecture.experts
        for slot in slots:
            tensor, group = tensor_for(slot).detach(), None
            if experts and is_expert(slot.name):
                group = self._expert_group
                if experts.clamped_glu and ".linear_fc1." in slot.name:
                    # GPT-OSS alternates the gate's outputs with the up projection's.
                    tensor = tensor.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
            elif getattr(slot.parameter, "tensor_model_parallel", False):
                group = parallel_state.get_tensor_model_parallel_group()
            # Each rank has the same rows of a fused gate and up projection's two halves.
            parts = tensor.chunk(2) if len(slot.hf_names) == 2 else [tensor]
            for name, part in zip(slot.hf_names, parts, strict=False):
                yield _NamedShard(part, group, slot, name)

    def _join_shards(
        self, shards: Iterator[_NamedShard], copy: bool, allocate: Allocate
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield whole tensors, in Megatron's order of rows. No tensor is kept once it has been yielded."""
        model = self.checkpoint.architecture
        stacks: dict[str, Tensor] = {}

        def join(shard: _NamedShard, read: ReadShard, members: Sequence[int], dim: int = 0) -> Tensor:
            whole = shard.tensor
            if shard.count > 1 or copy:
                shape = [size * len(members) if n == dim else size for n, size in enumerate(whole.shape)]
                whole = allocate(shape, whole.dtype)
                for rank, part in zip(members, whole.chunk(len(members), dim), strict=True):
                    read(rank, part)
            return whole[: model.vocab_size] if shard.name in (EMBEDDING, LM_HEAD) else whole

        for shard, read in gather_shards(shards):
            slot, name, local = shard.slot, shard.name, shard.tensor
            if not is_expert(slot.name):
                dim = slot.parameter.partition_dim if shard.count > 1 else 0
                if len(slot.hf_names) == 3:
                    yield from self._split_qkv(slot, join(shard, read, range(shard.count), dim), allocate)
                else:
                    yield name, join(shard, read, range(shard.count), dim)
            elif _ONE_EXPERT.search(name):
                for rank, expert_name in enumerate(self._names_across_ranks(slot, name)):
                    yield expert_name, join(shard, read, [rank])
            else:
                assert model.experts
                count, numbers = model.experts.count, self._expert_numbers(slot)
                if name not in stacks and model.experts.transposed and local.ndim == 2 and not is_adapter(slot.name):
                    # Allocate the stack in its Hugging Face layout, so that transposing it needs no copy.
                    stacks[name] = allocate([count, *local.mT.shape], local.dtype).mT
                elif name not in stacks:
                    stacks[name] = allocate([count, *local.shape], local.dtype)
                for rank, number in enumerate(numbers):
                    read(rank, stacks[name][number])
                if numbers[-1] == count - 1:
                    yield name, stacks.pop(name)

    def _split_qkv(self, slot: LocalParameter, fused: Tensor, allocate: Allocate) -> Iterator[tuple[str, Tensor]]:
        """Split Megatron's fused projection, which has the queries, key and value of one key-value head after another.

        Bridge's own function indexes with tensors on the host, and so waits for the GPU three times.
        """
        groups = slot.module.config.num_query_groups
        parts = fused.unflatten(0, (groups, -1)).split([self.shapes[name][0] // groups for name in slot.hf_names], 1)
        for name, part in zip(slot.hf_names, parts, strict=True):
            yield name, allocate(part.shape, part.dtype).copy_(part).flatten(0, 1)

    def _contents(
        self, tensor_for: Callable[[LocalParameter], Tensor], slots: Sequence[LocalParameter]
    ) -> list[TensorInfo]:
        """Describe the tensors that `_join_shards` yields for `slots`, in its order."""
        dtypes: dict[str, torch.dtype] = {}
        for slot in slots:
            names = (each for name in slot.hf_names for each in self._names_across_ranks(slot, name))
            dtypes |= dict.fromkeys(names, tensor_for(slot).dtype)
        return [TensorInfo(name, dtype, self.shapes[name]) for name, dtype in dtypes.items()]

    @property
    def _expert_group(self) -> Any:
        return parallel_state.get_expert_model_parallel_group()

    def _expert_numbers(self, slot: LocalParameter) -> range:
        """Return the number of the expert that each expert-parallel rank has in the place of this parameter's."""
        assert self.checkpoint.architecture.experts
        count = self.checkpoint.architecture.experts.count
        per_rank = count // self._expert_group.size()
        return range(expert_number(slot.name) % per_rank, count, per_rank)

    def _names_across_ranks(self, slot: LocalParameter, name: str) -> list[str]:
        """Return the name of an expert's tensor on each expert-parallel rank, or any other tensor's one name."""
        if not _ONE_EXPERT.search(name):
            return [name]
        return [_ONE_EXPERT.sub(str(number), name) for number in self._expert_numbers(slot)]

    def _describe(self, chunk: Any, local_name: str, parameter: Any) -> LocalParameter:
        name = global_name(chunk, local_name)
        module = chunk.get_submodule(local_name.rpartition(".")[0])
        names = self.registry.megatron_to_hf_lookup(name).hf_param
        hf_names = (names,) if isinstance(names, str) else tuple(names.values())
        tied = name == MEGATRON_LM_HEAD and chunk.share_embeddings_and_output_weights
        return LocalParameter(name, hf_names, chunk, module, parameter, tied)


def _export_order(slot: LocalParameter) -> tuple[float, str, int]:
    """Sort by layer. A layer's experts come last, projection by projection, so that one stack is filled at a time."""
    if not is_expert(slot.name):
        return forward_order(slot.name), "", 0
    return forward_order(slot.name), _ONE_EXPERT.sub("", slot.hf_names[0]), expert_number(slot.name)
