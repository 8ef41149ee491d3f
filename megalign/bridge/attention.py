"""Attention over a prefix tree.

A segment's queries attend to the keys on its path, with the causal mask aligned bottom-right. Those keys are gathered
one bounded piece at a time, and gathered again in the backward pass: saved, they would be a copy of the prompt for
every answer.

Under context parallelism a rank has some of the queries. It gathers all ranks' keys and values in each pass, and saves
only its own.

Shapes: queries and outputs are [tokens, heads, width]; keys and values are [tokens, key-value groups, width].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megalign.bridge.segments import Segment
from megalign.platform.device import CHUNK_ELEMENTS, on_device

MIN_TILE = 128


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


class Flash:
    """PyTorch's own variable-length flash attention, for 16-bit tensors on CUDA.

    These are the two operators under `torch.nn.attention.varlen.varlen_attn`, which would save the gathered keys.
    They have no cap and no sinks.
    """

    def split(self, segments: Sequence[Segment]) -> list[Sequence[Segment]]:
        room, keys = 2 * max(segments[-1].stop, *(len(segment.path) for segment in segments)), 0
        pieces: list[list[Segment]] = [[]]
        for segment in segments:
            if keys + len(segment.path) > room:
                pieces.append([])
                keys = 0
            pieces[-1].append(segment)
            keys += len(segment.path)
        return list(pieces)

    def forward(self, piece: Piece, scoring: Scoring, *inputs: Tensor) -> tuple[Tensor, ...]:
        q, k, v = inputs
        out, *rest, _ = torch.ops.aten._flash_attention_forward(
            q, k, _widen(v, q), return_debug_mask=False, **self._arguments(piece, scoring)
        )
        return out[..., : v.shape[-1]], *rest

    def backward(self, piece: Piece, scoring: Scoring, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        q, k, v, out, logsumexp, rng_state, unused = saved
        tensors = _widen(grad, q), q, k, _widen(v, q), _widen(out, q), logsumexp
        grad_q, grad_k, grad_v = torch.ops.aten._flash_attention_backward(
            *tensors, rng_state=rng_state, unused=unused, **self._arguments(piece, scoring)
        )
        return grad_q, grad_k, grad_v[..., : v.shape[-1]]

    def _arguments(self, piece: Piece, scoring: Scoring) -> dict[str, Any]:
        return {
            "cum_seq_q": piece.query_bounds,
            "cum_seq_k": piece.key_bounds,
            "max_q": piece.most_queries,
            "max_k": piece.most_keys,
            "dropout_p": 0.0,
            "is_causal": True,
            "scale": scoring.scale,
            "window_size_left": -1 if scoring.window is None else scoring.window - 1,
            "window_size_right": 0,
        }


def _widen(values: Tensor, like: Tensor) -> Tensor:
    """Flash attention takes one width for all, and latent attention's values are narrower than its keys."""
    missing = like.shape[-1] - values.shape[-1]
    return F.pad(values, (0, missing)) if missing else values


class Tiled:
    """Matrix products in fp32, on any device, over a tile of one segment's queries at a time.

    SDPA can compute the same, but would keep each tile's mask and gathered keys for its backward pass.
    """

    def split(self, segments: Sequence[Segment]) -> list[Sequence[Segment]]:
        return [[segment] for segment in segments]

    def forward(self, piece: Piece, scoring: Scoring, *inputs: Tensor) -> tuple[Tensor, ...]:
        q, k, v, *sinks = inputs
        groups, tokens = k.shape[1], len(q)
        queries, keys, values = _by_group(q, groups) * scoring.scale, _by_group(k, groups), _by_group(v, groups)
        out = queries.new_empty((*queries.shape[:2], v.shape[-1]))
        for rows, columns, weights, _ in self._tiles(queries, keys, tokens, scoring, *sinks):
            out[:, rows] = weights @ values[:, columns]
        return (_by_token(out, tokens).to(q.dtype),)

    def backward(self, piece: Piece, scoring: Scoring, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        q, k, v, *sinks, _ = saved
        groups, tokens = k.shape[1], len(q)
        grad, queries, keys, values = (_by_group(tensor, groups) for tensor in (grad, q, k, v))
        queries = queries * scoring.scale
        grad_q, grad_k, grad_v = torch.empty_like(queries), torch.zeros_like(keys), torch.zeros_like(values)
        grad_sinks = [torch.zeros_like(sink, dtype=torch.float32) for sink in sinks]
        for rows, columns, weights, squashed in self._tiles(queries, keys, tokens, scoring, *sinks):
            grad_v[:, columns] += weights.mT @ grad[:, rows]
            grad_weights = grad[:, rows] @ values[:, columns].mT
            grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            for grad_sink in grad_sinks:
                # Over a softmax's inputs the gradients sum to 0, and the sink is the one input that is not here.
                grad_sink -= grad_scores.sum(-1).view(groups, -1, q.shape[1] // groups).sum(1).flatten()
            if squashed is not None:
                grad_scores *= 1 - squashed.square()
            grad_q[:, rows] = grad_scores @ keys[:, columns]
            grad_k[:, columns] += grad_scores.mT @ queries[:, rows]
        grad_q *= scoring.scale
        return _by_token(grad_q, tokens), _by_token(grad_k, len(k)), _by_token(grad_v, len(k)), *grad_sinks

    def _tiles(
        self, queries: Tensor, keys: Tensor, tokens: int, scoring: Scoring, sinks: Tensor | None = None
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor | None]]:
        """Rows of `queries`, the keys that they can see, the attention weights, and under a cap the scores' tanh."""
        (groups, length, _), window = keys.shape, scoring.window
        repeats, shared = queries.shape[1] // tokens, length - tokens
        tile = max(MIN_TILE, CHUNK_ELEMENTS // (groups * repeats * length))
        positions = torch.arange(length, device=keys.device)
        for start in range(shared, length, tile):
            stop = min(start + tile, length)
            first = 0 if window is None else max(0, start - window + 1)
            rows = slice((start - shared) * repeats, (stop - shared) * repeats)
            scores, squashed = queries[:, rows] @ keys[:, first:stop].mT, None
            if scoring.cap:
                squashed = scores.div_(scoring.cap).tanh_()
                scores = squashed * scoring.cap
            own = positions[start:stop, None].expand(-1, repeats).reshape(-1, 1)
            scores[:, :, start - first :].masked_fill_(positions[start:stop] > own, -torch.inf)
            if window is not None and stop - window > first:
                edge = positions[first : stop - window]
                scores[:, :, : len(edge)].masked_fill_(edge <= own - window, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.float().view(groups, -1, 1).repeat(1, stop - start, 1)], -1)
            yield rows, slice(first, stop), scores.softmax(-1)[..., : stop - first], squashed


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    """[tokens, heads, width] as fp32 [groups, tokens x heads in a group, width]: one product then serves a group."""
    return tensor.unflatten(1, (groups, -1)).transpose(0, 1).flatten(1, 2).float().contiguous()


def _by_token(tensor: Tensor, tokens: int) -> Tensor:
    return tensor.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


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
