"""The kernels that compute one segment's attention. `Kernel` in `segmented.py` gives their interface and shapes.

SDPA could compute the same, but would save each segment's mask and gathered keys for its backward pass.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from megalign.modeling.attention.segmented import ScoreParams
from megalign.platform.device import CHUNK_ELEMENTS

MIN_TILE, CPU_TILE = 128, 192


def pad_head_dim(values: Tensor, like: Tensor) -> Tensor:
    """Pad [..., value_dim] with zeros to the last dimension of `like`.

    Flash attention needs one head size for all its inputs, but latent attention's values are narrower than its keys.
    """
    missing = like.shape[-1] - values.shape[-1]
    return F.pad(values, (0, missing)) if missing else values


class CpuFlashKernel:
    """PyTorch's flash attention for the CPU, in fp32. It supports neither soft-capping nor sinks.

    Its built-in causal mask is aligned top-left, so each tile of a segment's queries is given an explicit mask.
    """

    def forward(self, scoring: ScoreParams, *inputs: Tensor) -> tuple[Tensor, ...]:
        q, k, v = self._heads_first(*inputs)
        parts = [
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, rows], k[:, :, columns], v[:, :, columns], attn_mask=mask, scale=scoring.scale
            )
            for rows, columns, mask in self._tiles(q.shape[2], k.shape[2], scoring)
        ]
        out, logsumexp = (torch.cat(each, 2) for each in zip(*parts, strict=True))
        return out[0, ..., : inputs[2].shape[-1]].transpose(0, 1), logsumexp

    def backward(self, scoring: ScoreParams, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        *inputs, logsumexp = saved
        groups, width = inputs[2].shape[1:]
        q, k, v, out, grad = self._heads_first(*inputs, grad)
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for rows, columns, mask in self._tiles(q.shape[2], k.shape[2], scoring):
            tile_inputs = grad[:, :, rows], q[:, :, rows], k[:, :, columns], v[:, :, columns], out[:, :, rows]
            grad_q[:, :, rows], tile_grad_k, tile_grad_v = (
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    *tile_inputs, logsumexp[:, :, rows], 0.0, False, attn_mask=mask, scale=scoring.scale
                )
            )
            grad_k[:, :, columns] += tile_grad_k
            grad_v[:, :, columns] += tile_grad_v
        grad_q, grad_k, grad_v = (each[0].transpose(0, 1) for each in (grad_q, grad_k, grad_v[..., :width]))
        return grad_q, *(each.unflatten(1, (groups, -1)).sum(2) for each in (grad_k, grad_v))

    def _heads_first(self, q: Tensor, *others: Tensor) -> list[Tensor]:
        """Convert each [tokens, heads, head_dim] tensor to fp32 [1, query heads, tokens, head_dim].

        Keys and values are repeated for every query head, because the operator divides its threads' work by their
        heads.
        """
        heads = q.shape[1]
        repeated = (x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1) for x in (q, *others))
        return [pad_head_dim(x, q).float().contiguous().transpose(0, 1)[None] for x in repeated]

    def _tiles(self, queries: int, keys: int, scoring: ScoreParams) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield each tile's queries, the keys that any of them sees, and an additive mask of [queries, keys]."""
        window, shared = scoring.window, keys - queries - (scoring.ahead or 0)
        for start in range(shared, shared + queries, CPU_TILE):
            stop = min(start + CPU_TILE, shared + queries)
            first = 0 if window is None else max(0, start - window + 1)
            if scoring.ahead is None:
                mask = torch.full((stop - start, stop - first), -torch.inf, dtype=torch.float32).triu_(
                    start - first + 1
                )
            else:
                mask = torch.zeros(stop - start, keys - first, dtype=torch.float32)
            if window is not None:
                mask += torch.full_like(mask, -torch.inf).tril_(start - first - window)
            yield slice(start - shared, stop - shared), slice(first, first + mask.shape[1]), mask


