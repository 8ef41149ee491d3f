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
from megalign.platform.fusion import fused

MIN_CHUNK = 512


@dataclass(frozen=True)
class Softmax:
    vocabulary: int
    """Ids from here on pad the weight, and get no probability."""
    cap: float | None = None
    temperature: float = 1.0
    entropy: bool = False

    def logits(self, products: Tensor) -> Tensor:
        """In fp32. It may use the memory of `products`."""
        logits = products.float()
        if self.cap:
            logits = logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits if self.temperature == 1 else logits.div_(self.temperature)

    def slope(self, logits: Tensor) -> Tensor | float:
        """Of these logits, by the products that they were made from."""
        return (1 - (logits * (self.temperature / self.cap)).square() if self.cap else 1) / self.temperature


def product_chunks(hidden: Tensor, weight: Tensor, rows: int) -> Iterator[tuple[slice, Tensor]]:
    """Some of the weight's first `rows`, and their products with `hidden`."""
    width = max(MIN_CHUNK, CHUNK_ELEMENTS // max(1, len(hidden)) // MIN_CHUNK * MIN_CHUNK)
    for start in range(0, rows, width):
        span = slice(start, min(start + width, rows))
        yield span, hidden @ weight[span].T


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
    grad_weight = torch.empty_like(weight) if weight_learns else None
    done = 0
    for span, grad in of_logits:
        grad, done = grad.to(hidden.dtype), span.stop
        grad_hidden += grad @ weight[span]
        if grad_weight is not None:
            grad_weight[span] = grad.T @ hidden
    if grad_weight is not None:
        grad_weight[done:] = 0
    return grad_hidden.to(hidden.dtype), grad_weight


def _joined(parts: Tensor) -> Tensor:
    """`parts` is [parts of the vocabulary, 3, ...]: the log-normaliser, the target's logit or 0, and the entropy."""
    normalisers, chosen, entropies = parts.unbind(1)
    shares = normalisers.softmax(0)
    return torch.stack([normalisers.logsumexp(0), chosen.sum(0), (shares * entropies + entr(shares)).sum(0)])


def _columns(targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each target's column among a chunk's logits, and whether it is among them."""
    column = targets.clamp(0, width - 1)
    return column, column == targets


@fused
def with_chunk(found: Tensor, products: Tensor, targets: Tensor, softmax: Softmax) -> Tensor:
    """`found`, as `_joined` has it, after one more chunk. `targets` is [predictions, 1], from the chunk's first row."""
    logits = softmax.logits(products)
    (column, inside), top = _columns(targets, logits.shape[-1]), logits.amax(-1, keepdim=True)
    chosen, shifted = logits.gather(-1, column).where(inside, 0), logits - top
    weights = shifted.exp() if softmax.entropy else shifted.exp_()
    total = weights.sum(-1, keepdim=True)
    entropy = total.log() - weights.mul_(shifted).sum(-1, keepdim=True) / total if softmax.entropy else found[2]
    return _joined(torch.stack([found, torch.stack([top + total.log(), chosen, entropy])]))


@fused
def chunk_gradient(products: Tensor, targets: Tensor, grads: Tensor, found: Tensor, softmax: Softmax) -> Tensor:
    """Of the products. `grads` is that of the log-probs and any entropies, and `found` is the whole vocabulary's."""
    logits, (normaliser, _, entropy) = softmax.logits(products), found
    (column, inside), slope = _columns(targets, logits.shape[-1]), softmax.slope(logits)
    grads = grads if softmax.cap else grads * slope
    pull = (normaliser - entropy - logits).mul_(grads[1]).sub_(grads[0]) if softmax.entropy else -grads[0]
    grad = logits.sub_(normaliser).exp_().mul_(pull).scatter_add_(-1, column, grads[0].where(inside, 0))
    return (grad.mul_(slope) if softmax.cap else grad).to(products.dtype)


class TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, softmax: Softmax, group: Any) -> Tensor:
        """Gives [1, predictions] of log-probs, or with the entropies, [2, predictions].

        `hidden` is [predictions, width], `targets` is [predictions], and `weight` is this rank's rows.
        """
        first = group.rank() * len(weight)
        targets, rows = targets[:, None] - first, min(len(weight), softmax.vocabulary - first)
        found = hidden.new_zeros((3, len(hidden), 1), dtype=torch.float32)
        found[0] = -torch.inf
        for span, products in product_chunks(hidden, weight, rows):
            found = with_chunk(found, products, targets - span.start, softmax)
        normaliser, chosen, entropy = found = over_ranks(found, _joined, group)
        ctx.save_for_backward(hidden, weight, targets, found)
        ctx.rows, ctx.softmax = rows, softmax
        return torch.stack([chosen - normaliser, entropy][: 1 + softmax.entropy]).squeeze(-1)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient of `hidden` is this rank's part: the caller sums it over the group."""
        (hidden, weight, targets, found), grads = ctx.saved_tensors, grads[..., None].contiguous()
        of_logits = (
            (span, chunk_gradient(products, targets - span.start, grads, found, ctx.softmax))
            for span, products in product_chunks(hidden, weight, ctx.rows)
        )
        return *carry_back(of_logits, hidden, weight, ctx.needs_input_grad[1]), None, None, None


def partial_values(hidden: Tensor, weight: Tensor, group: Any) -> Tensor:
    """[1, predictions]: this rank's channels' share of a scalar head, which the caller sums over the group."""
    own_weight, own_hidden = (whole.tensor_split(group.size(), -1)[group.rank()] for whole in (weight, hidden))
    return own_weight.float() @ own_hidden.float().T
