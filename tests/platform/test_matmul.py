import threading
from unittest import mock

import pytest
import torch

from megalign import Kernels, Loss
from megalign.platform import matmul
from megalign.platform.device import CUDA
from tests import reference
from tests.models import random_steps
from tests.ranks import arrays, engine_for, on_ranks

pytestmark = pytest.mark.skipif(CUDA, reason="oneDNN is for the CPU")


def layouts_of(rows, columns):
    wide = torch.randn(2 * max(rows, columns), 2 * max(rows, columns))
    part = wide[:rows, :columns]
    return [part.contiguous(), part.T.contiguous().T, part, wide[:1, :columns].expand(rows, -1)]


def matmuls_in_every_layout():
    matmul.MIN_MULTIPLICATIONS, worst = 1, 0
    with mock.patch.object(matmul, "_linear", wraps=matmul._linear) as linear, matmul.through_onednn():
        for rows, inner, columns in [(1, 7, 5), (70, 3, 90), (90, 200, 3), (5, 1, 1)]:
            for left in layouts_of(rows, inner):
                for right in layouts_of(inner, columns):
                    expected = left.double() @ right.double()
                    actual = left @ right
                    assert actual.is_contiguous()
                    worst = max(worst, (actual - expected).abs().max())
        calls = linear.call_count
        assert (left[:0] @ right).shape == (0, 1)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            left @ left
        (other := threading.Thread(target=lambda: left @ right)).start()
        other.join()
        return float(worst), calls, linear.call_count


def test_onednn_matches_fp64_and_is_used_only_on_the_thread_that_asks():
    ((worst, calls, calls_later),) = on_ranks({}, matmuls_in_every_layout)
    assert worst < 1e-4
    assert calls == calls_later == 4 * 16


def decoding_errors():
    weight, bias = torch.randn(37, 9), torch.randn(37)
    inputs = [torch.randn(*rows, 9) for rows in [(1, 1), (1, 3), (4, 4), (17, 1), (8, 8), (5, 13)]]
    outputs = [matmul.decoding_linear(each, weight, bias) for each in inputs]
    assert all(each.is_contiguous() for each in outputs)
    expected = [each.double() @ weight.double().T + bias for each in inputs]
    return [float((actual - wanted).abs().max()) for actual, wanted in zip(outputs, expected, strict=True)]


def test_a_decoding_layer_matches_fp64_with_any_number_of_rows():
    (errors,) = on_ranks({}, decoding_errors)
    assert max(errors) < 1e-5


def step_through_onednn(folder, layout):
    matmul.MIN_MULTIPLICATIONS = 1
    engine = engine_for(folder, layout, kernels=Kernels(onednn=True), recompute=True)
    with mock.patch.object(matmul, "_linear", wraps=matmul._linear) as linear:
        engine.forward_backward(random_steps("sft")[0], lambda out, batch: Loss(batch.token_mean(-out.logprobs)))
    return arrays(engine.hf_gradients()), linear.call_count


def test_a_step_through_onednn_has_the_gradients_of_transformers(tiny):
    (gradients, calls), _ = on_ranks({"tp": 2}, step_through_onednn, tiny("qwen3"), {"tp": 2})
    expected = reference.train(tiny("qwen3"), "sft", random_steps("sft")[:1])["gradients"]
    assert calls > 50
    assert max(reference.distance(gradients[name], expected[name]) for name in expected) < 1e-5


def linear_layers_with_a_bias():
    matmul.MIN_MULTIPLICATIONS = 1
    inputs, weight, bias = torch.randn(2, 35, 9), torch.randn(11, 9), torch.randn(11)
    product = inputs.double() @ weight.double().T
    with mock.patch.object(matmul, "_linear", wraps=matmul._linear) as linear, matmul.through_onednn():
        plain = torch.nn.functional.linear(inputs, weight, bias)
        scaled = torch.addmm(bias, inputs[0], weight.T, beta=2, alpha=3)
    errors = plain - (product + bias), scaled - (3 * product[0] + 2 * bias)
    return max(float(each.abs().max()) for each in errors), linear.call_count


def test_a_linear_layer_with_a_bias_goes_through_onednn_and_a_scaled_sum_does_not():
    ((worst, calls),) = on_ranks({}, linear_layers_with_a_bias)
    assert worst < 1e-4
    assert calls == 1
