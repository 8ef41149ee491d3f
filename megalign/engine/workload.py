"""Describe the models and the vision towers that a run holds, as the input of a cost estimate."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from megalign.bridge.adapters import Adapters, all_shapes, is_trainable
from megalign.hf.architecture import EMBEDDING, LM_HEAD, Architecture, LayerConfig, is_expert, is_frozen, layer_index
from megalign.hf.vision.architecture import TrainedPart, VisionArchitecture


@dataclass(frozen=True)
class TowerWorkload:
    """A vision tower, of which every rank holds a whole copy, and the images that it is given."""

    architecture: VisionArchitecture
    train: TrainedPart = "none"
    largest_image: int = 0
    """The image tokens of the largest image."""
    step_tokens: float | None = None
    """The image tokens of all the distinct images in one step, if they are known."""
    others: tuple[VisionArchitecture, ...] = ()
    """The further frozen towers on each rank, such as a teacher's. They are never offloaded."""

    @cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.architecture.shapes.values()))

    @cached_property
    def held_parameters(self) -> int:
        """The parameters of this tower and of the `others`."""
        return self.parameters + sum(math.prod(shape) for other in self.others for shape in other.shapes.values())

    @cached_property
    def trained_parameters(self) -> int:
        return sum(map(math.prod, self.architecture.trained_shapes(self.train).values()))

    @cached_property
    def largest_trained(self) -> int:
        """The size of the largest tensor that learns."""
        return max(map(math.prod, self.architecture.trained_shapes(self.train).values()), default=0)

    @property
    def layer_elements(self) -> int:
        """The activations of one of the encoder's layers, for each patch."""
        encoder = self.architecture.config.vision_config
        # RoPE makes copies of the queries and the keys.
        copies = 10 if self.architecture.family.default_rope_sections else 8
        return int(copies * encoder.hidden_size + 2 * encoder.intermediate_size)

    @property
    def pixel_elements(self) -> int:
        """The size of one patch of the tower's input."""
        encoder = self.architecture.config.vision_config
        return int(3 * encoder.patch_size**2 * getattr(encoder, "temporal_patch_size", 1))

    @property
    def saved_elements(self) -> int:
        """The activations that the tower saves for its backward pass, for each patch."""
        encoder = self.architecture.config.vision_config
        projector = 3 * int(encoder.hidden_size) * self.architecture.levels
        layers = getattr(encoder, "depth", None) or encoder.num_hidden_layers
        everything = projector + layers * self.layer_elements + self.pixel_elements
        return {"none": 0, "projector": projector, "all": int(everything)}[self.train]


@dataclass(frozen=True)
class Workload:
    """The models that a run holds on its ranks, whatever their layout."""

    model: Architecture
    adapters: Adapters | None
    element_bytes: int
    """The bytes in one element of a weight or an activation."""
    reference: bool
    """Whether the frozen reference weights are loaded onto the device for a forward pass."""
    on_gpu: bool
    generator_bytes: float = 0
    """The bytes that a generator on this rank's device holds while it generates. No activations exist at that time."""
    server_bytes: float = 0
    """The further bytes that a colocated server holds at all times."""
    other_trained: tuple["Workload", ...] = ()
    """Other models that are trained in turn with this one, such as a critic."""
    teachers: tuple["Workload", ...] = ()
    """Frozen models whose hidden states are kept for this model's loss."""
    tower: TowerWorkload | None = None
    """The vision tower, unless the run never loads one."""
    count_cache: dict[object, tuple[float, float]] = field(default_factory=dict, init=False, compare=False, repr=False)
    """A cache of the parameter counts under each layout, which a search over layouts asks for many times."""

    @property
    def optimizer_element_bytes(self) -> int:
        """The bytes of one parameter's two Adam moments, and of its master weight unless the model is in fp32."""
        return 8 if self.element_bytes == 4 else 12

    @cached_property
    def layer_kinds(self) -> tuple[list[LayerConfig], list[int]]:
        """The model's distinct layers, and the index among them of each layer."""
        kinds = list(dict.fromkeys(self.model.layers))
        return kinds, list(map(kinds.index, self.model.layers))

    @cached_property
    def parameter_counts(self) -> dict[object, Counter[tuple[str, bool]]]:
        """The parameter counts of each layer, the embedding and the head, by (kind of sharding, is trainable)."""
        parameter_counts: dict[object, Counter[tuple[str, bool]]] = {}
        for name, shape in all_shapes(self.model, self.adapters).items():
            trained = is_trainable(name, self.adapters)
            is_replicated = "_proj" not in name or "_a_proj" in name or name.endswith("o_proj.bias") or is_frozen(name)
            if is_expert(name):
                kind = "expert"
            elif name in (EMBEDDING, LM_HEAD):
                kind = "vocabulary"
            else:
                kind = "replicated" if is_replicated else "split"
            module: object = layer_index(name)
            if module is None:
                module = EMBEDDING if name == EMBEDDING else LM_HEAD
            parameter_counts.setdefault(module, Counter())[kind, trained] += math.prod(shape)
        return parameter_counts
