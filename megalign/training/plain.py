"""One step in plain `transformers`: fp32 on the CPU, one process, one whole sample at a time."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import logging

from megalign.bridge.checkpoint import Checkpoint
from megalign.data.sample import Group, Sample, samples_of
from megalign.engine.batch import Batch, Totals
from megalign.engine.loss import Outputs
from megalign.training.job import Job


def _load(checkpoint: Checkpoint) -> Any:
    logging.disable_progress_bar()
    weights = {name: checkpoint.tensor(name) for name in checkpoint.files}
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(checkpoint.config)]
    return kind.from_pretrained(None, config=copy.deepcopy(checkpoint.config), state_dict=weights, dtype=torch.float32)


def _logprobs(model: Any, sample: Sample) -> Tensor:
    tokens, scored = torch.tensor(sample.tokens).long(), torch.tensor(sample.mask).nonzero()[:, 0]
    logits = model(tokens[None], logits_to_keep=scored - 1, use_cache=False).logits[0]
    return logits.log_softmax(-1).gather(-1, tokens[scored, None])[:, 0]


class _Plain:
    def __init__(self, job: Job) -> None:
        self.current = _load(job.checkpoint)
        self.reference = _load(job.reference) if job.run.reference else self.current

    @torch.no_grad()
    def forward(self, groups: Sequence[Group], *, weights: Literal["current", "reference"]) -> list[Outputs]:
        return [Outputs(_logprobs(getattr(self, weights), sample)) for sample in samples_of(groups)]


def write_expected(job: Job, groups: Sequence[Group], path: Path) -> None:
    """A safetensors file of `logprobs`, `loss`, and each parameter's gradient under its name."""
    plain = _Plain(job)
    recipe = job.recipe(plain)
    groups = recipe.prepare(groups)
    logprobs, loss, totals = [], torch.zeros((), dtype=torch.float64), Totals.of(groups)
    for group in groups:
        rows = [_logprobs(plain.current, sample) for sample in group]
        share = recipe.loss(Outputs(pad_sequence(rows, batch_first=True)), Batch([group], totals, loss.device)).value
        share.backward()
        loss += share.detach()
        logprobs += [row.detach() for row in rows]
    gradients = {name: parameter.grad for name, parameter in plain.current.named_parameters()}
    save_file({"logprobs": torch.cat(logprobs), "loss": loss, **gradients}, path)
