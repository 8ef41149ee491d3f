"""One microbatch as a prefix tree: each distinct prefix of its samples is stored once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from megalign.data.images.image import ImageSpan
from megalign.data.sample import NOT_RECORDED, Sample, flatten_branches, shared_length
from megalign.modeling.segments import Segment


@dataclass(frozen=True)
class PrefixTree:
    tokens: NDArray[np.int64]
    """The token ids of the samples' segments, followed by padding, [length]."""
    segments: list[Segment]
    paths: list[NDArray[np.int64]]
    """The indices in `tokens` of the tokens of each sample's last branch, [branch's length] each."""
    uses: NDArray[np.int64]
    """The number of branches that contain each token, [length]. It is 0 for padding."""
    sources: NDArray[np.int64]
    """The index in `tokens` whose hidden state makes each distinct prediction, [predictions]."""
    targets: NDArray[np.int64]
    """The token id that each prediction is scored on, [predictions]."""
    unpack: NDArray[np.int64]
    """The index of each scored token's prediction, [samples, scored tokens]. Padding points one past the last."""
    experts: NDArray[np.int16] | None
    """The experts to replay for each token, [length, expert layers, experts per token], if any sample has them."""
    images: list[ImageSpan]
    """The images with their places in `tokens`. Each lies within one segment."""


def walk(branches: Sequence[Sample], share: bool) -> Iterator[tuple[int, int]]:
    """Yield each branch's index in depth-first order, and the number of tokens that it shares with the previous one.

    In sorted order, no earlier branch shares more with a branch than its neighbour does.
    """
    previous = None
    for index in sorted(range(len(branches)), key=lambda index: _sort_key(branches[index])):
        yield index, shared_length(previous, branches[index]) if share and previous else 0
        previous = branches[index]


def _sort_key(branch: Sample) -> tuple[bool, bytes]:
    """Order branches token by token. With other experts or another image, a token counts as another token."""
    return branch.experts is not None, branch.prefix_key(with_experts=True)


def computed_spans(samples: Sequence[Sample], share: bool) -> list[tuple[int, int]]:
    """Return, for each branch of the samples, the first position that their tree computes for it, and its length."""
    branches = list(flatten_branches(samples))
    return [(shared, len(branches[index].tokens)) for index, shared in walk(branches, share)]


def build_tree(samples: Sequence[Sample], share: bool, multiple: int, pad_token: int = 0) -> PrefixTree:
    """Build the tree of a microbatch. Without `share`, the samples' branches are only concatenated.

    Unscored padding rounds the length up to a multiple of `multiple`. A tree without samples holds only padding.
    """
    branches = list(flatten_branches(samples))
    path = empty = np.zeros(0, np.int64)
    parts, segments, length = [empty], [], 0
    predictions, paths = [empty] * len(branches), [empty] * len(branches)
    images: list[ImageSpan] = []
    for index, shared in walk(branches, share):
        branch = branches[index]
        start = length
        length += len(branch.tokens) - shared
        path = np.concatenate([path[:shared], np.arange(start, length)])
        paths[index] = path
        if length > start:
            parts.append(branch.tokens[shared:].astype(np.int64))
            segments.append(Segment(start, length, path))
        images += [span.moved(start - shared) for span in branch.images if span.start >= shared]
        scored = np.flatnonzero(branch.mask)
        # One integer holds both the source index and the target, so that `np.unique` finds the distinct predictions.
        predictions[index] = path[scored - 1] << 32 | branch.tokens[scored]
    padding = -length % multiple if length else multiple
    if padding:
        parts.append(np.full(padding, pad_token, np.int64))
        segments.append(Segment(length, length + padding, np.arange(length, length + padding)))

    distinct, found = np.unique(np.concatenate([empty, *predictions]), return_inverse=True)
    counts = np.array([sample.scored for sample in samples], np.int64)
    unpack = np.full((len(samples), counts.max(initial=0)), len(distinct))
    unpack[np.arange(unpack.shape[1]) < counts[:, None]] = found
    uses = np.bincount(np.concatenate([empty, *paths]), minlength=length + padding)
    last_paths = [paths[end - 1] for end in accumulate(len(sample.forks) + 1 for sample in samples)]
    sources, targets = distinct >> 32, distinct & 0xFFFFFFFF
    experts = _tree_experts(branches, paths, length + padding)
    return PrefixTree(np.concatenate(parts), segments, last_paths, uses, sources, targets, unpack, experts, images)


def _tree_experts(branches: list[Sample], paths: list[NDArray[np.int64]], length: int) -> NDArray[np.int16] | None:
    """Put each branch's experts where the tree stores its tokens."""
    experts = None
    for branch, path in zip(branches, paths, strict=True):
        if branch.experts is not None:
            if experts is None:
                experts = np.full((length, *branch.experts.shape[1:]), NOT_RECORDED, np.int16)
            experts[path] = branch.experts
    return experts
