"""Run microbatches through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

import megalign.platform.adapt  # noqa: F401
from megalign.bridge.architecture import Architecture
from megalign.bridge.layers import all_tokens
from megalign.bridge.plan import Balance, Plan, Planner
from megalign.data.sample import Group, samples_of
from megalign.engine.head import Softmax, TargetLogprobs, partial_values
from megalign.engine.loss import Outputs
from megalign.engine.packing import Packer
from megalign.engine.tree import Tree, build_tree
from megalign.platform import ranks
from megalign.platform.device import device

from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import ensure_params_ready

Finish = Callable[[list[int], Outputs], dict[str, Tensor]]
"""From a microbatch's group indices and outputs, to the tensors to report of it. "loss" is the one to differentiate."""


@dataclass(frozen=True)
class Pass:
    """What all the ranks did, the same on each."""

    reports: list[tuple[list[int], dict[str, NDArray[np.float32]]]]
    computed_tokens: int
    aux_loss: float


class Schedule:
    def __init__(self, packer: Packer, planner: Planner, model: Architecture) -> None:
        self.packer = packer
        self.planner = planner
        self.model = model

    def run(
        self,
        chunks: list[Any],
        groups: Sequence[Group],
        softmax: Softmax,
        finish: Finish,
        backward: bool,
        balance: Balance | None = None,
    ) -> Pass:
        names = ["values"] if self.model.scalar else ["logprobs", "entropy"]
        microbatches = self.packer.deal(groups)[parallel_state.get_data_parallel_rank()]
        trees = [
            build_tree(samples_of([groups[index] for index in indices]), self.packer.share, self.planner.multiple)
            for indices in microbatches
        ]
        finished: list[tuple[list[int], dict[str, Tensor]]] = []

        def loss_step(indices: list[int], outputs: Tensor) -> tuple[Tensor, int, None]:
            # Other ranks wait for this backward pass, so it has to reach the model even if the loss does not.
            loss = outputs[:0].sum()
            if indices:
                results = finish(indices, Outputs(**dict(zip(names, outputs, strict=False))))
                finished.append((indices, {name: result.detach() for name, result in results.items()}))
                loss = loss + results.get("loss", 0)
            return loss, 0, None

        def forward_step(remaining: Iterator[tuple[list[int], Tree]], chunk: Any) -> tuple[Tensor, Any]:
            indices, tree = next(remaining)
            plan = self.planner(tree.segments, tree.uses, balance)
            output = chunk(
                input_ids=_on_device(tree.tokens[plan.places])[None],
                position_ids=None,
                attention_mask=None,
                packed_seq_params=plan,
                output_processor=partial(self._head, tree, plan, softmax),
            )
            return output, partial(loss_step, indices)

        for chunk in chunks:
            chunk.train(backward)
        with torch.set_grad_enabled(backward):
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[zip(microbatches, trees, strict=True) for _ in chunks],
                model=chunks,
                num_microbatches=len(microbatches),
                seq_length=self.packer.budget,
                micro_batch_size=1,
                forward_only=not backward,
            )
        # Results stay on the device until here, so that no microbatch waits for the one before.
        reports = [
            (indices, {name: result.float().cpu().numpy() for name, result in results.items()})
            for indices, results in finished
        ]
        speaks = parallel_state.is_pipeline_last_stage() and self.planner.tp.rank() == self.planner.cp.rank() == 0
        own = (reports, sum(len(tree.tokens) for tree in trees)) if speaks else ([], 0)
        parts, counts, shares = zip(*ranks.gather((*own, float(sum(balance.shares)) if balance else 0.0)), strict=True)
        return Pass([report for part in parts for report in part], sum(counts), sum(shares))

    def _head(
        self,
        tree: Tree,
        plan: Plan,
        softmax: Softmax,
        hidden_states: Tensor,
        output_layer: Any,
        output_weight: Tensor | None,
        config: Any,
        **_: Any,
    ) -> Tensor:
        """From the last layer's [tokens, 1, width] to [kinds of output, samples, scored tokens]."""
        group = self.planner.tp
        hidden = all_tokens(hidden_states, config.sequence_parallel)
        own = np.flatnonzero(np.isin(tree.sources, plan.places))
        hidden = hidden.squeeze(1).index_select(0, _on_device(np.searchsorted(plan.places, tree.sources[own])))
        weight = output_layer.weight if output_weight is None else output_weight
        # The output layer is never called, so its hook never waits for an overlapped gather.
        ensure_params_ready([weight])
        if self.model.scalar:
            outputs = tensor_parallel.reduce_from_tensor_model_parallel_region(partial_values(hidden, weight, group))
        else:
            outputs = TargetLogprobs.apply(hidden, weight, _on_device(tree.targets[own]), softmax, group)
        if self.planner.cp.size() == 1:
            return F.pad(outputs, (0, 1))[:, _on_device(tree.unpack)]
        # Every rank computes the whole loss. Going back, this sum does nothing, so each keeps its own tokens' gradient.
        everyone = outputs.new_zeros(len(outputs), len(tree.sources) + 1).index_copy(1, _on_device(own), outputs)
        everyone = tensor_parallel.reduce_from_tensor_model_parallel_region(everyone, group=self.planner.cp)
        return everyone[:, _on_device(tree.unpack)]


def _on_device(array: Any) -> Tensor:
    return torch.from_numpy(array).to(device())
