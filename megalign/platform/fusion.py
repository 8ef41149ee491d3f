"""Run a chain of elementwise operations as one kernel on a GPU."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, cast

import torch

from megalign.platform.device import CUDA


def fused[F: Callable[..., Any]](function: F) -> F:
    """Compiled once for all lengths. On CPU that would need a C++ compiler, and more time than a small run saves."""
    return cast(F, torch.compile(function, dynamic=True, fullgraph=True)) if CUDA else function


def fuse_swiglu_for_all_lengths() -> None:
    """Megatron compiles it for the first length that it meets, and again at the second."""
    names = vars(import_module("megatron.core.fusions.fused_bias_swiglu"))
    for name in ("swiglu", "swiglu_back", "weighted_swiglu", "weighted_swiglu_back"):
        names[name] = fused(getattr(names[name], "__wrapped__", names[name]))
