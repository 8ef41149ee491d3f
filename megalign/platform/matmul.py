"""Matrix multiplications that accumulate in fp32, and that use oneDNN on the CPUs where PyTorch's default is slow.

PyTorch multiplies fp32 matrices with MKL. On AMD's CPUs with AVX-512, oneDNN, which comes with PyTorch too, is up to
twice as fast. The choice depends on the CPU's vendor, never on a timing, so that a resumed run is bit-identical.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_MULTIPLICATIONS = 2**22
"""The smallest m * k * n that goes to oneDNN.

Below it, building a kernel for each new shape costs more than it saves.
"""
FEW_ROWS = 64
"""Up to this many rows of inputs, oneDNN is given the transposed multiplication, so that it repacks less."""
VECTOR_ROWS = 16
"""The fp32 numbers in an AVX-512 register. oneDNN is slower on a register that is only partly filled."""

_onednn_enabled = ContextVar("onednn", default=False)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` ([m, k] @ [k, n]) to the fp32 matrix `total` ([m, n]) in place.

    On a GPU the GEMM does the addition itself, and rounds nothing to bf16.
    """
    if not total.is_cuda:
        total += left @ right
    elif left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def onednn_is_faster() -> bool:
    """Return whether this is an AMD CPU with AVX-512."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        return "AuthenticAMD" in file.read(256) and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return False


@contextmanager
def through_onednn(enabled: bool = True) -> Iterator[None]:
    """Send this thread's matrix multiplications to oneDNN, in backward passes too. Other threads still use MKL."""
    if enabled:
        _override_mm()
    token = _onednn_enabled.set(enabled)
    try:
        yield
    finally:
        _onednn_enabled.reset(token)


def decoding_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear` of fp32 `inputs` [..., k] and `weight` [n, k] on the CPU, without gradients.

    Decoding makes hundreds of small multiplications a token, so this calls oneDNN without going through the dispatcher.
    """
    rows = inputs.reshape(-1, inputs.shape[-1])
    count = rows.shape[0]
    if not 2 < count <= FEW_ROWS:
        return F.linear(inputs, weight, bias)
    # In the transposed product, oneDNN repacks the few rows and not the weight.
    if padding := -count % VECTOR_ROWS:
        rows = F.pad(rows, (0, 0, 0, padding))
    outputs = _transposed(_linear(weight, rows))[:count].view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs.add_(bias)


@cache
def _override_mm() -> torch.library.Library:
    """Replace the CPU kernels of `aten::mm` and `aten::addmm`, for as long as the cached library lives.

    Megatron and `transformers` multiply through tensor methods, which only the dispatcher can redirect.
    """
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        library.impl("mm", _mm, "CPU")
        library.impl("addmm", _addmm, "CPU")
    return library


def _should_use_onednn(left: Tensor, right: Tensor) -> bool:
    """Return whether oneDNN should multiply [m, k] by [k, n]. Invalid operands go to PyTorch, which reports them."""
    if not (_onednn_enabled.get() and left.dtype == right.dtype == torch.float32 and left.ndim == right.ndim == 2):
        return False
    return left.shape[1] == len(right) and left.numel() * right.shape[1] >= MIN_MULTIPLICATIONS


def _mm(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`: [m, k] @ [k, n] gives [m, n]."""
    if not _should_use_onednn(left, right):
        return torch.mm(left, right, out=left.new_empty(0))
    # oneDNN repacks its second operand, and copies a first that is transposed. The transposed product may move less.
    if left.is_contiguous():
        transpose = len(left) <= FEW_ROWS and right.T.is_contiguous()
    else:
        transpose = right.numel() + len(left) * right.shape[1] < left.numel()
    return _transposed(_linear(right.T, left)) if transpose else _linear(left, right.T)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """Return `beta * bias + alpha * left @ right`. A linear layer with a bias, as in a vision tower, calls this."""
    is_linear_layer = beta == alpha == 1 and bias.shape == right.shape[1:] and bias.dtype == left.dtype
    if is_linear_layer and _should_use_onednn(left, right):
        return _linear(left, right.T, bias.contiguous())
    return torch.addmm(bias, left, right, beta=beta, alpha=alpha, out=left.new_empty(0))


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias` from oneDNN, for `inputs` [m, k] and `weight` [n, k]. The result is [m, n]."""
    if not inputs.is_contiguous() and inputs.T.is_contiguous():
        inputs = _transposed(inputs.T)
    dense = weight if weight.is_contiguous() or weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(inputs, dense, bias, "none", [], "")


def _transposed(matrix: Tensor) -> Tensor:
    """Return the transpose [columns, rows] of a contiguous `matrix` [rows, columns], as a contiguous copy.

    `matrix.T.contiguous()` copies one number at a time. Shuffling the channels of an image of one pixel, stored with
    its channels last, makes the same copy with vector instructions.
    """
    rows, columns = matrix.shape
    pixel = matrix.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixel, rows).view(columns, rows)
