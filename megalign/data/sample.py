"""Samples and groups, the units of data that the engine computes on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megalign.data.images.image import ImageSpan
from megalign.errors import UserError

NOT_RECORDED = -1
"""The value in `Sample.experts` of a token whose experts are left to the router."""


@dataclass(frozen=True, eq=False, init=False)
class Sample:
    """A token sequence, its loss mask, and named values that a loss reads from its `Batch`.

    A sample may instead consist of several sequences, its *branches*. That happens when a chat template or an agent
    rewrites the history between two answers, so that each answer has a context of its own. A loss still sees one
    sample, with the scored tokens of all the branches in order. Use `from_branches` to make such a sample.
    """

    tokens: NDArray[np.int32]
    """The token ids, `[length]`. Each later branch adds only the tokens that follow its fork."""
    mask: NDArray[np.bool_]
    """The loss mask, `[length]`, which is true at each scored token and never at the first."""
    values: Mapping[str, NDArray[np.float32]]
    """Named values, each of which is a scalar or has one number per scored token, `[scored]`."""
    forks: tuple[tuple[int, int], ...]
    """A pair `(start, shared)` for each branch after the first.

    That branch consists of the first `shared` tokens of the branch before it, which are not scored again, followed by
    `tokens` from `start` up to the next branch's `start`.
    """
    experts: NDArray[np.int16] | None
    """For router replay, the experts that each of `tokens` is routed to, `[length, expert layers, experts per token]`.

    The router chooses for a token that has -1 throughout. The constructor adds such a row if the last token has none,
    since a sampler never runs the model on its last token.
    """
    images: tuple[ImageSpan, ...]
    """Each image with its place in `tokens`, in order. No fork falls inside one."""
    scored: int
    """The number of scored tokens."""

    def __init__(
        self,
        tokens: ArrayLike,
        mask: ArrayLike,
        values: Mapping[str, Any] | None = None,
        forks: Iterable[Sequence[int]] = (),
        experts: ArrayLike | None = None,
        images: Iterable[ImageSpan] = (),
    ) -> None:
        tokens, mask = np.asarray(tokens, np.int32), np.asarray(mask, np.bool_)
        if tokens.ndim != 1 or tokens.shape != mask.shape or not len(tokens):
            raise UserError(f"a sample needs tokens and a mask of one length, not {tokens.shape} and {mask.shape}")
        scored = int(np.count_nonzero(mask))
        arrays = _checked_values(values or {}, scored)
        forks = tuple((int(start), int(shared)) for start, shared in forks)
        experts = None if experts is None else _checked_experts(np.asarray(experts), len(tokens))
        vars(self).update(tokens=tokens, mask=mask, values=arrays, forks=forks, experts=experts, scored=scored)
        vars(self)["images"] = tuple(images)
        previous_length = 0
        for shared, start, stop in self._spans():
            if not (0 <= shared <= previous_length and start < stop <= len(tokens)):
                raise UserError(f"the forks {forks} do not divide a sample of {len(tokens)} tokens into branches")
            if not shared and mask[start]:
                raise UserError("a sample's first token cannot be scored: nothing comes before it")
            previous_length = shared + stop - start
        if self.images:
            self._check_images()

    @staticmethod
    def from_branches(branches: Iterable["Sample"], values: Mapping[str, Any] | None = None) -> "Sample":
        """Join whole sequences, such as the prompt and the answer of each model call, into one sample.

        What a branch has in common with the one before is stored once. A branch that only continues the one before is
        merged with it. A per-token entry of `values` covers the scored tokens of all the branches, in order.
        Tokens that two branches route to different experts, or that stand for different images, are not common to them.
        """
        tokens, masks, forks = [], [], []
        experts: list[NDArray[np.int16]] = []
        images: list[ImageSpan] = []
        previous, length = None, 0
        for branch in flatten_branches(branches):
            # A branch keeps its own copy of each token that it scores, and of at least one token.
            first_own = int(branch.mask.argmax()) if branch.scored else len(branch.tokens) - 1
            shared = 0
            if previous:
                if _routing_shape(previous) != _routing_shape(branch):
                    raise UserError("a sample's branches must all have experts for the same layers, or all have none")
                shared = min(
                    shared_length(previous, branch, ignore_last_experts=True), branch.outside_images(first_own)
                )
                if shared < len(previous.tokens):
                    forks.append((length, shared))
                elif branch.experts is not None:
                    # The last token of the branch before predicts nothing there, so it takes this branch's experts.
                    experts[-1][-1] = branch.experts[shared - 1]
            if branch.experts is not None:
                experts.append(branch.experts[shared:].copy())
            images += [span.moved(length - shared) for span in branch.images if span.start >= shared]
            tokens.append(branch.tokens[shared:].copy())
            masks.append(branch.mask[shared:].copy())
            previous, length = branch, length + len(tokens[-1])
        if not tokens:
            raise UserError("a sample needs at least one branch")
        joined = Sample(np.concatenate(tokens), np.concatenate(masks), values, forks, images=images)
        return joined._replaced(experts=np.concatenate(experts)) if experts else joined

    def branches(self) -> Iterator["Sample"]:
        """Yield each branch as a whole sequence, without values. A sample that has no forks yields itself."""
        if not self.forks:
            yield self
            return
        path, images = np.zeros(0, np.int64), list[ImageSpan]()
        for shared, start, stop in self._spans():
            path = np.concatenate([path[:shared], np.arange(start, stop)])
            images = [span for span in images if span.start < shared]
            images += [span.moved(shared - start) for span in self.images if start <= span.start < stop]
            branch = Sample(self.tokens[path], self.mask[path] & (path >= start), images=images)
            yield branch if self.experts is None else branch._replaced(experts=self.experts[path])

    @property
    def branch_lengths(self) -> list[int]:
        """The number of tokens in each branch, including those that it shares."""
        return [shared + stop - start for shared, start, stop in self._spans()] if self.forks else [len(self.tokens)]

    def truncated(self, limit: int) -> "Sample":
        """Return the sample with each branch cut to `limit` tokens, and without the branches that then score nothing.

        The first branch always stays. An image that does not fit is cut off whole. The values must be scalars.
        """

        def shortened(branch: Sample) -> Sample:
            end = branch.outside_images(limit)
            experts = None if branch.experts is None else branch.experts[:end]
            images = [span for span in branch.images if span.start < end]
            return Sample(branch.tokens[:end], branch.mask[:end], experts=experts, images=images)

        cut = map(shortened, self.branches())
        return Sample.from_branches((each for number, each in enumerate(cut) if each.scored or not number), self.values)

    def outside_images(self, index: int) -> int:
        """Return `index`, or the start of the image that a cut before that token would go through."""
        return next((span.start for span in self.images if span.start < index < span.stop), index)

    def prefix_key(self, with_experts: bool = False) -> bytes:
        """Return the tokens and the images as bytes, which sort samples with a common prefix next to each other."""
        rows = self.tokens
        if with_experts and self.experts is not None:
            rows = np.column_stack([rows, self.experts.reshape(len(rows), -1)])
        parts, done = [], 0
        for span in self.images:
            # No token has the id -1, so these four bytes tell an image from a token.
            parts += [rows[done : span.start].tobytes(), b"\xff" * 4, span.image.key]
            done = span.start
        return b"".join([*parts, rows[done:].tobytes()])

    def digest(self) -> bytes:
        """Return a 16-byte hash of the tokens, the images, the mask and the forks."""
        forks = np.array(self.forks, np.int64).tobytes()
        return blake2b(self.prefix_key() + self.mask.tobytes() + forks, digest_size=16).digest()

    def with_values(self, **values: Any) -> "Sample":
        """Return a copy with `values` added, each a scalar or `[scored]`."""
        return self._replaced(values={**self.values, **_checked_values(values, self.scored)})

    def without_experts(self) -> "Sample":
        """Return the sample for a model that is to choose its own experts."""
        return self if self.experts is None else self._replaced(experts=None)

    def _replaced(self, **fields: Any) -> "Sample":
        """Return a copy with other values in some fields, without the cost of checking the rest again."""
        copy = object.__new__(Sample)
        vars(copy).update(vars(self), **fields)
        return copy

    def _check_images(self) -> None:
        edges = [0, *(edge for span in self.images for edge in (span.start, span.stop)), len(self.tokens)]
        if any(first > second for first, second in pairwise(edges)) or any(s.start == s.stop for s in self.images):
            raise UserError(f"the images' spans must lie in order within the sample's {len(self.tokens)} tokens")
        if self.forks and (
            any(self.outside_images(start) != start for start, _ in self.forks)
            or any(
                branch.outside_images(shared) != shared
                for (_, shared), branch in zip(self.forks, self.branches(), strict=False)
            )
        ):
            raise UserError("a sample cannot fork inside an image")

    def _spans(self) -> list[tuple[int, int, int]]:
        """Return, for each branch, the number of tokens that it shares, and where its own start and stop."""
        if not self.forks:
            return [(0, 0, len(self.tokens))]
        stops = [*(start for start, _ in self.forks), len(self.tokens)]
        return [(shared, start, stop) for (start, shared), stop in zip([(0, 0), *self.forks], stops, strict=True)]


Group = Sequence[Sample]
"""The samples that one term of a loss needs together. They always share a microbatch."""


def flatten_groups(groups: Sequence[Group]) -> list[Sample]:
    """Return the samples of all the groups as one list, in order."""
    return [sample for group in groups for sample in group]


def has_images(groups: Iterable[Group]) -> bool:
    return any(sample.images for group in groups for sample in group)


def flatten_branches(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Yield every branch of the samples as a whole sequence, in order."""
    return (branch for sample in samples for branch in sample.branches())


