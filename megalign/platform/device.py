"""Everything that depends on whether this process runs on a GPU or on the CPU."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel

from megalign.errors import UserError

# Megatron orders tensor-parallel communication and compute through one hardware queue. CUDA reads this as it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

# NGC images set these to force TF32, which rounds the inputs of every fp32 matrix multiplication to 10 bits.
if os.environ.get("NVIDIA_TF32_OVERRIDE", "0") != "0":
    del os.environ["NVIDIA_TF32_OVERRIDE"]
if os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None):
    torch.set_float32_matmul_precision("highest")
# PyTorch's own default is TF32 in convolutions, which vision towers and recurrent layers have.
torch.backends.cudnn.allow_tf32 = False

CUDA = torch.cuda.is_available()
BACKEND = "nccl" if CUDA else "gloo"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
"""The dtype of weights and activations in each precision. fp8 rounds only the inputs of matrix multiplications."""

# The number of elements in one chunk of a chunked computation: enough to fill a GPU, or few enough to stay in a CPU's
# cache.
HOST_CHUNK_ELEMENTS = 2**19
CHUNK_ELEMENTS = 2**26 if CUDA else HOST_CHUNK_ELEMENTS
GPU_HEAD_COLUMNS = 16384
"""The vocabulary entries whose logits a GPU computes at a time. It is fixed, so that the kernels compile once."""
GPU_KEPT_LOGITS_BYTES, HOST_KEPT_LOGITS_BYTES = 2**32, 2**27
KEPT_LOGITS_BYTES = GPU_KEPT_LOGITS_BYTES if CUDA else HOST_KEPT_LOGITS_BYTES
"""How much of a microbatch's logits is kept for the backward pass. The rest is computed again there."""


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if CUDA else torch.device("cpu")


def on_device(values: NDArray[Any] | torch.Tensor) -> torch.Tensor:
    """Return an array of any shape as a tensor on this rank's device.

    The copy goes through pinned memory, because an ordinary copy would wait for all the GPU's queued work.
    """
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device(), non_blocking=True) if CUDA else tensor


def has_device_memory() -> bool:
    """Return whether the device has memory of its own, which moving a tensor to the CPU would free."""
    return CUDA


def memory_bytes() -> int:
    """Return the memory of one GPU or, without GPUs, that of the machine, which all its ranks share."""
    if CUDA:
        return torch.cuda.get_device_properties(0).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an exception means that an allocation failed.

    NCCL, cuBLAS and the CUDA runtime allocate outside PyTorch's allocator, and fail with messages of their own.
    """
    messages = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "Failed to CUDA calloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(message in str(error) for message in messages)


@contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Seed the device's random generator from `key` inside the block, and restore its state afterwards."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    with torch.random.fork_rng([torch.cuda.current_device()] if CUDA else []):
        if CUDA:
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
        yield


def gpu_count() -> int:
    return torch.cuda.device_count() if CUDA else 0


def gpu_descriptions() -> list[str]:
    gpus = [torch.cuda.get_device_properties(index) for index in range(gpu_count())]
    return [f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus]


def resolve_precision(precision: str) -> str:
    """Check a precision's name, and replace `auto` with bf16 on a GPU or fp32 on the CPU."""
    if precision == "auto":
        return "bf16" if CUDA else "fp32"
    if precision not in DTYPES:
        raise UserError(f"precision is one of auto, {', '.join(DTYPES)}, not {precision!r}")
    return precision


def dtype_of(precision: str) -> torch.dtype:
    return DTYPES[resolve_precision(precision)]


def without_cudnn_attention() -> AbstractContextManager[Any]:
    """Keep `transformers` from choosing cuDNN's attention, which builds a new plan for every sequence length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Start copying a tensor of any shape to pinned CPU memory.

    Only later work on the same CUDA stream may read the copy.
    """
    return tensor.to("cpu", non_blocking=True, copy=True)


def release_cached_memory() -> None:
    """Free the blocks that PyTorch's allocator keeps, before work whose tensors have other sizes."""
    if CUDA:
        torch.cuda.empty_cache()


@contextmanager
def on_one_cpu_thread() -> Iterator[None]:
    """Run PyTorch's CPU operators on one thread, for copies that alternate with a transfer over a socket.

    After each operator, OpenMP's other threads spin for a while, and would take the cores from the transfer.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
