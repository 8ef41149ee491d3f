"""Compute log-probs, entropies and values from hidden states, with the work split over tensor-parallel ranks.

The logits are computed in chunks along the vocabulary, not along the tokens. Each row of the weight is then read once,
and its gradient is written once. "Raw logits" are `hidden @ weight.T`, before the soft cap and the temperature.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, starmap
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.special import entr

from megalign.platform.device import CHUNK_ELEMENTS, GPU_HEAD_COLUMNS
from megalign.platform.fusion import fused
from megalign.platform.matmul import add_matmul

MIN_CHUNK = 512


@dataclass(frozen=True)
class Softmax:
    """The settings that turn raw logits into a distribution over the next token."""

    vocabulary: int
    """The vocabulary's size. Any further rows of the weight are padding, and get no probability."""
    cap: float | None = None
    """The soft cap of the logits, as in Gemma 2: `cap * tanh(logits / cap)`."""
    temperature: float = 1.0
    entropy: bool = False
    """Whether the distribution's entropy is computed too."""

    def logits(self, raw_logits: Tensor) -> Tensor:
        """Apply the cap and the temperature to `raw_logits` of any shape, in fp32. The input may be overwritten."""
        logits = raw_logits.float()
        if self.cap:
            logits = logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits if self.temperature == 1 else logits.div_(self.temperature)

    def derivative(self, logits: Tensor) -> Tensor | float:
        """Return d(logits) / d(raw logits), as a scalar or in the shape of `logits`."""
        return (1 - (logits * (self.temperature / self.cap)).square() if self.cap else 1) / self.temperature


