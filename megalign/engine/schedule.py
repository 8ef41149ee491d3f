"""Run microbatches through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor

import megalign.platform.patches.import_megatron  # noqa: F401
from megalign.data.sample import Group
from megalign.engine.heads.head import OutputHead
from megalign.engine.heads.kl import TeacherOutputs
from megalign.engine.heads.logprobs import Softmax
from megalign.engine.images import ImagePass
from megalign.engine.loss import Outputs
from megalign.engine.packing import Packer
from megalign.engine.tree import PrefixTree
from megalign.engine.usage import UsageCounter
from megalign.hf.architecture import Architecture
from megalign.hf.vision.tower import VisionTower
from megalign.modeling.microbatch import AuxLoss, MetadataBuilder
from megalign.platform import stall
from megalign.platform.device import has_device_memory, on_device
from megalign.platform.matmul import through_onednn

from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import _build_default_pg_collection
from megatron.core.utils import get_model_config


class KnownShapeCommunicator(P2PCommunicator):
    """A pipeline communicator that computes the shapes which it will receive, since every stage knows the packing.

    Megatron's own exchange of shapes would make the CPU wait for the device in each microbatch.
    """

    def __init__(self, config: Any, lengths: Sequence[int]) -> None:
        """Prepare for a pass whose microbatches have `lengths` tokens."""
        group = parallel_state.get_pipeline_model_parallel_group()
        super().__init__(group, config)
        sequence_shards = config.context_parallel_size * (
            config.tensor_model_parallel_size if config.sequence_parallel else 1
        )
        shapes = [(length // sequence_shards, 1, config.hidden_size) for length in lengths]
        chunks = config.virtual_pipeline_model_parallel_size or 1

        def incoming_shapes(is_edge: bool) -> Iterator[tuple[int, int, int]]:
            # Each virtual stage in turn takes a round of microbatches. The model's two ends receive from one side only.
            for round_ in batched(shapes, config.microbatch_group_size_per_vp_stage or group.size()):
                yield from round_ * (chunks - 1 if is_edge else chunks)

        self.activations = incoming_shapes(group.rank() == 0)
        self.gradients = incoming_shapes(group.rank() == group.size() - 1)

    def _communicate_shapes(self, _next: Any, _previous: Any, recv_prev: bool, recv_next: bool) -> tuple[Any, Any]:
        return next(self.activations) if recv_prev else None, next(self.gradients) if recv_next else None


OutputCallback = Callable[[list[int], Outputs], Tensor | None]
"""A function of a microbatch's group indices and outputs, which returns the loss to differentiate, if any."""


@dataclass(frozen=True)
class HeadRequest:
    """The outputs that a call asks the head to compute."""

    softmax: Softmax
    run_teacher: Callable[[list[PrefixTree]], list[TeacherOutputs]] | None = None
    """A function that runs a teacher on the same trees, so that its hidden states are on the ranks that need them."""


