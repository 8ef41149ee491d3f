"""Describe a model's vision tower, and how its embeddings enter the language model."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModel, PreTrainedConfig

from megalign.hf.config import without_quantization
from megalign.hf.families import VISION_FAMILIES, VisionFamily

type TrainedPart = Literal["none", "projector", "all"]


@dataclass(frozen=True)
class VisionArchitecture:
    """The vision tower of one model. Here the tower is the vision encoder together with its projector."""

    family: VisionFamily
    config: PreTrainedConfig = field(repr=False)
    """The config of the whole vision-language model."""

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self | None:
        """Read a parsed `config.json`. Return None if the model has no tower, or none that is implemented."""
        family = VISION_FAMILIES.get(stored["model_type"])
        return cls(family, AutoConfig.for_model(**without_quantization(stored))) if family else None

    @property
    def image_token(self) -> int:
        return int(self.config.image_token_id)

    @property
    def hidden_size(self) -> int:
        """The width of an embedding, which is the language model's hidden size."""
        return int(self.config.text_config.hidden_size)

    @property
    def patches_per_token(self) -> int:
        """The number of the encoder's patches that the projector merges into one image token."""
        encoder = self.config.vision_config
        if hasattr(self.config, "mm_tokens_per_image"):
            return int((encoder.image_size // encoder.patch_size) ** 2 // self.config.mm_tokens_per_image)
        return int(getattr(encoder, "spatial_merge_size", None) or self.config.scale_factor) ** 2

    @property
    def levels(self) -> int:
        """The number of embeddings for each image token.

        The first replaces the token's input embedding. In Qwen3-VL (DeepStack), each further one is added to the output
        of one of the first layers.
        """
        return 1 + len(self.config.vision_config.deepstack_visual_indexes if self.family.deepstack else ())

    def rope_axes(self, frequencies: int) -> list[int] | None:
        """Return the axis of the position that each RoPE frequency reads: 0 for time, 1 for height and 2 for width.

        It is None for a model whose positions have one axis.
        """
        if not self.family.default_rope_sections:
            return None
        sections = self.config.text_config.rope_parameters.get("mrope_section", self.family.default_rope_sections)
        return [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(frequencies)]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of the tower's parameters, keyed by its name in the loaded `transformers` model."""
        return {name: tuple(parameter.shape) for name, parameter in self.build().named_parameters("model")}

    def trained_modules(self, part: TrainedPart) -> tuple[str, ...]:
        """Return the names of the modules that learn."""
        mergers = [f"model.visual.deepstack_merger_list.{index}" for index in range(self.levels - 1)]
        return {"none": (), "projector": (self.family.projector, *mergers), "all": self.family.modules}[part]

    def trained_shapes(self, part: TrainedPart) -> dict[str, tuple[int, ...]]:
        if part == "none":
            return {}
        beginnings = tuple(f"{module}." for module in self.trained_modules(part))
        return {name: shape for name, shape in self.shapes.items() if name.startswith(beginnings)}

    def build(self, dtype: torch.dtype = torch.float32) -> Any:
        """Return the `transformers` base model without its language model. Its parameters are on the meta device."""
        with init_empty_weights(include_buffers=False):
            model = AutoModel.from_config(copy.deepcopy(self.config), dtype=dtype, attn_implementation="sdpa")
        delattr(model, self.family.language_model)
        return model