def logit_chunks(
    hidden: Tensor, weight: Tensor, rows: int, kept: list[Tensor] | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk of the weight's first `rows` rows as a slice, with its [predictions, chunk] raw logits.

    `hidden` is [predictions, hidden size], and `weight` is [local vocabulary, hidden size]. `kept` may hold the first
    chunks from an earlier call. They are taken out of it, and not computed again.
    """
    fits_cache = max(MIN_CHUNK, CHUNK_ELEMENTS // max(1, len(hidden)) // MIN_CHUNK * MIN_CHUNK)
    width = GPU_HEAD_COLUMNS if hidden.is_cuda else fits_cache
    for start in range(0, rows, width):
        span = slice(start, min(start + width, rows))
        yield span, kept.pop(0) if kept else hidden @ weight[span].T


def merge_chunks(parts: Iterable[Tensor], merge: Callable[[Tensor], Tensor], stats: Tensor) -> Tensor:
    """Merge each chunk's [predictions, 3] statistics into `stats`, a few chunks at a time."""
    for chunks in batched(parts, 32):
        stats = merge(torch.stack([stats, *chunks]))
    return stats


def merge_ranks(stats: Tensor, merge: Callable[[Tensor], Tensor], group: Any) -> Tensor:
    """Merge the [predictions, 3] statistics that each rank has computed for its shard of the vocabulary."""
    if group.size() == 1 or not stats.numel():
        return stats
    gathered = stats.new_empty((len(stats) * group.size(), *stats.shape[1:]))
    dist.all_gather_into_tensor(gathered, stats, group=group)
    return merge(gathered.unflatten(0, (-1, len(stats))))


def backward_through_matmul(
    logit_grads: Iterable[tuple[slice, Tensor]], hidden: Tensor, weight: Any, weight_needs_grad: bool
) -> tuple[Tensor, Tensor | None]:
    """Turn each chunk's [predictions, chunk] gradient of the raw logits into gradients of `hidden` and `weight`.

    `hidden` is [predictions, hidden size], and `weight` is [local vocabulary, hidden size]. The weight's gradient goes
    straight into its fp32 `main_grad`, so no second copy of that large matrix exists.
    """
    grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
    for span, grad in logit_grads:
        add_matmul(grad_hidden, grad, weight[span])
        if weight_needs_grad:
            add_matmul(weight.main_grad[span], grad.T, hidden)
    if not weight_needs_grad:
        return grad_hidden.to(hidden.dtype), None
    # Megatron's hook needs a gradient all the same, so it gets zeros that take no memory.
    weight.grad_added_to_main_grad = True
    return grad_hidden.to(hidden.dtype), torch._efficientzerotensor(
        weight.shape, dtype=weight.dtype, device=weight.device
    )


def _merge(parts: Tensor) -> Tensor:
    """Merge the statistics of parts of the vocabulary, from [parts, predictions, 3] to [predictions, 3].

    The columns are the log-sum-exp of the logits, the target's logit (0 in a part without the target), and the entropy.
    """
    normalisers, target_logit, entropies = parts.unbind(-1)
    probabilities = normalisers.softmax(0)
    return torch.stack(
        [normalisers.logsumexp(0), target_logit.sum(0), (probabilities * entropies + entr(probabilities)).sum(0)], -1
    )


def _columns(targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return each target's column in a chunk of logits, and whether it is in that chunk. All are [predictions, 1]."""
    column = targets.clamp(0, width - 1)
    return column, column == targets


def empty_statistics(hidden: Tensor, normalisers: int) -> Tensor:
    """Return the [predictions, 3] statistics of no logits at all. The first `normalisers` columns are log-sum-exps."""
    stats = hidden.new_zeros((len(hidden), 3), dtype=torch.float32)
    stats[:, :normalisers].fill_(-torch.inf)
    return stats


@fused
def chunk_statistics(raw_logits: Tensor, targets: Tensor, softmax: Softmax) -> Tensor:
    """Return one chunk's [predictions, 3] statistics for `_merge`.

    `raw_logits` is [predictions, chunk]. `targets` is [predictions, 1], counted from the chunk's first token id.
    """
    column, inside = _columns(targets, raw_logits.shape[-1])
    target_logit = softmax.logits(raw_logits.gather(-1, column)).where(inside, 0)
    logits = softmax.logits(raw_logits)
    top = logits.amax(-1, keepdim=True)
    shifted = logits.sub_(top)
    weights = shifted.exp() if softmax.entropy else shifted.exp_()
    total = weights.sum(-1, keepdim=True)
    entropy = total.log() - weights.mul_(shifted).sum(-1, keepdim=True) / total if softmax.entropy else 0 * total
    return torch.cat([top + total.log(), target_logit, entropy], -1)


@fused
def chunk_gradient(raw_logits: Tensor, targets: Tensor, grads: Tensor, stats: Tensor, softmax: Softmax) -> Tensor:
    """Return the gradient of a chunk's [predictions, chunk] raw logits.

    `targets` is [predictions, 1]. `grads` is [predictions, 1 or 2]: the gradients of the log-probs and of any
    entropies. `stats` is [predictions, 3], and covers the whole vocabulary.
    """
    normaliser, _, entropy = stats.split(1, -1)
    grad_logprob, grad_entropy = grads[:, :1], grads[:, 1:]

    def gradient(raw_logits: Tensor, grad_target: Tensor | None = None) -> Tensor:
        logits = softmax.logits(raw_logits)
        derivative = softmax.derivative(logits)
        factor = (
            (normaliser - entropy - logits).mul_(grad_entropy).sub_(grad_logprob) if softmax.entropy else -grad_logprob
        )
        grad = logits.sub_(normaliser).exp_().mul_(factor * derivative)
        return (grad if grad_target is None else grad + grad_target * derivative).to(raw_logits.dtype)

    # The target's column is computed apart. Adding to it would make the whole chunk pass through memory in fp32.
    column, inside = _columns(targets, raw_logits.shape[-1])
    at_target = gradient(raw_logits.gather(-1, column), grad_logprob.where(inside, 0))
    return gradient(raw_logits).scatter_(-1, column, at_target)


class TargetLogprobs(torch.autograd.Function):
    """The output layer fused with the log-softmax, so that the memory for logits has a fixed limit."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, softmax: Softmax, group: Any, kept_bytes: int
    ) -> Tensor:
        """Return the targets' log-probs as [1, predictions], or with the entropies, [2, predictions].

        `hidden` is [predictions, hidden size], `weight` is [local vocabulary, hidden size], and `targets` is
        [predictions]. Up to `kept_bytes` of raw logits are kept for the backward pass, which computes the others again.
        """
        first_id = group.rank() * len(weight)
        targets = targets[:, None] - first_id
        rows = min(len(weight), softmax.vocabulary - first_id)
        ctx.kept = []

        def statistics(span: slice, raw_logits: Tensor) -> Tensor:
            if span.stop * len(hidden) * hidden.itemsize <= kept_bytes:
                # In fp32, `chunk_statistics` overwrites its input.
                ctx.kept.append(raw_logits.clone() if raw_logits.dtype == torch.float32 else raw_logits)
            return chunk_statistics(raw_logits, targets - span.start, softmax)

        parts = starmap(statistics, logit_chunks(hidden, weight, rows))
        stats = merge_ranks(merge_chunks(parts, _merge, empty_statistics(hidden, 1)), _merge, group)
        ctx.save_for_backward(hidden, targets, stats)
        ctx.weight, ctx.rows, ctx.softmax = weight, rows, softmax
        normaliser, target_logit, entropy = stats.unbind(-1)
        return torch.stack([target_logit - normaliser, entropy] if softmax.entropy else [target_logit - normaliser])

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return this rank's term of the gradient of `hidden`, which the caller sums over the group."""
        hidden, targets, stats = ctx.saved_tensors
        grads = torch.stack(grads.unbind(), -1)
        logit_grads = (
            (span, chunk_gradient(raw_logits, targets - span.start, grads, stats, ctx.softmax))
            for span, raw_logits in logit_chunks(hidden, ctx.weight, ctx.rows, ctx.kept)
        )
        gradients = backward_through_matmul(logit_grads, hidden, ctx.weight, ctx.needs_input_grad[1])
        return *gradients, None, None, None, None


def partial_values(hidden: Tensor, weight: Tensor, group: Any) -> Tensor:
    """Return the [1, predictions] term that this rank's channels add to a scalar head. The caller sums the terms.

    `hidden` is [predictions, hidden size], and `weight` is [1, hidden size].
    """
    local_weight, local_hidden = (full.tensor_split(group.size(), -1)[group.rank()] for full in (weight, hidden))
    return local_weight.float() @ local_hidden.float().T
