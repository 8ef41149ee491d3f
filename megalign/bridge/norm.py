"""RMSNorm for the CPU, where PyTorch's is a chain of six operations that saves three copies of its input."""

from typing import Any

import torch
from torch import Tensor


class HostNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        normed = x * scale
        both = (grad * normed).flatten(0, -2)
        along = (both @ weight).view_as(scale) / -len(weight)
        return normed.mul_(along).addcmul_(grad, weight).mul_(scale), both.sum(0), None
