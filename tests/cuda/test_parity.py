"""The CUDA branch gives the losses and gradients of plain transformers."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from megalign import Kernels, Loss, Optim, Sample
from megalign.platform.packages import has_cudnn_attention
from megalign.recipes import RECIPES
from tests import reference
from tests.cuda.gpus import REAL, on_gpus
from tests.engine.test_parity import TOLERANCES, differences
from tests.models import random_steps
from tests.ranks import arrays, engine_for, layout_name

STEPS = 2
# The GPU's attention kernels need heads that are at least 16 wide.
SIZES = {"head_dim": 16}
LATENT_SIZES = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}


class Case(NamedTuple):
    method: str
    family: str
    precision: str = "fp32"
    attention: str = "flex"
    share: bool = True
    recompute: bool = False
    transformer_engine: bool = False


# fp32 has the tight tolerances. In bf16, a router's choice can flip, so the models with experts run in fp32.
DENSE = [Case("sft", "llama", "bf16", "flash", share=False), Case("dpo", "qwen3", recompute=True)]
SPARSE = [Case("dpo", "qwen3_moe"), Case("sft", "gpt_oss", recompute=True)]
FEATURES = [
    Case("dpo", "qwen3", "bf16", "auto"),
    Case("sft", "qwen3", "bf16", "flash", share=False, recompute=True),
    Case("sft", "mistral", "bf16", "flash", share=False),
    Case("dpo", "llama3", attention="auto"),
    *(Case("sft", family) for family in ("gemma2", "gemma3_text", "deepseek_v3", "glm4_moe", "olmo2", "smollm3")),
]
RECURRENT = [Case("dpo", "qwen3_5_moe_text"), Case("sft", "nemotron_h", recompute=True)]
OWN_ATTENTION = [Case("sft", family) for family in ("gemma4_text", "llama4_text", "phi3", "ministral3", "glm_moe_dsa")]
ROUTERS = [Case("sft", "deepseek_v3", attention="auto"), Case("sft", "glm4_moe", attention="auto")]
LAYERS = [Case(method, family, transformer_engine=True) for method, family in [("dpo", "qwen3"), ("sft", "glm4_moe")]]
TE_BF16 = Case("sft", "llama", "bf16", "auto", transformer_engine=True)

LAUNCHES = [
    # Each has a layout, whether Transformer Engine is installed, the cases, and whether `make test` runs them.
    ({}, True, [*ROUTERS, *DENSE], True),
    ({}, False, DENSE, False),
    ({}, False, SPARSE, False),
    ({}, False, [Case("sft", family, "bf16", "cudnn", share=False) for family in ("qwen3", "mistral")], False),
    *(({}, False, FEATURES[start::3], False) for start in range(3)),
    ({}, False, [*RECURRENT, Case("sft", "qwen3_next"), Case("sft", "phi3", "bf16", "flash", share=False)], False),
    ({}, False, OWN_ATTENTION, False),
    ({"tp": 2, "cp": 2}, False, RECURRENT, False),
    ({}, True, [case._replace(transformer_engine=True) for case in (*RECURRENT, OWN_ATTENTION[0])], False),
    ({"dp": 2, "ep": 2}, False, SPARSE, False),
    ({"dp": 2}, False, DENSE, False),
    ({"tp": 2}, False, [*DENSE, SPARSE[1], Case("sft", "deepseek_v3")], False),
    ({"cp": 2}, False, [DENSE[1], SPARSE[1], Case("dpo", "mistral", "bf16", "auto")], False),
    ({"pp": 2}, False, [*DENSE, SPARSE[0]], False),
    ({"tp": 2, "pp": 2, "vpp": 2, "cp": 2, "ep": 2}, False, SPARSE[:1], False),
    ({}, True, [*LAYERS, TE_BF16, Case("sft", "deepseek_v3", transformer_engine=True)], False),
    ({"tp": 2, "dp": 2, "ep": 2}, True, LAYERS[1:], False),
]


def train_cases(layout, cases):
    results = []
    for case, folder in cases:
        engine = engine_for(
            folder,
            layout,
            optim=Optim(lr=reference.LR, weight_decay=reference.WEIGHT_DECAY, clip=reference.CLIP),
            precision=case.precision,
            microbatch_tokens=128,
            share_prefixes=case.share,
            recompute=case.recompute,
            kernels=Kernels(attention=case.attention, transformer_engine=case.transformer_engine),
        )
        assert all(parameter.is_cuda for parameter in engine._model.chunks[0].parameters())
        recipe = RECIPES[case.method](RECIPES[case.method].section(), engine)
        result = {"losses": [], "norms": []}
        for groups in random_steps(case.method, STEPS):
            result["losses"].append(engine.forward_backward(recipe.prepare(groups), recipe.loss)["loss"])
            if "gradients" not in result:
                result["gradients"] = arrays(engine.hf_gradients())
            result["norms"].append(engine.step())
        results.append(result | {"weights": arrays(engine.hf_weights())})
    return results


@pytest.mark.parametrize(
    ("layout", "transformer_engine", "cases"),
    [
        pytest.param(*launch, id=f"{number}-{layout_name(launch[0])}", marks=[] if quick else pytest.mark.full)
        for number, (*launch, quick) in enumerate(LAUNCHES)
    ],
)
def test_steps_on_the_gpu_match_transformers(layout, transformer_engine, cases, tiny):
    def folder_of(case):
        sizes = LATENT_SIZES if case.family in ("deepseek_v3", "glm_moe_dsa") else SIZES
        return tiny(case.family, dtype=torch.bfloat16 if case.precision == "bf16" else torch.float32, **sizes)

    if cases[0].attention == "cudnn" and not (REAL and has_cudnn_attention()):
        pytest.skip("cuDNN's attention needs a real GPU and nvidia-cudnn-frontend")
    given = [(case, folder_of(case)) for case in cases]
    first, *_ = on_gpus(layout, train_cases, layout, given, transformer_engine=transformer_engine)
    misses = {}
    for (case, folder), found in zip(given, first, strict=True):
        worst = differences(found, reference.train(folder, case.method, random_steps(case.method, STEPS)))
        if not np.less_equal(worst, TOLERANCES[case.precision]).all():
            misses[case] = worst
    assert not misses


def with_transformer_engines_router(layout, cases):
    from megatron.core.extensions.transformer_engine import te_general_gemm
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = te_general_gemm
    return train_cases(layout, cases)


@pytest.mark.full
def test_the_routers_gradient_is_still_wrong_without_its_patch(tiny):
    case, folder = ROUTERS[1], tiny(ROUTERS[1].family, dtype=torch.float32, **SIZES)
    ((found,),) = on_gpus({}, with_transformer_engines_router, {}, [(case, folder)], transformer_engine=True)
    name, wanted = "model.layers.1.mlp.gate.weight", reference.train(folder, "sft", random_steps("sft", STEPS))
    assert reference.distance(found["gradients"][name], wanted["gradients"][name]) > 0.5


def gradients_of_one_repeated_token(folder, layout):
    engine = engine_for(folder, layout)
    engine.forward_backward([[Sample([5, 5], [0, 1])]], lambda out, batch: Loss(batch.token_mean(-out.logprobs)))
    return arrays(engine.hf_gradients())


@pytest.mark.full
def test_a_rank_whose_experts_get_no_token_still_takes_its_step(tiny):
    layout, folder = {"dp": 2, "ep": 2}, tiny("qwen3_moe", num_experts_per_tok=1, norm_topk_prob=False)
    found, _ = on_gpus(layout, gradients_of_one_repeated_token, folder, layout)
    wanted = reference.train(folder, "sft", [[[Sample([5, 5], [0, 1])]]])["gradients"]
    assert max(reference.distance(found[name], wanted[name]) for name in wanted if "experts" in name) < 1e-4
