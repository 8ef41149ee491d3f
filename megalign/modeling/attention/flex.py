"""Attention over a prefix tree in one FlexAttention call.

Tokens lie in depth-first order, so the queries that see a key are consecutive: from the key itself to the end of its
subtree. That also holds among the queries of one context-parallel rank.

Queries and outputs are [tokens, heads, head_dim]. Keys and values are [tokens, key-value heads, head_dim].
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from megalign.modeling.attention.segmented import ScoreParams
from megalign.modeling.context_parallel import token_positions
from megalign.modeling.segments import Segment
from megalign.platform.device import on_device
from megalign.platform.fusion import fused, mark_dynamic

BLOCK = 128
"""The kernel's block size, in both queries and keys. A rank's token count must be a multiple of it."""
KERNEL_OPTIONS: Any = {"BACKEND": "TRITON", "IS_DIVISIBLE": True}
"""Options that select the training kernel rather than the decoding one, and skip checks for a partial last block."""


class TreeMask(NamedTuple):
    """The attention mask of a prefix tree.

    Query `q` sees key `k` if `first[k] <= q < end[k]` and the key is inside the query's sliding window.
    `query_positions` is [queries], and the other three tensors are [keys].
    """

    first: Tensor
    end: Tensor
    query_positions: Tensor
    key_positions: Tensor
    blocks: dict[str, Tensor]
    """The tables of a `BlockMask`, which list the partly visible blocks and the fully visible ones."""


def _upload(values: NDArray[Any]) -> Tensor:
    return mark_dynamic(on_device(np.ascontiguousarray(values, np.int32)), *range(values.ndim))


def _block_tables(partial_blocks: NDArray[np.bool_], full_blocks: NDArray[np.bool_]) -> dict[str, Tensor]:
    """Build a `BlockMask`'s tables from two [query blocks, key blocks] masks. The backward pass uses the `q` ones."""
    tables = {}
    for name, kept in {
        "kv": partial_blocks,
        "full_kv": full_blocks,
        "q": partial_blocks.T,
        "full_q": full_blocks.T,
    }.items():
        tables[f"{name}_num_blocks"] = _upload(kept.sum(1))
        tables[f"{name}_indices"] = _upload(np.argsort(~kept, axis=1, kind="stable"))
    return tables


def tree_masks(
    segments: Sequence[Segment],
    tokens_by_rank: NDArray[np.int64],
    rank: int,
    windows: Iterable[int | None],
    chunked: bool = False,
    bidirectional: Sequence[range] = (),
) -> dict[int | None, TreeMask]:
    """Build a mask for each sliding window. With `chunked`, a window is the length of fixed chunks instead.

    `tokens_by_rank` is [context-parallel ranks, tokens per rank], and holds indices into the microbatch. The queries
    are those of `rank`, and the keys are those of all ranks, concatenated in rank order. A key in one of the
    `bidirectional` runs of tokens is seen from the run's start.
    """
    queries, keys, positions = tokens_by_rank[rank], tokens_by_rank.ravel(), token_positions(segments)
    subtree_end = np.zeros(len(keys), np.int64)
    for segment in segments:
        subtree_end[segment.path] = segment.stop
    first_query = np.arange(len(keys))
    for run in bidirectional:
        first_query[run.start : run.stop] = run.start
    first, end = np.searchsorted(queries, first_query[keys]), np.searchsorted(queries, subtree_end[keys])
    by_token = first, end, positions[queries], positions[keys]
    uploaded = [_upload(values) for values in by_token]

    firsts, ends, query_positions, key_positions = (values.reshape(-1, BLOCK) for values in by_token)
    starts = np.arange(0, len(queries), BLOCK)[:, None]
    any_visible = (firsts.min(1) < starts + BLOCK) & (starts < ends.max(1))
    all_visible = (firsts.max(1) <= starts) & (starts + BLOCK <= ends.min(1))
    nearest = query_positions.min(1)[:, None] - key_positions.max(1)
    farthest = query_positions.max(1)[:, None] - key_positions.min(1)
    masks = {}
    for window in windows:
        full_blocks = all_visible & (farthest < (window or np.inf))
        if chunked and window:
            full_blocks &= query_positions.max(1)[:, None] // window == key_positions.min(1) // window
        partial_blocks = any_visible & (nearest < (window or np.inf)) & ~full_blocks
        masks[window] = TreeMask._make([*uploaded, _block_tables(partial_blocks, full_blocks)])
    return masks


@fused
def tree_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: TreeMask, scoring: ScoreParams
) -> Tensor:
    """Attend under `mask`. `sinks` is [heads]: an extra score in every softmax, which has no value vector."""
    first, end, query_positions, key_positions, blocks = mask
    window, cap, chunked = scoring.window, scoring.cap, scoring.chunked

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_subtree = (first[key] <= query) & (query < end[key])
        if chunked and window is not None:
            return in_subtree & (query_positions[query] // window == key_positions[key] // window)
        return in_subtree if window is None else in_subtree & (query_positions[query] - key_positions[key] < window)

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if cap is None else cap * torch.tanh(score / cap)

    out: Tensor
    extra: Any
    out, extra = flex_attention(
        q.transpose(0, 1)[None],
        k.transpose(0, 1)[None],
        v.transpose(0, 1)[None],
        score_mod=capped,
        block_mask=BlockMask(
            seq_lengths=(q.shape[0], k.shape[0]),
            BLOCK_SIZE=(BLOCK, BLOCK),
            mask_mod=is_visible,
            **{name: table[None, None] for name, table in blocks.items()},
        ),
        scale=scoring.scale,
        enable_gqa=True,
        kernel_options=KERNEL_OPTIONS,
        return_aux=AuxRequest(lse=sinks is not None),
    )
    if sinks is not None:
        out = (out * torch.sigmoid(extra.lse - sinks[:, None])[..., None]).to(q.dtype)
    return out.squeeze(0).transpose(0, 1)
