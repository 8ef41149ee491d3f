"""Compute one step in plain `transformers`: in fp32 on the CPU, in one process, one whole sample at a time."""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import logging

from megalign.bridge.adapters import Adapters
from megalign.bridge.export import write_adapter
from megalign.bridge.model_spec import ModelSpec
from megalign.data.sample import Group, Sample, flatten_groups, has_images
from megalign.engine.batch import Batch, Totals
from megalign.engine.loss import LossFunction, Outputs, Teacher
from megalign.errors import UserError
from megalign.hf.architecture import EMBEDDING, LM_HEAD, SCORE_HEAD
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.config import wrapper_prefixes
from megalign.hf.families import FAMILIES, is_vision, renamed
from megalign.hf.read_architecture import to_checkpoint_names
from megalign.hf.vision.inputs import image_inputs
from megalign.platform.patches.recurrent_kernels import plain_pytorch
from megalign.recipes.requirements import POLICY
from megalign.training.build import build_recipe
from megalign.training.job import Job
from megalign.verify.fixed_rollout import fixed_rollout
from megalign.verify.vision import with_tower


def _load(checkpoint: HfCheckpoint) -> Any:
    logging.disable_progress_bar()
    weights = {name: checkpoint.tensor(name) for name in checkpoint.files if name != SCORE_HEAD}
    if not checkpoint.architecture.has_lm_head:
        # This head is never run.
        weights[LM_HEAD] = weights[EMBEDDING]
    loaded_names = FAMILIES[checkpoint.architecture.model_type].loaded_names
    weights = {renamed(name, loaded_names): tensor for name, tensor in weights.items()}
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(checkpoint.config)]
    options = {**checkpoint.architecture.reference_kernels, "dtype": torch.float32}
    return model_class.from_pretrained(None, config=copy.deepcopy(checkpoint.config), state_dict=weights, **options)


def _with_adapters(model: Any, adapters: Adapters, folder: Path) -> Any:
    from peft import PeftModel

    # The scalar head is kept apart here, and a vision tower that learns needs no copy.
    adapters = replace(adapters, model=replace(adapters.model, pooling=None), vision_modules=())
    full = {f"{name}.weight": model.get_submodule(adapters.peft_name(name)).weight.detach() for name in adapters.full}
    write_adapter(folder, "", adapters, ({name: adapters.start(name) for name in adapters.shapes} | full).items())
    return PeftModel.from_pretrained(model, str(folder), is_trainable=True).eval().get_base_model()


