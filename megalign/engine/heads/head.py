"""Turn the last hidden states into a microbatch's outputs, which every rank of the last stage gets in full."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

import megalign.platform.patches.import_megatron  # noqa: F401
from megalign.engine.heads.kl import ChunkedKl, TeacherOutputs
from megalign.engine.heads.logprobs import Softmax, TargetLogprobs, partial_values
from megalign.engine.tree import PrefixTree
from megalign.hf.architecture import Architecture
from megalign.modeling.layers import all_tokens
from megalign.modeling.microbatch import MetadataBuilder
from megalign.platform.device import KEPT_LOGITS_BYTES, on_device

from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as all_reduce
from megatron.core.utils import ensure_params_ready


def output_names(model: Architecture, softmax: Softmax, teacher: bool) -> list[str]:
    """Return the names of the outputs that an `OutputHead` computes."""
    if teacher:
        per_token = ["kl"]
    elif model.has_lm_head:
        per_token = ["logprobs", "entropy"] if softmax.entropy else ["logprobs"]
    else:
        per_token = [] if model.pooling else ["values"]
    return [*per_token, "scores"] if model.pooling else per_token


@dataclass(frozen=True)
class OutputHead:
    """The output processor of one microbatch, which Megatron calls in place of the model's output layer."""

    model: Architecture
    metadata_builder: MetadataBuilder
    tree: PrefixTree
    token_indices: NDArray[np.int64]
    """The indices in `tree.tokens` of this context-parallel rank's tokens, [local tokens]."""

    def __call__(
        self, softmax: Softmax, teacher_outputs: TeacherOutputs | None, **megatron_args: Any
    ) -> dict[str, Tensor]:
        """Return the outputs by name: `scores` is [samples], and the others are [samples, scored tokens].

        `megatron_args` holds the arguments that Megatron passes to an output processor.
        """
        hidden, weight = self._inputs(**megatron_args)
        outputs: dict[str, Tensor] = {}
        group = self.metadata_builder.tp
        names = output_names(self.model, softmax, teacher_outputs is not None)
        if teacher_outputs:
            kl = ChunkedKl.apply(self._predicting_states(hidden), weight, teacher_outputs, softmax, group)
            outputs = self._unpacked(names, kl[None])
        elif self.model.has_lm_head:
            targets = on_device(self.tree.targets[self._local_predictions])
            saves_activations = hidden.requires_grad and not megatron_args["config"].recompute_granularity
            kept_bytes = KEPT_LOGITS_BYTES if saves_activations else 0
            local = TargetLogprobs.apply(self._predicting_states(hidden), weight, targets, softmax, group, kept_bytes)
            outputs = self._unpacked(names, local)
        elif not self.model.pooling:
            outputs = self._unpacked(names, all_reduce(partial_values(self._predicting_states(hidden), weight, group)))
        if self.model.pooling:
            head = megatron_args["output_layer"].score.weight if self.model.has_lm_head else weight
            ensure_params_ready([head])
            values = self._gathered(
                all_reduce(partial_values(hidden, head, group)), self.token_indices, len(self.tree.tokens)
            )
            outputs["scores"] = self._pooled(values[0])
        return outputs

    def teacher_outputs(self, **megatron_args: Any) -> dict[str, Tensor]:
        """Return a teacher's [predictions, hidden size] hidden states and the weight of its output layer."""
        hidden, weight = self._inputs(**megatron_args)
        return {"hidden": self._predicting_states(hidden), "weight": weight}

    def _inputs(
        self, hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, config: Any, **_: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the [local tokens, hidden size] hidden states and the weight of the output layer."""
        weight = output_layer.weight if output_weight is None else output_weight
        # The output layer is never called, so its hook never waits for an overlapped gather.
        ensure_params_ready([weight])
        return all_tokens(hidden_states, config.sequence_parallel).squeeze(1), weight

    @cached_property
    def _local_predictions(self) -> NDArray[np.int64]:
        """The indices of the predictions that this rank's tokens make, [local predictions]."""
        return np.flatnonzero(np.isin(self.tree.sources, self.token_indices))

    def _predicting_states(self, hidden: Tensor) -> Tensor:
        """Select [local predictions, hidden size] from the [local tokens, hidden size] hidden states."""
        states = hidden.index_select(
            0, on_device(np.searchsorted(self.token_indices, self.tree.sources[self._local_predictions]))
        )
        # Scaling the states scales the logits.
        return states * self.model.logit_scale if self.model.has_lm_head and self.model.logit_scale != 1 else states

    def _unpacked(self, names: list[str], local: Tensor) -> dict[str, Tensor]:
        """Turn [outputs, local predictions] into one [samples, scored tokens] tensor for each name."""
        gathered = self._gathered(local, self._local_predictions, len(self.tree.sources))
        # On a GPU, the backward pass of plain indexing would add the gradients of the padding one at a time.
        unpacked = gathered.index_select(1, on_device(self.tree.unpack.ravel()))
        return dict(zip(names, unpacked.view(len(gathered), *self.tree.unpack.shape), strict=False))

    def _gathered(self, local: Tensor, indices: NDArray[np.int64], count: int) -> Tensor:
        """Gather [outputs, local] from the context-parallel ranks into [outputs, count + 1].

        `indices` is [local], and gives each value's column. The last column is the zero that padding reads.
        """
        if self.metadata_builder.cp.size() == 1:
            return F.pad(local, (0, 1))
        # Every rank computes the whole loss. The backward pass of this sum is the identity, so each rank keeps only
        # the gradient of its own tokens.
        return all_reduce(
            local.new_zeros(len(local), count + 1).index_copy(1, on_device(indices), local),
            group=self.metadata_builder.cp,
        )

    def _pooled(self, values: Tensor) -> Tensor:
        """Pool [tokens + 1] values into [samples] scores.

        As in `transformers`, a sample's last token is the last one that is not the pad token.
        """
        paths = self.tree.paths
        if self.model.pooling == "last":
            ends = [
                (np.arange(len(path)) * (self.tree.tokens[path] != self.model.pad_token)).argmax() for path in paths
            ]
            paths = [path[end : end + 1] for path, end in zip(paths, ends, strict=True)]
        counts = np.array([len(path) for path in paths], np.int64)
        gather_index = np.full((len(paths), counts.max(initial=0)), len(self.tree.tokens))
        for row, path in zip(gather_index, paths, strict=True):
            row[: len(path)] = path
        return values[on_device(gather_index)].sum(-1) / on_device(counts)
