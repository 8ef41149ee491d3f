import inspect
import json
import logging
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

from megalign import Kernels, Lora, Loss
from megalign.errors import MegalignError
from megalign.platform.device import CUDA
from megalign.platform.kernels import unavailable_reason
from megalign.platform.patches import cpu
from tests.models import random_steps
from tests.platform.without_each_patch import Operators
from tests.ranks import arrays, engine_for, on_ranks
from tests.reference import distance


@pytest.mark.skipif(CUDA or bool(find_spec("transformer_engine")), reason="these patches are for a plain CPU install")
@pytest.mark.full
def test_every_patch_is_still_needed(tiny, tmp_path):
    command = [sys.executable, "-m", "tests.platform.without_each_patch", tiny("mixtral"), tmp_path / "results.json"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=900)
    works_without = json.loads((tmp_path / "results.json").read_text())
    assert works_without.pop("nothing") is True
    assert len(works_without) == 1 + len(cpu.PATCHES)
    assert [name for name, works in works_without.items() if works is True] == []


def global_state_after_import():
    import megalign.platform.patches.import_megatron  # noqa: F401

    return (
        type(torch.empty).__name__,
        torch.cuda.current_device.__module__,
        find_spec("fla") is not None,
        logging.root.level,
    )


def test_torch_and_logging_are_left_alone_and_no_placeholder_stays():
    assert on_ranks({}, global_state_after_import) == [
        (type(len).__name__, "torch.cuda", find_spec("fla") is not None, logging.WARNING)
    ]


def bridge_before_and_after_a_user_asks(folder):
    engine = engine_for(folder, {}, lora=Lora(rank=2))
    engine.forward(random_steps("sft")[0])
    list(engine.hf_weights())
    before = "megatron.bridge.models.qwen" in sys.modules

    from megatron.bridge import AutoBridge

    return before, "Qwen3ForCausalLM" in AutoBridge.list_supported_models()


def test_the_rest_of_bridge_is_imported_only_when_a_user_asks_for_it(tiny):
    assert on_ranks({}, bridge_before_and_after_a_user_asks, tiny()) == [(False, True)]


def adapt_only_the_queries_without_the_patch(folder):
    engine = engine_for(folder, {"tp": 2}, lora=Lora(rank=2, targets=["q_proj"]))
    cls = type(engine._model.chunks[0].decoder.layers[0].self_attention.linear_qkv)
    cls._interleave_qkv = inspect.unwrap(cls._interleave_qkv)
    engine.forward(random_steps("sft")[0])


def test_bridges_lora_still_needs_its_patch(tiny):
    with pytest.raises(MegalignError, match=r"in _interleave_qkv\n.*\n.*\nRuntimeError"):
        on_ranks({"tp": 2}, adapt_only_the_queries_without_the_patch, tiny())


def gradients_with_and_without_the_patch(folder):
    engine, gradients = engine_for(folder, {"tp": 2}, lora=Lora(rank=2)), []
    cls = type(engine._model.chunks[0].decoder.layers[0].self_attention.linear_qkv)
    for interleave in (cls._interleave_qkv, cls._interleave_qkv.__wrapped__):
        cls._interleave_qkv = interleave
        engine.forward_backward(random_steps("sft")[0], lambda out, batch: Loss(batch.token_mean(-out.logprobs)))
        gradients.append(arrays(engine.hf_gradients())["model.layers.0.self_attn.k_proj.lora_B.weight"])
        engine.step(lr=0.0)
    return gradients


@pytest.mark.full
def test_bridges_lora_still_cannot_share_a_key_value_head_between_ranks(tiny):
    patched, unpatched = on_ranks({"tp": 2}, gradients_with_and_without_the_patch, tiny(num_key_value_heads=1))[0]
    assert distance(unpatched, patched) > 0.5


def fuse_weight_gradients_without_the_patch(folder):
    with mock.patch("megalign.platform.patches.gemms.choose_weight_gradient_kernel"):
        engine_for(folder, {}, kernels=Kernels(gradient_accumulation_fusion=True))


@pytest.mark.skipif(unavailable_reason("apex") is None, reason="Apex is installed")
def test_megatron_still_fuses_weight_gradients_only_with_apex(tiny):
    with pytest.raises(MegalignError, match="fused_weight_gradient_mlp_cuda module is not found"):
        on_ranks({}, fuse_weight_gradients_without_the_patch, tiny())


def dense_embedding_gradients_with_and_without_the_patch(folder):
    engine, found = engine_for(folder, {}), []
    cls = type(engine._model.chunks[0].embedding.word_embeddings)
    for fuses in (cls._fuse_wgrad_accumulation, cls._fuse_wgrad_accumulation.__wrapped__):
        cls._fuse_wgrad_accumulation = fuses
        with Operators() as operators:
            engine.forward_backward(random_steps("sft")[0], lambda out, batch: Loss(batch.token_mean(-out.logprobs)))
        found.append(any("embedding_dense_backward" in name for name in operators.names))
        engine.step(lr=0.0)
    return found


@pytest.mark.skipif(CUDA, reason="on a GPU, Megatron needs the patch only for tied embeddings")
def test_only_the_patch_keeps_the_embedding_from_building_a_gradient_for_the_whole_vocabulary(tiny):
    assert on_ranks({}, dense_embedding_gradients_with_and_without_the_patch, tiny()) == [[False, True]]


def lone_collectives_and_a_large_norm(folder):
    engine_for(folder, {})
    from megalign.engine.optimizer import _sum_of_squares

    from megatron.core.distributed import param_and_grad_buffer as buffers
    from megatron.core.parallel_state import get_tensor_model_parallel_group

    buffer, alone = torch.ones(8), get_tensor_model_parallel_group()
    with Operators() as operators:
        buffers.dist_reduce_scatter_func(buffer, buffer, group=alone)
        buffers.dist_all_gather_func(buffer, buffer, group=alone)
    return operators.names, _sum_of_squares([torch.full((2**24,), 0.1)]).sqrt().item()


@pytest.mark.skipif(CUDA, reason="both are about the CPU")
def test_a_lone_replica_copies_no_buffer_and_a_large_gradients_norm_is_accurate(tiny):
    ((operators, norm),) = on_ranks({}, lone_collectives_and_a_large_norm, tiny())
    assert not operators
    assert norm == pytest.approx(0.1 * 2**12, rel=1e-5)


@pytest.mark.parametrize(
    ("input_dtype", "grad_dtype", "tolerance"),
    [
        (torch.float32, torch.float32, 1e-5),
        (torch.bfloat16, torch.bfloat16, 2e-2),
        # A bf16 expert's gradient has been multiplied by the router's fp32 probabilities.
        (torch.bfloat16, torch.float32, 1e-5),
    ],
)
def test_swiglus_gradient_on_the_cpu_matches_autograd_in_fp64(input_dtype, grad_dtype, tolerance):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(5, 3, 14, generator=generator).to(input_dtype)
    grad = torch.randn(5, 3, 7, generator=generator).to(grad_dtype)
    exact = inputs.double().requires_grad_()
    (exact[..., :7] * exact[..., :7].sigmoid() * exact[..., 7:]).backward(grad.double())
    torch.testing.assert_close(cpu._swiglu_back(grad, inputs), exact.grad.to(grad_dtype), rtol=tolerance, atol=1e-6)
