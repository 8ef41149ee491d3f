"""Run microbatches through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

import megalign.platform.adapt  # noqa: F401
from megalign.bridge.layers import Planner
from megalign.data.sample import Group, samples_of
from megalign.engine.head import TargetLogprobs
from megalign.engine.loss import Outputs
from megalign.engine.packing import Packer
from megalign.engine.tree import Tree, build_tree
from megalign.platform import ranks
from megalign.platform.device import device

from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func

Finish = Callable[[list[int], Outputs], dict[str, Tensor]]
"""From a microbatch's group indices and outputs, to the tensors to report of it. "loss" is the one to differentiate."""

Report = tuple[list[int], dict[str, NDArray[np.float32]]]


class Schedule:
    def __init__(self, packer: Packer, planner: Planner, vocabulary: int) -> None:
        self.packer = packer
        self.planner = planner
        self.vocabulary = vocabulary

    def run(self, model: Any, groups: Sequence[Group], finish: Finish, backward: bool) -> tuple[list[Report], int]:
        """The reports of all ranks' microbatches, in one order everywhere, and the count of tokens computed."""
        microbatches = self.packer.deal(groups)[parallel_state.get_data_parallel_rank()]
        multiple = model.config.tensor_model_parallel_size if model.config.sequence_parallel else 1
        finished: list[tuple[list[int], dict[str, Tensor]]] = []
        computed = 0

        def loss_step(indices: list[int], logprobs: Tensor) -> tuple[Tensor, int, None]:
            # Other ranks wait for this backward pass, so it has to reach the model even if the loss does not.
            loss = logprobs[:0].sum()
            if indices:
                results = finish(indices, Outputs(logprobs))
                finished.append((indices, {name: result.detach() for name, result in results.items()}))
                loss = loss + results.get("loss", 0)
            return loss, 0, None

        def forward_step(remaining: Iterator[list[int]], model: Any) -> tuple[Tensor, Any]:
            nonlocal computed
            indices = next(remaining)
            tree = build_tree(samples_of([groups[index] for index in indices]), self.packer.share, multiple)
            computed += len(tree.tokens)
            output = model(
                input_ids=_on_device(tree.tokens)[None],
                position_ids=None,
                attention_mask=None,
                packed_seq_params=self.planner(tree.segments),
                output_processor=partial(self._head, tree),
            )
            return output, partial(loss_step, indices)

        model.train(backward)
        with torch.set_grad_enabled(backward):
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=iter(microbatches),
                model=[model],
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
        speaks = parallel_state.is_pipeline_last_stage() and parallel_state.get_tensor_model_parallel_rank() == 0
        everyone = ranks.gather((reports, computed) if speaks else ([], 0))
        return [report for part, _ in everyone for report in part], sum(count for _, count in everyone)

    def _head(
        self, tree: Tree, hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, config: Any, **_: Any
    ) -> Tensor:
        """From the last layer's [tokens, 1, width] to log-probs of [samples, scored tokens]."""
        group = parallel_state.get_tensor_model_parallel_group()
        # Going back, either of these sums the ranks' parts of the gradient.
        if config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, group=group)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden_states, group=group)
        hidden = hidden.squeeze(1).index_select(0, _on_device(tree.sources))
        weight = output_layer.weight if output_weight is None else output_weight
        logprobs = TargetLogprobs.apply(hidden, weight, _on_device(tree.targets), self.vocabulary, group)
        return F.pad(logprobs, (0, 1))[_on_device(tree.unpack)]


def _on_device(array: Any) -> Tensor:
    return torch.from_numpy(array).to(device())
