"""A simulated H100: megalign's CUDA branch runs on the CPU with real numbers, under CUDA's rules.

It refuses an operation that mixes devices, and it counts kernel launches and host synchronisations. It cannot show
races between streams, NCCL's ordering, the real kernels' own faults, or FP8.
"""

import sys


def install(mode=None, transformer_engine=False):
    """Turn this process into one with a GPU. Call it before megalign's platform or Megatron is imported."""
    assert "megalign.platform.device" not in sys.modules and "megatron.core" not in sys.modules
    from tests.cuda.simulator import graphs, kernels, runtime, tensors, transfers

    runtime.install()
    graphs.install()
    kernels.install()
    transfers.install()
    tensors.install(mode or tensors.SimulatedGpu)
    if transformer_engine:
        from tests.cuda.simulator import transformer_engine as stand_in

        stand_in.install()

    import megalign.platform.patches.import_megatron  # noqa: F401
    from megalign.modeling.attention import selection
    from megalign.platform import capacity
    from megalign.platform.patches import cpu

    # The collectives really go through gloo.
    cpu.exchange_buckets_one_by_one()
    # Timing a matrix multiplication that is sized for a GPU would take a minute, and mean nothing.
    capacity._matmul_flops = lambda dtype, size: 989e12
    # cuDNN has no stand-in.
    selection.has_cudnn_attention = lambda: False
