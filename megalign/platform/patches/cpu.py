"""Patches that let Megatron-Core run on CPU over gloo.

Megatron's modules get their own view of `torch`, in which "cuda" is the CPU. The real `torch` stays as it is: changing
its tensor factories for the whole process corrupts `transformers` models that are loaded later.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _ModuleView(ModuleType):
    """A proxy for a module, in which some attributes are replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replaced, __getattr__=lambda name: getattr(module, name))


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def create(*args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def redirect_cuda_to_cpu() -> None:
    """Give Megatron's modules a `torch` in which "cuda" means the CPU.

    Megatron names "cuda" in tensor factories, and asks for the current device, stream and generator.
    """
    cuda = _ModuleView(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        current_stream=torch.cpu.current_stream,
        get_rng_state=torch.get_rng_state,
        manual_seed=torch.default_generator.manual_seed,
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("empty", "tensor", "zeros")}
    view = _ModuleView(torch, cuda=cuda, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = view


def use_cpu_generator() -> None:
    """Make activation recomputation save and restore the CPU's random generator, instead of CUDA's."""
    vars(import_module("megatron.core.tensor_parallel.random")).update(
        _get_cuda_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state),
    )


def skip_tied_embedding_sync() -> None:
    """Skip the all-reduce of tied embeddings between pipeline stages, which calls `.cuda()` on them.

    It makes the stages' copies equal, which loading a checkpoint does anyway.
    """
    module = import_module("megatron.core.models.common.language_module.language_module").LanguageModule
    module._is_in_embd_group = lambda self: False


def accept_cpu_parameters() -> None:
    """Make CPU parameters report CUDA type names, the only ones that the distributed optimizer accepts."""
    optimizer = import_module("megatron.core.optimizer.distrib_optimizer").DistributedOptimizer
    build = optimizer._build_model_and_main_param_groups.__func__

    def build_on_cpu(cls: type, gbuf_ranges: Any, param_gbuf_map: dict[Any, Any], *args: Any) -> Any:
        for parameter in param_gbuf_map:
            parameter.type = parameter.type().replace("torch.", "torch.cuda.").__str__
        try:
            return build(cls, gbuf_ranges, param_gbuf_map, *args)
        finally:
            for parameter in param_gbuf_map:
                del parameter.type

    optimizer._build_model_and_main_param_groups = classmethod(build_on_cpu)


def _swiglu(gate_and_up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, of shape [..., width], for `gate_and_up` of shape [..., 2 * width]."""
    gate, up = gate_and_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


def _swiglu_back(grad: Tensor, gate_and_up: Tensor) -> Tensor:
    """Return the gradient of `gate_and_up` ([..., 2 * width]), given that of the output ([..., width])."""
    # In a bf16 expert, `grad` is fp32, because it has been multiplied by the router's probabilities.
    gate, up = gate_and_up.to(grad.dtype).chunk(2, -1)
    # Both halves are computed in their places, because concatenating them takes about as long as computing them.
    result = grad.new_empty(gate_and_up.shape)
    grad_gate, grad_up = result.chunk(2, -1)
    torch.ops.aten.silu_backward(torch.mul(grad, up, out=grad_gate), gate, grad_input=grad_gate)
    torch.ops.aten.silu(gate, out=grad_up).mul_(grad)
    return result


def run_swiglu_eagerly() -> None:
    """Run Megatron's SwiGLU, which saves only its input, without `torch.compile`, which on CPU needs a C++ compiler."""
    names = vars(import_module("megatron.core.fusions.fused_bias_swiglu"))
    names.update({name: names[name].__wrapped__ for name in ("weighted_swiglu", "weighted_swiglu_back")})
    names.update(swiglu=_swiglu, swiglu_back=_swiglu_back)


def dispatch_without_streams() -> None:
    """Make the MoE token dispatcher convert its token counts to lists, for all-to-all, without a CUDA stream."""
    dispatcher = import_module("megatron.core.transformer.moe.token_dispatcher").MoEAlltoAllTokenDispatcher

    def list_counts(self: Any, point: str, tokens_per_expert: Tensor | None = None) -> Tensor | None:
        for name in ("input_splits", "output_splits"):
            if isinstance(counts := getattr(self, name), Tensor):
                setattr(self, name, counts.tolist())
        return tokens_per_expert

    dispatcher.cuda_dtoh_stream = torch.cpu.current_stream()
    dispatcher._maybe_dtoh_and_synchronize = list_counts


class _PendingCollectives(list[Any]):
    """The handles of collectives that were started together."""

    def wait(self) -> None:
        while self:
            self.pop().wait()


def exchange_buckets_one_by_one() -> None:
    """Run the collectives of Megatron's gradient and weight buckets separately, instead of coalesced.

    gloo's coalesced all-gather has a race that corrupts the heap. Also skip the collectives of a lone replica, for
    which gloo would copy the buffer out and back.
    """
    names = vars(import_module("megatron.core.distributed.param_and_grad_buffer"))
    started = [_PendingCollectives()]

    def begin_group(group: Any, async_ops: bool) -> AbstractContextManager[_PendingCollectives]:
        started[0] = _PendingCollectives()
        return nullcontext(started[0])

    def start(collective: Callable[..., Any], *tensors: Tensor, group: Any, **options: Any) -> None:
        if group.size() > 1 and (handle := collective(*tensors, group=group, **options)):
            started[0].append(handle)

    names["_coalescing_manager"] = begin_group
    names.update({name: partial(start, names[name]) for name in ("dist_reduce_scatter_func", "dist_all_gather_func")})


PATCHES = [
    redirect_cuda_to_cpu,
    use_cpu_generator,
    skip_tied_embedding_sync,
    accept_cpu_parameters,
    run_swiglu_eagerly,
    dispatch_without_streams,
    exchange_buckets_one_by_one,
]


def patch_megatron() -> None:
    for patch in PATCHES:
        patch()
