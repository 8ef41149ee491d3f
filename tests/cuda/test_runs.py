"""Whole runs through the CUDA branch: LoRA, resume and export, online methods, a teacher, and the workers."""

from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from megalign import HfGenerator, Lora, Sampling
from megalign.errors import OutOfMemoryError
from megalign.platform import ranks
from megalign.training.job import Job
from megalign.training.start import train
from megalign.verify.compare import comparable, compare
from megalign.verify.reference import write_expected
from tests import reference
from tests.bridge.test_lora import train_adapters
from tests.cuda.gpus import REAL, counting_syncs, on_gpus, start_on_gpus
from tests.models import random_steps
from tests.online import online_run
from tests.ranks import engine_for, layout_name
from tests.runs import metrics_of, train_all
from tests.workers import Served, padded

pytestmark = pytest.mark.full
LAYOUTS = pytest.mark.parametrize("layout", [{}, {"tp": 2, "dp": 2}], ids=layout_name)


@LAYOUTS
def test_lora_gives_the_gradients_of_peft(layout, tiny, tmp_path):
    cases = [
        ("dpo", tiny("qwen3"), Lora(rank=4, full=["lm_head"]), True),
        ("sft", tiny("mixtral"), Lora(rank=4), False),
    ]
    for number, found in enumerate(on_gpus(layout, train_adapters, layout, cases, tmp_path)[0]):
        method, folder, *_ = cases[number]
        wanted = reference.train(folder, method, random_steps(method)[2:], adapter=tmp_path / f"before2-{number}")
        assert found["losses"][2] == pytest.approx(wanted["losses"][0], rel=1e-4)
        assert (
            max(reference.distance(found["gradients"][2][name], each) for name, each in wanted["gradients"].items())
            < 1e-4
        )


def assert_same_steps(folder, other, *names):
    for found, wanted in zip(metrics_of(folder), metrics_of(other), strict=True):
        for name in ("loss", "grad_norm", *names):
            assert found[name] == pytest.approx(wanted[name], rel=1e-4, abs=1e-6), name


@LAYOUTS
def test_a_run_resumes_with_other_kernels_and_its_export_equals_an_unbroken_runs(layout, run_in, tiny, tmp_path):
    def run(name, grouped):
        return run_in(name, f"model={tiny('qwen3_moe')}", f"kernels.grouped_gemm={grouped}", **layout)

    runs = [run("whole", False), run("broken", True), run("broken", False), run("broken", True)]
    texts = on_gpus(layout, train_all, runs, [None, 1, 3, None])[0]
    assert "resuming from" in texts[3]
    assert_same_steps(tmp_path / "broken", tmp_path / "whole")
    tokens = torch.arange(2, 40)[None]
    folders = tiny("qwen3_moe"), tmp_path / "whole" / "model", tmp_path / "broken" / "model"
    start, whole, broken = (reference.load(folder)(tokens).logits for folder in folders)
    assert (broken - whole).norm() < 1e-2 * (start - whole).norm()


def compare_steps(cases):
    return [compare(comparable(Job.prepare(run)), *rest) for run, *rest in cases]


@LAYOUTS
def test_ppo_with_its_critic_and_distillation_match_transformers(layout, run_in, tiny, tmp_path):
    if REAL and layout and torch.cuda.device_count() < 4:
        pytest.skip("needs 4 GPUs")
    teacher = f"distill.teacher={tiny('gemma2')}"
    runs = [
        online_run("ppo", tiny("qwen3_moe"), tmp_path / "ppo", "ppo.kl=0.1", **layout),
        run_in("distill", teacher, method="distill", **layout),
    ]
    cases = []
    for run in runs:
        job, path = comparable(Job.prepare(run)), tmp_path / f"{run.method}.safetensors"
        cases.append((run, write_expected(job, job.batch(1), path), path))
    for verdict in on_gpus(layout, compare_steps, cases)[0]:
        assert verdict.passed, [check for check in verdict.step + verdict.gradients if not check.passed]