def common_prefix(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """Return the number of leading tokens that two sequences have in common."""
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index if differs[index] else length


def shared_length(first: Sample, second: Sample, ignore_last_experts: bool = False) -> int:
    """Return the number of leading tokens for which two whole sequences have the same ids, images and experts.

    An image is shared whole or not at all. With `ignore_last_experts`, the last token of `first` needs only the same
    id.
    """
    length = _same_routing_length(first, second, ignore_last_experts)
    if not (first.images or second.images):
        return length
    for one, other in zip_longest(first.images, second.images):
        if one != other:
            return min(first.outside_images(length), *(span.start for span in (one, other) if span))
    return first.outside_images(length)


def _same_routing_length(first: Sample, second: Sample, ignore_last_experts: bool) -> int:
    length = common_prefix(first.tokens, second.tokens)
    if first.experts is None or second.experts is None:
        return length if first.experts is second.experts else 0
    compared = min(length, len(first.tokens) - 1) if ignore_last_experts else length
    differs = (first.experts[:compared] != second.experts[:compared]).any((1, 2))
    return int(differs.argmax()) if differs.any() else length


def _checked_values(values: Mapping[str, Any], scored: int) -> dict[str, NDArray[np.float32]]:
    arrays = {name: np.asarray(value, np.float32) for name, value in values.items()}
    for name, array in arrays.items():
        if array.shape not in ((), (scored,)):
            raise UserError(f"{name} has shape {array.shape}: give one number, or {scored} (one per scored token)")
    return arrays


def _routing_shape(sample: Sample) -> tuple[int, ...] | None:
    return None if sample.experts is None else sample.experts.shape[1:]


def _checked_experts(experts: NDArray[Any], length: int) -> NDArray[np.int16]:
    """Return a row for each of `length` tokens, with a token's experts sorted, so that equal choices are equal rows."""
    if experts.ndim != 3 or len(experts) not in (length - 1, length) or experts.dtype.kind not in "iu":
        raise UserError(
            f"experts must be integers of shape [{length} or {length - 1} tokens, expert layers, experts per token], "
            f"not {experts.dtype} of shape {list(experts.shape)}"
        )
    rows = np.full((length, *experts.shape[1:]), NOT_RECORDED, np.int16)
    rows[: len(experts)] = experts
    is_representable = np.array_equal(rows[: len(experts)], experts)
    rows.sort()
    are_distinct = (rows[..., :1] >= 0).all((1, 2)) & (rows[..., 1:] > rows[..., :-1]).all((1, 2))
    if not (is_representable and (are_distinct | (rows == NOT_RECORDED).all((1, 2))).all()):
        raise UserError("a token's experts must be distinct indices in each layer, or else -1 in all the layers")
    return rows
