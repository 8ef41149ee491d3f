"""The peak FLOP/s of this rank's device, and the peak memory that the rank has used."""

import resource
import time
from functools import cache

import torch

from megalign.platform.device import CUDA, device
from megalign.platform.matmul import through_onednn

# NVIDIA's figures for dense bf16 matrix multiplication. A GPU takes the first entry that its name contains.
PUBLISHED_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}


@cache
def peak_flops(dtype: torch.dtype, onednn: bool) -> float:
    """Return the device's peak FLOP/s, for computing MFU. It is NVIDIA's figure if we know one, or else measured."""
    name = torch.cuda.get_device_name() if CUDA and dtype == torch.bfloat16 else ""
    published = next((tflops for model, tflops in PUBLISHED_TFLOPS.items() if model in name), None)
    # Many CPUs have no instructions for bf16, and would take seconds to multiply large matrices.
    cpu_size = 1024 if dtype == torch.float32 else 256
    size = 8192 if CUDA else cpu_size
    with through_onednn(onednn):
        return published * 1e12 if published else _matmul_flops(dtype, size)


def _matmul_flops(dtype: torch.dtype, size: int, tries: int = 4) -> float:
    """Multiply two [size, size] matrices several times, and return the FLOP/s of the fastest try."""
    matrix = torch.ones(size, size, dtype=dtype, device=device())
    times = []
    for _ in range(tries):
        started = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def peak_memory() -> int:
    """Return the peak bytes of a GPU's tensors since the last call. On CPU, return the process's peak RSS."""
    if not CUDA:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak
