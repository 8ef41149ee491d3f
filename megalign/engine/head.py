"""Log-probabilities of given tokens, with the vocabulary split over tensor-parallel ranks and taken in chunks.

Chunks run along the vocabulary, not the tokens: each row of the weight is then read, and its gradient written, once.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megalign.platform.device import CHUNK_ELEMENTS

MIN_CHUNK = 512


def _chunks(
    hidden: Tensor, weight: Tensor, targets: Tensor, rows: int, cap: float | None
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Rows of the weight, their fp32 logits, each target's column among those, and whether it is among them."""
    width = max(MIN_CHUNK, CHUNK_ELEMENTS // max(1, len(hidden)) // MIN_CHUNK * MIN_CHUNK)
    for start in range(0, rows, width):
        stop = min(start + width, rows)
        column = (targets - start).clamp(0, stop - start - 1)
        logits = (hidden @ weight[start:stop].T).float()
        if cap:
            logits.div_(cap).tanh_().mul_(cap)
        yield slice(start, stop), logits, column[:, None], (column == targets - start)[:, None]


class TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, vocabulary: int, cap: float | None, group: Any
    ) -> Tensor:
        """`hidden` is [predictions, width] and `targets` is [predictions].

        `weight` is this rank's rows of the padded vocabulary; ids from `vocabulary` on get no probability.
        """
        first = group.rank() * len(weight)
        targets, rows = targets - first, min(len(weight), vocabulary - first)
        found = hidden.new_zeros((2, len(hidden), 1), dtype=torch.float32)
        normaliser, chosen = found[0].fill_(-torch.inf), found[1]
        for _, logits, column, inside in _chunks(hidden, weight, targets, rows, cap):
            torch.logaddexp(normaliser, logits.logsumexp(-1, keepdim=True), out=normaliser)
            chosen += logits.gather(-1, column).where(inside, 0)
        if group.size() > 1 and len(hidden):
            everyone = found.new_empty((2 * group.size(), len(hidden), 1))
            dist.all_gather_into_tensor(everyone, found, group=group)
            normaliser, chosen = everyone[0::2].logsumexp(0), everyone[1::2].sum(0)
        ctx.save_for_backward(hidden, weight, targets, normaliser)
        ctx.rows, ctx.cap = rows, cap
        return (chosen - normaliser).squeeze(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient of `hidden` is this rank's part: the caller sums it over the group."""
        hidden, weight, targets, normaliser = ctx.saved_tensors
        grad = grad[:, None]
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for rows, logits, column, inside in _chunks(hidden, weight, targets, ctx.rows, ctx.cap):
            slope = 1 - (logits / ctx.cap).square() if ctx.cap else None
            grad_logits = logits.sub_(normaliser).exp_().mul_(-grad).scatter_add_(-1, column, grad.where(inside, 0))
            grad_logits = (grad_logits if slope is None else grad_logits * slope).to(hidden.dtype)
            grad_hidden += grad_logits @ weight[rows]
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[rows])
        return grad_hidden.to(hidden.dtype), grad_weight, None, None, None, None
