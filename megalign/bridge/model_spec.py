"""The specification of a model to build. Everything here works without Megatron."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from megalign.bridge.adapters import Adapters, all_shapes, is_trainable
from megalign.bridge.layout import check_blocks, check_layout
from megalign.bridge.quantize_settings import MODELOPT_CONFIGS, QuantizationFormat
from megalign.bridge.settings import FUSED_LINEAR_KERNELS, Kernels, Lora, Parallel, Vision
from megalign.errors import UserError
from megalign.hf.architecture import EMBEDDING, LM_HEAD
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.config import wrapper_prefixes
from megalign.hf.stored import StoredTensor
from megalign.hf.unused_tensors import find_unused
from megalign.hf.vocabulary import untrained_turn_ends
from megalign.modeling.attention.selection import AttentionChoice, choose_attention
from megalign.platform import ranks
from megalign.platform.device import resolve_precision
from megalign.platform.kernels import KernelChoice, choose_kernels


@dataclass(frozen=True)
class ModelSpec:
    """Everything that determines what a rank builds: the checkpoint, layout, precision, adapters and kernels."""

    checkpoint: HfCheckpoint
    parallel: Parallel
    precision: str
    recompute: bool = False
    lora: Lora = field(default_factory=Lora)
    kernels: Kernels = field(default_factory=Kernels)
    seed: int = 0
    random_init: bool = False
    """Whether LoRA's B matrices and a new value head start at random values instead of 0.

    `verify` needs this, because zeros there make the gradients of the parameters before them 0.
    """
    new_tokens: bool = False
    """Whether an earlier round of the run has added tokens to the vocabulary."""
    other_model_has_experts: bool = False
    """Whether another model under the same layout has experts, which allows `parallel.ep` above 1 for a dense model."""
    unused_tensors: dict[str, StoredTensor | None] = field(default_factory=dict)
    """The file of each stored tensor that only an export needs. It is empty until `with_weights` is called."""
    vision: Vision = field(default_factory=Vision)

    @cached_property
    def adapters(self) -> Adapters | None:
        new_tokens = self.new_tokens or bool(self.checkpoint.added)
        adapters = Adapters.of(self.lora, self.checkpoint.architecture, self.seed, self.random_init, new_tokens)
        modules = self.checkpoint.require_vision().trained_modules(self.vision.train) if self.trained_in_tower else ()
        return adapters and replace(
            adapters, prefixes=wrapper_prefixes(self.checkpoint.stored_config), vision_modules=modules
        )

    @cached_property
    def trained_in_tower(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of the vision tower's tensors that learn."""
        if self.vision.train == "none":
            return {}
        try:
            return self.checkpoint.require_vision().trained_shapes(self.vision.train)
        except UserError as error:
            raise UserError(f"vision.train={self.vision.train}: {error}") from None

    @cached_property
    def kernel_choice(self) -> KernelChoice:
        return choose_kernels(self.precision, **self.kernels.model_dump(exclude={"attention"}))

    @cached_property
    def attention(self) -> AttentionChoice:
        return choose_attention(self.kernels.attention, self.checkpoint.architecture, self.precision, self.parallel.cp)

    @cached_property
    def trained(self) -> dict[str, tuple[int, ...]]:
        """The shape of each trainable tensor, keyed by its Hugging Face name."""
        shapes = all_shapes(self.checkpoint.architecture, self.adapters)
        return {
            name: shape for name, shape in shapes.items() if is_trainable(name, self.adapters)
        } | self.trained_in_tower

    def start(self, name: str) -> Tensor:
        """Return a tensor's unsharded value before training: the checkpoint's, or else a new [1, hidden] scalar
        head."""
        if name in self.checkpoint.files:
            return self.checkpoint.tensor(name)
        model = self.checkpoint.architecture
        generator = torch.Generator().manual_seed(self.seed % 2**64)
        std = model.hidden_size**-0.5 if self.random_init or model.pooling else 0.0
        return torch.randn(model.shapes[name], generator=generator) * std

    def checked(self) -> Self:
        """Check that the layout fits the model and that the kernels can run, and return the spec with `precision`
        resolved."""
        check_layout(self.checkpoint.architecture, self.parallel, self.adapters, self.other_model_has_experts)
        _ = self.kernel_choice, self.attention
        return replace(self, precision=resolve_precision(self.precision))

    def check_quantizable(self, format: QuantizationFormat) -> None:
        """Raise a `UserError` unless this model can be trained with fake quantisation to `format`."""
        if format not in MODELOPT_CONFIGS:
            raise UserError(f"the format is one of {', '.join(MODELOPT_CONFIGS)}, not {format!r}")
        if self.adapters or self.precision == "fp8":
            raise UserError("quantisation-aware training cannot be combined with LoRA or with precision=fp8")
        if fused := [name for name in FUSED_LINEAR_KERNELS if getattr(self.kernel_choice, name)]:
            raise UserError(f"quantisation-aware training needs plain linear layers: set kernels.{fused[0]} to false")
        check_blocks(self.checkpoint.architecture, format, self.parallel.tp)

    def with_weights(self) -> Self:
        checkpoint = self.checkpoint.with_weights()
        return replace(
            self,
            checkpoint=checkpoint,
            lora=self._lora_that_can_stop(checkpoint),
            unused_tensors=find_unused(checkpoint),
        )

    def _lora_that_can_stop(self, checkpoint: HfCheckpoint) -> Lora:
        """Return the LoRA settings, with the head trained in full if the model could not learn to stop otherwise."""
        head = EMBEDDING if checkpoint.architecture.tie_word_embeddings else LM_HEAD
        if not checkpoint.learns_to_stop or is_trainable(head, self.adapters):
            return self.lora
        if not (tokens := untrained_turn_ends(checkpoint)):
            return self.lora
        if ranks.rank() == 0:
            names = " and ".join(checkpoint.tokenizer().convert_ids_to_tokens(tokens))
            print(
                f"{checkpoint.name} has never learnt to end a turn with {names}, so lm_head is trained in full beside "
                "the adapters. lora.train_stop_tokens=false keeps it frozen",
                flush=True,
            )
        return self.lora.model_copy(update={"full": (*self.lora.full, "lm_head")})
