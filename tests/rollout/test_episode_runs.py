"""Whole runs on episodes. Each gradient must equal that of plain transformers, run on one model call at a time."""

import os
import re
import signal
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from megalign import Sample
from megalign.config.loading import load_run
from megalign.training.context import TrainingContext
from tests import reference
from tests.models import write_rows
from tests.online import REWARDS
from tests.ranks import arrays, full, on_ranks
from tests.rollout.test_episodes import CODE, assert_ended
from tests.runs import metrics_of, said, train_all
from tests.training.test_offline import lines_of
from tests.workers import Served

HISTORIES = ["appends", "strips_reasoning", "summarises", "forks"]
SAMPLES = 3


def episode_run(method, model, folder, rows, *arguments, **layout):
    folder.mkdir(exist_ok=True)
    common = [f"model={model}", f"data.train={write_rows(folder / 'rows.jsonl', rows)}", f"output={folder / 'run'}"]
    common += ["precision=fp32", "train.steps=1", f"train.batch_size={len(rows)}", "checkpoint.keep=0"]
    common += [f"rollout.samples={SAMPLES}", "rollout.max_turn_tokens=6", "rollout.episode_workers=1"]
    return load_run(method, [*common, *(f"parallel.{key}={size}" for key, size in layout.items()), *arguments])


def train_and_keep_gradients(runs):
    """Return what each run prints, and the gradients of each of its optimizer steps."""
    from megalign import Engine

    step, results = Engine.step, []
    for run in runs:
        gradients = []

        def keep_then_step(engine, lr=None, gradients=gradients):
            gradients.append(arrays(engine.hf_gradients()))
            return step(engine, lr)

        with mock.patch.object(Engine, "step", keep_then_step):
            results.append((said(run), gradients))
    return results


def calls_of(line):
    """Return the prompt's ids and the sampled ids of each model call of a saved episode."""
    calls, previous = [], []
    for turn in line["turns"]:
        calls.append((previous[: turn["kept_tokens"]] + turn["prompt_tokens"], turn["tokens"]))
        previous = calls[-1][0] + calls[-1][1]
    return calls


def logprobs_of(model, line):
    sequences = [Sample(prompt + own, [0] * len(prompt) + [1] * len(own)) for prompt, own in calls_of(line)]
    return reference.logprobs(model, sequences)


def grpo_loss(model, lines):
    """Return the loss of GRPO's first update on saved episodes, with each episode's tokens averaged first."""
    rewards = torch.tensor([line["reward"] for line in lines]).view(-1, SAMPLES)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    return -(advantages.flatten() * torch.stack([logprobs_of(model, line).mean() for line in lines])).mean()


def worst_distance(found, model, loss):
    loss.backward()
    wanted = reference.trained(model, lambda parameter: parameter.grad)
    assert found.keys() == wanted.keys()
    assert all(gradient.any() for gradient in wanted.values())
    return max(reference.distance(found[name], wanted[name]) for name in wanted)


@pytest.fixture(scope="module")
def agents(tiny, tmp_path_factory):
    """Train one step of GRPO on each agent, and return each run's folder and gradients."""

    @cache
    def train(**layout):
        folders = [tmp_path_factory.mktemp(history) for history in HISTORIES]
        keys = [f"rollout.agent={CODE}:rewriting_agent", "grpo.denominator=grpo", "train.microbatch_tokens=200"]
        runs = []
        for history, folder in zip(HISTORIES, folders, strict=True):
            rows = [{"task": task, "history": history, "log": str(folder / "log")} for task in ("Add", "Count up")]
            runs.append(episode_run("grpo", tiny(), folder, rows, *keys, **layout))
        results = on_ranks(layout, train_and_keep_gradients, runs)[0]
        return dict(zip(HISTORIES, zip(folders, results, strict=True), strict=True))

    return train


@pytest.mark.full
@pytest.mark.parametrize("history", HISTORIES)
def test_an_agents_gradients_equal_those_of_transformers_call_by_call(history, agents, tiny, record_property):
    folder, (printed, (gradients,)) = agents(tp=2, pp=2)[history]
    assert "error" not in printed
    lines, tokenizer = lines_of(folder / "run" / "rollouts" / "step_1.jsonl"), AutoTokenizer.from_pretrained(tiny())

    def text_of(chat):
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    logged = sorted((each["reward"], sorted(map(text_of, each["chats"]))) for each in lines_of(folder / "log"))
    saved = sorted((line["reward"], sorted(tokenizer.decode(ids) for ids, _ in calls_of(line))) for line in lines)
    assert saved == logged
    rewritten = [any(turn["new_branch"] for turn in line["turns"]) for line in lines]
    # An answer that holds a special token is not repeated exactly, because the agent never sees that token.
    assert np.mean(rewritten) < 0.5 if history == "appends" else all(rewritten)

    model = reference.load(tiny())
    record_property("worst", worst := float(worst_distance(gradients, model, grpo_loss(model, lines))))
    assert worst < 1e-4


