"""From hidden states to what a loss reads, with the work split over tensor-parallel ranks.

Logits are taken in chunks along the vocabulary, not the tokens: each row of the weight is then read, and its gradient
written, once.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.special import entr

from megalign.platform.device import CHUNK_ELEMENTS

MIN_CHUNK = 512


@dataclass(frozen=True)
class Softmax:
    vocabulary: int
    """Ids from here on pad the weight, and get no probability."""
    cap: float | None = None
    temperature: float = 1.0
    entropy: bool = False

    def slope(self, logits: Tensor) -> Tensor | float:
        """Of these logits, by the products that they were made from."""
        return (1 - (logits * (self.temperature / self.cap)).square() if self.cap else 1) / self.temperature


def logit_chunks(hidden: Tensor, weight: Tensor, rows: int, softmax: Softmax) -> Iterator[tuple[slice, Tensor]]:
    """Some of the weight's first `rows`, and their fp32 logits."""
    width = max(MIN_CHUNK, CHUNK_ELEMENTS // max(1, len(hidden)) // MIN_CHUNK * MIN_CHUNK)
    for start in range(0, rows, width):
        span = slice(start, min(start + width, rows))
        logits = (hidden @ weight[span].T).float()
        if softmax.cap:
            logits.div_(softmax.cap).tanh_().mul_(softmax.cap)
        if softmax.temperature != 1:
            logits.div_(softmax.temperature)
        yield span, logits


def over_ranks(found: Tensor, join: Callable[[Tensor], Tensor], group: Any) -> Tensor:
    """Join what each rank has found of its part of the vocabulary."""
    if group.size() == 1 or not found.numel():
        return found
    everyone = found.new_empty((len(found) * group.size(), *found.shape[1:]))
    dist.all_gather_into_tensor(everyone, found, group=group)
    return join(everyone.unflatten(0, (-1, len(found))))


def carry_back(
    of_logits: Iterable[tuple[slice, Tensor]], hidden: Tensor, weight: Tensor, weight_learns: bool
) -> tuple[Tensor, Tensor | None]:
    """From the gradient of each chunk's products, to those of `hidden` and `weight`."""
    grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
    grad_weight = torch.zeros_like(weight) if weight_learns else None
    for span, grad in of_logits:
        grad = grad.to(hidden.dtype)
        grad_hidden += grad @ weight[span]
        if grad_weight is not None:
            torch.mm(grad.T, hidden, out=grad_weight[span])
    return grad_hidden.to(hidden.dtype), grad_weight


def _columns(targets: Tensor, span: slice) -> tuple[Tensor, Tensor]:
    """Each target's column among a chunk's logits, and whether it is among them."""
    column = (targets - span.start).clamp(0, span.stop - span.start - 1)
    return column[:, None], (column == targets - span.start)[:, None]


def _joined(parts: Tensor) -> Tensor:
    """`parts` is [parts of the vocabulary, 3, ...]: the log-normaliser, the target's logit or 0, and the entropy."""
    normalisers, chosen, entropies = parts.unbind(1)
    shares = normalisers.softmax(0)
    return torch.stack([normalisers.logsumexp(0), chosen.sum(0), (shares * entropies + entr(shares)).sum(0)])


class TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, softmax: Softmax, group: Any) -> Tensor:
        """Gives [1, predictions] of log-probs, or with the entropies, [2, predictions].

        `hidden` is [predictions, width], `targets` is [predictions], and `weight` is this rank's rows.
        """
        first = group.rank() * len(weight)
        targets, rows = targets - first, min(len(weight), softmax.vocabulary - first)
        found = hidden.new_zeros((3, len(hidden), 1), dtype=torch.float32)
        found[0] = -torch.inf
        for span, logits in logit_chunks(hidden, weight, rows, softmax):
            column, inside = _columns(targets, span)
            entropy = entr(logits.softmax(-1)).sum(-1, keepdim=True) if softmax.entropy else found[2]
            part = [logits.logsumexp(-1, keepdim=True), logits.gather(-1, column).where(inside, 0), entropy]
            found = _joined(torch.stack([found, torch.stack(part)]))
        normaliser, chosen, entropy = over_ranks(found, _joined, group)
        ctx.save_for_backward(hidden, weight, targets, normaliser, normaliser - entropy)
        ctx.rows, ctx.softmax = rows, softmax
        return torch.stack([chosen - normaliser, entropy][: 1 + softmax.entropy]).squeeze(-1)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient of `hidden` is this rank's part: the caller sums it over the group."""
        (hidden, weight, targets, normaliser, mean_logit), softmax = ctx.saved_tensors, ctx.softmax
        grads = grads[..., None] / (1 if softmax.cap else softmax.temperature)

        def of_logits() -> Iterator[tuple[slice, Tensor]]:
            for span, logits in logit_chunks(hidden, weight, ctx.rows, softmax):
                (column, inside), slope = _columns(targets, span), softmax.slope(logits)
                pull = (mean_logit - logits).mul_(grads[1]).sub_(grads[0]) if softmax.entropy else -grads[0]
                grad = logits.sub_(normaliser).exp_().mul_(pull).scatter_add_(-1, column, grads[0].where(inside, 0))
                yield span, grad.mul_(slope) if softmax.cap else grad

        return *carry_back(of_logits(), hidden, weight, ctx.needs_input_grad[1]), None, None, None


def partial_values(hidden: Tensor, weight: Tensor, group: Any) -> Tensor:
    """[1, predictions]: this rank's channels' share of a scalar head, which the caller sums over the group."""
    own_weight, own_hidden = (whole.tensor_split(group.size(), -1)[group.rank()] for whole in (weight, hidden))
    return own_weight.float() @ own_hidden.float().T
