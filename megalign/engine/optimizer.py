"""Megatron's data-parallel wrapper and distributed optimizer, around one model."""

import math
from typing import Any

import torch
import torch.distributed as dist

import megalign.platform.adapt  # noqa: F401
from megalign.engine.settings import Optim
from megalign.errors import NonFiniteError

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import Adam, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32


class Optimizer:
    """Gradients are summed in fp32, and each data-parallel rank holds a shard of the fp32 weights and moments."""

    def __init__(self, model: Any, settings: Optim) -> None:
        self.settings = settings
        for parameter in model.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        model.config.finalize_model_grads_func = finalize_model_grads
        wrapping = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        wrapping.finalize()
        self.model = DistributedDataParallel(model.config, wrapping, model)
        config = OptimizerConfig(
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
        )
        self.megatron = get_megatron_optimizer(config, [self.model])
        for group in self.megatron.param_groups:
            # Megatron leaves this product to its learning-rate scheduler.
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
            # Only PyTorch's AdamW has this key; Apex's and Transformer Engine's are always fused.
            if "fused" in group:
                group["fused"] = True

    def zero_gradients(self) -> None:
        self.model.zero_grad_buffer()
        self.megatron.zero_grad()

    def gather_gradients(self) -> None:
        """Each data-parallel rank has only its shard of the summed gradients. Give it the others' too."""
        group = parallel_state.get_data_parallel_group()
        for buffer in self.model.buffers:
            for bucket in buffer.buckets:
                own = bucket.grad_data.chunk(group.size())[group.rank()].clone()
                dist.all_gather_into_tensor(bucket.grad_data, own, group=group)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """The stages of Megatron's own `step`, which would apply a non-finite gradient."""
        self.megatron.prepare_grads()
        norm = float(self.megatron.get_grad_norm())
        if not math.isfinite(norm):
            raise NonFiniteError(f"the gradient's norm is {norm}; the weights were not updated")
        if 0 < self.settings.clip < norm:
            clip_grad_by_total_norm_fp32(self.megatron.get_parameters(), self.settings.clip, norm)
        for group in self.megatron.param_groups:
            group["lr"] = lr
        self.megatron.step_with_ready_grads()
        return norm


def adam_kernel() -> str:
    """The class that Megatron picks from what is installed."""
    return f"{Adam.__name__} of {Adam.__module__.partition('.')[0]}, fused"
