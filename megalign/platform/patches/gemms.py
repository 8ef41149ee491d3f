"""Patches that choose the kernels of Megatron's weight gradients and of its routers."""

from functools import wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from megalign.platform.device import CUDA
from megalign.platform.kernels import MODULES
from megalign.platform.matmul import add_matmul


def _add_weight_gradient(inputs: Tensor, grad_outputs: Tensor, main_grad: Tensor) -> None:
    """Add `grad_outputs.T @ inputs` to `main_grad`.

    `inputs` is [..., in], `grad_outputs` is [..., out], and `main_grad` is [out, in].
    """
    add_matmul(main_grad, grad_outputs.flatten(0, -2).T, inputs.flatten(0, -2))


def choose_weight_gradient_kernel(apex: bool) -> None:
    """Give Megatron's `gradient_accumulation_fusion` a kernel.

    It knows only Apex's, but PyTorch's `addmm` does the same.
    """
    without_apex = SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)
    vars(import_module("megatron.core.tensor_parallel.layers")).update(
        fused_weight_gradient_mlp_cuda=import_module(MODULES["apex"]) if apex else without_apex,
        _grad_accum_fusion_available=True,
    )


def _adds_gradient_in_place(embedding: Any, weight: Tensor) -> bool:
    learns = weight.requires_grad and torch.is_grad_enabled()
    return learns and weight is embedding.weight and hasattr(weight, "main_grad")


def _add_embedding_gradient(token_ids: Tensor, grad_outputs: Tensor, main_grad: Tensor) -> None:
    """Add `grad_outputs` ([..., hidden]) to the rows `token_ids` ([...]) of `main_grad` ([vocabulary, hidden])."""
    main_grad.index_add_(0, token_ids.flatten(), grad_outputs.flatten(0, -2).to(main_grad.dtype))


def add_embedding_gradient_in_place() -> None:
    """Make the input embedding add its gradient to the rows of `main_grad` that it has read.

    Megatron does that only on a GPU, and never for tied embeddings. Otherwise, each microbatch builds a gradient for
    the whole vocabulary. Our output head also adds to `main_grad` itself, so tied embeddings need nothing special.
    """
    cls = import_module("megatron.core.tensor_parallel.layers").VocabParallelEmbedding
    cls._fuse_wgrad_accumulation = wraps(cls._fuse_wgrad_accumulation)(_adds_gradient_in_place)
    if not CUDA:
        vars(import_module("megatron.core.fusions.fused_embedding_wgrad")).update(
            can_accumulate_embedding_wgrad=lambda *tensors: True, accumulate_embedding_wgrad=_add_embedding_gradient
        )


def route_without_transformer_engine() -> None:
    """Make routers multiply with PyTorch. Megatron gives that work to Transformer Engine wherever it is installed.

    That kernel ignores strides, so it misreads the transposed gradient that a sigmoid router sends back. It also rounds
    fp32 to TF32.
    """
    vars(import_module("megatron.core.transformer.moe.moe_utils"))["te_general_gemm"] = None
