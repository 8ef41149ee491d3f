"""Context parallelism: which of a microbatch's tokens each rank computes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from megalign.modeling.segments import Segment

BLOCKS_PER_RANK = 8
"""The number of blocks of tokens that each rank gets. Two balance one long sample, but an uneven tree needs more."""


def token_positions(segments: Sequence[Segment]) -> NDArray[np.int64]:
    """Return each token's position within its own sample: [tokens]."""
    return np.concatenate([np.arange(segment.shared, len(segment.path)) for segment in segments])


def partition_tokens(segments: Sequence[Segment], ranks: int) -> NDArray[np.int64]:
    """Split a microbatch's tokens among the ranks, so that each has nearly the same attention work.

    The result is [ranks, tokens per rank], and each row holds ascending indices into the microbatch.
    """
    positions = token_positions(segments)
    if ranks == 1:
        return np.arange(len(positions))[None]
    # A token's attention cost grows with its position. Sort the blocks by cost, and assign them to the ranks in zigzag
    # order.
    blocks = np.argsort(positions.reshape(ranks * BLOCKS_PER_RANK, -1).sum(1), kind="stable").reshape(
        BLOCKS_PER_RANK, ranks
    )
    blocks[1::2] = blocks[1::2, ::-1]
    indices = np.arange(len(positions)).reshape(ranks * BLOCKS_PER_RANK, -1)
    return indices[np.sort(blocks.T)].reshape(ranks, -1)


def local_segments(segments: Sequence[Segment], tokens_by_rank: NDArray[np.int64], rank: int) -> Sequence[Segment]:
    """Return the segments of the queries that `rank` computes, one for each run of consecutive tokens.

    `tokens_by_rank` is [ranks, tokens per rank]. In the result, `start` and `stop` index the rank's own tokens, while
    `path` indexes the keys of all ranks, concatenated in rank order.
    """
    if len(tokens_by_rank) == 1:
        return segments
    local_tokens = tokens_by_rank[rank]
    gathered_index = np.argsort(tokens_by_rank.ravel())
    breaks = np.flatnonzero(np.diff(local_tokens) > 1) + 1
    runs = []
    for segment in segments:
        start, stop = map(int, np.searchsorted(local_tokens, [segment.start, segment.stop]))
        if stop <= start:
            continue
        inner_breaks = breaks[(start < breaks) & (breaks < stop)].tolist()
        for end in [*inner_breaks, stop]:
            depth = segment.shared + local_tokens[end - 1] - segment.start + 1
            ahead = None if segment.ahead is None else int(len(segment.path) - depth)
            runs.append(Segment(start, end, gathered_index[segment.path[: depth + (ahead or 0)]], ahead))
            start = end
    return runs
