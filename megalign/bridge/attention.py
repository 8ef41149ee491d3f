"""Attention over a prefix tree.

A segment's queries attend to the keys on its path, with the causal mask aligned bottom-right. Those keys are gathered
one bounded piece at a time, and gathered again in the backward pass: saved, they would be a copy of the prompt for
every answer.

Under context parallelism a rank has some of the queries. It gathers all ranks' keys and values in each pass, and saves
only its own.

Shapes: queries and outputs are [tokens, heads, width]; keys and values are [tokens, key-value groups, width].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megalign.bridge.segments import Segment
from megalign.platform.device import on_device


@dataclass(frozen=True)
class Scoring:
    """How a layer turns a query and a key into a score."""

    scale: float
    window: int | None = None
    cap: float | None = None


@dataclass(frozen=True)
class Piece:
    """Consecutive segments, in the terms of a variable-length attention kernel."""

    queries: slice
    keys: slice | Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "Piece":
        queries = slice(segments[0].start, segments[-1].stop)
        paths = np.concatenate([segment.path for segment in segments])
        in_a_row = (np.diff(paths) == 1).all()
        keys = slice(int(paths[0]), int(paths[-1]) + 1) if in_a_row else on_device(paths)
        counts = [segment.stop - segment.start for segment in segments], [len(segment.path) for segment in segments]
        query_bounds, key_bounds = (on_device(np.cumsum([0, *count], dtype=np.int32)) for count in counts)
        return cls(queries, keys, query_bounds, key_bounds, max(counts[0]), max(counts[1]))


class Kernel(Protocol):
    def split(self, segments: Sequence[Segment]) -> list[Sequence[Segment]]:
        """The segments of each piece."""

    def forward(self, piece: Piece, scoring: Scoring, *inputs: Tensor) -> tuple[Tensor, ...]:
        """From q, k, v and perhaps sinks: the output, then any other tensors that `backward` needs."""

    def backward(self, piece: Piece, scoring: Scoring, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        """Gradients of the inputs, given those, the output and the rest of what `forward` returned."""


def _from_all_ranks(own: Tensor, group: Any) -> Tensor:
    if group is None or group.size() == 1:
        return own
    everyone = own.new_empty((group.size() * len(own), *own.shape[1:]))
    dist.all_gather_into_tensor(everyone, own.contiguous(), group=group)
    return everyone


def _own_sum(everyone: Tensor, group: Any) -> Tensor:
    if group is None or group.size() == 1:
        return everyone
    own = everyone.new_empty((len(everyone) // group.size(), *everyone.shape[1:]))
    dist.reduce_scatter_tensor(own, everyone, group=group)
    return own


class TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        kernel: Kernel,
        pieces: list[Piece],
        scoring: Scoring,
        group: Any,
    ) -> Tensor:
        """`sinks` is [heads]: a score with no value, which joins every softmax. `group` is the context-parallel one."""
        out = q.new_empty((*q.shape[:2], v.shape[-1]))
        optional = [] if sinks is None else [sinks]
        ctx.save_for_backward(q, k, v, out, *optional)
        k, v, extras = _from_all_ranks(k, group), _from_all_ranks(v, group), []
        for piece in pieces:
            rows, keys = piece.queries, piece.keys
            out[rows], *extra = kernel.forward(piece, scoring, q[rows], k[keys], v[keys], *optional)
            extras.append(extra)
        ctx.rest = kernel, pieces, scoring, group, extras
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, *optional = ctx.saved_tensors
        kernel, pieces, scoring, group, extras = ctx.rest
        k, v, grad = _from_all_ranks(k, group), _from_all_ranks(v, group), grad.contiguous()
        grad_q = q.new_empty(q.shape)
        # A shared key collects a gradient from every sample below it: sum those in fp32.
        totals = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (k, v, *optional)]
        for piece, extra in zip(pieces, extras, strict=True):
            rows, keys = piece.queries, piece.keys
            grad_q[rows], *parts = kernel.backward(
                piece, scoring, grad[rows], q[rows], k[keys], v[keys], *optional, out[rows], *extra
            )
            for total, part, places in zip(totals, parts, (keys, keys, slice(None)), strict=False):
                if isinstance(places, slice):
                    total[places] += part
                else:
                    total.index_add_(0, places, part.float())
        grad_k, grad_v = (_own_sum(total, group).to(q.dtype) for total in totals[:2])
        return grad_q, grad_k, grad_v, totals[2].to(q.dtype) if optional else None, None, None, None, None
