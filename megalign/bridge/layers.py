"""What we supply to a Megatron model: attention, positions, norms and the embedding's pad row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import megalign.platform.adapt  # noqa: F401
from megalign.bridge.attention import Flash, Kernel, Piece, Tiled, TreeAttention
from megalign.bridge.families import attention_windows, head_width
from megalign.bridge.segments import Segment
from megalign.platform.device import device, has_flash_attention

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules


@dataclass(kw_only=True)
class Plan(PackedSeqParams):
    """A microbatch's tree, as attention reads it. Megatron hands it to every layer, when recomputing too."""

    kernel: Kernel
    pieces: list[Piece]
    cos: Tensor = field(repr=False)
    sin: Tensor = field(repr=False)

    def rotate(self, heads: Tensor) -> Tensor:
        """RoPE on [tokens, heads, width]."""
        return torch.addcmul(heads * self.cos, heads.roll(heads.shape[-1] // 2, -1), self.sin)


class Planner:
    """Makes the plans of one model."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype) -> None:
        self.kernel: Kernel = Flash() if has_flash_attention(dtype, head_width(config)) else Tiled()
        # Megatron's RoPE ignores position ids, and knows fewer scalings. The four families share Llama's.
        self.rotary = LlamaRotaryEmbedding(config).to(device())
        self.like = torch.empty(0, dtype=dtype, device=device())

    def __call__(self, segments: Sequence[Segment]) -> Plan:
        positions = np.concatenate([np.arange(segment.shared, len(segment.path)) for segment in segments])
        cos, sin = self.rotary(self.like, torch.from_numpy(positions).to(device())[None])
        sin[..., : sin.shape[-1] // 2].neg_()
        pieces = [Piece.of(part, device()) for part in self.kernel.split(segments)]
        return Plan(kernel=self.kernel, pieces=pieces, cos=cos[0, :, None], sin=sin[0, :, None])


class CoreAttention(torch.nn.Module):
    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window = window

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: None, *, packed_seq_params: Plan, **_: Any) -> Tensor:
        """Takes [tokens, 1, heads, width] and gives [tokens, 1, heads x width]."""
        plan = packed_seq_params
        q, k = plan.rotate(q.squeeze(1)), plan.rotate(k.squeeze(1))
        # A view of the values would keep the whole fused projection alive until the backward pass.
        v = v.squeeze(1).contiguous()
        return TreeAttention.apply(q, k, v, plan.kernel, plan.pieces, self.window).flatten(1).unsqueeze(1)


def rms_norm(config: Any, hidden_size: int, eps: float) -> torch.nn.RMSNorm:
    """Megatron's own wrapper of this class refuses sequence parallelism, which needs only a mark on the weight."""
    norm = torch.nn.RMSNorm(hidden_size, eps, device=device(), dtype=config.params_dtype)
    vars(norm.weight)["sequence_parallel"] = config.sequence_parallel
    return norm


def freeze_padding_row(embedding: torch.nn.Module, pad: int) -> None:
    """`transformers` gives the pad token's input embedding no gradient, even where that token ends a turn."""

    def detach_pads(module: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
        is_pad = args[0] == pad
        if module.reduce_scatter_embeddings:
            is_pad = is_pad.T.chunk(module.tp_group.size())[module.tp_group.rank()]
        return torch.where(is_pad[..., None], output.detach(), output)

    embedding.register_forward_hook(detach_pads)


def block_spec(config: PreTrainedConfig, layers: int, qk_norm: bool) -> TransformerBlockSubmodules:
    """Megatron's local layer spec, for the `layers` layers of this pipeline stage."""
    windows = attention_windows(config)
    spec = get_gpt_layer_local_spec(qk_layernorm=qk_norm, normalization="RMSNorm")
    layer = spec.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = rms_norm
    attention = layer.self_attention.submodules
    attention.core_attention = lambda layer_number, **_: CoreAttention(windows[layer_number - 1])
    if qk_norm:
        attention.q_layernorm = attention.k_layernorm = rms_norm
    return TransformerBlockSubmodules(layer_specs=[spec] * layers, layer_norm=rms_norm)
