"""Which keys each query of a packed microbatch sees."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Segment:
    """The tokens that one sample adds to a microbatch, after the prefix that it shares with an earlier one."""

    start: int
    stop: int
    path: NDArray[np.int64]
    """The index in the microbatch of each token of the sample: [sample length]. It ends with `range(start, stop)`."""
    ahead: int | None = None
    """If the tokens lie in an image with bidirectional attention, how many more of its tokens follow them in `path`."""

    @property
    def shared(self) -> int:
        """The length of the prefix that the sample shares with an earlier one."""
        return len(self.path) - (self.stop - self.start) - (self.ahead or 0)


def within_chunks(segments: Sequence[Segment], chunk: int) -> list[Segment]:
    """Split the segments at every multiple of `chunk` positions, and cut each part's path to its own chunk."""
    parts = []
    for segment in segments:
        offset = segment.start - segment.shared
        for first in range(segment.shared // chunk * chunk, len(segment.path), chunk):
            path = segment.path[first : first + chunk]
            parts.append(Segment(offset + max(first, segment.shared), offset + first + len(path), path))
    return parts


def split_at_bidirectional(segments: Sequence[Segment], runs: Sequence[range]) -> list[Segment]:
    """Make each run of tokens that all see each other a segment of its own. No run may cross a segment's end."""
    parts, starts = [], {run.start for run in runs}
    edges = sorted({*starts, *(run.stop for run in runs)})
    for segment in segments:
        inner = edges[bisect_right(edges, segment.start) : bisect_left(edges, segment.stop)]
        for start, stop in pairwise([segment.start, *inner, segment.stop]):
            path = segment.path[: segment.shared + stop - segment.start]
            parts.append(Segment(start, stop, path, ahead=0 if start in starts else None))
    return parts