class TiledKernel:
    """Attention as fp32 matrix multiplications, on any device, over one tile of a segment's queries at a time."""

    def forward(self, scoring: ScoreParams, *inputs: Tensor) -> tuple[Tensor, ...]:
        q, k, v, *sinks = inputs
        groups, tokens = k.shape[1], len(q)
        queries, keys, values = _by_group(q, groups) * scoring.scale, _by_group(k, groups), _by_group(v, groups)
        out = queries.new_empty((*queries.shape[:2], v.shape[-1]))
        for rows, columns, weights, _ in self._tiles(queries, keys, tokens, scoring, *sinks):
            out[:, rows] = weights @ values[:, columns]
        return (_by_token(out, tokens).to(q.dtype),)

    def backward(self, scoring: ScoreParams, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        q, k, v, *sinks, _ = saved
        groups, tokens = k.shape[1], len(q)
        grad, queries, keys, values = (_by_group(tensor, groups) for tensor in (grad, q, k, v))
        queries = queries * scoring.scale
        grad_q, grad_k, grad_v = torch.empty_like(queries), torch.zeros_like(keys), torch.zeros_like(values)
        grad_sinks = [torch.zeros_like(sink, dtype=torch.float32) for sink in sinks]
        for rows, columns, weights, tanh_scores in self._tiles(queries, keys, tokens, scoring, *sinks):
            grad_v[:, columns] += weights.mT @ grad[:, rows]
            grad_weights = grad[:, rows] @ values[:, columns].mT
            grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            for grad_sink in grad_sinks:
                # The gradients of a softmax's inputs sum to 0, so the sink's is minus the sum of the others.
                grad_sink -= grad_scores.sum(-1).view(groups, -1, q.shape[1] // groups).sum(1).flatten()
            if tanh_scores is not None:
                grad_scores *= 1 - tanh_scores.square()
            grad_q[:, rows] = grad_scores @ keys[:, columns]
            grad_k[:, columns] += grad_scores.mT @ queries[:, rows]
        grad_q *= scoring.scale
        return _by_token(grad_q, tokens), _by_token(grad_k, len(k)), _by_token(grad_v, len(k)), *grad_sinks

    def _tiles(
        self, queries: Tensor, keys: Tensor, tokens: int, scoring: ScoreParams, sinks: Tensor | None = None
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor | None]]:
        """Yield each tile's rows of `queries`, its visible keys, its attention weights and `tanh(scores / cap)`.

        `queries` and `keys` have the layout of `_by_group`, and `sinks` is [heads]. The weights and the tanh are
        [groups, rows, visible keys]. The tanh is None without a soft cap.
        """
        groups, length, _ = keys.shape
        window = scoring.window
        repeats = queries.shape[1] // tokens
        shared = length - tokens - (scoring.ahead or 0)
        tile = max(MIN_TILE, CHUNK_ELEMENTS // (groups * repeats * length))
        positions = torch.arange(length, device=keys.device)
        for start in range(shared, shared + tokens, tile):
            stop = min(start + tile, shared + tokens)
            last = stop if scoring.ahead is None else length
            first = 0 if window is None else max(0, start - window + 1)
            rows = slice((start - shared) * repeats, (stop - shared) * repeats)
            scores = queries[:, rows] @ keys[:, first:last].mT
            tanh_scores = None
            if scoring.cap:
                tanh_scores = scores.div_(scoring.cap).tanh_()
                scores = tanh_scores * scoring.cap
            query_positions = positions[start:stop, None].expand(-1, repeats).reshape(-1, 1)
            if scoring.ahead is None:
                scores[:, :, start - first :].masked_fill_(positions[start:stop] > query_positions, -torch.inf)
            if window is not None and stop - window > first:
                oldest_keys = positions[first : stop - window]
                scores[:, :, : len(oldest_keys)].masked_fill_(oldest_keys <= query_positions - window, -torch.inf)
            if scoring.selected is not None:
                hidden = torch.ones(stop - start, length, dtype=torch.bool, device=keys.device)
                # A query with fewer than top-k keys also lists later ones, which the causal mask hides.
                hidden.scatter_(1, scoring.selected[start - shared : stop - shared].long(), False)
                scores.masked_fill_(hidden[:, first:stop].repeat_interleave(repeats, 0), -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.float().view(groups, -1, 1).repeat(1, stop - start, 1)], -1)
            yield rows, slice(first, last), scores.softmax(-1)[..., : last - first], tanh_scores


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    """Convert [tokens, heads, head_dim] to fp32 [groups, tokens * heads per group, head_dim].

    Each group of heads then needs only one matrix multiplication.
    """
    return tensor.unflatten(1, (groups, -1)).transpose(0, 1).flatten(1, 2).float().contiguous()


def _by_token(tensor: Tensor, tokens: int) -> Tensor:
    """Undo the reshaping of `_by_group`, and return [tokens, heads, head_dim]."""
    return tensor.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)
