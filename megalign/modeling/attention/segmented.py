"""Attention over a prefix tree, one segment at a time. It is used on the CPU, and for fp32 on a GPU.

A segment's queries attend to the keys on its path, with the causal mask aligned bottom-right. Those keys are gathered
again in the backward pass, because saving them would keep a copy of the prompt for every answer.

Under context parallelism, a rank has only some of the queries. It gathers all ranks' keys and values in each pass, and
saves only its own.

Queries and outputs are [tokens, heads, head_dim]. Keys and values are [tokens, key-value heads, head_dim].
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megalign.modeling.segments import Segment
from megalign.platform.device import on_device


@dataclass(frozen=True)
class ScoreParams:
    """A layer's softmax scale, sliding window and soft cap, and any other limit on the keys that a query sees."""

    scale: float
    window: int | None = None
    cap: float | None = None
    chunked: bool = False
    """Whether a query sees only its own chunk of `window` positions."""
    selected: Tensor | None = None
    """For sparse attention, the positions of the keys that each query may see: [queries, top k]."""
    ahead: int | None = None
    """For a segment with bidirectional attention, the number of keys after its last query. None means causal."""

    def of_segment(self, segment: "SegmentIndices") -> "ScoreParams":
        """Return the parameters for one segment's queries."""
        if self.selected is not None:
            return replace(self, selected=self.selected[segment.queries])
        return self if segment.ahead is None else replace(self, ahead=segment.ahead)


@dataclass(frozen=True)
class SegmentIndices:
    """The indices of one segment's queries, and of the keys on its path."""

    queries: slice
    keys: slice | Tensor
    ahead: int | None = None

    @classmethod
    def of(cls, segment: Segment) -> "SegmentIndices":
        path = segment.path
        keys = slice(int(path[0]), int(path[-1]) + 1) if (np.diff(path) == 1).all() else on_device(path)
        return cls(slice(segment.start, segment.stop), keys, segment.ahead)


class Kernel(Protocol):
    """The attention of one segment.

    Its queries are the last tokens among its keys. With bidirectional attention, `scoring.ahead` more keys follow them.
    """

    def forward(self, scoring: ScoreParams, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Take q, k, v and optionally sinks. Return the output, then any other tensors that `backward` needs."""

    def backward(self, scoring: ScoreParams, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        """Return the gradient of each input. `saved` is the inputs of `forward`, followed by its results."""


def all_gather_tokens(local: Tensor, group: Any) -> Tensor:
    """Concatenate every rank's [tokens, ...] into [ranks * tokens, ...]."""
    if group is None or group.size() == 1:
        return local
    gathered = local.new_empty((group.size() * len(local), *local.shape[1:]))
    dist.all_gather_into_tensor(gathered, local.contiguous(), group=group)
    return gathered


def _reduce_scatter(gathered: Tensor, group: Any) -> Tensor:
    """Sum [ranks * tokens, ...] over the ranks, and return this rank's [tokens, ...] of the sum."""
    if group is None or group.size() == 1:
        return gathered
    local = gathered.new_empty((len(gathered) // group.size(), *gathered.shape[1:]))
    dist.reduce_scatter_tensor(local, gathered, group=group)
    return local


class TreeAttention(torch.autograd.Function):
    """The attention of a microbatch, computed by calling a `Kernel` on each segment."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        kernel: Kernel,
        segments: list[SegmentIndices],
        scoring: ScoreParams,
        group: Any,
    ) -> Tensor:
        """Attend within each segment's path, gathering keys and values over the context-parallel `group`.

        `sinks` is [heads]: an extra score in every softmax, which has no value vector.
        """
        out = q.new_empty((*q.shape[:2], v.shape[-1]))
        sinks_if_any = [] if sinks is None else [sinks]
        ctx.save_for_backward(q, k, v, out, *sinks_if_any)
        k, v = all_gather_tokens(k, group), all_gather_tokens(v, group)
        extras = []
        for segment in segments:
            rows, keys = segment.queries, segment.keys
            out[rows], *extra = kernel.forward(scoring.of_segment(segment), q[rows], k[keys], v[keys], *sinks_if_any)
            extras.append(extra)
        ctx.non_tensors = kernel, segments, scoring, group, extras
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, *sinks_if_any = ctx.saved_tensors
        kernel, segments, scoring, group, extras = ctx.non_tensors
        k, v = all_gather_tokens(k, group), all_gather_tokens(v, group)
        grad = grad.contiguous()
        grad_q = q.new_empty(q.shape)
        # A key in a shared prefix gets a gradient from every sample that contains it, so accumulate in fp32.
        totals = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (k, v, *sinks_if_any)]
        for segment, extra in zip(segments, extras, strict=True):
            rows, keys = segment.queries, segment.keys
            grad_q[rows], *parts = kernel.backward(
                scoring.of_segment(segment), grad[rows], q[rows], k[keys], v[keys], *sinks_if_any, out[rows], *extra
            )
            for total, part, index in zip(totals, parts, (keys, keys, slice(None)), strict=False):
                if isinstance(index, slice):
                    total[index] += part
                else:
                    total.index_add_(0, index, part.float())
        grad_k, grad_v = (_reduce_scatter(total, group).to(q.dtype) for total in totals[:2])
        grad_sinks = totals[2].to(q.dtype) if sinks_if_any else None
        return grad_q, grad_k, grad_v, grad_sinks, None, None, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return all_gather_tokens(local, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _reduce_scatter(grad.to(torch.float32).contiguous(), ctx.group).to(grad.dtype), None


def with_all_keys(attend: Callable[[Tensor, Tensor], Tensor], k: Tensor, v: Tensor, group: Any) -> Tensor:
    """Call `attend` with the keys and values of all context-parallel ranks, but save only this rank's.

    Where `attend` saves the gathered tensors for its backward pass, they are dropped, and gathered again then.
    """
    if group.size() == 1:
        return attend(k, v)
    gathered = [_AllGather.apply(local, group) for local in (k, v)]
    sources = {id(full.untyped_storage()): local.detach() for full, local in zip(gathered, (k, v), strict=True)}

    def pack(saved: Tensor) -> tuple[Tensor, Any]:
        if (local := sources.get(id(saved.untyped_storage()))) is None:
            return saved.detach(), None
        return local, (saved.shape, saved.stride(), saved.storage_offset())

    def unpack(packed: tuple[Tensor, Any]) -> Tensor:
        tensor, view = packed
        return all_gather_tokens(tensor, group).as_strided(*view) if view else tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return attend(*gathered)
