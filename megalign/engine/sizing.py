"""Choose the microbatch size from the model and the device's memory. Nothing is timed, so it is deterministic."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from megalign.bridge.model_spec import ModelSpec
from megalign.bridge.settings import Parallel
from megalign.engine.cost import CostEstimate
from megalign.engine.settings import INFERENCE_TOKENS, Optim, Tokens
from megalign.engine.workload import TowerWorkload, Workload
from megalign.hf.architecture import Architecture
from megalign.platform import ranks
from megalign.platform.device import dtype_of, has_device_memory

SIZES = sorted(size << doublings for size in (256, 384) for doublings in range(10))
"""The sizes to choose from, in tokens for each context-parallel rank."""
CPU_TOKENS, GPU_TOKENS, PIPELINE_TOKENS = 1024, 16384, 4096
"""Larger microbatches run no faster. A pipeline needs smaller ones, since its bubble grows as they get fewer."""
SMALL_LAYER_PARAMETERS = 2**25
"""A GPU computes a smaller layer faster than the host launches its kernels, unless it gets twice `GPU_TOKENS`."""
USABLE = 0.85
"""The fraction of the memory to fill. The rest is for CUDA, NCCL, fragmentation and errors in the estimate."""


class MicrobatchSize(NamedTuple):
    tokens: int
    """Microbatches are filled up to this many tokens."""
    limit: int
    """Samples that share a long prefix stay in one microbatch up to this many tokens."""


def choose_size(tokens: Tokens, limit: Tokens, cost_at: Callable[[int], CostEstimate], memory: float) -> MicrobatchSize:
    """Resolve `auto` in `train.microbatch_tokens` and `train.max_microbatch_tokens`.

    `cost_at` estimates a step whose microbatches have so many tokens, and `memory` is the bytes that one rank may use.
    """
    if tokens != "auto":
        return MicrobatchSize(tokens, tokens if limit == "auto" else limit)
    smallest = cost_at(SIZES[0])
    if limit == "auto":
        sizes = [size * smallest.parallel.cp for size in SIZES]
        fitting = bisect_left(sizes, True, key=lambda size: cost_at(size).peak_memory.total > USABLE * memory)
        limit = sizes[max(0, fitting - 1)]
    work, parallel = smallest.work, smallest.parallel
    fastest = fastest_gpu_size(work.model, parallel) if work.on_gpu else CPU_TOKENS * parallel.cp
    return MicrobatchSize(min(limit, fastest), limit)


def fastest_gpu_size(model: Architecture, parallel: Parallel) -> int:
    """Return the number of tokens beyond which a microbatch runs no faster on GPUs."""
    if parallel.pp > 1:
        return PIPELINE_TOKENS * parallel.cp
    layer_parameters = model.active_parameters / len(model.layers) / parallel.tp
    return (2 * GPU_TOKENS if layer_parameters < SMALL_LAYER_PARAMETERS else GPU_TOKENS) * parallel.cp


def size_for_engine(spec: ModelSpec, optim: Optim, tokens: Tokens, limit: Tokens) -> MicrobatchSize:
    """Resolve `auto` for an engine that knows nothing of the method or of other models. Every rank must call it."""
    element_bytes = dtype_of(spec.precision).itemsize
    tower = None
    # Nothing says yet whether a frozen tower will be loaded.
    if spec.trained_in_tower:
        vision = spec.checkpoint.require_vision()
        tower = TowerWorkload(vision, spec.vision.train, others=(vision,))
    model, on_gpu = spec.checkpoint.architecture, has_device_memory()
    work = Workload(model, spec.adapters, element_bytes, reference=True, on_gpu=on_gpu, tower=tower)
    cost_at = partial(CostEstimate, work, spec.parallel, recompute=spec.recompute, offload=optim.offload)
    # Every rank must pack alike, even if their devices differ.
    memory = min(ranks.gather_numbers(ranks.memory_per_rank(ranks.world_size()))[0])
    can_train = cost_at(0).peak_memory.total <= memory
    return choose_size(INFERENCE_TOKENS if tokens == "auto" and not can_train else tokens, limit, cost_at, memory)
