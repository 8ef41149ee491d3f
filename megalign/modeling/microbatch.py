"""The per-microbatch data that attention and routers need: this rank's tokens, the RoPE tables and the kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import megalign.platform.patches.import_megatron  # noqa: F401
from megalign.hf.architecture import Architecture, RopeConfig
from megalign.hf.vision.architecture import VisionArchitecture
from megalign.modeling.attention.flex import BLOCK, tree_attention, tree_masks
from megalign.modeling.attention.kernels import CpuFlashKernel, TiledKernel
from megalign.modeling.attention.segmented import Kernel, ScoreParams, SegmentIndices, TreeAttention, with_all_keys
from megalign.modeling.attention.selection import AttentionChoice
from megalign.modeling.attention.varlen import CudnnAttention, FlashAttention
from megalign.modeling.context_parallel import BLOCKS_PER_RANK, local_segments, partition_tokens, token_positions
from megalign.modeling.images import ImageInputs, PassFeatures
from megalign.modeling.recurrent.tree_scan import ScanPlan
from megalign.modeling.segments import Segment, split_at_bidirectional, within_chunks
from megalign.platform.device import device, on_device
from megalign.platform.fusion import fused

from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams

FP8_TOKEN_MULTIPLE = 16

Attend = Callable[[Tensor, Tensor, Tensor, Any, ScoreParams], Tensor]
"""The attention function of one microbatch. It takes a layer's queries, keys, values, sinks and `ScoreParams`."""


@dataclass
class AuxLoss:
    """The routers' auxiliary (load-balancing) loss over one step."""

    coefficient: float
    denominator: int
    """The loss's denominator: the step's tokens, counted before prefixes are shared, times the number of MoE layers."""
    shares: list[Tensor] = field(default_factory=list)
    """The scalar that each router added for each microbatch. Summed over all ranks, they give the step's loss."""


@dataclass(frozen=True)
class MicrobatchImages:
    """What the images of a whole microbatch change for the language model."""

    features: PassFeatures
    sources: NDArray[np.int64]
    """Each token's index in `features`, or -1 if it is no image token: [tokens]."""
    positions: NDArray[np.int64] | None
    """Each token's position for RoPE, if the model's positions have three axes: [tokens, 3]."""
    bidirectional: Sequence[range]
    """The runs of tokens that attend to each other in both directions."""


@dataclass(kw_only=True)
class MicrobatchMetadata(PackedSeqParams):
    """The data of one microbatch that our layers need.

    It extends `PackedSeqParams` because Megatron passes that to every attention and router, also when recomputing.
    """

    token_indices: NDArray[np.int64] = field(repr=False)
    """The indices in the microbatch of this context-parallel rank's tokens: [tokens]."""
    positions: Tensor = field(repr=False)
    """The position of each of those tokens within its own sample: [tokens]."""
    attend: Attend = field(repr=False)
    scan: ScanPlan | None = field(repr=False)
    """The order in which recurrent layers go through the tree, if the model has any."""
    indexer_segments: list[SegmentIndices] | None = field(repr=False)
    """The segments for sparse attention's indexer. None means that every query sees all its keys."""
    rope_tables: dict[RopeConfig, tuple[Tensor, Tensor]] = field(repr=False)
    """The cosines and signed sines for each RoPE of the model, both [tokens, 1, rotated channels]."""
    aux_loss: AuxLoss | None
    uses: Tensor | None = field(repr=False)
    """The number of samples that contain each token of this rank's routers, or 0 for padding: [tokens / tp]."""
    experts: Tensor | None = field(repr=False)
    """The experts to replay for those tokens, or -1: [tokens / tp, expert layers, experts per token]."""
    images: ImageInputs | None = field(repr=False)
    """The image tokens among this rank's hidden states, if the microbatch has an image."""

    def apply_rope(self, heads: Tensor, rope: RopeConfig | None) -> Tensor:
        """Apply RoPE to [tokens, heads, head_dim]. This may reorder channels, which query-key dot products ignore."""
        if rope is None:
            return heads.contiguous()
        return apply_rope(heads, *self.rope_tables[rope], rope.interleaved)


