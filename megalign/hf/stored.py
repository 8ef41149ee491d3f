"""Translate between the tensors of `Architecture.shapes` and the form that they have in a checkpoint's files.

The files may put a prefix before each name, stack a layer's experts in one tensor, and hold quantised values.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor

from megalign.errors import explain_read_errors
from megalign.hf.architecture import SCORE_HEAD, Architecture
from megalign.hf.families import FAMILIES, VISION_MODULES, renamed
from megalign.hf.quantized import VALUES, dequantize, split_part_name

WRAPPER_PREFIXES = (
    {"model.": "model.language_model."},
    {"model.": "model.text_model."},
    {"": "language_model."},
    {"model.layers.": "language_model.model.blocks.", "": "language_model."},
)
"""The ways in which the files of multimodal models name their language model's tensors.

The last is that of Kimi K2.5 once `transformers` has saved it.
"""
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def group_parts(stored_names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Group the names in a checkpoint's files by the dequantised tensor that they belong to, and key them by part."""
    groups = defaultdict[str, dict[str, str]](dict)
    for stored_name in stored_names:
        name, part = split_part_name(stored_name)
        groups[name][part] = stored_name
    return dict(groups)


def _vision_prefixes(stored_names: Collection[str]) -> dict[str, str]:
    """Map the beginnings of a vision tower's names in the loaded model to those in the files.

    Gemma 3's files may lack the leading `model.`, and may nest its encoder in a further `vision_model`.
    """
    prefixes = {}
    for module in VISION_MODULES:
        spellings = [
            each + inner for inner in ("vision_model.", "") for each in (module, module.removeprefix("model."))
        ]
        if stored := next((each for each in spellings if any(name.startswith(each) for name in stored_names)), None):
            prefixes[module] = stored
    return prefixes


@dataclass(frozen=True)
class ExpertSlice:
    """The place of one expert's projection in a tensor that stacks all the experts."""

    index: int
    projection: str
    """`gate`, `up` or `down`. The first two are the halves of one stacked tensor."""
    transposed: bool


@dataclass(frozen=True)
class StoredTensor:
    """Where one tensor is in a checkpoint's files."""

    parts: Mapping[str, tuple[Path, str]]
    """The file and the stored name of each part. A tensor that is not quantised has the one part `weight`."""
    quantization: Mapping[str, Any] = field(default_factory=dict)
    """The model's `quantization_config`."""
    expert: ExpertSlice | None = None

    @property
    def has_values(self) -> bool:
        """Whether this is a tensor at all, and not only a scale for activations."""
        return any(part in self.parts for part in VALUES)

    @property
    def values_location(self) -> tuple[Path, str]:
        """The file and the stored name of the tensor's values, which may be quantised."""
        return next(self.parts[part] for part in VALUES if part in self.parts)

    def exists(self) -> bool:
        return all(path.is_file() for path, _ in self.parts.values())

    def read_parts(self) -> dict[str, Tensor]:
        """Read the parts as they are stored."""
        parts = {}
        for part, (path, name) in self.parts.items():
            with explain_read_errors(path), safe_open(path, "pt") as file:
                parts[part] = file.get_tensor(name)
        return parts

    def read(self) -> Tensor:
        """Read the tensor, dequantised."""
        parts, expert = self.read_parts(), self.expert
        if expert:
            parts = {part: tensor[expert.index] if tensor.ndim == 3 else tensor for part, tensor in parts.items()}
        with explain_read_errors("{1} in {0}".format(*self.values_location)):
            tensor = dequantize(parts, self.quantization)
        if not expert:
            return tensor
        tensor = tensor.T if expert.transposed else tensor
        return tensor if expert.projection == "down" else tensor.chunk(2)[expert.projection == "up"]


@dataclass(frozen=True)
class Naming:
    """How a checkpoint's files name and stack the tensors of `Architecture.shapes`."""

    prefixes: Mapping[str, str] = field(default_factory=dict)
    """The beginning of a name in the files, for each beginning that differs there."""
    stacked_experts: int = 0
    """The number of experts in a layer, if the files stack them and `Architecture.shapes` does not."""
    transposed: bool = False
    """Whether such a stack is [experts, inputs, outputs]."""

    @classmethod
    def plain(cls, model_type: str) -> Self:
        """Return the naming of a family's text-only checkpoints."""
        renames = FAMILIES[model_type].renames if model_type in FAMILIES else {}
        return cls({usual: stored for stored, usual in renames.items()})

    @classmethod
    def find(cls, model: Architecture, names: Collection[str]) -> Self:
        """Tell the naming from a checkpoint's tensor names. Only shapes show whether its stacks are transposed."""
        plain = cls.plain(model.model_type).prefixes
        candidates = plain, *WRAPPER_PREFIXES, FAMILIES[model.model_type].loaded_names
        prefixes = max(candidates, key=lambda each: sum(renamed(name, each) in names for name in model.shapes))
        expert = next(filter(None, map(_ONE_EXPERT.fullmatch, model.shapes)), None)
        is_stacked = expert and renamed(f"{expert[1]}.down_proj", prefixes) in names
        return cls(_vision_prefixes(names) | dict(prefixes), model.experts.count if model.experts and is_stacked else 0)

    def locate(self, name: str) -> tuple[str, ExpertSlice | None]:
        """Return the name in the files that holds a tensor, and the tensor's place there if that is a stack."""
        name = name if name == SCORE_HEAD else renamed(name, self.prefixes)
        if not self.stacked_experts or not (expert := _ONE_EXPERT.fullmatch(name)):
            return name, None
        stack = f"{expert[1]}.{'down_proj' if expert[3] == 'down' else 'gate_up_proj'}"
        return stack, ExpertSlice(int(expert[2]), expert[3], self.transposed)

    def stored_shape(self, shape: Iterable[int], expert: ExpertSlice | None) -> list[int]:
        """Return the shape of the tensor in the files that holds a tensor of `shape`."""
        if not expert:
            return list(shape)
        outputs, inputs = shape
        outputs *= 1 if expert.projection == "down" else 2
        return [self.stacked_experts, *((inputs, outputs) if self.transposed else (outputs, inputs))]

    def to_stored(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Rename and stack a stream of weights. A stack is yielded as soon as its last expert has arrived."""
        waiting = defaultdict[str, dict[tuple[int, str], Tensor]](dict)
        for name, tensor in weights:
            stored_name, expert = self.locate(name)
            if not expert:
                yield stored_name, tensor
                # Free each tensor before the next one is made. The bound on a refit's memory depends on that.
                del tensor
                continue
            slices = waiting[stored_name]
            slices[expert.index, expert.projection] = tensor.cpu()
            if len(slices) == self.stacked_experts * (1 if expert.projection == "down" else 2):
                stack = torch.cat([slices[key] for key in sorted(slices)]).unflatten(0, (self.stacked_experts, -1))
                del waiting[stored_name]
                yield stored_name, stack.mT.contiguous() if self.transposed else stack
                del stack, slices
