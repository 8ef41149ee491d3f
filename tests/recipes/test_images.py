"""Every method trains on rows with images, from the settings to the export."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from megalign import UserError
from megalign.config.loading import load_run
from megalign.recipes.iterative_dpo.stages import ANSWERS, SCORES, TOKENS
from megalign.training.export.checkpoint import export, export_quantized
from megalign.training.job import Job
from megalign.training.score import score
from tests.image_rows import (
    CHOSEN,
    PROMPTS,
    REJECTED,
    answer_ids,
    logprobs_of,
    processor_of,
    save_reward_model,
    save_without_tower,
    scores_of,
    write_image_rows,
)
from tests.models import sums, write_rows
from tests.online import REWARDS
from tests.ranks import full, on_ranks
from tests.rewards.test_images import image_prompts, scored
from tests.runs import metrics_of, results_of, train_all
from tests.vision import load_vision, prompt_inputs, with_answer

BETA = 0.1
ONLINE = [f"rewards={REWARDS}:checksum", "rollout.samples=4", "rollout.max_new_tokens=6"]
CASES = {
    "sft": ("idefics3", "vision.train=all"),
    "reward": ("qwen3_vl", "vision.train=projector", "lora.rank=2"),
    "dpo": ("gemma3", "vision.train=all", "lora.rank=2", "reference={other}"),
    "kto": ("qwen3_5", "reference={other}"),
    "distill": ("smolvlm", "distill.teacher={other}", "vision.train=projector"),
    "reinforce": ("gemma3", "vision.train=all", *ONLINE),
    "grpo": ("qwen3_vl_moe", "lora.rank=2", *ONLINE),
    "ppo": ("idefics3", "vision.train=projector", *ONLINE),
    "iterative_dpo": ("qwen3_vl", "vision.train=all", "reference={other}", *ONLINE),
}


@pytest.fixture
def model_of(tiny_vision, tmp_path):
    """The starting model of a method's case."""

    def model(method):
        source, copy = tiny_vision(CASES[method][0]), tmp_path / "start"
        return source if method != "reward" else copy if copy.exists() else save_reward_model(copy, source)

    return model


@pytest.fixture
def run_of(model_of, tiny_vision, tmp_path):
    def settings(method, name, *arguments, swapped=False):
        family, *own = CASES[method]
        rows = write_image_rows(tmp_path / ("swapped_rows" if swapped else "rows"), method, swapped)
        common = [f"model={model_of(method)}", f"data.train={rows}", f"output={tmp_path / name}", "precision=fp32"]
        common += ["data.shuffle=false", "train.batch_size=4", "train.steps=2", "optim.lr=1e-3", "optim.eps=1e-3"]
        common += ["checkpoint.every=1", "checkpoint.keep=1"]
        return load_run(method, [*common, *(each.format(other=tiny_vision(family, 1)) for each in own), *arguments])

    return settings


def instances(path):
    return json.loads(path.read_text())["instances"]


@torch.no_grad()
def first_loss(method, folder, other, output):
    """Return the first step's loss in plain transformers, or None for a policy gradient, which `verify` compares."""
    if method == "reward":
        return -F.logsigmoid(torch.tensor(scores_of(folder, CHOSEN)) - torch.tensor(scores_of(folder, REJECTED))).mean()
    model, frozen = load_vision(folder), load_vision(other)

    def log_ratios(answers):
        pairs = zip(logprobs_of(model, folder, answers), logprobs_of(frozen, folder, answers), strict=True)
        return torch.stack([(ours - theirs).sum() for ours, theirs in pairs])

    if method == "sft":
        return -torch.cat(logprobs_of(model, folder, CHOSEN)).mean()
    if method == "kto":
        kl = log_ratios([CHOSEN[-1], *CHOSEN[:-1]]).mean().clamp(min=0)
        return 1 - torch.sigmoid(BETA * (log_ratios(CHOSEN) - kl) * torch.tensor([1, -1, 1, -1])).mean()
    if method == "distill":
        terms = []
        for parts, text in zip(PROMPTS, CHOSEN, strict=True):
            inputs = with_answer(prompt_inputs(processor_of(folder), parts), ids := answer_ids(folder, text))
            ours, theirs = (each(**inputs).logits[0, -len(ids) - 1 : -1].log_softmax(-1) for each in (model, frozen))
            terms.append((theirs.exp() * (theirs - ours)).sum(-1))
        return torch.cat(terms).mean()
    if not method.endswith("dpo"):
        return None
    chosen, rejected = CHOSEN, REJECTED
    if method == "iterative_dpo":
        chosen, rejected = [], []
        for sampled, rated in zip(
            *(instances(output / "iteration_1" / name) for name in (TOKENS, SCORES)), strict=True
        ):
            scores = [each["score"] for each in rated["output"]]
            chosen.append(sampled["output"][scores.index(max(scores))]["tokens"])
            rejected.append(sampled["output"][scores.index(min(scores))]["tokens"])
    return -F.logsigmoid(BETA * (log_ratios(chosen) - log_ratios(rejected))).mean()


