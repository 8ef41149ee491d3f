"""One step in plain `transformers`: fp32 on the CPU, one process, one whole sample at a time."""

import copy
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import logging

from megalign.bridge.adapters import Adapters
from megalign.bridge.architecture import as_stored
from megalign.bridge.checkpoint import Checkpoint
from megalign.bridge.export import write_adapter
from megalign.data.sample import Group, Sample, samples_of
from megalign.engine.batch import Batch, Totals
from megalign.engine.loss import Outputs
from megalign.recipes import RECIPES
from megalign.training.job import Job


def _load(checkpoint: Checkpoint) -> Any:
    logging.disable_progress_bar()
    weights = {name: checkpoint.tensor(name) for name in checkpoint.files}
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(checkpoint.config)]
    # SDPA, the default, has no cap on scores and no sinks, but needs less memory.
    model = checkpoint.architecture
    attention = "eager" if model.attention_cap or model.sinks else "sdpa"
    plainest = {"attn_implementation": attention, "experts_implementation": "eager", "dtype": torch.float32}
    return kind.from_pretrained(None, config=copy.deepcopy(checkpoint.config), state_dict=weights, **plainest)


def _with_adapters(model: Any, adapters: Adapters, folder: Path) -> Any:
    from peft import PeftModel

    full = {f"{name}.weight": model.get_submodule(name).weight.detach() for name in adapters.full}
    write_adapter(folder, "", adapters, ({name: adapters.start(name) for name in adapters.shapes} | full).items())
    return PeftModel.from_pretrained(model, str(folder), is_trainable=True).eval().get_base_model()


def _gradients(model: Any) -> dict[str, Tensor]:
    found = {
        re.sub(r"(modules_to_save\.)?default\.", "", name): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    return {name: gradient.contiguous().clone() for name, gradient in as_stored(model, found).items()}


def _logprobs(model: Any, sample: Sample) -> Tensor:
    tokens, scored = torch.tensor(sample.tokens).long(), torch.tensor(sample.mask).nonzero()[:, 0]
    logits = model(tokens[None], logits_to_keep=scored - 1, use_cache=False).logits[0]
    return logits.log_softmax(-1).gather(-1, tokens[scored, None])[:, 0]


class _Plain:
    def __init__(self, job: Job, scratch: Path) -> None:
        self.current, adapters = _load(job.checkpoint), job.blueprint.adapters
        separate = RECIPES[job.run.method].uses_reference and (job.run.reference or adapters)
        self.reference = _load(job.reference) if separate else self.current
        if adapters:
            self.current = _with_adapters(self.current, adapters, scratch)

    @torch.no_grad()
    def forward(self, groups: Sequence[Group], *, weights: Literal["current", "reference"]) -> list[Outputs]:
        return [Outputs(_logprobs(getattr(self, weights), sample)) for sample in samples_of(groups)]


def write_expected(job: Job, groups: Sequence[Group], path: Path) -> None:
    """A safetensors file of `logprobs`, `loss`, and each parameter's gradient under its name."""
    plain = _Plain(job, path.with_name(f"{path.name}.adapter"))
    recipe = job.recipe(plain)
    groups = recipe.prepare(groups)
    logprobs, loss, totals = [], torch.zeros((), dtype=torch.float64), Totals.of(groups)
    for group in groups:
        rows = [_logprobs(plain.current, sample) for sample in group]
        share = recipe.loss(Outputs(pad_sequence(rows, batch_first=True)), Batch([group], totals, loss.device)).value
        share.backward()
        loss += share.detach()
        logprobs += [row.detach() for row in rows]
    save_file({"logprobs": torch.cat(logprobs), "loss": loss, **_gradients(plain.current)}, path)
