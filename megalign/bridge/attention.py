"""Attention over a prefix tree.

A segment's queries attend to the keys on its path, with the causal mask aligned bottom-right. Those keys are gathered
one bounded piece at a time, and gathered again in the backward pass: saved, they would be a copy of the prompt for
every answer.

Shapes: queries and outputs are [tokens, heads, width]; keys and values are [tokens, key-value groups, width].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from megalign.bridge.segments import Segment
from megalign.platform.device import CHUNK_ELEMENTS

MIN_TILE = 64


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
    def of(cls, segments: Sequence[Segment], device: torch.device) -> "Piece":
        queries = slice(segments[0].start, segments[-1].stop)
        keys: slice | Tensor = queries
        if any(segment.shared for segment in segments):
            keys = torch.from_numpy(np.concatenate([segment.path for segment in segments])).to(device)
        counts = [segment.stop - segment.start for segment in segments], [len(segment.path) for segment in segments]
        query_bounds, key_bounds = (
            torch.tensor([0, *accumulate(count)], dtype=torch.int32, device=device) for count in counts
        )
        return cls(queries, keys, query_bounds, key_bounds, max(counts[0]), max(counts[1]))


class Kernel(Protocol):
    def split(self, segments: Sequence[Segment]) -> list[Sequence[Segment]]:
        """The segments of each piece."""

    def forward(self, piece: Piece, window: int | None, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        """The output, then any other tensors that `backward` needs."""

    def backward(self, piece: Piece, window: int | None, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        """Gradients of q, k and v, given those three, the output and the rest of what `forward` returned."""


class Flash:
    """PyTorch's own variable-length flash attention, for 16-bit tensors on CUDA.

    These are the two operators under `torch.nn.attention.varlen.varlen_attn`, which would save the gathered keys.
    """

    def split(self, segments: Sequence[Segment]) -> list[Sequence[Segment]]:
        room, keys = 2 * segments[-1].stop, 0
        pieces: list[list[Segment]] = [[]]
        for segment in segments:
            if keys + len(segment.path) > room:
                pieces.append([])
                keys = 0
            pieces[-1].append(segment)
            keys += len(segment.path)
        return list(pieces)

    def forward(self, piece: Piece, window: int | None, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        *results, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, return_debug_mask=False, **self._arguments(piece, window)
        )
        return tuple(results)

    def backward(self, piece: Piece, window: int | None, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        *tensors, rng_state, unused = saved
        return torch.ops.aten._flash_attention_backward(
            grad, *tensors, rng_state=rng_state, unused=unused, **self._arguments(piece, window)
        )

    def _arguments(self, piece: Piece, window: int | None) -> dict[str, Any]:
        return {
            "cum_seq_q": piece.query_bounds,
            "cum_seq_k": piece.key_bounds,
            "max_q": piece.most_queries,
            "max_k": piece.most_keys,
            "dropout_p": 0.0,
            "is_causal": True,
            "window_size_left": -1 if window is None else window - 1,
            "window_size_right": 0,
        }


class Tiled:
    """Matrix products in fp32, on any device, over a tile of one segment's queries at a time.

    SDPA can compute the same, but would keep each tile's mask and gathered keys for its backward pass.
    """

    def split(self, segments: Sequence[Segment]) -> list[Sequence[Segment]]:
        return [[segment] for segment in segments]

    def forward(self, piece: Piece, window: int | None, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        groups, tokens = k.shape[1], len(q)
        queries, keys, values = _by_group(q, groups) * q.shape[-1] ** -0.5, _by_group(k, groups), _by_group(v, groups)
        out = torch.empty_like(queries)
        for rows, columns, weights in self._tiles(queries, keys, tokens, window):
            out[:, rows] = weights @ values[:, columns]
        return (_by_token(out, tokens).to(q.dtype),)

    def backward(self, piece: Piece, window: int | None, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        q, k, v, _ = saved
        groups, tokens, scale = k.shape[1], len(q), q.shape[-1] ** -0.5
        grad, queries, keys, values = (_by_group(tensor, groups) for tensor in (grad, q, k, v))
        queries = queries * scale
        grad_q, grad_k, grad_v = torch.empty_like(queries), torch.zeros_like(keys), torch.zeros_like(values)
        for rows, columns, weights in self._tiles(queries, keys, tokens, window):
            grad_v[:, columns] += weights.mT @ grad[:, rows]
            grad_weights = grad[:, rows] @ values[:, columns].mT
            grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_q[:, rows] = grad_scores @ keys[:, columns]
            grad_k[:, columns] += grad_scores.mT @ queries[:, rows]
        return _by_token(grad_q.mul_(scale), tokens), _by_token(grad_k, len(k)), _by_token(grad_v, len(k))

    def _tiles(
        self, queries: Tensor, keys: Tensor, tokens: int, window: int | None
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Rows of `queries`, the keys that they can see, and the attention weights between the two."""
        groups, length, _ = keys.shape
        repeats, shared = queries.shape[1] // tokens, length - tokens
        tile = max(MIN_TILE, CHUNK_ELEMENTS // (groups * repeats * length))
        positions = torch.arange(length, device=keys.device)
        for start in range(shared, length, tile):
            stop = min(start + tile, length)
            first = 0 if window is None else max(0, start - window + 1)
            rows = slice((start - shared) * repeats, (stop - shared) * repeats)
            scores = queries[:, rows] @ keys[:, first:stop].mT
            own = positions[start:stop, None].expand(-1, repeats).reshape(-1, 1)
            scores[:, :, start - first :].masked_fill_(positions[start:stop] > own, -torch.inf)
            if window is not None and stop - window > first:
                edge = positions[first : stop - window]
                scores[:, :, : len(edge)].masked_fill_(edge <= own - window, -torch.inf)
            yield rows, slice(first, stop), scores.softmax(-1)


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    """[tokens, heads, width] as fp32 [groups, tokens x heads in a group, width]: one product then serves a group."""
    return tensor.unflatten(1, (groups, -1)).transpose(0, 1).flatten(1, 2).float().contiguous()


def _by_token(tensor: Tensor, tokens: int) -> Tensor:
    return tensor.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


class TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel, pieces: list[Piece], window: int | None
    ) -> Tensor:
        out = q.new_empty(q.shape)
        extras = []
        for piece in pieces:
            out[piece.queries], *extra = kernel.forward(piece, window, q[piece.queries], k[piece.keys], v[piece.keys])
            extras.append(extra)
        ctx.save_for_backward(q, k, v, out)
        ctx.rest = kernel, pieces, window, extras
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out = ctx.saved_tensors
        kernel, pieces, window, extras = ctx.rest
        grad = grad.contiguous()
        grad_q = q.new_empty(q.shape)
        # A shared key collects a gradient from every sample below it: sum those in fp32.
        grad_k, grad_v = (tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (k, v))
        for piece, extra in zip(pieces, extras, strict=True):
            rows, keys = piece.queries, piece.keys
            grad_q[rows], *parts = kernel.backward(
                piece, window, grad[rows], q[rows], k[keys], v[keys], out[rows], *extra
            )
            for total, part in zip((grad_k, grad_v), parts, strict=True):
                if isinstance(keys, slice):
                    total[keys] += part
                else:
                    total.index_add_(0, keys, part.float())
        return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype), None, None, None