STRIPPING = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content[2:] if m.role == 'assistant' else m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
ROWS = [{"name": "a"}, {"name": "b", "turns": 9}, {"name": "c", "fault": "raise"}]


@pytest.fixture(scope="module")
def environments(tiny, tmp_path_factory):
    """Train on an environment whose rows have no prompt, with a template that drops the start of earlier answers."""

    @cache
    def train(**layout):
        root = tmp_path_factory.mktemp("environments")
        (root / "chat.jinja").write_text(STRIPPING)
        keys = [f"rollout.environment={CODE}:Counting", f"data.chat_template={root / 'chat.jinja'}"]
        keys += ["rollout.max_turns=4"]
        skip = "rollout.on_error=skip"
        reinforce = [skip, "reinforce.baseline=batch_mean", f"rewards={REWARDS}:ascii_share"]
        own = {
            "reinforce": [*reinforce, f"data.eval={write_rows(root / 'eval.jsonl', ROWS)}"],
            "ppo": [skip, "ppo={gamma: 0.9, whiten: false}"],
            "grpo": [],
        }
        runs = [episode_run(method, tiny(), root / method, ROWS, *keys, *own[method], **layout) for method in own]
        results = on_ranks(layout, train_and_keep_gradients, runs)[0]
        return {method: (root / method / "run", *result) for method, result in zip(own, results, strict=True)}

    return train


@pytest.mark.parametrize("layout", [{}, full({"dp": 2})], ids=str)
def test_reinforce_adds_the_rewards_skips_failed_episodes_and_reports_each_ending(layout, environments, tiny):
    folder, printed, (gradients,) = environments(**layout)["reinforce"]
    assert "warning: 3 of 9 episodes are skipped; the first because environment Counting raised KeyError" in printed
    saved = lines_of(folder / "rollouts" / "step_1.jsonl")
    assert {
        (line["prompt"], line["ending"], line["finish"] if line["row"] else "", len(line["turns"])) for line in saved
    } == {
        ("a 0", "done", "", 3),
        ("b 0", "max_turns", "length", 4),
        ("c 0", "error", "length", 1),
    }
    lines = [line for line in saved if not line["error"]]
    for line in lines:
        assert line["rewards"]["environment"] == sum(len(turn["reply"]["content"]) for turn in line["turns"])
        assert line["reward"] == pytest.approx(line["rewards"]["environment"] + line["rewards"]["ascii_share"])
    before, step, _ = metrics_of(folder)
    expected = {"turns": 8 / 3, "ended/done": 1 / 3, "ended/max_turns": 1 / 3, "ended/error": 1 / 3, "ended/context": 0}
    assert {name: step[name] for name in expected} == pytest.approx(expected)
    assert {name: before[f"eval/{name}"] for name in expected} == pytest.approx(expected)

    model, mean = reference.load(tiny()), np.mean([line["reward"] for line in lines])
    loss = -torch.cat([(line["reward"] - mean) * logprobs_of(model, line) for line in lines]).mean()
    assert worst_distance(gradients, model, loss) < 1e-4


def test_ppo_discounts_over_a_whole_episode_and_not_over_each_call(environments, tiny):
    """The critic starts at 0, so a token's advantage is reward * (gamma * lambda) ** (number of later tokens)."""
    folder, _, (gradients, _) = environments()["ppo"]
    model, terms = reference.load(tiny()), []
    for line in lines_of(folder / "rollouts" / "step_1.jsonl"):
        if not line["error"]:
            assert any(turn["new_branch"] for turn in line["turns"])
            logprobs = logprobs_of(model, line)
            terms.append(line["reward"] * (0.9 * 0.95) ** torch.arange(len(logprobs)).flip(0) * logprobs)
    assert worst_distance(gradients, model, -torch.cat(terms).mean()) < 1e-4


@pytest.mark.parametrize("layout", [{}, full({"dp": 2})], ids=str)
def test_by_default_a_failed_episode_stops_the_run_and_names_its_row(layout, environments):
    _, printed, gradients = environments(**layout)["grpo"]
    assert "error: after step 0: environment Counting raised KeyError: 'door'" in printed
    assert "rows.jsonl, line 3" in printed
    assert gradients == []


