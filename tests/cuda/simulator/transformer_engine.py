"""Transformer Engine's real Python over a stand-in for its compiled extension, and a stand-in for Apex's GEMM.

Like the real kernels, the stand-ins take a tensor's address and shape, and ignore its strides.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch

from tests.cuda.simulator.tensors import on_gpu, refuse

FOLDER = Path(sys.prefix, "transformer_engine")
"""`make setup` puts the package here, off the import path, where no other test can find it."""


class _Enum(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return f"{cls.__name__}.{name}"


class _Extension(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        absent = _Enum(name, (), {}) if name[0].isupper() else lambda *_, **__: refuse(f"no stand-in for {name}")
        return vars(self).setdefault(name, absent)


def _by_address(tensor):
    if not on_gpu(tensor):
        refuse("Transformer Engine got a tensor on the host")
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(tensor.shape)


def _gemm(
    a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, _, gelu, gelu_in, grad, space, size, add, *__, **___
):
    """cuBLAS is column-major, so this computes `b @ a`."""
    assert a.dtype == b.dtype and quantizer is None and not gelu
    left, right = (_by_address(each).flatten(0, -2).float() for each in (b, a))
    result, bias_grad = (left.T if transpose_b else left) @ (right.T if transpose_a else right), None
    if bias is not None and bias.numel():
        result, bias_grad = (result, left.sum(0).to(bias.dtype)) if grad else (result + _by_address(bias), None)
    if out is None:
        shape = result.shape if transpose_b else (*b.shape[:-1], result.shape[-1])
        out = a.new_empty(shape, dtype=torch.float32 if dtype == "DType.kFloat32" else a.dtype)
    target = _by_address(out).view(result.shape)
    target.copy_(target + result if add else result)
    return out, bias_grad, None, None


def _grouped_gemm(
    a, transpose_a, b, transpose_b, out, dtype, counts, biases, _, one_output, __, grad, ___, size, add, *____
):
    for own_a, own_b, own_out, bias in zip(a, b, out[0].split(counts) if one_output else out, biases, strict=True):
        arguments = own_a, transpose_a, own_b, transpose_b, own_out, None, dtype, bias, None, False, None, grad
        if (bias_grad := _gemm(*arguments, None, size, add)[1]) is not None:
            bias.copy_(bias_grad)
    return biases


def _adam(chunk, skip, lists, lr, beta1, beta2, eps, step, mode, corrects_bias, weight_decay):
    for each in zip(*lists, strict=True):
        grad, weight, mean, square = map(_by_address, each)
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad.square(), 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weight.sub_(lr * (update + weight_decay * weight))


def _apex_weight_gradient(inputs, grad, main_grad):
    _by_address(main_grad).add_(_by_address(grad).float().T @ _by_address(inputs).float())


def _register(module, **names):
    vars(module).update(names, __spec__=ModuleSpec(module.__name__, None))
    sys.modules[module.__name__] = module


def install():
    sys.path.append(str(FOLDER))
    # The first of these stops the package from loading its CUDA library.
    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_FRAMEWORK="pytorch")
    _register(
        _Extension("transformer_engine_torch"),
        generic_gemm=_gemm,
        te_general_grouped_gemm=_grouped_gemm,
        multi_tensor_adam=_adam,
        get_num_cublas_streams=lambda: 1,
        get_cudnn_version=lambda: 91900,
        get_cublasLt_version=lambda: 130100,
    )
    _register(ModuleType("fused_weight_gradient_mlp_cuda"), wgrad_gemm_accum_fp32=_apex_weight_gradient)
    # Only its export to ONNX needs this module, and the packages that it imports.
    sys.modules["transformer_engine.pytorch.onnx_extensions"] = MagicMock()
    spec = find_spec("transformer_engine")
    package = sys.modules["transformer_engine"] = module_from_spec(spec)
    import_module("transformer_engine.common").load_framework_extension = lambda framework: None
    import_module("transformer_engine.pytorch")
    spec.loader.exec_module(package)