def rope_formula(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Apply RoPE to the first channels of [tokens, heads, head_dim], and return the same shape.

    `cos` and `sin` are [tokens, 1, rotated channels], and the first half of `sin` is negated.
    """
    width = cos.shape[-1]
    rotated = heads if width == heads.shape[-1] else heads[..., :width]
    if interleaved:
        rotated = rotated.unflatten(-1, (-1, 2)).mT.flatten(-2)
    rotated = torch.addcmul(rotated * cos, rotated.roll(width // 2, -1), sin)
    return rotated if width == heads.shape[-1] else torch.cat([rotated, heads[..., width:]], -1)


apply_rope = fused(rope_formula)


class MetadataBuilder:
    """A factory for the `MicrobatchMetadata` of one model's microbatches."""

    def __init__(
        self, model: Architecture, config: Any, attention: AttentionChoice, vision: VisionArchitecture | None = None
    ) -> None:
        self.sequence_parallel = config.sequence_parallel
        self.dtype, self.attention = config.params_dtype, attention
        self.model = model
        self.windows = {layer.window for layer in model.attentions}
        self.chunk = next((layer.window for layer in model.attentions if layer.chunked), None)
        # Megatron's RoPE is not used, because it ignores position ids and supports fewer scaling methods.
        ropes = {layer.rope for layer in model.attentions if layer.rope}
        self.frequencies = {rope: torch.tensor(rope.frequencies, device=device()) for rope in ropes}
        axes = {rope: vision.rope_axes(len(rope.frequencies)) for rope in ropes} if vision else {}
        self.rope_axes = {rope: torch.tensor(each, device=device()) for rope, each in axes.items() if each}
        self.cp, self.tp = parallel_state.get_context_parallel_group(), parallel_state.get_tensor_model_parallel_group()
        # Bridge's LoRA needs a multiple of tp even without sequence parallelism.
        per_rank = self.tp.size() * (FP8_TOKEN_MULTIPLE if config.fp8 else 1)
        if attention.tree == "flex":
            per_rank = math.lcm(per_rank, BLOCK)
        if self.cp.size() > 1:
            per_rank = math.lcm(per_rank, BLOCKS_PER_RANK)
        self.multiple = self.cp.size() * per_rank
        """The number that a microbatch's padded length must be a multiple of."""

    def __call__(
        self,
        segments: Sequence[Segment],
        uses: NDArray[np.int64],
        aux_loss: AuxLoss | None,
        experts: NDArray[np.int16] | None = None,
        images: MicrobatchImages | None = None,
    ) -> MicrobatchMetadata:
        """Build a microbatch's metadata.

        `uses` is [tokens]: the number of samples that contain each token. `experts` are those to replay, [tokens,
        expert layers, experts per token].
        """
        tokens_by_rank = partition_tokens(segments, self.cp.size())
        token_indices = tokens_by_rank[self.cp.rank()]
        positions = on_device(token_positions(segments)[token_indices])
        router_tokens = token_indices.reshape(self.tp.size(), -1)[self.tp.rank()]
        recurrent, indexer = self.model.recurrent, self.model.indexer
        indexer_segments = None
        if indexer and any(len(segment.path) > indexer.top_k for segment in segments):
            indexer_segments = self._local_indices(segments, tokens_by_rank)
            attend = self._by_segment(TiledKernel(), indexer_segments)
        else:
            attend = self._attention_function(segments, tokens_by_rank, images.bidirectional if images else ())
        rope_positions, image_inputs = positions, None
        if images:
            sources = images.sources[router_tokens if self.sequence_parallel else token_indices]
            rows = np.flatnonzero(sources >= 0)
            image_inputs = ImageInputs(images.features, on_device(rows), on_device(sources[rows]))
            if images.positions is not None:
                rope_positions = on_device(images.positions[token_indices])
        return MicrobatchMetadata(
            token_indices=token_indices,
            positions=positions,
            attend=attend,
            scan=ScanPlan.of(segments, tokens_by_rank.ravel(), recurrent) if recurrent else None,
            indexer_segments=indexer_segments,
            rope_tables={rope: self._cos_sin(rope, rope_positions) for rope in self.frequencies},
            aux_loss=aux_loss,
            uses=on_device(uses[router_tokens]).float() if aux_loss else None,
            experts=None if experts is None else on_device(experts[router_tokens]),
            images=image_inputs,
        )

    def _attention_function(
        self, segments: Sequence[Segment], tokens_by_rank: NDArray[np.int64], bidirectional: Sequence[range]
    ) -> Attend:
        is_varlen = self.attention.unshared and not bidirectional and not any(segment.shared for segment in segments)
        if self.attention.tree == "flex" and not is_varlen:
            masks = tree_masks(segments, tokens_by_rank, self.cp.rank(), self.windows, bool(self.chunk), bidirectional)
            return lambda q, k, v, sinks, scoring: with_all_keys(
                lambda k, v: tree_attention(q, k, v, sinks, masks[scoring.window], scoring), k, v, self.cp
            )

        def over(segments: Sequence[Segment]) -> Attend:
            if self.attention.unshared == "cudnn" and is_varlen:
                return CudnnAttention(segments)
            if self.attention.unshared and is_varlen:
                return FlashAttention(self.attention.unshared, segments)
            kernel = CpuFlashKernel() if self.attention.tree == "cpu" else TiledKernel()
            return self._by_segment(kernel, self._local_indices(segments, tokens_by_rank))

        if not self.chunk:
            return over(split_at_bidirectional(segments, bidirectional) if bidirectional else segments)
        whole, chunked = over(segments), over(within_chunks(segments, self.chunk))
        return lambda q, k, v, sinks, scoring: (chunked if scoring.chunked else whole)(q, k, v, sinks, scoring)

    def _local_indices(self, segments: Sequence[Segment], tokens_by_rank: NDArray[np.int64]) -> list[SegmentIndices]:
        return [SegmentIndices.of(segment) for segment in local_segments(segments, tokens_by_rank, self.cp.rank())]

    def _by_segment(self, kernel: Kernel, indices: list[SegmentIndices]) -> Attend:
        return lambda q, k, v, sinks, scoring: TreeAttention.apply(q, k, v, sinks, kernel, indices, scoring, self.cp)

    def _cos_sin(self, rope: RopeConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tables that `rope_formula` takes, for `positions` of [tokens] or [tokens, 3]."""
        by_frequency = positions[:, None] if positions.ndim == 1 else positions.index_select(1, self.rope_axes[rope])
        angles = by_frequency[:, None].float() * self.frequencies[rope]
        cos, sin = angles.cos() * rope.amplitude, angles.sin() * rope.amplitude
        return torch.cat([cos, cos], -1).to(self.dtype), torch.cat([-sin, sin], -1).to(self.dtype)
