import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from megalign.platform.device import is_out_of_memory, on_one_cpu_thread


def test_the_tf32_that_an_ngc_image_forces_and_that_convolutions_default_to_is_turned_off():
    forced = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1", "NVIDIA_TF32_OVERRIDE": "1"}
    flags = "torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32"
    show = f"print({flags}, sum('TF32' in name for name in os.environ))"
    program = f"import os, torch; {show}; import megalign.platform.device; {show}"
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | forced, text=True)
    assert printed.splitlines() == ["True True 2", "False False 0"]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("NCCL error: unhandled cuda error. Last error: Cuda failure 2 'out of memory'", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_a_librarys_own_failure_to_allocate_counts_as_out_of_memory(message, expected):
    assert is_out_of_memory(RuntimeError(message)) is expected


def test_the_cpu_threads_come_back_after_a_failed_transfer(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    with pytest.raises(OSError, match="on 1 thread"), on_one_cpu_thread():
        raise OSError(f"on {torch.get_num_threads()} thread")
    assert torch.get_num_threads() == 3