@pytest.mark.full
def test_500_concurrent_agents_on_two_ranks_each_train_on_their_own_answers_and_reward(tiny, tmp_path):
    """No agent makes its second call until all 500 have made their first."""
    (meet := tmp_path / "meet").mkdir()
    rows = [{"name": f"n{number}", "turns": 2, "meet": str(meet), "count": 500} for number in range(500)]
    keys = [f"rollout.agent={CODE}:counting_agent", "rollout.samples=1", "reinforce.baseline=batch_mean"]
    run = episode_run("reinforce", tiny(), tmp_path, rows, *keys, "rollout.episode_workers=2", dp=2)
    assert "error" not in on_ranks({"dp": 2}, train_all, [run])[0][0]
    lines, tokenizer = lines_of(tmp_path / "run" / "rollouts" / "step_1.jsonl"), AutoTokenizer.from_pretrained(tiny())
    assert sorted(line["row"] for line in lines) == list(range(500))
    for line in lines:
        name, ((first, answer), (second, last)) = rows[line["row"]]["name"], calls_of(line)
        texts = [re.sub("</?s>", "", tokenizer.decode(ids)) for ids in (answer, last)]
        assert tokenizer.decode(first) == f"<s>[user]{name} 0</s>[assistant]"
        assert (
            tokenizer.decode(second) == f"<s>[user]{name} 0</s>[assistant]{texts[0]}</s>[user]{name} 1</s>[assistant]"
        )
        assert (line["ending"], line["reward"]) == ("done", sum(map(len, texts)))
    # The trainer gives each answer the sampler's log-probs only if that answer was sampled after its own prompt.
    assert metrics_of(tmp_path / "run")[0]["logprob_gap"] < 1e-5


@pytest.mark.full
def test_a_policy_worker_and_a_critic_worker_give_the_local_run_on_rewritten_episodes(tiny, tmp_path):
    (tmp_path / "chat.jinja").write_text(STRIPPING)
    model = tiny(num_hidden_layers=2)
    keys = [f"rollout.environment={CODE}:Counting", f"data.chat_template={tmp_path / 'chat.jinja'}"]
    keys += ["train.steps=2", "rollout.max_turns=4", "ppo.critic.optim.lr=3e-3", "ppo.kl=0.1"]
    with Served("policy", model) as policy, Served("critic", model, f"output={tmp_path / 'critic'}") as critic:
        remote = ["rollout.engine=triton", f"rollout.urls={policy.url}", f"ppo.critic.url={critic.url}"]
        own = {"local": [], "remote": remote}
        runs = [episode_run("ppo", model, tmp_path / name, ROWS[:2], *keys, *own[name]) for name in own]
        assert "error" not in "".join(on_ranks({}, train_all, runs)[0])
    folders = [tmp_path / name / "run" for name in own]
    local, served = (list(map(calls_of, lines_of(folder / "rollouts" / "step_2.jsonl"))) for folder in folders)
    assert served == local
    for wanted, found in zip(*map(metrics_of, folders), strict=True):
        for name in ("reward", "grad_norm", "value_loss", "mean_value", "critic_grad_norm"):
            assert found[name] == pytest.approx(wanted[name], rel=1e-4, abs=1e-6), name


@pytest.mark.full
def test_the_layout_does_not_change_what_the_episodes_sample(environments):
    folders = [environments(**layout)["reinforce"][0] for layout in ({}, {"dp": 2})]
    one, two = (list(map(calls_of, lines_of(folder / "rollouts" / "step_1.jsonl"))) for folder in folders)
    assert one == two


def stop_once_started(run, pids):
    """Send a signal once an environment has started a process, and return what the run prints."""
    check = TrainingContext.check_stop_while_waiting

    def signal_then_check(context, seconds):
        if pids.exists() and pids.read_text():
            os.kill(os.getpid(), signal.SIGTERM)
        check(context, seconds)

    with mock.patch.object(TrainingContext, "check_stop_while_waiting", signal_then_check):
        return said(run)


@pytest.mark.full
def test_a_signal_stops_a_run_whose_environment_hangs_and_no_process_is_left(tiny, tmp_path):
    rows = [{"name": "a", "fault": "hang", "pids": str(tmp_path / "pids")}]
    run = episode_run("grpo", tiny(), tmp_path, rows, f"rollout.environment={CODE}:Counting")
    assert "stopped by SIGTERM at step 0" in on_ranks({}, stop_once_started, run, tmp_path / "pids")[0]
    assert_ended(tmp_path / "pids")
