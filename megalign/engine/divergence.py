"""The KL between a student's and a teacher's next-token distributions, a chunk of the vocabulary at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megalign.engine.head import Softmax, carry_back, over_ranks, product_chunks


@dataclass(frozen=True)
class Lesson:
    """A teacher's side of one microbatch, on this rank."""

    hidden: Tensor
    """[predictions, the teacher's width]"""
    weight: Tensor
    softmax: Softmax
    reverse: bool
    """Whether the mean is over the student's distribution."""


def _both(hidden: Tensor, weight: Tensor, rows: int, softmax: Softmax, lesson: Lesson) -> Iterator[tuple[Any, ...]]:
    theirs = product_chunks(lesson.hidden, lesson.weight, rows)
    for (span, student), (_, teacher) in zip(product_chunks(hidden, weight, rows), theirs, strict=True):
        yield span, softmax.logits(student), lesson.softmax.logits(teacher)


def _joined(parts: Tensor) -> Tensor:
    """`parts` is [parts of the vocabulary, 3, ...]: two log-normalisers, and the logits' mean gap under the first."""
    first, second, gaps = parts.unbind(1)
    return torch.stack([first.logsumexp(0), second.logsumexp(0), (first.softmax(0) * gaps).sum(0)])


class Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, lesson: Lesson, softmax: Softmax, group: Any) -> Tensor:
        """Gives [predictions]. `hidden` is [predictions, width], and `weight` is this rank's rows."""
        rows = min(len(weight), softmax.vocabulary - group.rank() * len(weight))
        found = hidden.new_zeros((3, len(hidden), 1), dtype=torch.float32)
        found[:2] = -torch.inf
        for _, student, teacher in _both(hidden, weight, rows, softmax, lesson):
            first, second = (student, teacher) if lesson.reverse else (teacher, student)
            gap = (first.softmax(-1) * (first - second)).sum(-1, keepdim=True)
            part = [first.logsumexp(-1, keepdim=True), second.logsumexp(-1, keepdim=True), gap]
            found = _joined(torch.stack([found, torch.stack(part)]))
        found = over_ranks(found, _joined, group)
        ctx.save_for_backward(hidden, weight, found)
        ctx.rows, ctx.softmax, ctx.lesson = rows, softmax, lesson
        return (found[2] - found[0] + found[1]).squeeze(-1)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient of `hidden` is this rank's part: the caller sums it over the group."""
        (hidden, weight, (first, second, gap)), softmax = ctx.saved_tensors, ctx.softmax

        def of_logits() -> Iterator[tuple[slice, Tensor]]:
            for span, student, teacher in _both(hidden, weight, ctx.rows, softmax, ctx.lesson):
                if ctx.lesson.reverse:
                    pull = (student - first).exp_().mul_(student - teacher - gap)
                else:
                    pull = (student - second).exp_().sub_((teacher - first).exp_())
                yield span, pull.mul_(grads[:, None]).mul_(softmax.slope(student))

        return *carry_back(of_logits(), hidden, weight, ctx.needs_input_grad[1]), None, None, None
