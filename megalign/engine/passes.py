"""Run one pass of a model over a list of groups, and collect its outputs or its loss's metrics from all the ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from megalign.bridge.model import MegatronModel
from megalign.bridge.model_spec import ModelSpec
from megalign.data.sample import Group, flatten_groups, has_images
from megalign.engine.batch import Batch, Totals
from megalign.engine.heads.head import output_names
from megalign.engine.heads.logprobs import Softmax
from megalign.engine.loss import LossFunction, Outputs
from megalign.engine.optimizer import Optimizer
from megalign.engine.packing import Packer, PackingCache
from megalign.engine.results import MetricSums, OutputLayout, OutputTable
from megalign.engine.schedule import HeadRequest, PipelineRunner
from megalign.engine.settings import Moe
from megalign.engine.sizing import MicrobatchSize
from megalign.engine.tree import PrefixTree
from megalign.engine.usage import UsageCounter
from megalign.errors import UserError
from megalign.hf.vision.tower import VisionTower
from megalign.modeling.microbatch import AuxLoss, MetadataBuilder
from megalign.platform.device import device

MIN_SHARING_GAIN = 0.02
"""If sharing prefixes saves less than this fraction of a microbatch, unshared flash attention is faster."""
SAMPLES_PER_CHECK = 64
"""Token ids are checked for this many samples at a time, so that a large step is not copied whole."""


@dataclass(frozen=True)
class PackedBatch:
    """All that a pass needs to know of the whole batch. It does not depend on the samples' values.

    Making it takes time in proportion to the number of ranks, so a training run makes it ahead, on a thread.
    """

    microbatches: list[list[int]]
    """The indices of the groups in each of this replica's microbatches."""
    trees: list[PrefixTree]
    totals: Totals
    layout: OutputLayout
    has_images: bool
    replays_experts: bool


