"""Causal attention over packed samples that share no prefix, in one call of a variable-length kernel.

Queries and outputs are [tokens, heads, width]. Keys and values are [tokens, key-value heads, width].
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import activate_flash_attention_impl

from megalign.bridge.attention import Scoring
from megalign.bridge.attention_kernels import widen
from megalign.bridge.segments import Segment
from megalign.platform.device import on_device


@cache
def _use_flash_attention_3() -> None:
    activate_flash_attention_impl("FA3")


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class VarlenAttention:
    """The attention of one microbatch. `kernel` is `flash`, `flash3` or `cudnn`."""

    def __init__(self, kernel: str, segments: Sequence[Segment]) -> None:
        if kernel == "flash3":
            _use_flash_attention_3()
        lengths = [segment.stop - segment.start for segment in segments]
        self.kernel, self.longest = kernel, max(lengths)
        if kernel == "cudnn":
            # cuDNN builds a plan for each count of samples and longest length, so both are rounded up.
            self.longest = _power_of_two(max(self.longest, 128))
            lengths += [0] * (_power_of_two(len(lengths)) - len(lengths))
        self.bounds = on_device(np.cumsum([0, *lengths], dtype=np.int32))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: None, scoring: Scoring) -> Tensor:
        width, v = v.shape[-1], widen(v, q)
        packing = self.bounds, self.bounds, self.longest, self.longest
        if self.kernel == "cudnn":
            out, *_ = torch.ops.aten._cudnn_attention_forward(
                q, k, v, None, *packing, compute_log_sumexp=True, is_causal=True, scale=scoring.scale
            )
        else:
            # This is the operator under `varlen_attn`, whose own arguments differ between PyTorch's versions.
            out, *_ = torch.ops.aten._flash_attention_forward(
                *(q, k, v, *packing),
                dropout_p=0.0,
                is_causal=True,
                return_debug_mask=False,
                scale=scoring.scale,
                window_size_left=-1 if scoring.window is None else scoring.window - 1,
                window_size_right=0,
            )
        return out if width == out.shape[-1] else out[..., :width]
