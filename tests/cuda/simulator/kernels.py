"""Stand-ins for the kernels that only a GPU can run. Each makes the checks of the real one, then plain arithmetic."""

from functools import partial, wraps
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import triton
from torch.nn.attention import flex_attention as flex
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from tests.cuda.simulator import tensors
from tests.cuda.simulator.tensors import aten, on_gpu, refuse, setting, state, tensors_in

REAL = SimpleNamespace(compile=torch.compile, flex_attention=flex.flex_attention, triton_run=triton.JITFunction.run)
MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


def _scores(q, k, scale):
    """Take [heads, tokens, width], and return [heads, queries, keys] in fp32."""
    return q.float() @ k.float().repeat_interleave(len(q) // len(k), 0).mT * scale


def _weighted(scores, v):
    return scores.softmax(-1) @ v.float().repeat_interleave(len(scores) // len(v), 0)


def _varlen(q, k, v, bounds, longest, scale, behind):
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and bounds.dtype == torch.int32
    assert q.shape[-1] % 8 == 0 and k.shape == v.shape and all(x.stride(-1) == 1 for x in (q, k, v))
    assert bounds[-1] == len(q) == len(k) and bounds.diff().max() <= longest
    parts = []
    for start, stop in pairwise(bounds.tolist()):
        own_q, own_k, own_v = (x[start:stop].transpose(0, 1) for x in (q, k, v))
        distance = torch.arange(stop - start)[:, None] - torch.arange(stop - start)
        hidden = (distance < 0) | (distance > (behind if behind >= 0 else stop))
        parts.append(_weighted(_scores(own_q, own_k, scale).masked_fill(hidden, -torch.inf), own_v).transpose(0, 1))
    return torch.cat(parts).to(q.dtype)


def _flash_attention(operator, *args, **kwargs):
    """Serve flash attention's operators, forward and backward."""
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    assert given["is_causal"] and not given["dropout_p"] and torch.equal(given["cum_seq_q"], given["cum_seq_k"])
    attend = partial(
        _varlen,
        bounds=given["cum_seq_q"],
        longest=given["max_q"],
        scale=given["scale"],
        behind=given["window_size_left"],
    )
    inputs = given["query"], given["key"], given["value"]
    if "grad_out" in given:
        return _gradients(attend, inputs, given["grad_out"])
    return attend(*inputs), *(torch.zeros(1) for _ in operator._schema.returns[1:])


def _gradients(function, inputs, grad):
    # An operator runs below autograd, which has to be let back in.
    excluded = torch._C._dispatch_tls_local_exclude_set() - torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradCPU)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        inputs = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(function(*inputs), inputs, grad)


def _addmm_in_fp32(total, left, right, out_dtype, *, out):
    assert left.dtype == right.dtype == torch.bfloat16 and total.dtype == out.dtype == out_dtype == torch.float32
    return out.copy_(total + left.float() @ right.float())


def in_fp32(operator, *args, **kwargs):
    """Compute a bf16 operator in fp32 and round once, as a GPU does. Many CPUs are far slower in bf16 itself."""
    dtype, wide = (
        args[0].dtype,
        partial(tree_map_only, torch.Tensor, lambda x: x.float() if x.is_floating_point() else x),
    )
    return operator(*wide(args), **wide(kwargs)).to(dtype)


def _listed(counts, indices):
    """Turn one of a `BlockMask`'s tables into a dense boolean matrix."""
    listed = torch.arange(indices.shape[-1], device=indices.device) < counts[0, 0, :, None]
    return torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)


