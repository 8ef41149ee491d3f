"""Supply the kernels without which the servers' CPU builds cannot load or run Qwen3-VL."""

import torch


def three_axis_positions(positions, prompt_positions, offsets, requests, starts, prompt_lengths, computed):
    """Fill `positions` [3, tokens] from the prompts' [3 * requests, length], or continue after them."""
    for request, start, stop in zip(requests.tolist(), starts.tolist(), starts[1:].tolist(), strict=False):
        own = int(computed[request]) + torch.arange(stop - start)
        is_prefill = computed[request] < prompt_lengths[request]
        positions[:, start:stop] = (
            prompt_positions[3 * request : 3 * request + 3, own] if is_prefill else own + offsets[request]
        )


vllm = torch.library.Library("_C", "FRAGMENT")
vllm.define(
    "prepare_mrope_positions_cpu(Tensor(a!) a, Tensor b, Tensor c, Tensor d, Tensor e, Tensor f, Tensor g) -> ()"
)
vllm.impl("prepare_mrope_positions_cpu", three_axis_positions, "CPU")

# SGLang looks these up when it imports its processor for Qwen's models. Qwen3-VL never calls them.
sglang = torch.library.Library("sgl_kernel", "FRAGMENT")
for name in ("sigmoid_mul", "qk_gemma_rmsnorm", "qk_gemma_rmsnorm_with_gate", "qkvzba_split_reshape_cat_contiguous"):
    sglang.define(f"fused_{name}_cpu(Tensor a) -> Tensor")
