"""Compile functions into a few GPU kernels, once for all microbatch lengths."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor

from megalign.platform.device import CUDA

RECOMPILE_LIMIT = 256
"""A function is compiled again for each model, precision and gradient mode. PyTorch's own limit is 8."""

# Inductor says this of a microbatch with few predictions. It concerns only the speed of a tiny kernel.
warnings.filterwarnings("ignore", r"\s*Online softmax is disabled on the fly")


def mark_dynamic(tensor: Tensor, *dimensions: int) -> Tensor:
    """Tell the compiler that these dimensions of the tensor change with the number of tokens."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimensions)
    return tensor


def fused[F: Callable[..., Any]](function: F) -> F:
    """Run the function through `torch.compile` on a GPU, and eagerly on a CPU, where that would need a C++ compiler.

    A tensor argument with two or more dimensions must have the tokens as its first. Every other size is a constant of
    the compiled kernels, which lets them use wide loads and avoid integer division.
    """
    if not CUDA:
        return function
    compiled = torch.compile(function, dynamic=False, fullgraph=True)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        token_tensors = [mark_dynamic(each, 0) for each in arguments if isinstance(each, Tensor) and each.ndim > 1]
        # The compiler would make separate kernels for the lengths 0 and 1.
        if len(token_tensors[0]) < 2:
            return function(*arguments)
        with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
            return compiled(*arguments)

    return cast(F, call)