def _flex_attention(q, k, v, score_mod, block_mask, scale, enable_gqa, kernel_options, return_aux):
    """Unlike PyTorch's eager version, this one reads the block tables as the kernel does."""
    mask, size = block_mask, block_mask.BLOCK_SIZE[0]
    assert min(q.shape[-1], v.shape[-1]) >= 16 and q.shape[2] % size == k.shape[2] % size == 0
    partly, wholly = (
        _listed(mask.kv_num_blocks, mask.kv_indices),
        _listed(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    transposed = _listed(mask.q_num_blocks, mask.q_indices), _listed(mask.full_q_num_blocks, mask.full_q_indices)
    with setting("in_operator"):
        assert partly.T.equal(transposed[0]) and wholly.T.equal(transposed[1]) and not (partly & wholly).any()
    queries, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    partly, wholly = (each[queries // size][:, keys // size] for each in (partly, wholly))
    seen = wholly | (partly & mask.mask_mod(0, 0, queries[:, None], keys))
    scores = score_mod(_scores(q[0], k[0], scale), 0, 0, queries[:, None], keys).masked_fill(~seen, -torch.inf)
    lse = scores.logsumexp(-1)[None] if return_aux.lse else None
    return _weighted(scores, v[0])[None].to(q.dtype), flex.AuxOutput(lse=lse)


class _OneKernel(torch.autograd.Function):
    """A compiled function is one launch each way. It saves its inputs, and recomputes the rest."""

    @staticmethod
    def forward(ctx, function, structure, *leaves):
        ctx.function, ctx.structure = function, structure
        # Zeros for an unused result would hide the strides of the other gradients.
        ctx.set_materialize_grads(False)
        ctx.others = [None if isinstance(leaf, torch.Tensor) else (leaf,) for leaf in leaves]
        ctx.save_for_backward(*tensors_in(leaves))
        with setting("in_kernel"):
            args, kwargs = tree_unflatten(leaves, structure)
            return function(*args, **kwargs)

    @staticmethod
    def backward(ctx, *grads):
        saved, needed = iter(ctx.saved_tensors), ctx.needs_input_grad[2:]
        leaves = [
            other[0] if other else next(saved).detach().requires_grad_(wanted)
            for other, wanted in zip(ctx.others, needed, strict=True)
        ]
        tensors.launches[f"{ctx.function.__name__} backward"] += 1
        with setting("in_kernel"), torch.enable_grad():
            args, kwargs = tree_unflatten(leaves, ctx.structure)
            inputs = [leaf for leaf, wanted in zip(leaves, needed, strict=True) if wanted]
            results = zip(tensors_in(ctx.function(*args, **kwargs)), grads, strict=True)
            outputs, grads = zip(*((each, grad) for each, grad in results if grad is not None), strict=True)
            found = iter(torch.autograd.grad(outputs, inputs, grads))
        return None, None, *(next(found) if wanted else None for wanted in needed)


def run_as_one_kernel(function, options, args, kwargs):
    leaves, structure = tree_flatten((args, kwargs))
    tensors.launches[function.__name__] += 1
    return _OneKernel.apply(function, structure, *leaves)


run_compiled = [run_as_one_kernel]
"""What a call of a compiled function does. The compiler's test and the roofline estimate put their own here."""


def _compile(function=None, **options):
    if function is None:
        return partial(_compile, **options)

    @wraps(function)
    def call(*args, **kwargs):
        if state.in_kernel or state.in_operator or not any(map(on_gpu, tensors_in(args, kwargs))):
            return function(*args, **kwargs)
        return run_compiled[0](function, options, args, kwargs)

    return call


def _swiglu(x, weights=None):
    gate, up = x.float().chunk(2, -1)
    return F.silu(gate) * up * (1 if weights is None else weights[:, None])


def _swiglu_forward(x, weights, out, *_, WEIGHTED, **options):
    out.copy_(_swiglu(x, weights if WEIGHTED else None))


def _swiglu_backward(grad, *args, **options):
    given = tensors_in(args)
    inputs, outputs = given[: len(given) // 2], given[len(given) // 2 :]
    if options.get("WEIGHTED") is False:
        inputs, outputs = inputs[:1], outputs[:1]
    for output, found in zip(outputs, _gradients(_swiglu, inputs, grad.float()), strict=True):
        output.copy_(found.view_as(output))


TRITON = {"_fwd_kernel": _swiglu_forward, "_bwd_kernel": _swiglu_backward, "_weighted_bwd_kernel": _swiglu_backward}
"""Triton's interpreter takes milliseconds for each row, so Megatron's SwiGLU kernels have these stand-ins."""


def _launch_triton(kernel, *args, grid, warmup, **options):
    if not all(map(on_gpu, tensors_in(args))):
        refuse(f"the Triton kernel {kernel.__name__} got a tensor on the host")
    assert not options.get("CLAMP")
    tensors.active[0].launch(kernel.__name__, args, None)
    if tensors.active[0].home.type == "cpu":
        with setting("in_operator"):
            TRITON[kernel.__name__.removesuffix("_mr")](*args, **options)


def install():
    for operator in (aten._flash_attention_forward.default, aten._flash_attention_backward.default):
        tensors.cuda_only[operator] = partial(_flash_attention, operator)
    tensors.cuda_only |= {operator: partial(in_fp32, operator) for operator in MATMULS}
    tensors.cuda_only[aten.histc.default] = lambda values, *args: values.float().histc(*args).to(values.dtype)
    tensors.cuda_only[aten.addmm.dtype_out] = _addmm_in_fp32
    torch.compile, flex.flex_attention, triton.JITFunction.run = _compile, _flex_attention, _launch_triton
    # CUDA has one kernel for it, and the CPU six.
    F.rms_norm = _compile(F.rms_norm, built_in=True)
