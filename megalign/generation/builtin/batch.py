"""Arrange the tokens of one forward pass so that sequences with a common prefix read its keys together.

The tokens of all sequences are laid end to end, and cut into rows of equal width. A row attends to all the keys that
any of its tokens needs, each listed once, and a mask hides from each token those of other sequences:

    sequences    P P P a A      P P P b B      (A and B are computed in this pass)
    the row      A B
    its keys     P P P a A b B
    A's mask     1 1 1 1 1 0 0
    B's mask     1 1 1 0 0 1 1
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from megalign.generation.builtin.images import Integers, PromptImages
from megalign.generation.builtin.prefix_cache import SCRATCH_SLOT, ZERO_SLOT, Slots
from megalign.platform.device import CUDA, on_device

GATHER_COST = 64 if CUDA else 8
"""The rough cost of copying one key out of the cache, in units of one query attending to one key."""
KEY_ALIGNMENT = 16
GRAPH_KEY_ALIGNMENT = 256
"""A CUDA graph serves the passes until a row's keys outgrow its padding."""


@dataclass
class Span:
    """The consecutive tokens of one sequence that a forward pass computes."""

    tokens: list[int]
    path: Slots
    """The slots of all the sequence's tokens, up to the span's last."""
    cached: int
    """How many of the span's first tokens are in the cache already, and are not written again."""
    needs_logits: bool
    """Whether a token is sampled after the span's last."""
    images: PromptImages | None = None
    """The images of the sequence's prompt, if it has any."""
    state_before: int = ZERO_SLOT
    state_after: int = SCRATCH_SLOT
    """The slots from which the recurrent layers read their state, and to which they write it."""

    @property
    def start(self) -> int:
        return len(self.path) - len(self.tokens)

    def last_visible(self, position: int) -> int:
        """Return the last position that the token at `position` attends to."""
        return self.images.last_visible(position) if self.images else position


@dataclass(frozen=True)
class ForwardBatch:
    """The inputs of one forward pass, on the device."""

    queries: Tensor
    """[3, rows, width]: each token's id, its position, and the slot that it is written to."""
    keys: dict[int | None, Tensor]
    """For each sliding window, [4, rows, keys]: each key's slot, its position, and the range of the row's tokens whose
    sequences contain it."""
    states: Tensor
    """[2, spans]: each span's `state_before` and `state_after`."""
    logit_indices: Tensor
    """[spans that need logits]: the index of each one's last token in the flattened rows."""
    span_lengths: tuple[int, ...]
    rope_positions: Tensor | None = None
    """[3, rows, width]: each token's RoPE position on three axes, if an image makes any differ from its position."""
    last_visible: Tensor | None = None
    """[rows, width]: the last position that each token attends to, if any is within a bidirectional image."""

    @property
    def tensors(self) -> list[Tensor]:
        optional = [tensor for tensor in (self.rope_positions, self.last_visible) if tensor is not None]
        return [self.queries, *self.keys.values(), self.states, self.logit_indices, *optional]

    def mask(self, window: int | None, chunked: bool, dtype: torch.dtype) -> Tensor:
        """Return the additive attention mask [rows, 1, width, keys] of the layers that have this window."""
        _, key_positions, first, stop = self.keys[window][:, :, None, :]
        positions = self.queries[1, :, :, None]
        columns = torch.arange(positions.shape[1], device=positions.device)[:, None]
        last_visible = positions if self.last_visible is None else self.last_visible[:, :, None]
        visible = (first <= columns) & (columns < stop) & (key_positions <= last_visible)
        if window:
            visible &= key_positions >= (positions - positions % window if chunked else positions - window + 1)
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]


def build_batch(
    spans: Sequence[Span], windows: Collection[int | None], token_cost: float, round_shapes: bool
) -> ForwardBatch:
    """Arrange `spans`, among which those with a common prefix should be adjacent.

    `token_cost` is the cost of a token's linear layers, in the units of `GATHER_COST`. With `round_shapes`, which is
    for spans of one token, the batch is padded so that many passes have the same shapes.
    """
    lengths = [len(span.tokens) for span in spans]
    ends = np.cumsum(lengths)
    tokens = [
        np.concatenate([span.tokens for span in spans]),
        np.concatenate([np.arange(span.start, len(span.path)) for span in spans]),
        np.concatenate([_written_slots(span) for span in spans]),
    ]
    shared = [0, *(_common_prefix_length(one.path, other.path) for one, other in pairwise(spans))]
    rows, width = _choose_shape(tokens[1], ends - lengths, shared, token_cost, round_shapes)
    keys = [_row_keys(spans, shared, ends, start, start + width) for start in range(0, ends[-1], width)]
    states = np.array([(span.state_before, span.state_after) for span in spans]).T
    logit_indices = ends[[span.needs_logits for span in spans]] - 1
    if round_shapes:
        states = _pad_columns(states, rows * width, (ZERO_SLOT, SCRATCH_SLOT))
        logit_indices, lengths = np.arange(rows * width), [1] * (rows * width)
    has_images = any(span.images for span in spans)
    return ForwardBatch(
        on_device(_pad_columns(np.stack(tokens), rows * width, (0, 0, SCRATCH_SLOT)).reshape(3, rows, width)),
        {window: on_device(_stack_keys(keys, rows, window, round_shapes)) for window in windows},
        on_device(np.ascontiguousarray(states)),
        on_device(logit_indices),
        tuple(lengths),
        _rope_positions(spans, rows, width) if has_images else None,
        _last_visible(spans, tokens[1], rows, width) if has_images else None,
    )


