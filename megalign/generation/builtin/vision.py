"""The built-in generator's vision tower, and the hooks through which its features enter the language model."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megalign.data.images.image import Image
from megalign.errors import UserError
from megalign.generation.builtin.batch import ForwardBatch, Span
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.families import is_vision
from megalign.hf.vision.tower import VisionTower
from megalign.platform.device import on_device

type TokenFeatures = tuple[Tensor, Tensor]
"""The indices of a pass's image tokens in its flat rows, [tokens], and their features, [tokens, levels, hidden]."""


class GeneratorVision:
    """A generator's vision tower. It is not loaded until a prompt has an image, or a refit has one of its tensors."""

    def __init__(
        self, checkpoint: HfCheckpoint, dtype: torch.dtype, shared_tower: Callable[[], VisionTower] | None = None
    ) -> None:
        """`shared_tower` returns the tower of the engine whose weights the generator gets. Otherwise it has its own."""
        self.checkpoint, self._dtype, self._shared_tower = checkpoint, dtype, shared_tower
        self._tower: VisionTower | None = None
        self._replaced = set[str]()
        """The tower's tensors that differ from the checkpoint's."""

    @property
    def tower(self) -> VisionTower:
        if not self._tower:
            # Training may use the tower, and autograd refuses tensors that were made in inference mode.
            with torch.inference_mode(False):
                shared = self._shared_tower
                self._tower = shared() if shared else VisionTower(self.checkpoint, self._dtype)
        return self._tower

    def prefetch(self, images: Iterable[Image]) -> None:
        """Start to decode images. Any thread may call this, so it does not load the tower."""
        if self._tower:
            self._tower.prefetch(images)

    def take_tower_tensors(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Load a refit's tensors of the tower, and yield the others. Any that it lacks get the checkpoint's values."""
        stream, received = iter(weights), set[str]()
        for name, tensor in stream:
            if not (is_vision(name) and self.checkpoint.vision):
                yield name, tensor
                continue
            if self.checkpoint.vision.shapes.get(name) != tuple(tensor.shape) or name in received:
                # Drain the stream first: it makes collective calls, so other ranks would otherwise wait for this one.
                deque(stream, maxlen=0)
                raise UserError(f"refit: the vision tower has no further tensor {name} of shape {list(tensor.shape)}")
            received.add(name)
            if not self._shared_tower:
                self._replaced.add(name)
                self._load_tensor(name, tensor)
        if outdated := self._replaced - received:
            for name, tensor in self.checkpoint.vision_tensors():
                if name in outdated:
                    self._load_tensor(name, tensor)
            self._replaced = received

    def features(self, spans: Sequence[Span]) -> TokenFeatures | None:
        """Return the features of the image tokens that a pass computes, or None if it computes none."""
        images, rows, indices, offset = [], [], [], 0
        for span in spans:
            for image, own_rows, positions in (
                span.images.feature_rows(span.start, len(span.path)) if span.images else ()
            ):
                images.append(image)
                rows.append(own_rows)
                indices.append(offset + positions - span.start)
            offset += len(span.tokens)
        if not images:
            return None
        with torch.inference_mode(False):
            features = self.tower.features(images)
        return on_device(np.concatenate(indices)), torch.cat([f[own] for f, own in zip(features, rows, strict=True)])

    @contextmanager
    def inserting(self, model: Any, batch: ForwardBatch, features: TokenFeatures) -> Iterator[None]:
        """Make `model`, which is the language model alone, compute as the whole vision-language model does."""
        indices, levels = features[0], features[1].unbind(1)
        with ExitStack() as hooks:
            embedding = model.get_input_embeddings()
            hooks.enter_context(embedding.register_forward_hook(partial(_replace_rows, indices, levels[0])))
            for layer, level in zip(model.model.layers, levels[1:], strict=False):
                hooks.enter_context(layer.register_forward_hook(partial(_add_to_rows, indices, level)))
            if batch.rope_positions is not None:
                hook = partial(self._three_axis_rope, batch.rope_positions)
                hooks.enter_context(model.model.rotary_emb.register_forward_hook(hook))
            yield

    def _three_axis_rope(self, positions: Tensor, rope: Any, inputs: Any, _output: Any) -> tuple[Tensor, ...]:
        """Return RoPE's cosines and sines, [rows, width, rotary_dim], for `positions`, [3, rows, width].

        They are computed for each axis, and each frequency then takes those of the axis that it reads.
        """
        tables = [table.unflatten(0, (3, -1)) for table in rope.forward(inputs[0], positions.flatten(0, 1))]
        axes = self.checkpoint.require_vision().rope_axes(tables[0].shape[-1] // 2)
        index = on_device(np.tile(np.array(axes), 2)).expand(1, *tables[0].shape[1:])
        return tuple(table.gather(0, index)[0] for table in tables)

    @torch.no_grad()
    def _load_tensor(self, name: str, tensor: Tensor) -> None:
        self.tower.parameters[name].copy_(tensor)
        self.tower.clear_cache()


def _replace_rows(indices: Tensor, rows: Tensor, _module: Any, _inputs: Any, hidden: Tensor) -> Tensor:
    return hidden.flatten(0, 1).index_copy(0, indices, rows.to(hidden.dtype)).view_as(hidden)


def _add_to_rows(indices: Tensor, rows: Tensor, _module: Any, _inputs: Any, hidden: Tensor) -> Tensor:
    return hidden.flatten(0, 1).index_add(0, indices, rows.to(hidden.dtype)).view_as(hidden)
