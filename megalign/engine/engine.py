"""A Hugging Face model, trained on Megatron-Core."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor

import megalign.platform.adapt  # noqa: F401
from megalign.bridge.checkpoint import Checkpoint
from megalign.bridge.export import write_model
from megalign.bridge.families import attention_cost, check_layout
from megalign.bridge.layers import Planner
from megalign.bridge.model import build_model, stream_hf
from megalign.data.sample import Group, samples_of
from megalign.engine.batch import Batch, Totals
from megalign.engine.loss import LossFunction, Outputs
from megalign.engine.optimizer import Optimizer
from megalign.engine.packing import Packer
from megalign.engine.reference import ReferenceWeights
from megalign.engine.schedule import Schedule
from megalign.engine.settings import MICROBATCH_TOKENS, Optim, Parallel, Precision
from megalign.errors import NonFiniteError, UserError
from megalign.platform import ranks
from megalign.platform.device import device, dtype_of

from megatron.core import parallel_state, tensor_parallel


class Engine:
    """Every rank makes the same calls with the same arguments, and gets the same results."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        reference: Checkpoint,
        *,
        parallel: Parallel,
        optim: Optim,
        precision: Precision,
        microbatch_tokens: int,
        share_prefixes: bool,
        recompute: bool,
    ) -> None:
        config = checkpoint.config
        self._checkpoint = checkpoint
        self._optim = optim
        self._dtype = dtype_of(precision)
        dp = _join(parallel)
        self._model = build_model(checkpoint, self._dtype, parallel.sequence and parallel.tp > 1, recompute)
        self._reference = ReferenceWeights(reference, self._model)
        packer = Packer(microbatch_tokens, share_prefixes, attention_cost(config), dp, parallel.pp)
        self._schedule = Schedule(packer, Planner(config, self._dtype), config.vocab_size)
        self._has_gradients = False

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        parallel: Parallel | None = None,
        optim: Optim | None = None,
        precision: Precision = "auto",
        reference: str | os.PathLike[str] | None = None,
        microbatch_tokens: int = MICROBATCH_TOKENS,
        share_prefixes: bool = True,
        recompute: bool = False,
        trust_remote_code: bool = False,
    ) -> Self:
        """Load a hub name or a folder. `reference` is the frozen model, by default the starting weights."""
        parallel = (parallel or Parallel()).spread_over(ranks.world_size())
        checkpoint = Checkpoint.open(name, trust_remote_code)
        check_layout(checkpoint.config, parallel.tp, parallel.pp)
        checkpoint = checkpoint.with_weights()
        return cls(
            checkpoint,
            checkpoint if reference is None else Checkpoint.open(reference).as_reference_of(checkpoint),
            parallel=parallel,
            optim=optim or Optim(),
            precision=precision,
            microbatch_tokens=microbatch_tokens,
            share_prefixes=share_prefixes,
            recompute=recompute,
        )

    def forward(
        self, groups: Sequence[Group], *, weights: Literal["current", "reference"] = "current"
    ) -> list[Outputs]:
        """The outputs of each sample, on the CPU and in the caller's order, without gradients."""
        self._check(groups)
        if weights not in ("current", "reference"):
            raise UserError(f"weights is 'current' or 'reference', not {weights!r}")

        def finish(indices: list[int], out: Outputs) -> dict[str, Tensor]:
            return {"logprobs": out.logprobs}

        with self._reference.in_use() if weights == "reference" else nullcontext():
            reports, _ = self._schedule.run(self._model, groups, finish, backward=False)
        outputs: list[list[Outputs]] = [[] for _ in groups]
        for indices, results in reports:
            rows = iter(results["logprobs"])
            for index in indices:
                outputs[index] = [Outputs(torch.tensor(next(rows)[: sample.scored])) for sample in groups[index]]
        return [output for group in outputs for output in group]

    def evaluate(self, groups: Sequence[Group], loss: LossFunction) -> dict[str, float]:
        """The metrics that `forward_backward` would give, without gradients."""
        self._check(groups)
        return self._measure(groups, loss, backward=False)

    def forward_backward(self, groups: Sequence[Group], loss: LossFunction) -> dict[str, float]:
        """The gradients of one whole step. Returns `loss`, the loss's own metrics, `tokens` and `computed_tokens`."""
        self._check(groups)
        if self._has_gradients:
            raise UserError("forward_backward takes all the groups of a step: call step() before calling it again")
        self._optimizer.zero_gradients()
        metrics = self._measure(groups, loss, backward=True)
        if not math.isfinite(metrics["loss"]):
            raise NonFiniteError(f"the loss is {metrics['loss']}; the weights were not updated")
        self._has_gradients = True
        return metrics

    def step(self, lr: float | None = None) -> float:
        """Clip the gradients and update the weights. Returns the gradient's norm before clipping."""
        self._expect_gradients("step")
        self._has_gradients = False
        return self._optimizer.step(self._optim.lr if lr is None else lr)

    def hf_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under their Hugging Face names, one at a time. Every rank has to read to the end."""
        return stream_hf(self._checkpoint, self._model, lambda parameter: parameter)

    def hf_gradients(self) -> Iterator[tuple[str, Tensor]]:
        """As `hf_weights`, the fp32 gradients that the next `step` will clip and apply."""
        self._expect_gradients("hf_gradients")
        self._optimizer.gather_gradients()
        return stream_hf(self._checkpoint, self._model, lambda parameter: parameter.main_grad)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a new folder that `transformers` loads: weights, config, tokenizer and generation config."""
        folder = Path(folder).resolve()
        if ranks.gather(folder.exists() and (folder.is_file() or any(folder.iterdir())))[0]:
            raise UserError(f"cannot save to {folder}: it exists and is not empty")
        weights, failure = self.hf_weights(), None
        if ranks.rank() == 0:
            try:
                write_model(folder, self._checkpoint, weights, self._dtype)
            except OSError as error:
                failure = f"cannot save to {folder}: {error}"
        deque(weights, maxlen=0)
        if failure := ranks.gather(failure)[0]:
            raise UserError(failure)

    @cached_property
    def _optimizer(self) -> Optimizer:
        """Made at first use, so that an engine that only runs forward holds nothing but weights."""
        return Optimizer(self._model, self._optim)

    def _measure(self, groups: Sequence[Group], loss: LossFunction, backward: bool) -> dict[str, float]:
        totals = Totals.of(groups)

        def finish(indices: list[int], out: Outputs) -> dict[str, Tensor]:
            result = loss(out, Batch([groups[index] for index in indices], totals, device()))
            return {"loss": result.value, **result.metrics}

        model = self._optimizer.model if backward else self._model
        reports, computed = self._schedule.run(model, groups, finish, backward)
        metrics: dict[str, float] = {}
        for _, shares in reports:
            for name, share in shares.items():
                metrics[name] = metrics.get(name, 0.0) + float(share)
        tokens = sum(len(sample.tokens) for sample in samples_of(groups))
        return metrics | {"tokens": tokens, "computed_tokens": computed}

    def _check(self, groups: Sequence[Group]) -> None:
        if not groups or not all(isinstance(group, Sequence) and group for group in groups):
            raise UserError("give at least one group, and make each a list of at least one Sample")
        vocabulary = self._checkpoint.config.vocab_size
        for sample in samples_of(groups):
            for token in (sample.tokens.min(), sample.tokens.max()):
                if not 0 <= token < vocabulary:
                    raise UserError(f"token id {token} is outside the model's vocabulary of {vocabulary}")

    def _expect_gradients(self, call: str) -> None:
        if not self._has_gradients:
            raise UserError(f"{call}() needs the gradients of a forward_backward()")


def _join(parallel: Parallel) -> int:
    """Make the process groups of a layout, and return its number of data-parallel ranks."""
    ranks.connect()
    if not parallel_state.model_parallel_is_initialized():
        minutes = int(ranks.TIMEOUT.total_seconds() // 60)
        parallel_state.initialize_model_parallel(parallel.tp, parallel.pp, distributed_timeout_minutes=minutes)
        # Layers enter this generator for their dropout, even though its rate is 0.
        tensor_parallel.get_cuda_rng_tracker().add("model-parallel-rng", ranks.rank())
    tp, pp = (
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_world_size(),
    )
    if (tp, pp) != (parallel.tp, parallel.pp):
        raise UserError(f"engines in one process share one layout, and this process has tp={tp}, pp={pp}")
    return parallel_state.get_data_parallel_world_size()
