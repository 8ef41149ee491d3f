"""Put the vision tower's embeddings into the hidden states of a microbatch's image tokens."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class PassFeatures:
    """The tower's embeddings for all the images of one replica's pass, image after image."""

    values: Tensor
    """The embeddings, [image tokens, levels, hidden]."""
    gradient: Tensor | None
    """If the tower learns, the fp32 tensor of that shape to which each microbatch adds its gradient."""


@dataclass(frozen=True)
class ImageInputs:
    """The image tokens among those whose hidden states this rank holds. There may be none."""

    features: PassFeatures
    rows: Tensor
    """The index of each image token in the hidden states, [image tokens]."""
    sources: Tensor
    """The index of each image token in `features`, [image tokens]."""

    def embeddings(self, level: int) -> Tensor:
        """Return one level's embeddings, [image tokens, 1, hidden].

        Every rank of a microbatch calls this, even for no tokens, so that their backward passes have the same steps.
        """
        selected, gradient = self.features.values[:, level].index_select(0, self.sources), self.features.gradient
        if gradient is not None and torch.is_grad_enabled():

            def accumulate(selected_gradient: Tensor) -> None:
                gradient[:, level].index_add_(0, self.sources, selected_gradient.float())

            selected.requires_grad_().register_hook(accumulate)
        return selected[:, None]


def add_image_hooks(chunk: Any, levels: int) -> None:
    """Make a chunk's layers take in images: at the first layer's input, and for DeepStack at the next ones' outputs.

    The hooks read the microbatch's metadata, so they also work when a layer is recomputed.
    """
    for layer in chunk.decoder.layers:
        if layer.layer_number == 1:
            layer.register_forward_pre_hook(_replace_inputs, with_kwargs=True)
        if layer.layer_number < levels:
            layer.register_forward_hook(partial(_add_to_outputs, layer.layer_number), with_kwargs=True)


def _replace_inputs(layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if not (images := kwargs["packed_seq_params"].images):
        return args, kwargs
    # Megatron passes the hidden states by position, or by name if it recomputes the layer.
    hidden = args[0] if args else kwargs.pop("hidden_states")
    return (hidden.index_copy(0, images.rows, images.embeddings(0)), *args[1:]), kwargs


def _add_to_outputs(level: int, layer: Any, args: Any, kwargs: dict[str, Any], outputs: tuple[Tensor, Any]) -> Any:
    hidden, context = outputs
    if images := kwargs["packed_seq_params"].images:
        hidden = hidden.index_add(0, images.rows, images.embeddings(level))
    return hidden, context
