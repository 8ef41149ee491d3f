import re
from pathlib import Path

import pytest
import torch
import yaml
from transformers import get_scheduler

from megalign import UserError
from megalign.config.loading import dump_run, load_run
from megalign.engine.settings import ScheduledOptim

REQUIRED = ["model=m", "data.train=rows.jsonl"]
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_arguments_override_the_file_and_each_method_has_its_own_learning_rate(encoding, tmp_path):
    text = (
        "method: dpo\r\nmodel: m\r\ndata:\r\n  train: é.jsonl\r\ndpo.beta: 5e-2\r\ntrain: {steps: 9, batch_size: 2}\r\n"
    )
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    run = load_run(str(tmp_path / "run.yaml"), ["train.steps=3", "optim.betas=[0.8,0.9]", "train.recompute=true"])
    assert (run.train.steps, run.train.batch_size, run.train.recompute) == (3, 2, True)
    assert (run.data.train, run.recipe.beta, run.optim.betas) == ("é.jsonl", 0.05, (0.8, 0.9))
    assert (run.optim.lr, load_run("sft", REQUIRED).optim.lr) == (1e-6, 2e-5)


@pytest.mark.parametrize("text", ["007", "no", "${oc.env:HOME}", "a=b: c #d", "1e3"])
def test_text_stays_text_and_saved_settings_load_again(text, tmp_path):
    run = load_run("dpo", [*REQUIRED, f"output={text}", "data.template_kwargs.thinking=false", "data.eval.a=b"])
    assert (run.output, run.data.template_kwargs, run.data.eval) == (text, {"thinking": False}, {"a": "b"})
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(dump_run(run) | {"versions": {"torch": "2"}}))
    assert load_run(str(tmp_path / "config.yaml")) == run


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("optim.lrr=1", "unknown key optim.lrr; the nearest known one is optim.lr"),
        ("lr=1", "nearest known one is optim.lr"),
        ("optim.learning_rate=1", "nearest known one is optim.lr"),
        ("data.max_response_length=9", "nearest known one is rollout.max_new_tokens"),
        ("actor_rollout_ref.rollout.n=4", "nearest known one is rollout.samples"),
        ("ppo.critic_warmup=0", "the section ppo is only for the method ppo"),
        ("+optim.lr=1", "only Hydra needs"),
        ("checkpoint.every=-1", "leave the key out for its default"),
        ("beta=1", "nearest known one is dpo.beta"),
        ("paralel.tp=2", "nearest known one is parallel.tp"),
        ("recipe.beta=1", "unknown key recipe.beta"),
        ("train=3", "train is a section"),
        ("train.steps", "not of the form key=value"),
        ("train.steps=0", "train.steps=0: Input should be greater than 0"),
        ("optim.lr=nan", "optim.lr=nan: Input should be a finite number"),
        ("optim.min_lr=1", "above optim.lr"),
        ("optim.betas=[0.9", "optim.betas, line 1"),
        ("dpo.loss=kto", "dpo.loss=kto: Input should be 'sigmoid'"),
        ("dpo={loss: ipo, margin: 1}", "dpo: ipo has no margin"),
        ("dpo={loss: hinge, label_smoothing: 0.1}", "label_smoothing is for sigmoid"),
        ("data.columns.query=prompt", "query is no field of a format"),
        ("data.train=[a, {path: b, weight: 2}]", "every part of a mix a weight"),
        ("data.train=[{path: b, weight: 0}]", "greater than 0"),
        ("data.eval=2", "data.eval=2: a fraction to hold out lies between 0 and 1"),
        ("data.template_kwargs.tokenize=true", "tokenize is set by megalign"),
        ("model=null", "model is required"),
        ("method=orpo", "method must be one of sft, dpo"),
        ("method=absent.py:Mine", "there is no file absent.py"),
        (f"method={ROOT}/examples/best_of_n.py:PositiveInt", "must be a subclass of megalign.Recipe"),
        ("rewards=math", "rewards: dpo generates no answers"),
        ("data.prompts=Hi", "data.prompts: dpo generates no answers"),
    ],
)
def test_a_bad_argument_is_named(argument, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_run("dpo", [*REQUIRED, argument])


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("grpo", ["rewards=null"], "rewards is required"),
        ("grpo", ["rewards.wieght=2"], "unknown key rewards.wieght; the nearest known one is rewards.weight"),
        ("grpo", ["rewards.timeout=0"], "rewards.timeout=0: Input should be greater than 0"),
        ("grpo", ["rewards.label=POSITIVE"], "label is for a classifier reward"),
        ("grpo", ["rewards=mine.py"], "name the function too"),
        ("grpo", ["rewards=[{weight: 2}]"], "rewards.source is required"),
        ("grpo", ["rewards=[math, math]"], "two are called math"),
        ("grpo", ["rewards=[math, m]", "rewards.weight=2"], "say which of the 2 rewards"),
        ("grpo", ["rollout.samples=1"], "needs at least 2"),
        ("grpo", ["rollout.temperature=0"], "rollout.temperature=0: Input should be greater than 0"),
        ("grpo", ["rollout.eval.sets.hard.samples=2"], "data.eval.hard, which is not set"),
        ("grpo", ["grpo.free_tokens=256"], "must be under rollout.max_new_tokens=256"),
        ("grpo", ["data.prompts=Hi"], "data.train and data.prompts both give the rows"),
        ("grpo", ["data.overlong=truncate"], "would cut off the end of a prompt"),
        ("ppo", ["ppo.critic.optim.lrr=1"], "the nearest known one is ppo.critic.optim.lr"),
        ("ppo", ["ppo.critic.optim.lr=-1"], "ppo.critic.optim.lr=-1: Input should be"),
        ("iterative_dpo", ["iterative_dpo.first_round=3"], "iterative_dpo: first_round=3 comes after the last round"),
    ],
)
def test_a_bad_argument_of_an_online_method_is_named(method, arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_run(method, [*REQUIRED, "rewards=math", *arguments])


def test_an_override_leaves_yaml_aliases_alone_and_a_rewards_key_may_precede_its_source(tmp_path):
    (tmp_path / "run.yaml").write_text("method: ppo\noptim: &same {lr: 0.5}\nppo: {critic: {optim: *same}}\n")
    run = load_run(str(tmp_path / "run.yaml"), [*REQUIRED, "optim.lr=0", "rewards.column=gold", "rewards=math"])
    assert (run.optim.lr, run.recipe.critic.optim.lr, run.rewards[0].column) == (0, 0.5, "gold")


def test_an_argument_reaches_into_a_reward_or_a_nested_section_and_leaves_the_rest(tmp_path):
    arguments = ["rewards=[math, m]", "rewards.1.label=yes", "ppo.critic.layers=2", "ppo={critic: {optim: {lr: 1}}}"]
    run = load_run("ppo", [*REQUIRED, *arguments])
    assert [(reward.source, reward.label) for reward in run.rewards] == [("math", None), ("m", "yes")]
    assert (run.recipe.critic.layers, run.recipe.critic.optim.lr, run.rollout.samples) == (2, 1, 1)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(dump_run(run)))
    assert load_run(str(tmp_path / "config.yaml")) == run


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: sft\nmodel: [a\n", r"run\.yaml, line 3"),
        ("method: sft\nseed: 1\nseed: 2\n", "line 3: seed is set twice"),
        ("method: sft\nmodel: !!python/name:os.getcwd\n", "line 2: could not determine a constructor"),
        ("method: sft\noptim: &loop {lr: *loop}\n", "is not YAML"),
        ("- sft\n", "must hold settings"),
        ("method: sft\nmodel: m\n", r"data\.train is required"),
        ("method: sft\ndpo: {beta: 1}\n", r"unknown key dpo\.beta"),
        ("method: sft\nreference: m\n", "sft has no reference model"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_run(str(tmp_path / "run.yaml"))


@pytest.mark.parametrize(
    ("schedule", "name", "extra"),
    [
        ("constant", "constant_with_warmup", {}),
        ("linear", "linear", {}),
        ("cosine", "cosine_with_min_lr", {"min_lr": 0.2}),
    ],
)
def test_learning_rates_follow_the_curves_of_transformers(schedule, name, extra):
    optim = ScheduledOptim(lr=2.0, schedule=schedule, warmup_ratio=0.25, **extra)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler = get_scheduler(name, optimizer, 3, 10, scheduler_specific_kwargs=extra)
    for step in range(1, 11):
        assert optim.lr_at(step, 10) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
