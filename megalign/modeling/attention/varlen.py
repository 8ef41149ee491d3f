"""Causal attention over packed samples that share no prefix, in one call of a variable-length kernel.

Queries and outputs are [tokens, heads, head_dim]. Keys and values are [tokens, key-value heads, head_dim].
"""

from collections.abc import Sequence
from functools import cache
from importlib import import_module

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import activate_flash_attention_impl

from megalign.modeling.attention.kernels import pad_head_dim
from megalign.modeling.attention.segmented import ScoreParams
from megalign.modeling.segments import Segment
from megalign.platform.device import on_device

MIN_CUDNN_SEQUENCES, MIN_CUDNN_LENGTH = 8, 1024
"""The smallest number of sequences, and the smallest bound on their length, that are passed to cuDNN."""


@cache
def _use_flash_attention_3() -> None:
    activate_flash_attention_impl("FA3")


class FlashAttention:
    """The attention of one microbatch. `kernel` is `flash`, or `flash3` for version 3."""

    def __init__(self, kernel: str, segments: Sequence[Segment]) -> None:
        if kernel == "flash3":
            _use_flash_attention_3()
        lengths = [segment.stop - segment.start for segment in segments]
        self.cu_seqlens = on_device(np.cumsum([0, *lengths], dtype=np.int32))
        self.max_seqlen = max(lengths)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: None, scoring: ScoreParams) -> Tensor:
        # This is the operator under `varlen_attn`, whose own arguments differ between PyTorch's versions.
        out, *_ = torch.ops.aten._flash_attention_forward(
            q,
            k,
            pad_head_dim(v, q),
            cum_seq_q=self.cu_seqlens,
            cum_seq_k=self.cu_seqlens,
            max_q=self.max_seqlen,
            max_k=self.max_seqlen,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=scoring.scale,
            window_size_left=-1 if scoring.window is None else scoring.window - 1,
            window_size_right=0,
        )
        return out if out.shape[-1] == v.shape[-1] else out[..., : v.shape[-1]]


class CudnnAttention:
    """The attention of one microbatch, from NVIDIA's package `nvidia-cudnn-frontend`.

    cuDNN builds a plan for each number of sequences and each bound on their length. Both are rounded up to a power of
    two, so that microbatches share their plans. The backward pass also needs a new plan for each total of tokens.
    """

    def __init__(self, segments: Sequence[Segment]) -> None:
        lengths = [segment.stop - segment.start for segment in segments]
        empty = [0] * (_power_of_two(len(lengths), MIN_CUDNN_SEQUENCES) - len(lengths))
        self.cu_seqlens = on_device(np.cumsum([0, *lengths, *empty], dtype=np.int32))
        self.max_seqlen = _power_of_two(max(lengths), MIN_CUDNN_LENGTH)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: None, scoring: ScoreParams) -> Tensor:
        out: Tensor
        out, _ = import_module("cudnn").sdpa_torch(
            q,
            k,
            v,
            scale=scoring.scale,
            is_causal=True,
            window_left=scoring.window or -1,
            cu_seqlens_q=self.cu_seqlens,
            cu_seqlens_kv=self.cu_seqlens,
            max_seqlen_q=self.max_seqlen,
            max_seqlen_kv=self.max_seqlen,
            return_lse=True,
        )
        return out


def _power_of_two(number: int, least: int) -> int:
    """Round a number up to a power of two, and to at least `least`."""
    return max(least, 1 << (number - 1).bit_length())