class PipelineRunner:
    """Packs groups into microbatches, and runs this data-parallel replica's through the model."""

    def __init__(
        self,
        packer: Packer,
        metadata_builder: MetadataBuilder,
        model: Architecture,
        usage: UsageCounter,
        onednn: bool,
        kept_patches: float,
    ) -> None:
        """`kept_patches` limits the activations that a vision tower which learns keeps for its backward pass."""
        self.kept_patches = kept_patches
        self.packer = packer
        self.metadata_builder = metadata_builder
        self.model = model
        self.usage = usage
        self.onednn = onednn

    def pack(self, groups: Sequence[Group]) -> tuple[list[list[int]], list[PrefixTree]]:
        """Return the group indices and the prefix tree of each of this replica's microbatches."""
        return self.packer.pack(parallel_state.get_data_parallel_rank(), self.metadata_builder.multiple, groups)

    def run(
        self,
        chunks: list[Any],
        microbatches: list[list[int]],
        trees: list[PrefixTree],
        request: HeadRequest,
        on_outputs: OutputCallback,
        backward: bool,
        aux_loss: AuxLoss | None = None,
        tower: VisionTower | None = None,
    ) -> int:
        """Run a pass, and return the number of tokens that this replica computed.

        `microbatches` has the indices of each microbatch's groups, and `trees` has its tokens.
        The ranks of the last stage call `on_outputs` for each microbatch. A `tower` is given if any group has an image.
        """
        teacher_results = dict(enumerate(request.run_teacher(trees) if request.run_teacher else []))

        def compute_outputs(microbatch: int, head: OutputHead, **megatron_args: Any) -> dict[str, Tensor]:
            return head(request.softmax, teacher_results.pop(microbatch, None), **megatron_args)

        def compute_loss(microbatch: int, outputs: dict[str, Tensor]) -> Tensor:
            # Other ranks wait for this backward pass, so it has to reach every head even if the loss does not.
            anchor = torch.stack([output[:0].sum() for output in outputs.values()]).sum()
            loss = on_outputs(microbatches[microbatch], Outputs(**outputs)) if microbatches[microbatch] else None
            return anchor if loss is None else anchor + loss

        self._run_schedule(chunks, trees, compute_outputs, compute_loss, backward, aux_loss, tower)
        return sum(len(tree.tokens) for tree in trees)

    @property
    def is_reporting_rank(self) -> bool:
        """Whether this rank reports its replica's results. The last stage's ranks all have them, so only one may."""
        return (
            parallel_state.is_pipeline_last_stage()
            and self.metadata_builder.tp.rank() == self.metadata_builder.cp.rank() == 0
        )

    def run_teacher(
        self, chunks: list[Any], softmax: Softmax, reverse: bool, trees: list[PrefixTree], tower: VisionTower | None
    ) -> list[TeacherOutputs]:
        """Run this model as a teacher. Return one result for each tree on the last stage, and none on the others."""
        teacher_results: list[TeacherOutputs] = []

        def keep(_: int, outputs: dict[str, Tensor]) -> Tensor:
            # The teacher leaves the device after this pass, so its head needs a copy that stays.
            weight = (
                teacher_results[0].weight
                if teacher_results
                else outputs["weight"].detach().to(copy=has_device_memory())
            )
            teacher_results.append(TeacherOutputs(outputs["hidden"], weight, softmax, reverse))
            return outputs["hidden"].new_zeros(())

        # The recorded experts are the student's.
        trees = [replace(tree, experts=None) for tree in trees]
        self._run_schedule(
            chunks,
            trees,
            lambda _, head, **megatron_args: head.teacher_outputs(**megatron_args),
            keep,
            backward=False,
            tower=tower,
        )
        return teacher_results

    def _run_schedule(
        self,
        chunks: list[Any],
        trees: list[PrefixTree],
        compute_outputs: Callable[..., dict[str, Tensor]],
        compute_loss: Callable[[int, dict[str, Tensor]], Tensor],
        backward: bool,
        aux_loss: AuxLoss | None = None,
        tower: VisionTower | None = None,
    ) -> None:
        with through_onednn(self.onednn):
            images = tower and ImagePass(tower, trees, backward and tower.learns, self.kept_patches)

        def forward_step(remaining: Iterator[tuple[int, PrefixTree]], chunk: Any) -> tuple[Any, Any]:
            microbatch, tree = next(remaining)
            stall.heartbeat()
            metadata = self.metadata_builder(
                tree.segments, tree.uses, aux_loss, tree.experts, images.of_microbatch(tree) if images else None
            )
            output = chunk(
                input_ids=on_device(tree.tokens[metadata.token_indices])[None],
                position_ids=None,
                attention_mask=None,
                packed_seq_params=metadata,
                output_processor=partial(
                    compute_outputs,
                    microbatch,
                    OutputHead(self.model, self.metadata_builder, tree, metadata.token_indices),
                ),
            )
            return output, lambda outputs: (compute_loss(microbatch, outputs), 0, None)

        for tree in trees:
            self.usage.count(tree, backward)
        for chunk in chunks:
            chunk.train(backward)
        config = get_model_config(chunks[0])
        pipeline_args = {}
        if self.packer.stages > 1:
            communicator = KnownShapeCommunicator(config, [len(tree.tokens) for tree in trees])
            pipeline_args = {"p2p_communicator": communicator, "pg_collection": _build_default_pg_collection()}
        with torch.set_grad_enabled(backward), through_onednn(self.onednn):
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[enumerate(trees) for _ in chunks],
                model=chunks,
                num_microbatches=len(trees),
                seq_length=self.packer.budget,
                micro_batch_size=1,
                forward_only=not backward,
                **pipeline_args,
            )
            if images:
                # Without sequence parallelism, all the tensor-parallel ranks have the gradients of the same tokens.
                images.backward(is_duplicate=not config.sequence_parallel and self.metadata_builder.tp.rank() > 0)
