"""LoRA in Hugging Face terms: which modules get an adapter, how adapters start, and how they merge."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from megalign.bridge.settings import Lora
from megalign.errors import UserError, closest_match
from megalign.hf.architecture import EMBEDDING, LM_HEAD, SCORE_HEAD, Architecture, is_expert, is_frozen
from megalign.hf.families import FAMILIES, renamed

PEFT_PREFIX = "base_model.model."
MERGE_ELEMENTS = 2**22
EXPERTS_TARGET = "experts"
"""The entry of `lora.targets` that stands for the routed experts of every layer."""


@dataclass(frozen=True)
class Adapters:
    """The LoRA settings, resolved against one model's module names."""

    model: Architecture
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]
    """The complete names of the modules that get an adapter."""
    full: tuple[str, ...]
    """The complete names of the modules that are trained in full."""
    seed: int
    random_init: bool
    experts: tuple[str, ...] = ()
    """The complete names of the modules whose routed experts get adapters."""
    prefixes: dict[str, str] = field(default_factory=dict)
    """How names begin in the multimodal model that wraps this one, for each beginning that differs there."""
    vision_modules: tuple[str, ...] = ()
    """The modules of the vision tower that are trained in full."""

    @classmethod
    def of(
        cls, settings: Lora, model: Architecture, seed: int, random_init: bool = False, new_tokens: bool = False
    ) -> Self | None:
        """Resolve `settings` for `model`, or return None if LoRA is off.

        The embedding and the language-model head are trained in full if there are new tokens, or if the model is a
        reward model that writes reasoning traces.
        """
        if settings.rank is None:
            return None
        modules = [name.removesuffix(".weight") for name in model.shapes if name.endswith(".weight")]
        # `peft` refuses Mamba's output projection, because the fused kernel would bypass an adapter there.
        projections = [
            name
            for name in modules
            if "_proj" in name and not (is_expert(name) or is_frozen(name) or name.endswith("mixer.out_proj"))
        ]
        norms_and_embeddings = [name for name in modules if name.endswith(("norm", "embed_tokens", "lm_head"))]
        requested = tuple(name for name in settings.targets if name not in ("all-linear", EXPERTS_TARGET))
        targets = _select("lora.targets", requested, projections)
        if not settings.targets or "all-linear" in settings.targets:
            targets = tuple(projections)
        experts = _expert_modules(model) if EXPERTS_TARGET in settings.targets else ()
        vocabulary: tuple[str, ...] = ()
        if new_tokens or (model.pooling and model.has_lm_head):
            vocabulary = ("embed_tokens", "lm_head") if model.has_lm_head else ("embed_tokens",)
        if model.tie_word_embeddings:
            norms_and_embeddings.append("lm_head")
        full = _select("lora.full", settings.full + vocabulary, norms_and_embeddings)
        if model.tie_word_embeddings and "lm_head" in full:
            full = tuple(dict.fromkeys(name.replace("lm_head", "model.embed_tokens") for name in full))
        alpha = settings.alpha or 2.0 * settings.rank
        return cls(model, settings.rank, alpha, settings.dropout, targets, full, seed, random_init, experts)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each adapter matrix by name: A is [rank, inputs], and B is [outputs, rank].

        The adapters of a layer's experts are stacked as in `peft`: A is [experts * rank, inputs], and B is
        [outputs, rank * experts]. An expert's gate and up projections have one adapter together.
        """
        sizes = {module: (*self.model.shapes[f"{module}.weight"], self.rank) for module in self.targets}
        if moe := self.model.experts:
            (first, second), hidden, rank = (
                self.model.stacked_projections,
                self.model.hidden_size,
                moe.count * self.rank,
            )
            for module in self.experts:
                sizes[f"{module}.{first}"] = (2 * moe.width if self.model.gated_mlp else moe.width, hidden, rank)
                sizes[f"{module}.{second}"] = (hidden, moe.width, rank)
        shapes: dict[str, tuple[int, ...]] = {}
        for module, (outputs, inputs, rank) in sizes.items():
            shapes |= {f"{module}.lora_A.weight": (rank, inputs), f"{module}.lora_B.weight": (outputs, rank)}
        return shapes

    @cached_property
    def trained(self) -> set[str]:
        """The Hugging Face names of all trainable tensors."""
        names = {*self.shapes, *(f"{module}.weight" for module in self.full)}
        return names | {SCORE_HEAD} if self.model.scalar_head else names

    def start(self, name: str) -> Tensor:
        """Return an adapter matrix's initial value, of shape `shapes[name]`, from the distribution that `peft` uses.

        The generator is seeded by the name, so the value is the same under every layout.
        """
        shape = self.shapes[name]
        if name.endswith("lora_B.weight") and not self.random_init:
            return torch.zeros(shape)
        bound = 0.01 if name.endswith("lora_B.weight") else shape[1] ** -0.5
        values = np.random.default_rng([self.seed, zlib.crc32(name.encode())]).uniform(-bound, bound, shape)
        return torch.from_numpy(values).float()

    def merge(
        self, weights: Iterable[tuple[str, Tensor]], lora_weights: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight, as `W + (alpha / rank) * B @ A` of [outputs, inputs] if it has an adapter."""
        for name, weight in weights:
            if self._factors(name, lora_weights):
                weight = weight.clone(memory_format=torch.contiguous_format)
                self.merge_in_place(name, weight, lora_weights)
            yield name, weight

    def merge_in_place(self, name: str, weight: Tensor, lora_weights: Mapping[str, Tensor]) -> None:
        """Add the update of its adapter, if it has one, to the whole tensor `weight`."""
        if factors := self._factors(name, lora_weights):
            add_product(weight, *factors, self.alpha / self.rank)

    def _factors(self, name: str, lora_weights: Mapping[str, Tensor]) -> tuple[Tensor, Tensor] | None:
        """Return two tensors whose product is the unscaled update of a weight, or None if it has no adapter."""
        module = name.removesuffix(".weight")
        one_expert = re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)", module)
        is_down = module.endswith(("down_proj", "w2"))
        if one_expert:
            module = f"{one_expert[1]}.{self.model.stacked_projections[is_down]}"
        if f"{module}.lora_A.weight" not in lora_weights:
            return None
        a, b = (lora_weights[f"{module}.lora_{side}.weight"] for side in "AB")
        if not (moe := self.model.experts) or not is_expert(name):
            return b, a
        a, b = a.unflatten(0, (moe.count, -1)), b.unflatten(1, (-1, moe.count)).permute(2, 0, 1)
        if not one_expert:
            return (a.mT, b.mT) if moe.transposed else (b, a)
        if self.model.gated_mlp and not is_down:
            b = b.chunk(2, 1)[one_expert[3] in ("up_proj", "w3")]
        return b[int(one_expert[2])], a[int(one_expert[2])]

    def peft_tensors(self, trained: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Return the trained tensors on the CPU, under the names that `adapter_model.safetensors` uses."""
        tensors = {name: tensor.cpu() for name, tensor in trained}
        if self.model.tie_word_embeddings and EMBEDDING in tensors:
            tensors[LM_HEAD] = tensors[EMBEDDING].clone()
        return {PEFT_PREFIX + self.peft_name(name): tensor for name, tensor in tensors.items()}

    def peft_name(self, name: str) -> str:
        """Return the name of a trained tensor in a `peft` model.

        `peft` wraps a layer's experts once for each of their two parameters, so the first one's adapter is nested.
        """
        first, second = self.model.stacked_projections
        name = name.replace(f".experts.{first}.lora_", ".experts.base_layer.lora_")
        return self._loaded_name(name.replace(f".experts.{second}.lora_", ".experts.lora_"))

    def _loaded_name(self, name: str) -> str:
        """Convert a name in `Architecture.shapes` to the name that it has in a loaded model, which `peft` uses."""
        name = name.replace(".shared_mlp.", ".shared_experts.").replace(".block_sparse_moe.", ".mlp.")
        return renamed(f"{name}.", FAMILIES[self.model.model_type].loaded_names | self.prefixes).removesuffix(".")

    def peft_config(self, base: str) -> str:
        """Return the text of `adapter_config.json` for the base model named `base`."""
        tied = self.model.tie_word_embeddings and EMBEDDING in self.trained
        # In a model with experts, `peft` takes any MLP's module name to mean the experts. Naming the weight instead of
        # the module avoids that, but `peft` supports no dropout for such a target.
        mlp_projections = ("gate_proj", "up_proj", "down_proj")
        weights = {name for name in self.targets if self.model.experts and name.endswith(mlp_projections)}
        parameters = [f"{name}.weight" for name in sorted(weights)]
        parameters += [f"{module}.{name}" for module in self.experts for name in self.model.stacked_projections]
        is_classifier = bool(self.model.pooling) and not self.model.has_lm_head
        modules_to_save = [*map(self._loaded_name, self.full), *self.vision_modules]
        if tied:
            modules_to_save.append("lm_head")
        if is_classifier:
            modules_to_save.append("score")
        config = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if is_classifier else "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0 if parameters else self.dropout,
            "target_modules": [self._loaded_name(name) for name in self.targets if name not in weights],
            "target_parameters": list(map(self._loaded_name, parameters)) or None,
            "modules_to_save": modules_to_save or None,
            "ensure_weight_tying": tied,
        }
        return json.dumps(config, indent=2)


def add_product(weight: Tensor, b: Tensor, a: Tensor, scale: float) -> None:
    """Add `scale * b @ a` to `weight`, which is [outputs, inputs] or a stack of such matrices.

    The sum is taken in fp32, a few rows at a time, so that it needs little memory.
    """
    if weight.ndim == 3:
        for matrices in zip(weight, b, a, strict=True):
            add_product(*matrices, scale)
        return
    b, a = (factor.to(weight.device).float() for factor in (b, a))
    rows = max(1, MERGE_ELEMENTS // weight.shape[1])
    for weight_rows, b_rows in zip(weight.split(rows), b.split(rows), strict=True):
        weight_rows.copy_(weight_rows.float().addmm_(b_rows, a, alpha=scale))


def all_shapes(model: Architecture, adapters: Adapters | None) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the model's tensors and of its adapters', keyed by Hugging Face name."""
    return {**model.shapes, **(adapters.shapes if adapters else {})}


def is_trainable(name: str, adapters: Adapters | None) -> bool:
    return name in adapters.trained if adapters else not is_frozen(name)


def _expert_modules(model: Architecture) -> tuple[str, ...]:
    if not model.experts:
        raise UserError(f"lora.targets: {EXPERTS_TARGET} needs a model with experts, and this one has none")
    if model.experts.weights_on_inputs:
        raise UserError(f"lora.targets: {EXPERTS_TARGET} is not implemented for {model.model_type}")
    return tuple(
        f"model.layers.{index}.{model.experts.module}" for index, layer in enumerate(model.layers) if layer.sparse
    )


def _select(key: str, requested: tuple[str, ...], modules: list[str]) -> tuple[str, ...]:
    """Return the modules whose names end in a requested name, as `peft` matches them. `key` is for the error."""
    for name in requested:
        if not any(f".{module}".endswith(f".{name}") for module in modules):
            known = sorted({module.rpartition(".")[2] for module in modules})
            raise UserError(f"{key}: {name} is none of {', '.join(known)}; the nearest is {closest_match(name, known)}")
    return tuple(module for module in modules if f".{module}".endswith(tuple(f".{name}" for name in requested)))