class Passes:
    """Packs a call's groups into microbatches, and runs them through one model."""

    def __init__(self, spec: ModelSpec, model: MegatronModel, size: MicrobatchSize, share: bool, moe: Moe) -> None:
        architecture, parallel = spec.checkpoint.architecture, spec.parallel
        assert parallel.dp
        self.architecture, self.model, self.chunks, self.moe = architecture, model, model.chunks, moe
        packer = Packer(
            budget=size.tokens,
            limit=size.limit,
            share=share,
            min_saving=MIN_SHARING_GAIN if spec.attention.unshared else 0.0,
            attention_cost=architecture.attention_cost(),
            ranks=parallel.dp,
            stages=parallel.pp,
            interleaved=parallel.vpp > 1,
        )
        self.usage = UsageCounter(architecture, frozen=bool(spec.adapters))
        metadata_builder = MetadataBuilder(architecture, model.config, spec.attention, spec.checkpoint.vision)
        # A patch's activations are about as large as a token's. A projector's are negligible.
        kept_patches = math.inf if spec.vision.train == "projector" else 0 if spec.recompute else size.tokens
        self.runner = PipelineRunner(
            packer, metadata_builder, architecture, self.usage, spec.kernel_choice.onednn, kept_patches
        )
        self.sum_metrics = MetricSums()
        self.packing_cache = PackingCache(self._pack)

    def packed(self, groups: Sequence[Group], reference: bool = False) -> PackedBatch:
        """Check and pack the groups, unless `prefetch` has. Every rank checks all of them, so all fail together."""
        _check_groups(groups)
        packed = self.packing_cache.find(groups)
        if packed is None or (reference and packed.replays_experts):
            return self._pack(groups, reference)
        return packed

    def prefetch(self, groups: Sequence[Group]) -> PackedBatch | None:
        """Pack the groups for later passes. If they are not valid, return None, and leave the error to those passes."""
        try:
            _check_groups(groups)
            return self.packing_cache.prefetch(groups)
        except UserError:
            return None

    def _pack(self, groups: Sequence[Group], reference: bool = False) -> PackedBatch:
        self._check_tokens(groups)
        groups = self._with_replayed_experts(groups, reference)
        replays_experts = any(sample.experts is not None for sample in flatten_groups(groups))
        microbatches, trees = self.runner.pack(groups)
        totals, layout = Totals.of(groups), OutputLayout.of(groups)
        return PackedBatch(microbatches, trees, totals, layout, has_images(groups), replays_experts)

    def _check_tokens(self, groups: Sequence[Group]) -> None:
        vocabulary = self.architecture.vocab_size
        for samples in batched(flatten_groups(groups), SAMPLES_PER_CHECK):
            tokens = np.concatenate([sample.tokens for sample in samples])
            for token in (tokens.min(), tokens.max()):
                if not 0 <= token < vocabulary:
                    raise UserError(f"token id {token} is outside the model's vocabulary of {vocabulary}")
        limit = self.architecture.max_length
        if limit and (length := max(max(each.branch_lengths) for each in flatten_groups(groups))) > limit:
            raise UserError(
                f"a sample has {length} tokens, but this model's longrope is implemented only up to {limit}"
            )

    def tower_for(self, packed: PackedBatch) -> VisionTower | None:
        """Return the model's vision tower if any sample has an image. A frozen tower is loaded only then."""
        return self.model.tower if packed.has_images else None

    def _with_replayed_experts(self, groups: Sequence[Group], reference: bool = False) -> Sequence[Group]:
        """Return the groups with only the recorded experts that this pass replays, after checking those.

        Recorded experts are the policy's, so the reference model, a critic and a reward model choose their own.
        """
        recorded = [sample.experts for sample in flatten_groups(groups) if sample.experts is not None]
        if recorded and (reference or self.architecture.scalar_head):
            return [[sample.without_experts() for sample in group] for group in groups]
        moe, shape = self.architecture.experts, self.architecture.routing_shape
        for experts in recorded:
            if not moe:
                raise UserError("a sample has experts to replay, but this model is not a mixture of experts")
            if experts.shape[1:] != shape:
                raise UserError(
                    f"a sample's experts are for (expert layers, experts per token) = {experts.shape[1:]}, "
                    f"but this model has {shape}"
                )
            if experts.max() >= moe.count:
                raise UserError(f"a sample names expert {experts.max()}, but this model has only {moe.count} experts")
        return groups

    def softmax(self, temperature: float, entropy: bool = False) -> Softmax:
        if not 0 < temperature < math.inf:
            raise UserError(f"temperature must be above 0, not {temperature}")
        return Softmax(self.architecture.vocab_size, self.architecture.logit_cap, temperature, entropy)

    def outputs(self, packed: PackedBatch, request: HeadRequest, tower: VisionTower | None) -> OutputTable:
        """Run a forward pass, and return every sample's outputs on every rank."""
        names = output_names(self.architecture, request.softmax, request.run_teacher is not None)
        table = OutputTable(packed.layout, names)

        def store(indices: list[int], out: Outputs) -> None:
            if self.runner.is_reporting_rank:
                table.add(indices, out)

        self.runner.run(self.chunks, packed.microbatches, packed.trees, request, store, backward=False, tower=tower)
        table.gather()
        return table

    def metrics(
        self,
        groups: Sequence[Group],
        packed: PackedBatch,
        loss: LossFunction,
        totals: Totals,
        request: HeadRequest,
        optimizer: Optimizer | None = None,
    ) -> dict[str, float]:
        """Apply the loss to each microbatch, and return its metrics. With an `optimizer`, also run backward."""
        # The terms stay on the device until the pass ends, so that no microbatch waits for the one before.
        terms: list[tuple[str, Tensor]] = []

        def apply_loss(indices: list[int], out: Outputs) -> Tensor:
            result = loss(out, Batch([groups[index] for index in indices], totals, device()))
            terms.extend((name, term.detach()) for name, term in {"loss": result.value, **result.metrics}.items())
            return result.value

        aux_loss = None
        if optimizer and self.moe.aux_loss:
            moe_layers = sum(layer.sparse for layer in self.architecture.layers)
            aux_loss = AuxLoss(self.moe.aux_loss, totals.input_tokens * moe_layers)
        chunks = optimizer.chunks if optimizer else self.chunks
        backward, tower = optimizer is not None, self.tower_for(packed)
        computed = self.runner.run(
            chunks, packed.microbatches, packed.trees, request, apply_loss, backward, aux_loss, tower
        )
        if optimizer:
            optimizer.sum_tower_gradients()
        reported = [*terms, ("computed_tokens", torch.tensor(computed))] if self.runner.is_reporting_rank else []
        metrics = self.sum_metrics(reported + [("aux_loss", term) for term in (aux_loss.shares if aux_loss else [])])
        computed = round(metrics.pop("computed_tokens"))
        return metrics | {"tokens": packed.totals.input_tokens, "computed_tokens": computed}


def _check_groups(groups: Sequence[Group]) -> None:
    if not groups or not all(issubclass(kind, Sequence) for kind in set(map(type, groups))) or not all(groups):
        raise UserError("give at least one group, and make each a list of at least one Sample")