def train_and_export(runs, exports):
    texts = train_all(runs)
    assert not any("error:" in text for text in texts), texts
    for source, folder, adapter in exports:
        export(str(source), folder, adapter)


def assert_same_folder(found, wanted):
    assert {path.name for path in found.iterdir()} == {path.name for path in wanted.iterdir()}
    for path in wanted.iterdir():
        if path.suffix == ".safetensors":
            torch.testing.assert_close(load_file(found / path.name), load_file(path), rtol=0, atol=1e-7)
        else:
            assert (found / path.name).read_bytes() == path.read_bytes(), path


@pytest.mark.parametrize("methods", [["sft", "grpo"], full([each for each in CASES if each not in ("sft", "grpo")])])
def test_each_method_reads_the_pictures_and_its_checkpoint_gives_its_export(
    methods, run_of, model_of, tiny_vision, tmp_path
):
    runs = [run_of(method, method) for method in methods]
    exports = {(run.method, kind) for run in runs for kind in (["model", "adapter"] if run.lora.rank else ["model"])}
    on_ranks(
        {},
        train_and_export,
        runs + [run_of(method, f"{method}_swapped", "train.steps=1", swapped=True) for method in methods],
        [(tmp_path / method, tmp_path / f"{method}_{kind}", kind == "adapter") for method, kind in exports],
    )
    for method in methods:
        first, second, *_ = metrics_of(tmp_path / method)
        assert min(first["grad_norm"], second["grad_norm"]) > 0, method
        assert first.get("logprob_gap", 0) < 1e-4 and second.get("logprob_gap", 0) < 1e-4, method
        assert metrics_of(tmp_path / f"{method}_swapped")[0]["grad_norm"] != pytest.approx(first["grad_norm"], rel=1e-5)
        expected = first_loss(method, model_of(method), tiny_vision(CASES[method][0], 1), tmp_path / method)
        assert expected is None or first["loss"] == pytest.approx(expected.item(), rel=1e-4), method
    for method, kind in exports:
        assert_same_folder(tmp_path / f"{method}_{kind}", tmp_path / method / kind)


@pytest.mark.full
def test_a_run_whose_tower_learns_resumes_exactly_and_under_another_layout(run_of, tmp_path):
    methods, layout = ("sft", "dpo", "reinforce"), ["parallel.tp=2", "parallel.pp=2"]
    runs = [run_of(method, f"{method}_{name}", "train.steps=3") for method in methods for name in ("whole", "same")]
    on_ranks({}, train_all, runs, [None, 1] * len(methods))
    for method in methods:
        shutil.copytree(tmp_path / f"{method}_same", tmp_path / f"{method}_other")
        assert len(metrics_of(tmp_path / f"{method}_other")) == 1
    on_ranks({}, train_all, runs[1::2])
    on_ranks({"dp": 4}, train_all, [run_of(method, f"{method}_other", "train.steps=3", *layout) for method in methods])
    for method in methods:
        whole, same, other = (tmp_path / f"{method}_{name}" for name in ("whole", "same", "other"))
        assert results_of(same) == results_of(whole)
        for found, wanted in zip(metrics_of(other), metrics_of(whole), strict=True):
            for name in ("loss", "grad_norm"):
                assert found[name] == pytest.approx(wanted[name], rel=1e-4, abs=1e-6), (method, name)
        weights = (load_file(folder / "model" / "model.safetensors") for folder in (other, whole))
        torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


@pytest.mark.full
def test_quantisation_aware_training_reads_the_pictures(run_of, tmp_path):
    pytest.importorskip("modelopt")
    runs = [run_of("sft", "plain"), run_of("sft", "fp8", "quantize.format=fp8")]
    on_ranks({}, train_and_export, [*runs, run_of("sft", "swapped", "quantize.format=fp8", swapped=True)], [])
    plain, rounded, swapped = (metrics_of(tmp_path / name)[0]["loss"] for name in ("plain", "fp8", "swapped"))
    assert rounded == pytest.approx(plain, rel=1e-2)
    assert len({plain, rounded, swapped}) == 3


