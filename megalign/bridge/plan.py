"""All that the layers need to know of a microbatch, and the part of it that this rank computes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import megalign.platform.adapt  # noqa: F401
from megalign.bridge.architecture import Architecture, Rope
from megalign.bridge.attention import Kernel, Piece
from megalign.bridge.attention_kernels import Flash, HostFlash, Tiled
from megalign.bridge.context import BLOCKS, deal_tokens, own_segments, positions_of
from megalign.bridge.segments import Segment
from megalign.platform.device import device, has_flash_attention, on_device
from megalign.platform.fusion import fused

from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams

FP8_ROWS = 16


@dataclass
class Balance:
    """The routers' auxiliary loss over one step."""

    coefficient: float
    terms: int
    """The step's tokens, as the data has them, times the layers that have experts."""
    shares: list[Tensor] = field(default_factory=list)


@dataclass(kw_only=True)
class Plan(PackedSeqParams):
    """Megatron hands it to every attention and router, when recomputing too."""

    places: NDArray[np.int64] = field(repr=False)
    """Where this rank's tokens lie in the microbatch."""
    kernel: Kernel
    pieces: list[Piece]
    turns: dict[Rope, tuple[Tensor, Tensor]] = field(repr=False)
    balance: Balance | None
    uses: Tensor | None = field(repr=False)
    """For each token that this rank's routers see, how many samples it is a part of: 0 for filler."""

    def rotate(self, heads: Tensor, rope: Rope | None) -> Tensor:
        """RoPE on [tokens, heads, width]. It may reorder channels, which the product of a query and a key ignores."""
        if rope is None:
            return heads.contiguous()
        return turned(heads, *self.turns[rope], rope.interleaved)


@fused
def turned(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width = cos.shape[-1]
    part = heads if width == heads.shape[-1] else heads[..., :width]
    if interleaved:
        part = part.unflatten(-1, (-1, 2)).mT.flatten(-2)
    part = torch.addcmul(part * cos, part.roll(width // 2, -1), sin)
    return part if width == heads.shape[-1] else torch.cat([part, heads[..., width:]], -1)


def _kernel(model: Architecture, dtype: torch.dtype) -> Kernel:
    if model.sinks or model.attention_cap is not None or model.value_width > model.head_width:
        return Tiled()
    if device().type == "cpu":
        return HostFlash()
    return Flash() if has_flash_attention(dtype, model.head_width) else Tiled()


class Planner:
    """Makes the plans of one model."""

    def __init__(self, model: Architecture, config: Any) -> None:
        self.dtype = config.params_dtype
        self.kernel = _kernel(model, self.dtype)
        # Megatron's RoPE ignores position ids, and knows fewer scalings.
        ropes = {layer.rope for layer in model.layers if layer.rope}
        self.frequencies = {rope: torch.tensor(rope.frequencies, device=device()) for rope in ropes}
        self.cp, self.tp = parallel_state.get_context_parallel_group(), parallel_state.get_tensor_model_parallel_group()
        # Bridge's LoRA needs a multiple of tp even without sequence parallelism.
        each = self.tp.size() * (FP8_ROWS if config.fp8 else 1)
        self.multiple = self.cp.size() * math.lcm(each, BLOCKS) if self.cp.size() > 1 else each
        """A microbatch's length has to be one of this."""

    def __call__(self, segments: Sequence[Segment], uses: NDArray[np.int64], balance: Balance | None) -> Plan:
        dealt = deal_tokens(segments, self.cp.size())
        places, segments = dealt[self.cp.rank()], own_segments(segments, dealt, self.cp.rank())
        positions = on_device(positions_of(segments))
        routed = uses[places].reshape(self.tp.size(), -1)[self.tp.rank()]
        return Plan(
            places=places,
            kernel=self.kernel,
            pieces=[Piece.of(part) for part in self.kernel.split(segments)],
            turns={rope: self._turns(rope, positions) for rope in self.frequencies},
            balance=balance,
            uses=on_device(routed).float() if balance else None,
        )

    def _turns(self, rope: Rope, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None, None].float() * self.frequencies[rope]
        cos, sin = angles.cos() * rope.amplitude, angles.sin() * rope.amplitude
        return torch.cat([cos, cos], -1).to(self.dtype), torch.cat([-sin, sin], -1).to(self.dtype)
