"""Run a `transformers` model on spans of many sequences, against one cache that they share."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megalign.generation.builtin.batch import ForwardBatch, Span, build_batch
from megalign.generation.builtin.cuda_graphs import CudaGraphs
from megalign.generation.builtin.kv_cache import RecurrentState, SharedKvCache, SlotTensors, scan_spans
from megalign.generation.builtin.prefix_cache import Slots
from megalign.generation.builtin.vision import GeneratorVision
from megalign.hf.architecture import Architecture
from megalign.hf.routing import record_experts
from megalign.platform.device import on_device


class ModelRunner:
    """The device's side of generation: the model, the cache's tensors and the CUDA graphs."""

    def __init__(
        self, model: Any, architecture: Architecture, cuda_graphs: bool = False, vision: GeneratorVision | None = None
    ) -> None:
        """`vision` is needed only for prompts with images."""
        self.model, self.architecture, self.vision = model, architecture, vision
        self.tokens, self.states = SlotTensors(), SlotTensors()
        self._graphs = CudaGraphs() if cuda_graphs else None
        self._windows = dict.fromkeys(attention.window for attention in architecture.attentions)
        self._token_cost = 1 / architecture.attention_cost() if architecture.attentions else 1
        self._mixers = [module for module in model.modules() if hasattr(module, "conv1d")]
        self._hooks = ExitStack()
        # A later request may ask for the experts of any cached token, so they are always recorded.
        self._latest_experts = self._hooks.enter_context(record_experts(model)) if architecture.experts else None

    def close(self) -> None:
        """Remove the hooks from the model."""
        self._hooks.close()

    def clear(self) -> None:
        """Free the cache's tensors and the graphs."""
        self.tokens, self.states = SlotTensors(), SlotTensors()
        self._graphs = self._graphs and CudaGraphs()

    def reserve(self, token_slots: int, state_slots: int) -> None:
        """Make the cache's tensors this large."""
        for storage, capacity in ((self.tokens, token_slots), (self.states, state_slots)):
            if storage.capacity < capacity:
                # A graph holds the addresses of the tensors.
                self._graphs = self._graphs and CudaGraphs()
                storage.grow(capacity)

    def run(self, spans: Sequence[Span]) -> Tensor:
        """Compute `spans`. Return logits [at least the spans that need them, vocabulary], in the spans' order."""
        features = self.vision.features(spans) if self.vision else None
        is_decoding = not features and all(len(span.tokens) == 1 and span.needs_logits for span in spans)
        graphs = self._graphs if is_decoding else None
        batch = build_batch(spans, self._windows, self._token_cost, round_shapes=graphs is not None)
        if self.vision and features:
            with self.vision.inserting(self.model, batch, features):
                return self._forward(batch)
        return graphs.run(self._forward, batch) if graphs else self._forward(batch)

    def experts(self, slots: Slots) -> NDArray[np.int16]:
        """Return the experts [slots, expert layers, experts per token] that the tokens in `slots` were routed to."""
        return self.tokens.tensors["experts", 0].index_select(0, on_device(slots)).cpu().numpy()

    def _forward(self, batch: ForwardBatch) -> Tensor:
        def keep_last_tokens(_head: Any, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0].flatten(0, 1).index_select(0, batch.logit_indices)

        ids, positions, slots = batch.queries
        if batch.rope_positions is not None:
            # A text token has the same position on all three axes. `GeneratorVision.inserting` corrects the others.
            positions = batch.rope_positions[0]
        with ExitStack() as patches:
            # `logits_to_keep` can only keep the same columns of every row.
            patches.enter_context(self.model.lm_head.register_forward_pre_hook(keep_last_tokens))
            for mixer in self._mixers:
                mixer.forward = partial(scan_spans, mixer.forward, self._stored_state(mixer.layer_idx), batch)
                patches.callback(delattr, mixer, "forward")
            cache = SharedKvCache(self.tokens, batch, self.architecture)
            masks = self._masks(batch)
            logits = self.model(ids, attention_mask=masks, position_ids=positions, past_key_values=cache).logits
        if self._latest_experts:
            experts = self._latest_experts()
            self.tokens.get("experts", 0, experts.shape[1:], experts.dtype).index_copy_(0, slots.flatten(), experts)
        return logits

    def _masks(self, batch: ForwardBatch) -> Tensor | dict[str, Tensor | None]:
        """Return the attention mask, or one for each type of layer if the layers differ."""
        layers = self.architecture.layers
        kinds = [(layer.attention.window, layer.attention.chunked) if layer.attention else None for layer in layers]
        masks = {kind: batch.mask(*kind, self.model.dtype) for kind in set(kinds) if kind}
        if len(set(kinds)) == len(masks) == 1:
            return next(iter(masks.values()))
        types = self.model.config.layer_types
        return {name: masks[kind] if kind else None for name, kind in zip(types, kinds, strict=True)}

    def _stored_state(self, layer: int) -> RecurrentState:
        config = self.architecture.recurrent
        assert config
        widths = (config.value_dim, config.key_dim) if config.kind == "mamba2" else (config.key_dim, config.value_dim)
        return RecurrentState(
            self.states.get("conv", layer, (sum(config.conv_sections), config.conv_kernel), self.model.dtype),
            self.states.get("recurrent", layer, (config.heads, *widths), torch.float32),
        )