def train_and_score(run, scoring, prompts):
    train_and_export([run], [])
    score(scoring)
    return scored(prompts, {"source": scoring.model})


@pytest.mark.full
def test_a_reward_model_is_exported_with_its_tower_and_scores_at_its_resolution(tiny_vision, tmp_path):
    rows, model = write_image_rows(tmp_path, "reward"), tmp_path / "run" / "model"
    given = [f"model={tiny_vision()}", f"data.train={rows}", f"output={model.parent}", "data.max_image_tokens=4"]
    run = load_run("reward", [*given, "precision=fp32", "train.steps=1"])
    scoring = [f"model={model}", f"data.eval={rows}", f"output={tmp_path / 'scores'}", "precision=fp32"]
    prompts = image_prompts(tiny_vision(), tmp_path)
    (as_reward,) = on_ranks({}, train_and_score, run, load_run("tool_reward", scoring, needs_data=False), prompts)
    expected = [
        pytest.approx(scores_of(model, answers, size={"longest_edge": 16}), abs=1e-4) for answers in (CHOSEN, REJECTED)
    ]
    lines = [json.loads(line)["scores"] for line in (tmp_path / "scores").read_text().splitlines()]
    assert [list(side) for side in zip(*lines, strict=True)] == expected
    assert as_reward == ([expected], [])
    on_text = load_run(
        "reward", [f"model={model}", f"data.train={write_rows(tmp_path / 'text.jsonl', sums(2, pairs=True))}"]
    )
    assert Job.prepare(on_text).checkpoint.reward_head.max_image_tokens == 4


@pytest.mark.full
def test_iterative_dpo_matches_the_instances_of_a_file_to_prompts_by_their_images(run_of, tmp_path):
    on_ranks({}, train_all, [run_of("iterative_dpo", "own", "iterative_dpo.rounds=1")])
    for name in ("reversed", "unlisted"):
        shutil.copytree(tmp_path / "own" / "iteration_1", tmp_path / name / "iteration_1")
        shutil.rmtree(tmp_path / name / "iteration_1" / "model", ignore_errors=True)
        for path in (tmp_path / name / "iteration_1" / each for each in (ANSWERS, TOKENS, SCORES)):
            changed = [
                {key: each[key] for key in each if key != "images" or name == "reversed"} for each in instances(path)
            ]
            path.write_text(json.dumps({"instances": changed[::-1]}))
    runs = [run_of("iterative_dpo", name, "iterative_dpo.rounds=1") for name in ("reversed", "unlisted")]
    ((_, refusal),) = on_ranks({}, train_all, runs)
    assert results_of(tmp_path / "reversed") == results_of(tmp_path / "own")
    assert "instance 3: prompts with different images have this input, so it needs the key 'images'" in refusal


def test_a_model_that_cannot_read_the_images_is_refused_before_weights_load(run_of, tiny_vision, tmp_path):
    text_only = save_without_tower(tmp_path / "text_only", tiny_vision("smolvlm"))
    coarse = shutil.copytree(tiny_vision("smolvlm"), tmp_path / "coarse")
    processor = json.loads((coarse / "processor_config.json").read_text())
    processor["image_processor"]["size"] = {"longest_edge": 16}
    (coarse / "processor_config.json").write_text(json.dumps(processor))
    for folder in (text_only, coarse):
        (folder / "model.safetensors").unlink()
    for method, key, reason in [
        ("distill", f"distill.teacher={text_only}", "which the teacher has to read too: .* has no vision tower"),
        ("distill", f"distill.teacher={coarse}", "must have the model's image processor"),
        ("ppo", f"ppo.critic.model={text_only}", "which the critic has to read too: .* has no vision tower"),
        ("dpo", f"reference={text_only}", "which the reference has to read too: .* has no vision tower"),
    ]:
        with pytest.raises(UserError, match=reason):
            Job.prepare(run_of(method, "refused", key))


def test_tool_reward_and_quantised_exports_refuse_images_by_name(tiny_vision, tmp_path):
    rows = write_image_rows(tmp_path, "reward")
    given = [f"model={tiny_vision()}", f"data.train={rows}"]
    with pytest.raises(UserError, match="line 1: a tool-augmented reward model cannot read images"):
        Job.prepare(load_run("tool_reward", [*given, "data.columns.images=images"]))
    with pytest.raises(UserError, match="not implemented for a model that is multimodal"):
        export_quantized(str(tiny_vision()), tmp_path / "quantized", "fp8", None, str(rows), None)
