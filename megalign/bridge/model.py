"""This rank's share of a checkpoint as a Megatron model, built, filled and read back by Megatron-Bridge."""

import copy
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

import megalign.platform.adapt  # noqa: F401
from megalign.bridge.checkpoint import Checkpoint
from megalign.bridge.families import stage_layers
from megalign.bridge.layers import block_spec, freeze_padding_row

from megatron.bridge import AutoBridge
from megatron.bridge.models.hf_pretrained.causal_lm import PreTrainedCausalLM
from megatron.bridge.models.hf_pretrained.state import StateDict, StateSource
from megatron.core.process_groups_config import ProcessGroupCollection


class _Tensors(StateSource):
    """Reads one tensor at a time and keeps none; Bridge's own source keeps every file mapped."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def get_all_keys(self) -> list[str]:
        return sorted(self.checkpoint.files)

    def load_tensors(self, keys: list[str]) -> dict[str, Tensor]:
        return {key: self.checkpoint.tensor(key) for key in keys}


class _Pretrained(PreTrainedCausalLM):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.folder)
        self.checkpoint = checkpoint
        # RoPE is applied in our attention, so Bridge need not know of a scaling, some of which it refuses.
        config = copy.deepcopy(checkpoint.config)
        config.rope_parameters = {"rope_type": "default", "rope_theta": config.rope_parameters["rope_theta"]}
        self.config = config

    @cached_property
    def state(self) -> StateDict:
        return StateDict(_Tensors(self.checkpoint))


@contextmanager
def _quietly() -> Iterator[None]:
    """Bridge prints with no switch, and sets off deprecation notices that a user can do nothing about."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logging.set_verbosity(verbosity)


def build_model(checkpoint: Checkpoint, dtype: torch.dtype, sequence_parallel: bool, recompute: bool) -> Any:
    """A Megatron `GPTModel` for the current process groups, holding the checkpoint's weights."""
    groups = ProcessGroupCollection.use_mpu_process_groups()
    tp, pp = groups.tp.size(), groups.pp.size()
    with _quietly():
        provider = AutoBridge(_Pretrained(checkpoint)).to_megatron_provider(load_weights=False)
    layers = stage_layers(provider.num_layers, pp)
    stages = [["decoder"] * count for count in layers]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    spec = block_spec(checkpoint.config, layers[groups.pp.rank()], provider.qk_layernorm)
    settings = {name: False for name in vars(provider) if name.endswith("_fusion")} | {
        "_pg_collection": groups,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "pipeline_model_parallel_layout": stages if pp > 1 else None,
        "sequence_parallel": sequence_parallel,
        "variable_seq_lengths": True,
        "batch_p2p_sync": False,
        "should_pad_vocab": tp > 1,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": False,
        "perform_initialization": False,
        "transformer_impl": "local",
        "transformer_layer_spec": lambda provider: spec,
        "position_embedding_type": "none",
        "window_size": None,
        "persist_layer_norm": False,
        "bias_activation_fusion": True,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "moe_token_dispatcher_type": "alltoall",
        # With this, and a token count of 0 from each microbatch, Megatron sums gradients and scales nothing.
        "calculate_per_token_loss": True,
    }
    if recompute:
        settings |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    for name, value in settings.items():
        setattr(provider, name, value)
    provider.finalize()
    with _quietly():
        model = provider.provide()
    if model.pre_process and (pad := checkpoint.config.pad_token_id) is not None:
        freeze_padding_row(model.embedding.word_embeddings, pad % checkpoint.config.vocab_size)
    load_weights(checkpoint, model)
    return model


def load_weights(checkpoint: Checkpoint, model: Any) -> None:
    with _quietly():
        AutoBridge(_Pretrained(checkpoint)).load_hf_weights([model])


def stream_hf(checkpoint: Checkpoint, model: Any, pick: Callable[[Any], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """`pick(parameter)` of every parameter, whole, under its Hugging Face name and without vocabulary padding."""
    bridge = AutoBridge(_Pretrained(checkpoint))
    tasks = [
        task if task.param_weight is None else replace(task, param_weight=pick(task.param_weight))
        for task in bridge.get_conversion_tasks([model])
    ]
    for name, tensor in bridge.export_hf_weights([model], show_progress=False, conversion_tasks=tasks):
        # A copy: what Bridge yields may be a view of the live parameter.
        yield name, tensor.detach().clone(memory_format=torch.contiguous_format)