def _rope_positions(spans: Sequence[Span], rows: int, width: int) -> Tensor | None:
    if not any(span.images and span.images.has_three_axes for span in spans):
        return None
    positions = [
        span.images.rope_positions(span.start, len(span.path))
        if span.images
        else np.arange(span.start, len(span.path))[:, None].repeat(3, 1)
        for span in spans
    ]
    padded = _pad_columns(np.concatenate(positions).T, rows * width, (0, 0, 0))
    return on_device(np.ascontiguousarray(padded).reshape(3, rows, width))


def _last_visible(spans: Sequence[Span], positions: Integers, rows: int, width: int) -> Tensor | None:
    last = [span.last_visible(position) for span in spans for position in range(span.start, len(span.path))]
    if np.array_equal(last, positions):
        return None
    return on_device(_pad_columns(np.array([last]), rows * width, (0,)).reshape(rows, width))


def _written_slots(span: Span) -> Slots:
    slots = span.path[span.start :].copy()
    slots[: span.cached] = SCRATCH_SLOT
    return slots


def _common_prefix_length(one: Slots, other: Slots) -> int:
    # Two paths through a trie never meet again once they have parted.
    length = min(len(one), len(other))
    return int(np.count_nonzero(one[:length] == other[:length]))


def _round_up(number: int) -> int:
    """Round up to three significant bits, which adds less than a quarter."""
    step = 2 ** max(0, number.bit_length() - 3)
    return -(-number // step) * step


def _choose_shape(
    positions: Integers, span_starts: Integers, shared: list[int], token_cost: float, round_shapes: bool
) -> tuple[int, int]:
    """Return the cheapest number of rows and their width. Wider rows copy a shared key less often, but mask more.

    `positions` [tokens] is each token's position, and `span_starts` [spans] the index of each span's first token.
    """
    count = len(positions)
    # How many keys a token adds to a row that has the token before it.
    added = np.ones_like(positions)
    added[span_starts] = np.maximum(0, positions[span_starts] + 1 - shared)
    total = added.cumsum()

    def rows(width: int) -> int:
        return _round_up(-(-count // width)) if round_shapes else -(-count // width)

    def cost(width: int) -> float:
        first = np.arange(0, count, width)
        keys = positions[first] + 1 + total[np.minimum(first + width, count) - 1] - total[first]
        return rows(width) * (keys.max() * (GATHER_COST + width) + width * token_cost)

    powers = [2**exponent for exponent in range(count.bit_length())]
    width = min(powers if round_shapes else [*powers, *(-(-count // power) for power in powers)], key=cost)
    return rows(width), width


def _row_keys(spans: Sequence[Span], shared: list[int], ends: Integers, start: int, stop: int) -> Integers:
    """Return the keys of the row that has the tokens from `start` to `stop`, as [5, keys].

    The first four values are those of `ForwardBatch.keys`. The fifth is the lowest position among the key's queries.
    """
    parts: list[tuple[Slots, int, int, int, int]] = []
    for index in range(int(ends.searchsorted(start, "right")), min(int(ends.searchsorted(stop)) + 1, len(spans))):
        span, end = spans[index], int(ends[index])
        first, last = max(start, end - len(span.tokens)), min(stop, end)
        position, visible = len(span.path) - (end - first), len(span.path) - (end - last)
        path = span.path[: span.last_visible(visible - 1) + 1]
        parts.append((path, min(shared[index], len(path)) if parts else 0, position, first - start, last - start))
    keys = np.empty((5, sum(len(path) - common for path, common, _, _, _ in parts)), np.int64)
    slots, positions, first_columns, stop_columns, nearest = keys
    # The indices into `keys` of the current span's path.
    indices, count = np.empty(0, np.int64), 0
    for path, common, position, first, last in parts:
        own = slice(count, count := count + len(path) - common)
        inherited = indices[:common]
        slots[own], positions[own] = path[common:], np.arange(common, len(path))
        first_columns[own], stop_columns[own], nearest[own] = first, last, position
        stop_columns[inherited], nearest[inherited] = last, np.minimum(nearest[inherited], position)
        indices = np.concatenate([inherited, np.arange(own.start, own.stop)])
    return keys


def _stack_keys(keys: list[Integers], rows: int, window: int | None, round_shapes: bool) -> Integers:
    """Drop the keys that lie outside the window of every query, and pad the rest to [4, rows, keys]."""
    if window:
        keys = [row[:, row[4] - row[1] < window] for row in keys]
    alignment = GRAPH_KEY_ALIGNMENT if round_shapes else KEY_ALIGNMENT
    blocks = -(-max(row.shape[1] for row in keys) // alignment)
    # Zeros describe a key in `ZERO_SLOT` that no token sees.
    stacked = np.zeros((4, rows, alignment * (_round_up(blocks) if round_shapes else blocks)), np.int64)
    for index, row in enumerate(keys):
        stacked[:, index, : row.shape[1]] = row[:4]
    return stacked


def _pad_columns(values: Integers, length: int, padding: tuple[int, ...]) -> Integers:
    return np.concatenate([values, np.repeat(np.array(padding)[:, None], length - values.shape[1], 1)], 1)