def train_with_and_without_offloading(runs):
    """Return the device memory of the critic at the start of each of the policy's updates."""
    from megalign import Engine
    from megalign.training import build

    engines, held, step = [], [], Engine.step
    # A GPU's atomic additions come in any order, and in bf16 two runs would then differ by more than the tolerance.
    torch.use_deterministic_algorithms(REAL, warn_only=True)

    def remember(*args, make=build.build_engine, **options):
        engines.append(make(*args, **options))
        return engines[-1]

    def measure(engine, lr):
        if engine is engines[-2]:
            tensors = [slot.parameter for slot in engines[-1]._model.trained]
            if optimizer := vars(engines[-1]).get("_optimizer"):
                tensors += optimizer.gradient_buffers() + [each["exp_avg"] for *_, each in optimizer.shards()]
            held.append(sum(tensor.untyped_storage().nbytes() for tensor in tensors))
        return step(engine, lr)

    with mock.patch.object(build, "build_engine", remember), mock.patch.object(Engine, "step", measure):
        train_all(runs[:2], [2, None])
        away, held[:] = list(held), []
        with mock.patch("megalign.engine.engine.IdleOffload", return_value=None):
            train_all(runs[2:])
    return away, held


@LAYOUTS
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_idle_critic_leaves_the_device_and_the_run_is_the_same(layout, precision, tiny, tmp_path):
    common = f"precision={precision}", "kernels.attention=tiled", "ppo.minibatches=2", "optim.lr=1e-3"
    runs = [online_run("ppo", tiny("llama3"), tmp_path / name, *common, **layout) for name in ("away", "away", "stays")]
    for away, stays in on_gpus(layout, train_with_and_without_offloading, runs):
        assert max(away) == 0 < min(stays)
    assert_same_steps(tmp_path / "away", tmp_path / "stays", "value_loss", "critic_grad_norm")


def generate(folder):
    engine, generator = engine_for(folder, {}, precision="bf16"), HfGenerator.from_pretrained(folder)
    generator.refit(engine.hf_weights())
    cudnn = []
    generator._model.module.register_forward_pre_hook(lambda *_: cudnn.append(torch.backends.cuda.cudnn_sdp_enabled()))
    with counting_syncs() as syncs:
        ((answer,),) = generator.generate([[5, 6, 7]], Sampling(max_new_tokens=8))
    return answer, cudnn, syncs


def test_generation_uses_no_cudnn_attention_and_never_waits_inside_an_expert_layer(tiny):
    folder = tiny("qwen3_moe", dtype=torch.bfloat16)
    ((answer, cudnn, syncs),) = on_gpus({}, generate, folder)
    assert set(cudnn) == {False}
    assert not [line for line in syncs if "moe" in line], syncs
    logits = reference.load(folder)(torch.tensor([[5, 6, 7, *answer.tokens]])).logits[0, 2:-1]
    wanted = logits.log_softmax(-1)[range(len(logits)), answer.tokens]
    np.testing.assert_allclose(answer.logprobs, wanted.detach(), atol=0.1)


def train_with_one_rank_out_of_memory(run):
    from megalign import Engine

    step = Engine.step

    def fail_on_the_last_rank(engine, lr):
        if ranks.rank() == ranks.world_size() - 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")
        return step(engine, lr)

    with mock.patch.object(Engine, "step", fail_on_the_last_rank):
        train(run)


def test_one_rank_out_of_device_memory_ends_all_and_names_the_keys(run_in):
    with pytest.raises(
        OutOfMemoryError, match=r"(?s)rank 1 ran out of memory.*train\.recompute=true.*microbatch_tokens"
    ):
        on_gpus({"dp": 2}, train_with_one_rank_out_of_memory, run_in("run", dp=2))


def test_workers_on_the_gpu_give_the_rewards_of_transformers_and_the_steps_of_a_local_run(tiny, tmp_path):
    pytest.importorskip("pytriton")
    model, judge = tiny(num_hidden_layers=2), tiny("qwen3", labels=1)
    with (
        Served("reward", judge, launch=start_on_gpus) as reward,
        Served("critic", model, f"output={tmp_path / 'critic'}", launch=start_on_gpus) as critic,
        Served("policy", model, launch=start_on_gpus) as policy,
    ):
        remote = ["rollout.engine=triton", f"rollout.urls={policy.url}", f"ppo.critic.url={critic.url}"]
        runs = [online_run("ppo", model, tmp_path / "remote", *remote), online_run("ppo", model, tmp_path / "local")]
        on_gpus({}, train_all, runs)
        from pytriton.client import ModelClient

        with ModelClient(reward.url, "reward_model") as client:
            (score,) = client.infer_batch(**padded([[5, 6, 7]]))["rewards"].ravel()
    assert_same_steps(tmp_path / "remote", tmp_path / "local", "reward", "value_loss")
    wanted = AutoModelForSequenceClassification.from_pretrained(judge)(torch.tensor([[5, 6, 7]])).logits
    assert score == pytest.approx(wanted.item(), abs=1e-4)
