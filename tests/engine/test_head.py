from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megalign.engine.heads import logprobs
from megalign.engine.heads.kl import ChunkedKl, TeacherOutputs
from megalign.engine.heads.logprobs import Softmax
from megalign.platform.device import CUDA

ONE_RANK = SimpleNamespace(rank=lambda: 0, size=lambda: 1)
pytestmark = pytest.mark.skipif(CUDA, reason="these use tensors on the CPU, and tests/cuda covers the compiled head")


def head_gradients(actual, hidden, weight, grad):
    """The head adds the weight's gradient to `main_grad`, and gives autograd zeros."""
    weight.main_grad = torch.ones(weight.shape)
    grad_hidden, grad_weight = torch.autograd.grad(actual, (hidden, weight), grad)
    return grad_hidden, weight.main_grad - 1 + grad_weight


class LargestResult(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("softmax", [Softmax(5000), Softmax(4700, None, 0.6, True), Softmax(4700, 3.0, 0.7, True)])
@pytest.mark.parametrize("kept_chunks", [0, 3, 10])
def test_chunks_give_the_values_and_gradients_of_a_full_softmax(softmax, kept_chunks, monkeypatch):
    vocabulary, cap, output_count = softmax.vocabulary, softmax.cap, 1 + softmax.entropy
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", 1)
    torch.manual_seed(0)
    hidden, weight = torch.randn(100, 8, requires_grad=True), torch.randn(5000, 8, requires_grad=True)
    targets, grad = torch.randint(vocabulary, (100,)), torch.randn(output_count, 100)
    targets[:4] = torch.tensor([0, 511, 512, vocabulary - 1])
    logits = hidden.double() @ weight[:vocabulary].double().T
    logits = cap * (logits / cap).tanh() if cap else logits
    distribution = torch.distributions.Categorical(logits=logits / softmax.temperature)
    expected = torch.stack([distribution.log_prob(targets), distribution.entropy()])[:output_count]
    with LargestResult() as largest:
        kept_bytes = kept_chunks * 100 * logprobs.MIN_CHUNK * 4
        actual = logprobs.TargetLogprobs.apply(hidden, weight, targets, softmax, ONE_RANK, kept_bytes)
        assert len(actual.grad_fn.kept) == kept_chunks
        gradients = head_gradients(actual, hidden, weight, grad)
    assert not actual.grad_fn.kept
    torch.testing.assert_close(actual, expected.float())
    for gradient, exact in zip(gradients, torch.autograd.grad(expected, (hidden, weight), grad), strict=True):
        assert (gradient - exact).norm() < 1e-5 * exact.norm()
    assert largest.elements == 100 * logprobs.MIN_CHUNK


@pytest.mark.parametrize("reverse", [False, True])
def test_chunks_give_the_kl_of_two_full_softmaxes_without_their_logits(reverse, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", 1)
    torch.manual_seed(0)
    hidden, weight = torch.randn(100, 8, requires_grad=True), torch.randn(5000, 8, requires_grad=True)
    teacher_outputs, grad = (
        TeacherOutputs(torch.randn(100, 6), torch.randn(5000, 6), Softmax(4700, None, 0.7), reverse),
        torch.randn(100),
    )
    logits = [
        3 * (hidden.double() @ weight.double().T / 3).tanh(),
        teacher_outputs.hidden.double() @ teacher_outputs.weight.double().T,
    ]
    student, teacher = (torch.distributions.Categorical(logits=each[:, :4700] / 0.7) for each in logits)
    expected = torch.distributions.kl_divergence(*(student, teacher) if reverse else (teacher, student))
    with LargestResult() as largest:
        actual = ChunkedKl.apply(hidden, weight, teacher_outputs, Softmax(4700, 3.0, 0.7), ONE_RANK)
        gradients = head_gradients(actual, hidden, weight, grad)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=1e-5)
    for gradient, exact in zip(gradients, torch.autograd.grad(expected, (hidden, weight), grad), strict=True):
        assert (gradient - exact).norm() < 1e-5 * exact.norm()
    assert largest.elements == 100 * logprobs.MIN_CHUNK
