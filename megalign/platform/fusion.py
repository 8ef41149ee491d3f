"""Run a chain of elementwise operations as one kernel on a GPU."""

from collections.abc import Callable
from typing import Any, cast

import torch

from megalign.platform.device import CUDA


def fused[F: Callable[..., Any]](function: F) -> F:
    """Compiled once for all lengths. On CPU that would need a C++ compiler, and more time than a small run saves."""
    return cast(F, torch.compile(function, dynamic=True)) if CUDA else function
