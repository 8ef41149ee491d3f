"""The built-in generator on the CUDA code path, with CUDA graphs."""

from unittest import mock

import numpy as np
import pytest
import torch

from megalign import Sampling
from tests import reference
from tests.cuda.gpus import counting_syncs, on_gpus
from tests.generation.test_decoding import reference_logprobs
from tests.generation.test_images import assert_logprobs, prompts_of
from tests.models import FAMILIES, MORE_FAMILIES
from tests.ranks import full
from tests.vision import load_vision

PROMPTS, SAMPLING = [list(range(2, 20)), [0, 1, 9]], Sampling(samples=3, max_new_tokens=9)
QUICK = ["qwen2", "qwen3_5_text"]


def generate_with_graphs(folder, precision, prompts=PROMPTS, images=None):
    from megalign import HfGenerator
    from megalign.hf.checkpoint import HfCheckpoint

    checkpoint, graph = HfCheckpoint.open(folder).with_weights(), torch.cuda.CUDAGraph
    generator = HfGenerator(checkpoint, precision, 256, [list(range(20))])
    generator.refit((name, checkpoint.tensor(name)) for name in checkpoint.architecture.shapes)
    with (
        mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay,
        counting_syncs() as syncs,
    ):
        answers = generator.generate(prompts, SAMPLING, images=images)
    return answers, replay.call_count, syncs


def decoded_logprobs(model, prompt, tokens):
    """Return the log-probs that plain transformers gives when it decodes `tokens` one at a time."""
    output, logprobs = model(torch.tensor([prompt]), use_cache=True), []
    for token in tokens:
        logprobs.append(output.logits[0, -1].float().log_softmax(-1)[token].item())
        output = model(torch.tensor([[token]]), past_key_values=output.past_key_values, use_cache=True)
    return logprobs


@pytest.mark.parametrize("family", [*QUICK, *(full(name) for name in FAMILIES | MORE_FAMILIES if name not in QUICK)])
def test_replayed_graphs_give_the_log_probs_of_transformers(family, tiny):
    model = reference.load(tiny(family))
    # Only the grouped GEMM, which is in bf16, lets experts run inside a graph.
    has_experts = any("experts" in name for name in model.state_dict())
    ((groups, replays, syncs),) = on_gpus({}, generate_with_graphs, tiny(family), "bf16" if has_experts else "fp32")
    assert replays >= 3
    assert not [line for line in syncs if "transformers" in line], syncs
    texts = [(prompt, answer.tokens) for prompt, answers in zip(PROMPTS, groups, strict=True) for answer in answers]
    sampled = np.array([answer.logprobs for answers in groups for answer in answers])
    exact = np.array([reference_logprobs(model, *text) for text in texts])
    if has_experts:
        model.to(torch.bfloat16)
        # In bf16, transformers' Mamba layer rounds more when it decodes than when it scans a whole sequence.
        in_bf16 = decoded_logprobs if family == "nemotron_h" else reference_logprobs
        rounding = np.abs(np.array([in_bf16(model, *text) for text in texts]) - exact).mean()
        assert np.abs(sampled - exact).mean() < 2 * rounding
    else:
        np.testing.assert_allclose(sampled, exact, atol=1e-4)


@pytest.mark.parametrize("family", [full("qwen3_vl"), full("qwen3_5"), full("gemma3"), full("idefics3")])
def test_replayed_graphs_continue_after_images(family, tiny_vision):
    folder = tiny_vision(family)
    inputs, prompts, images = prompts_of(folder)
    ((groups, replays, _),) = on_gpus({}, generate_with_graphs, folder, "fp32", prompts, images)
    assert replays >= 3
    assert_logprobs(load_vision(folder), inputs, groups)
