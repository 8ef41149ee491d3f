"""Build this rank's part of a model from Megatron modules."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

import megalign.platform.patches.import_megatron  # noqa: F401
from megalign.bridge.adapters import all_shapes
from megalign.bridge.layout import padded_vocabulary, stage_layers
from megalign.bridge.lora import add_adapters
from megalign.bridge.mappings import is_adapter
from megalign.bridge.model_spec import ModelSpec
from megalign.bridge.settings import Parallel
from megalign.bridge.stream import Selection
from megalign.bridge.weights import LocalParameter, WeightConverter
from megalign.errors import UserError
from megalign.hf.architecture import is_expert
from megalign.hf.vision.tower import VisionTower, frozen_tower
from megalign.modeling.images import add_image_hooks
from megalign.modeling.layer_spec import block_spec, config_fields
from megalign.modeling.layers import add_embedding_hook
from megalign.platform import ranks
from megalign.platform.device import device, dtype_of
from megalign.platform.patches import gemms

from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.moe_layer import MoELayer


class MegatronModel:
    """A Megatron `GPTModel` (a chunk) for each of this rank's virtual stages. `load` fills in the weights."""

    def __init__(self, spec: ModelSpec, on_meta_device: bool = False) -> None:
        """Build the chunks. With `on_meta_device`, their parameters have shapes but no memory."""
        self.checkpoint, self.adapters = spec.checkpoint, spec.adapters
        self._initial_tensor = spec.start
        _init_process_groups(spec.parallel)
        gemms.choose_weight_gradient_kernel(spec.kernel_choice.apex)
        self.config = _build_provider(spec, on_meta_device)
        stages = range(spec.parallel.vpp) if spec.parallel.vpp > 1 else [None]
        with warnings.catch_warnings(action="ignore"), torch.device("meta") if on_meta_device else nullcontext():
            self.chunks = [self.config.provide(vp_stage=stage) for stage in stages]
            for chunk in self.chunks:
                # Megatron makes its routers on the CPU, and everything else on the device.
                self._adapt_chunk(chunk if on_meta_device else chunk.to(device()), spec.recompute)
        self.weights = WeightConverter(
            self.checkpoint, self.chunks, all_shapes(self.checkpoint.architecture, self.adapters)
        )
        slots = self.weights.slots
        self.adapter_params = [slot for slot in slots if is_adapter(slot.name)]
        self.base = [slot for slot in slots if not is_adapter(slot.name)]
        """The parameters that belong to no adapter."""
        for slot in slots:
            if self.adapters:
                slot.parameter.requires_grad_(slot.hf_names[0] in self.adapters.trained)
            # The expert group already sums an expert's bias gradient. With this flag, Megatron would sum it again over
            # the tensor-parallel ranks.
            if is_expert(slot.name):
                slot.parameter.sequence_parallel = False
        self.tower_slots: list[LocalParameter] = []
        """The vision tower's parameters that learn. Every rank has all of them."""
        if spec.trained_in_tower:
            self.tower = VisionTower(self.checkpoint, self.config.params_dtype, load=not on_meta_device)
            self.tower_slots = [
                LocalParameter(name, (name,), None, None, self.tower.parameters[name].requires_grad_(), tied=False)
                for name in spec.trained_in_tower
            ]
        self.trained = [slot for slot in slots if slot.parameter.requires_grad] + self.tower_slots

    @cached_property
    def tower(self) -> VisionTower:
        """The vision tower. A frozen one is loaded at first use, so a run on text alone never holds it."""
        return frozen_tower(self.checkpoint, self.config.params_dtype)

    @property
    def has_loaded_tower(self) -> bool:
        return "tower" in vars(self)

    def load(self) -> None:
        self.weights.load(self._initial_tensor, self.base)
        if self.adapters:
            self.weights.load(self.adapters.start, self.adapter_params)

    def hf_weights(
        self, selection: Selection | None = None, value: Callable[[LocalParameter], Tensor] = attrgetter("parameter")
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield unsharded weights under their Hugging Face names: by default all, with any adapters merged in.

        `value` returns the local weight to use for a parameter.
        """
        selection = selection or Selection()
        is_replica = parallel_state.get_data_parallel_rank(with_context_parallel=True) > 0
        if selection.own_stage and is_replica and self.config.expert_model_parallel_size == 1:
            return iter(())
        if selection.content == "adapter":
            return self.weights.select(value, self.adapter_params, selection)
        merge = None
        if self.adapters and selection.content == "merged":
            factors = dict(self.weights.select(value, self.adapter_params, Selection(own_stage=True, copy=False)))
            merge = partial(self.adapters.merge_in_place, lora_weights=factors)
        return self.weights.select(value, self.base + self.tower_slots, selection, merge)

    def _adapt_chunk(self, chunk: Any, recompute: bool) -> None:
        """Add our hooks, any scalar head and any adapters, and set the flags that Megatron needs."""
        if chunk.pre_process:
            add_embedding_hook(chunk.embedding.word_embeddings, self.checkpoint.architecture, recompute)
            # The embedding and a tied head both add to `main_grad` themselves, so Megatron has nothing more to add.
            vars(chunk.embedding.word_embeddings.weight)["zero_out_wgrad"] = False
        if vision := self.checkpoint.vision:
            add_image_hooks(chunk, vision.levels)
        if chunk.post_process and self.checkpoint.scalar_head:
            width, dtype = self.config.hidden_size, self.config.params_dtype
            head = torch.nn.Linear(width, 1, bias=False, device=device(), dtype=dtype)
            vars(head.weight)["sum_gradients_across_tp_domain"] = True
            if self.checkpoint.architecture.has_lm_head:
                chunk.output_layer.score = head
            else:
                chunk.output_layer = head
        if self.adapters:
            add_adapters(chunk, self.adapters)
        for module in chunk.modules():
            # These are latent attention's down-projections and their adapters, which are replicated on every
            # tensor-parallel rank.
            if type(module) is torch.nn.Linear:
                vars(module)["tensor_model_parallel"] = False
                vars(module.weight)["sequence_parallel"] = self.config.sequence_parallel
            # Experts are never split. Without this flag the output is a view, and Megatron's in-place bias addition
            # fails on it.
            if isinstance(module, tensor_parallel.RowParallelLinear) and module.is_expert:
                module.explicit_expert_comm = True
            # Without expert parallelism, tokens arrive sorted by expert. The dispatcher skips its second sort if it
            # believes that there is one local expert.
            if isinstance(module, MoELayer) and self.config.expert_model_parallel_size == 1:
                module.token_dispatcher.num_local_experts = 1


def _build_provider(spec: ModelSpec, on_meta_device: bool) -> Any:
    """Return Bridge's `GPTModelProvider` for `spec`, which is also Megatron's `TransformerConfig`."""
    model, parallel, dtype = spec.checkpoint.architecture, spec.parallel, dtype_of(spec.precision)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    layers = stage_layers(len(model.layers), parallel.pp * parallel.vpp)
    stages = [["decoder"] * len(stage) for stage in layers]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")

    def layer_spec(provider: Any, vp_stage: int | None = None) -> Any:
        return block_spec(model, layers[(vp_stage or 0) * parallel.pp + groups.pp.rank()], provider)

    fusions = [name for name in GPTModelProvider.__dataclass_fields__ if name.endswith("_fusion")]
    settings: dict[str, Any] = dict.fromkeys(fusions, False)
    settings |= config_fields(model) | {
        "tensor_model_parallel_size": parallel.tp,
        "pipeline_model_parallel_size": parallel.pp,
        "virtual_pipeline_model_parallel_size": parallel.vpp if parallel.vpp > 1 else None,
        "pipeline_model_parallel_layout": stages if parallel.pp > 1 else None,
        "context_parallel_size": parallel.cp,
        "expert_model_parallel_size": parallel.ep if model.experts else 1,
        "expert_tensor_parallel_size": 1,
        "sequence_parallel": parallel.splits_sequence,
        "variable_seq_lengths": True,
        "batch_p2p_sync": False,
        "vocab_size": padded_vocabulary(model, parallel.tp),
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": False,
        "perform_initialization": False,
        "use_cpu_initialization": on_meta_device,
        "transformer_impl": "transformer_engine" if spec.kernel_choice.transformer_engine else "local",
        "transformer_layer_spec": layer_spec,
        "gradient_accumulation_fusion": spec.kernel_choice.gradient_accumulation_fusion,
        "moe_grouped_gemm": spec.kernel_choice.transformer_engine or spec.kernel_choice.grouped_gemm,
        "persist_layer_norm": False,
        "moe_token_dispatcher_type": "alltoall",
        # With this, Megatron sums the gradients of the microbatches and the ranks, instead of averaging them.
        "calculate_per_token_loss": True,
    }
    if spec.precision == "fp8":
        # Scales are computed from each tensor's current values, so a checkpoint needs no history of them.
        settings |= {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
        # A cached FP8 copy of a weight would be stale once the reference's weights are swapped in.
        settings["disable_parameter_transpose_cache"] = True
    if spec.recompute:
        settings |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    provider = GPTModelProvider(**settings)
    provider._pg_collection = groups  # noqa: SLF001
    provider.finalize()
    return provider


def _init_process_groups(parallel: Parallel) -> None:
    """Create the layout's process groups, or check that those which this process already has match it."""
    ranks.connect()
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(
            parallel.tp,
            parallel.pp,
            parallel.vpp if parallel.vpp > 1 else None,
            context_parallel_size=parallel.cp,
            expert_model_parallel_size=parallel.ep,
            expert_tensor_parallel_size=1,
            distributed_timeout_minutes=int(ranks.TIMEOUT.total_seconds() // 60),
        )
        # Megatron's layers need these generators for dropout and initialisation, though we use neither.
        for name in ("model-parallel-rng", "expert-parallel-rng"):
            tracker = tensor_parallel.get_cuda_rng_tracker()
            tracker.add(name, len(tracker.get_states()))
    current = {
        "tp": parallel_state.get_tensor_model_parallel_world_size(),
        "pp": parallel_state.get_pipeline_model_parallel_world_size(),
        "vpp": parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1,
        "cp": parallel_state.get_context_parallel_world_size(),
        "ep": parallel_state.get_expert_model_parallel_world_size(),
    }
    if current != parallel.model_dump(include=set(current)):
        shown = ", ".join(f"{key}={size}" for key, size in current.items())
        raise UserError(f"engines in one process share one layout, and this process has {shown}")
