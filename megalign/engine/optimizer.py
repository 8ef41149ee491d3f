"""Megatron's data-parallel wrapper and distributed optimizer, around one model."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import megalign.platform.patches.import_megatron  # noqa: F401
from megalign.engine.settings import Optim
from megalign.errors import NonFiniteError
from megalign.platform import device

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import Adam, ChainedOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.utils import ensure_params_ready

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """AdamW with ZeRO-1 sharding.

    Gradients are summed in fp32, and each data-parallel rank holds a shard of the fp32 weights and moments.
    """

    def __init__(self, chunks: list[Any], settings: Optim, overlap: bool, tower: torch.nn.Module | None = None) -> None:
        """`tower` is a vision tower that learns, of which every rank holds a copy."""
        self.settings, self.overlap, self.updates = settings, overlap, 0
        self.parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
        for parameter in [*self.parameters, *(tower.parameters() if tower else ())]:
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        model_config, ddp_config = chunks[0].config, _ddp_config(overlap)
        self.chunks = [DistributedDataParallel(model_config, ddp_config, chunk) for chunk in chunks]
        model_config.finalize_model_grads_func = _finalize_gradients
        if overlap:
            model_config.no_sync_func = (
                [chunk.no_sync for chunk in self.chunks] if len(chunks) > 1 else self.chunks[0].no_sync
            )
        self.offloads = settings.offload and device.has_device_memory()
        config = OptimizerConfig(
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            bf16=model_config.bf16,
            params_dtype=model_config.params_dtype,
            use_distributed_optimizer=True,
            optimizer_cpu_offload=self.offloads,
            use_precision_aware_optimizer=self.offloads,
            optimizer_offload_fraction=1.0,
        )
        self.megatron = get_megatron_optimizer(config, self.chunks)
        self.towers = []
        if tower:
            for parameter in tower.parameters():
                # The gradient's norm counts only the first pipeline stage's copy.
                vars(parameter)["shared"] = parallel_state.get_pipeline_model_parallel_rank() > 0
            # Its backward pass comes after the pipeline's, and a step may have no image, so nothing can overlap.
            self.towers = [DistributedDataParallel(model_config, _ddp_config(overlap=False), tower)]
            of_tower = get_megatron_optimizer(config, self.towers)
            self.megatron = ChainedOptimizer(self.megatron.chained_optimizers + of_tower.chained_optimizers)
        self.parts = [part for part in self.megatron.chained_optimizers if not part.is_stub_optimizer]
        for group in self.megatron.param_groups:
            # Megatron leaves this product to its learning-rate scheduler.
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
            # Only PyTorch's AdamW has this key; Apex's and Transformer Engine's are always fused.
            if "fused" in group:
                group["fused"] = True

    def zero_gradients(self) -> None:
        for chunk in self.chunks + self.towers:
            chunk.zero_grad_buffer()
        self.megatron.zero_grad()

    def sum_tower_gradients(self) -> None:
        """Sum a vision tower's gradients over all the ranks, each of which has had other images."""
        for tower in self.towers:
            for buffer in tower.buffers:
                dist.all_reduce(buffer.grad_data, group=parallel_state.get_model_parallel_group())
            tower.finish_grad_sync()

    def copy_gradients(self) -> list[Tensor]:
        """Return a copy of this rank's shards of the summed gradients.

        A second backward pass cannot add to them in place, because its reductions would sum them over the ranks again.
        """
        return [shard.clone() for _, shard, _ in self._gradient_shards()]

    def add_gradients(self, copies: list[Tensor]) -> None:
        for (_, shard, _), copy in zip(self._gradient_shards(), copies, strict=True):
            shard += copy

    def gather_gradients(self) -> None:
        """Give each data-parallel rank all the summed gradients, of which it normally has only its own shard."""
        for bucket, shard, group in self._gradient_shards():
            dist.all_gather_into_tensor(bucket, shard.clone(), group=group)

    def _gradient_shards(self) -> Iterator[tuple[Tensor, Tensor, Any]]:
        """Yield each gradient bucket, this rank's shard of it, and the group of ranks that it is sharded over."""
        for chunk in self.chunks + self.towers:
            for buffer in chunk.buffers + chunk.expert_parallel_buffers:
                group = buffer.data_parallel_group
                for bucket in buffer.buckets:
                    yield bucket.grad_data, bucket.grad_data.chunk(group.size())[group.rank()], group

    @torch.no_grad()
    def wait_for_weights(self) -> None:
        """Wait until every rank's update has reached this rank's weights."""
        ensure_params_ready(self.parameters)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clip the gradients, update the weights, and return the gradient's norm before clipping.

        This runs the stages of Megatron's own `step` one by one, because that would apply a non-finite gradient.
        """
        self.megatron.prepare_grads()
        norm = self._gradient_norm()
        if not math.isfinite(norm):
            raise NonFiniteError(f"the gradient's norm is {norm}; the weights were not updated")
        if 0 < self.settings.clip < norm:
            self._scale_gradients(self.settings.clip / (norm + 1e-6))
        for group in self.megatron.param_groups:
            group["lr"] = lr
        self.megatron.step_with_ready_grads()
        self.updates += 1
        # Left to the next forward pass, this would be skipped if a pass had run between the gradients and the step.
        if self.overlap:
            for chunk in self.chunks:
                chunk.start_param_sync()
        return norm

    def _gradient_norm(self) -> float:
        """Return the global gradient norm.

        Without Transformer Engine or Apex, Megatron's own norm would synchronise with the device once for every
        parameter.
        """
        squares = []
        for part in self.megatron.chained_optimizers:
            squares.append(_sum_of_squares(part.get_grads_for_grad_norm()))
            dist.all_reduce(squares[-1], group=part.get_grad_stats_parallel_group())
        return math.sqrt(torch.stack(squares).sum().item())

    def _scale_gradients(self, factor: float) -> None:
        attribute = "decoupled_grad" if self.offloads else "grad"
        gradients = [getattr(parameter, attribute, None) for parameter in self.megatron.get_parameters()]
        if present := [gradient for gradient in gradients if gradient is not None]:
            torch._foreach_mul_(present, factor)

    def gradient_buffers(self) -> list[Tensor]:
        return [
            buffer.grad_data
            for chunk in self.chunks + self.towers
            for buffer in chunk.buffers + chunk.expert_parallel_buffers
        ]

    def shards(self) -> Iterator[tuple[Tensor, int, dict[str, Tensor]]]:
        """Yield each parameter that has a shard on this rank, the index of the shard's first element, and its state.

        The state is the fp32 `weight` and both moments, each [shard's elements].
        """
        self.wait_for_weights()
        for parameter, start, _, adam, inner in self._local_shards():
            if not adam.state[inner]:
                adam.state[inner] = {name: torch.zeros_like(inner) for name in MOMENTS}
                self._set_step_count(adam, inner)
            yield parameter, start, {"weight": inner.detach()} | {name: adam.state[inner][name] for name in MOMENTS}

    @torch.no_grad()
    def resume(self, updates: int) -> None:
        """Copy loaded weights into the model, and set the update count. First fill the tensors of `shards`."""
        self.updates = updates
        for _, _, main, adam, inner in self._local_shards():
            main.copy_(inner)
            self._set_step_count(adam, inner)
        for part in self.parts:
            part._copy_main_params_to_model_params()  # noqa: SLF001
        for chunk in self.chunks + self.towers:
            chunk.start_param_sync(force_sync=True)

    def reset(self) -> None:
        """Set the moments and the update count to zero, and keep the weights."""
        self.updates = 0
        for _, _, _, adam, inner in self._local_shards():
            if adam.state[inner]:
                for name in MOMENTS:
                    adam.state[inner][name].zero_()
                self._set_step_count(adam, inner)

    def _local_shards(self) -> Iterator[tuple[Tensor, int, Tensor, Any, Tensor]]:
        """Yield `(parameter, start, main, adam, inner)` for each parameter that has a shard on this rank.

        `start` is the index of the shard's first element, `main` is the shard on the device, and `inner` is the fp32
        tensor that the optimizer `adam` updates. The two tensors differ only if the optimizer is offloaded.
        """
        for part in self.parts:
            outer = part.optimizer
            adams = getattr(outer, "sub_optimizers", [outer])
            owners = {tensor: adam for adam in adams for group in adam.param_groups for tensor in group["params"]}
            for parameter, (group, index) in part.model_param_group_index_map.items():
                main = outer.param_groups[group]["params"][index]
                inner = getattr(outer, "param_to_inner_param", {}).get(main, main)
                yield parameter, part._get_model_param_range_map(parameter)["param"].start, main, owners[inner], inner  # noqa: SLF001

    def _set_step_count(self, adam: Any, tensor: Tensor) -> None:
        """Set Adam's step count. PyTorch keeps it for each tensor, and Apex and Transformer Engine for each group."""
        if isinstance(adam, torch.optim.Adam | torch.optim.AdamW):
            adam.state[tensor]["step"] = torch.tensor(float(self.updates), device=tensor.device)
        else:
            for group in adam.param_groups:
                group["step"] = self.updates


def _finalize_gradients(chunks: list[Any], _token_count: Tensor, **options: Any) -> None:
    """Finish summing the gradients. Our losses are already means, so Megatron need not divide by a token count."""
    finalize_model_grads(chunks, None, **options)


def _ddp_config(overlap: bool) -> Any:
    config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=True,
        overlap_grad_reduce=overlap,
        overlap_param_gather=overlap,
        align_param_gather=overlap,
    )
    config.finalize()
    return config


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros((), device=device.device())
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors)).square().sum()
    # On a CPU, `torch.norm` adds fp32 squares one by one, and is 0.1% off over an embedding's gradient.
    return torch.stack([part.square().sum() for tensor in tensors for part in tensor.flatten().split(2**20)]).sum()


def adam_kernel() -> str:
    """Describe the Adam class that Megatron picks from the installed packages."""
    return f"{Adam.__name__} of {Adam.__module__.partition('.')[0]}, fused"
