"""The one place that asks whether there is a GPU."""

import os

import torch

from megalign.errors import UserError

# Megatron orders tensor-parallel communication and compute through one hardware queue. CUDA reads this as it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

CUDA = torch.cuda.is_available()
BACKEND = "nccl" if CUDA else "gloo"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

# Elements in one piece of a chunked computation: enough to fill a GPU, or few enough to stay in a CPU's cache.
CHUNK_ELEMENTS = 2**26 if CUDA else 2**19


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if CUDA else torch.device("cpu")


def gpu_count() -> int:
    return torch.cuda.device_count() if CUDA else 0


def gpu_descriptions() -> list[str]:
    gpus = [torch.cuda.get_device_properties(index) for index in range(gpu_count())]
    return [f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus]


def resolve_precision(precision: str) -> str:
    if precision == "auto":
        return "bf16" if CUDA else "fp32"
    if precision not in DTYPES:
        raise UserError(f"precision is auto, {' or '.join(DTYPES)}, not {precision!r}")
    return precision


def dtype_of(precision: str) -> torch.dtype:
    return DTYPES[resolve_precision(precision)]


def has_flash_attention(dtype: torch.dtype, head_width: int) -> bool:
    """Whether PyTorch's variable-length flash attention can run such heads here."""
    return (
        CUDA
        and dtype == torch.bfloat16
        and head_width <= 256
        and head_width % 8 == 0
        and torch.cuda.get_device_capability() >= (8, 0)
    )


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in host memory, from which it can return to the device quickly."""
    return tensor.cpu().pin_memory() if CUDA else tensor