def _gradients(model: Any) -> dict[str, Tensor]:
    return {
        re.sub(r"(modules_to_save\.)?default\.", "", name): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


def _stacked(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True) if rows[0].ndim else torch.stack(rows)


class _TransformersModel:
    """A `transformers` model with the `forward` of an Engine, so that a recipe can call it."""

    def __init__(self, spec: ModelSpec, reference: HfCheckpoint, scratch: Path, reads_images: bool) -> None:
        """Load the language model. With `reads_images`, load the vision-language model around it too."""
        self.spec, self.frozen = spec, reference
        self.has_tower = reads_images or bool(spec.trained_in_tower)
        self.current = self.language_model = _load(spec.checkpoint)
        if self.has_tower:
            self.current = with_tower(self.language_model, spec.checkpoint)
        prefixes = wrapper_prefixes(spec.checkpoint.stored_config) if self.has_tower else {}
        self.adapters = spec.adapters and replace(spec.adapters, prefixes=prefixes)
        if self.adapters:
            self.current = _with_adapters(self.current, self.adapters, scratch)
        for name, parameter in self.current.named_parameters():
            if self.has_tower and is_vision(name):
                parameter.requires_grad_(name in spec.trained_in_tower)
        self.score = spec.start(SCORE_HEAD).float().requires_grad_() if spec.checkpoint.scalar_head else None

    @cached_property
    def reference(self) -> Any:
        if self.frozen == self.spec.checkpoint and not self.spec.adapters:
            return self.current
        return with_tower(_load(self.frozen), self.frozen) if self.has_tower else _load(self.frozen)

    @torch.no_grad()
    def forward(self, groups: Sequence[Group], *, weights: str = "current", **outputs: Any) -> list[Outputs]:
        return [
            Outputs(**self._outputs(getattr(self, weights), sample, **outputs)) for sample in flatten_groups(groups)
        ]

    def logprobs(self, groups: Sequence[Group], *, weights: str = "current") -> Tensor:
        return torch.cat([out.logprobs for out in self.forward(groups, weights=weights)])

    def compute_step(self, groups: Sequence[Group], loss: LossFunction, outputs: dict[str, Any]) -> dict[str, Tensor]:
        """Return the flattened `outputs`, the `loss`, and each parameter's gradient under its name."""
        all_outputs = []
        total = torch.zeros((), dtype=torch.float64)
        totals = Totals.of(groups)
        for group in groups:
            rows = [self._outputs(self.current, sample, **outputs) for sample in group]
            out = Outputs(**{name: _stacked([row[name] for row in rows]) for name in rows[0]})
            term = loss(out, Batch([group], totals, total.device)).value
            term.backward()
            total += term.detach()
            all_outputs += [tensor.detach().flatten() for row in rows for tensor in row.values()]
        score = {} if self.score is None or self.score.grad is None else {SCORE_HEAD: self.score.grad}
        return {"outputs": torch.cat(all_outputs), "loss": total, **self._named_gradients(), **score}

    def _named_gradients(self) -> dict[str, Tensor]:
        """Return the gradients under the names that `Engine.hf_gradients` gives them."""
        gradients = _gradients(self.current)
        if adapters := self.adapters:
            loaded_names = {name: adapters.peft_name(name) for name in adapters.trained}
            named = {name: gradients[loaded] for name, loaded in loaded_names.items() if loaded in gradients}
        else:
            named = to_checkpoint_names(self.language_model, _gradients(self.language_model))
        # The tower has no gradient if none of the rows has an image.
        named |= {name: gradients.get(name, torch.zeros(shape)) for name, shape in self.spec.trained_in_tower.items()}
        return {name: gradient.contiguous().clone() for name, gradient in named.items()}

    def inputs(self, sample: Sample) -> dict[str, Any]:
        """Return the model's arguments for a whole sequence, as a batch of one. The model computes the positions."""
        inputs = {"input_ids": torch.tensor(sample.tokens).long()[None], "use_cache": False}
        if images := [span.image for span in sample.images]:
            inputs |= image_inputs(self.spec.checkpoint.image_processor, images, [sample.tokens])[0]
        return inputs

    def _outputs(
        self,
        model: Any,
        sample: Sample,
        temperature: float = 1.0,
        entropy: bool = False,
        teacher: Teacher | None = None,
    ) -> dict[str, Tensor]:
        """Return one sample's outputs by name. `scores` is a scalar, and the others are [scored tokens]."""
        if sample.forks:
            parts = [self._outputs(model, branch, temperature, entropy, teacher) for branch in sample.branches()]
            return {
                name: last if name == "scores" else torch.cat([part[name] for part in parts])
                for name, last in parts[-1].items()
            }
        tokens, scored = torch.tensor(sample.tokens).long(), torch.tensor(sample.mask).nonzero()[:, 0]
        architecture, outputs = self.spec.checkpoint.architecture, {}

        def next_token_logprobs(network: Any, owner: Any = self) -> Tensor:
            logits = network(**owner.inputs(sample), logits_to_keep=scored - 1).logits[0]
            return (logits / temperature).log_softmax(-1)

        if teacher:
            with torch.no_grad():
                teacher_logprobs = next_token_logprobs(teacher.model.current, teacher.model)
            student = next_token_logprobs(model)
            log_p, log_q = (student, teacher_logprobs) if teacher.reverse else (teacher_logprobs, student)
            return {"kl": (log_p.exp() * (log_p - log_q)).sum(-1)}
        if architecture.has_lm_head:
            logprobs = next_token_logprobs(model)
            outputs = {"logprobs": logprobs.gather(-1, tokens[scored, None])[:, 0]}
            outputs |= {"entropy": -(logprobs.exp() * logprobs).sum(-1)} if entropy else {}
        if self.score is None:
            return outputs
        values = model.model(**self.inputs(sample)).last_hidden_state[0] @ self.score[0]
        if not architecture.pooling:
            return {"values": values[scored - 1]}
        pad = self.spec.checkpoint.config.pad_token_id
        last = max((index for index, token in enumerate(sample.tokens) if token != pad), default=0)
        return outputs | {"scores": values[last] if architecture.pooling == "last" else values.mean()}


def write_expected(job: Job, groups: Sequence[Group], path: Path) -> Sequence[Group]:
    """Write each model's step to a safetensors file, under the keys `ROLE/NAME`. Return the step's groups."""
    models: dict[str, Any] = {
        name: _TransformersModel(
            spec,
            job.reference if name == POLICY else spec.checkpoint,
            path.with_name(f"{path.name}.{name}.adapter"),
            has_images(groups),
        )
        for name, spec in job.specs.items()
    }
    with plain_pytorch(model.current for model in models.values()):
        return _write_step(job, models, groups, path)


def _write_step(job: Job, models: dict[str, Any], groups: Sequence[Group], path: Path) -> Sequence[Group]:
    recipe = build_recipe(job, models)
    groups = fixed_rollout(groups, job.run.rollout, models[POLICY]) if job.run.online else groups
    if not (prepared := recipe.prepare(groups)):
        raise UserError("the method keeps none of these rows, so there is no step to compare: give more --rows")
    objectives = recipe.objectives().items()
    steps = {name: models[name].compute_step(prepared, each.loss, each.outputs) for name, each in objectives}
    save_file({f"{name}/{key}": tensor for name, step in steps.items() for key, tensor in step.items()}, path)
    return groups
