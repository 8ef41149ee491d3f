"""`train.microbatch_tokens=auto`."""

import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml
from transformers import AutoConfig

from benchmarks.shapes import MODELS
from megalign import Loss, Parallel, Sample, UserError
from megalign.config.loading import load_run
from megalign.engine.cost import CostEstimate
from megalign.engine.packing import Packer
from megalign.engine.sizing import choose_size
from megalign.engine.workload import Workload
from megalign.hf.read_architecture import read_architecture
from tests.ranks import engine_for, on_ranks
from tests.runs import results_of, said


def answers(prompt, count, length, first=0):
    rows = ([*range(first, first + prompt), *[n + 2] * length] for n in range(count))
    return [[Sample(np.array(row) % 250, np.arange(len(row)) >= prompt)] for row in rows]


def computed_by_default(folder, groups):
    return engine_for(folder, {}).evaluate(groups, lambda out, batch: Loss(out.logprobs.sum()))["computed_tokens"]


def test_sixteen_answers_to_a_long_prompt_compute_each_token_once(tiny):
    assert on_ranks({}, computed_by_default, tiny(num_hidden_layers=1), answers(4000, 16, 256)) == [4000 + 16 * 256]


def test_a_microbatch_grows_for_a_long_prefix_within_its_limit_but_not_for_a_short_one():
    def counts(groups, limit):
        return sorted(map(len, Packer(1000, limit=limit).partition(groups)[0]))

    assert counts(answers(900, 16, 100), limit=100_000) == [16]
    assert counts(answers(900, 16, 100), limit=1700) == [8, 8]
    assert counts(answers(40, 48, 60), limit=100_000) == [16, 16, 16]


@pytest.mark.parametrize(("prompt", "computed"), [(1, 202), (10, 210)])
def test_a_prefix_that_saves_too_little_for_flex_attention_is_not_shared(prompt, computed):
    _, (tree,) = Packer(1000, min_saving=0.02).pack(0, 1, answers(prompt, 2, 100))
    assert len(tree.tokens) == computed


@pytest.mark.parametrize(
    ("name", "layout", "tokens"),
    [
        ("Qwen3-0.6B", {}, 32768),
        ("Qwen3-0.6B", {"pp": 2}, 4096),
        ("Llama 3.1 8B", {"tp": 4}, 16384),
        ("Llama 3.1 8B", {"tp": 8}, 32768),
    ],
)
def test_small_layers_get_larger_microbatches_on_a_gpu(name, layout, tokens):
    work = Workload(read_architecture(AutoConfig.for_model(**MODELS[name])), None, 2, reference=False, on_gpu=True)
    cost = CostEstimate(work, Parallel(**layout, dp=4), 0)
    assert choose_size("auto", "auto", lambda size: replace(cost, tokens=size), 80 * 2**30).tokens == tokens


def test_the_size_follows_the_memory_and_a_number_is_taken_as_it_is():
    model = read_architecture(AutoConfig.for_model(**MODELS["Llama 3.1 8B"]))
    cost = CostEstimate(Workload(model, None, 2, reference=False, on_gpu=True), Parallel(tp=2, dp=4), 0)

    def size(gib, tokens="auto", limit="auto", **changes):
        return choose_size(tokens, limit, lambda tokens: replace(cost, tokens=tokens, **changes), gib * 2**30)

    assert size(60).tokens < size(80).tokens < size(180).tokens < size(180).limit
    assert size(80, recompute=True).limit > 4 * size(80).limit
    for gib in (60, 80, 180):
        assert 0.7 < replace(cost, tokens=size(gib).limit).peak_memory.total / (gib * 2**30) <= 0.85
    assert (size(80, 100), size(80, 100, 700), size(80, limit=700)) == ((100, 100), (100, 700), (700, 700))


def stored_size(folder):
    train = yaml.safe_load((folder / "config.yaml").read_text())["train"]
    return train["microbatch_tokens"], train["max_microbatch_tokens"]


def start_with_little_memory(whole, broken):
    with mock.patch("megalign.platform.ranks.memory_bytes", return_value=1):
        said(whole)
        said(broken, lambda context: context.progress.step == 2)
    return said(broken)


def test_a_resume_on_a_larger_device_keeps_the_size_and_stays_exact(run_in, tmp_path):
    runs = (run_in(name, "train.batch_size=7") for name in ("whole", "broken"))
    (text,) = on_ranks({}, start_with_little_memory, *runs)
    assert "microbatches: 256 tokens" in text
    assert "changed" not in text
    assert stored_size(tmp_path / "broken") == (256, 256)
    assert results_of(tmp_path / "broken") == results_of(tmp_path / "whole")


def resume_without_the_key(folder):
    with chdir(folder):
        return said(load_run("run/config.yaml", ["train.steps=3", "train.microbatch_tokens=auto"]))


def test_a_run_from_before_auto_keeps_its_4096_tokens(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored")
    assert "resuming from" in on_ranks({"tp": 2}, resume_without_the_key, folder)[0]
    assert stored_size(folder / "run") == (4096, 4096)


@pytest.mark.parametrize("value", ["0", "many"])
def test_another_value_is_refused_by_its_key(value):
    with pytest.raises(UserError, match=f"train.microbatch_tokens={value}: .*auto"):
        load_run("sft", ["model=m", "data.train=rows", f"train.microbatch_tokens={value}"])
