"""Whole runs whose critic, reward and policy are workers."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial, wraps
from types import SimpleNamespace
from unittest import mock

import pytest
from transformers import AutoModelForSequenceClassification

from megalign.run_context import RunContext
from tests.models import tiny_config, tiny_tokenizer
from tests.online import online_run
from tests.ranks import on_ranks
from tests.runs import metrics_of, results_of, said, steps_saved, train_all
from tests.workers import Served

LEARNING = ["train.steps=12", "train.batch_size=6", "rollout.samples=16", "rollout.max_new_tokens=3", "optim.lr=2e-2"]
CRITIC = "ppo.critic.optim={lr: 3e-3, schedule: linear, weight_decay: 0.1}"


def save_ascii_judge(folder):
    """A reward model set by hand, with a template of its own: its score is the share of ASCII bytes in an answer."""
    tokenizer = tiny_tokenizer("{{ messages[-1].content }}")
    config = tiny_config("llama", num_hidden_layers=1, num_labels=1, megalign_scoring={"pooling": "mean"})
    model = AutoModelForSequenceClassification.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)
    for token in range(len(tokenizer)):
        model.model.embed_tokens.weight[token, int(token > 1 and tokenizer.decode([token]).isascii())] = 1
    model.score.weight[0, 1] = config.hidden_size**-0.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def small(tiny):
    return tiny(num_hidden_layers=2)


@pytest.fixture(scope="module")
def workers(small, tmp_path_factory):
    judge, output = save_ascii_judge(tmp_path_factory.mktemp("judge")), tmp_path_factory.mktemp("critic")
    with ExitStack() as stack:
        policies = [stack.enter_context(Served("policy", small, dp=count)) for count in (1, 2)]
        reward = stack.enter_context(Served("reward", judge))
        critic = stack.enter_context(Served("critic", small, f"output={output}", tp=2))
        yield SimpleNamespace(policies=policies, reward=reward, critic=critic, judge=judge, saves=output / "saves")


def on_policies(*policies):
    return ["rollout.engine=triton", f"rollout.urls={','.join(each.url for each in policies)}"]


def on_all(workers):
    return [*on_policies(*workers.policies), f"rewards={workers.reward.url}", f"ppo.critic.url={workers.critic.url}"]


def answers_of(folder):
    paths = sorted((folder / "rollouts").iterdir())
    return [json.loads(line)["completion"] for path in paths for line in path.read_bytes().splitlines()]


def assert_same_run(folder, other, *names):
    assert answers_of(folder) == answers_of(other)
    for found, wanted in zip(metrics_of(folder), metrics_of(other), strict=True):
        for name in ("reward", "loss", "grad_norm", *names):
            assert found[name] == pytest.approx(wanted[name], rel=1e-4, abs=1e-6), name


def test_ppo_learns_on_three_workers_and_a_step_behind_too(small, workers, tmp_path, record_property):
    common = [*LEARNING, CRITIC, "ppo.critic_warmup=1", "checkpoint.keep=0", *on_all(workers)]
    runs = [online_run("ppo", small, tmp_path / str(n), *common, f"rollout.max_staleness={n}") for n in (0, 1)]
    texts = on_ranks({}, train_all, runs)[0]
    assert all("saved" in text and "warning" not in text for text in texts), texts
    in_lockstep, behind = (metrics_of(tmp_path / name) for name in "01")
    for lines in (in_lockstep, behind):
        record_property("learned", [lines[0]["reward"], lines[-1]["reward"]])
        assert lines[0]["reward"] < 0.6
        assert lines[-1]["reward"] > 0.85
    record_property("gap", max(line["logprob_gap"] for line in in_lockstep))
    assert max(line["logprob_gap"] for line in in_lockstep) < 1e-3
    assert {line["staleness"] for line in behind} == {0, 1}
    assert (
        max(line.get("logprob_gap", 0) for line in behind)
        < 1e-3
        < max(line.get("stale_logprob_gap", 0) for line in behind)
    )


def test_workers_give_the_local_run_and_a_resume_rolls_the_critic_back(small, workers, tmp_path):
    layout, common = {"dp": 2}, [CRITIC, "train.steps=4", "checkpoint.every=1", "ppo.minibatches=2", "ppo.kl=0.1"]
    local = online_run("ppo", small, tmp_path / "local", *common, f"rewards={workers.judge}", **layout)
    whole, broken = (online_run("ppo", small, tmp_path / name, *common, *on_all(workers), **layout) for name in "ab")
    before = set(workers.saves.glob("*"))
    # Between the stop and the resume, another run takes the critic four steps elsewhere.
    texts = on_ranks(layout, train_all, [local, broken, whole, broken], [None, 2, None, None])[0]
    assert "stopped by SIGUSR1 at step 2" in texts[1]
    assert_same_run(tmp_path / "a", tmp_path / "local", "value_loss", "mean_value", "critic_grad_norm")
    assert_same_run(tmp_path / "b", tmp_path / "a", "value_loss", "mean_value", "critic_grad_norm")
    kept = sorted(path.name.partition(".")[0] for path in set(workers.saves.glob("*")) - before)
    assert kept == sorted(["step_2", "step_3", "step_4"] * 2)
    assert not (tmp_path / "a" / "checkpoints" / "step_4" / "critic").exists()


def lose_the_critic(run, url):
    """Another client takes it after step 3, when the last checkpoint is of step 2."""
    from megalign.engine.settings import Optim
    from megalign.rpc.endpoint import Endpoint
    from megalign.rpc.protocol import BeginCall
    from megalign.rpc.triton_client import call

    def take(context):
        if context.progress.step == 3:
            call(Endpoint(url, "", 60, 0, RunContext()), BeginCall(session="other", save=None, optim=Optim(), clip=1))

    return said(run, take), said(run)


def lose_replies(run):
    """Every call to the critic is carried out, and the first reply to it is lost."""
    from megalign.recipes.ppo import remote_critic
    from megalign.rpc.endpoint import ServerUnavailableError

    real, seen = remote_critic.call, []

    def call(*arguments, **arrays):
        seen.append(reply := real(*arguments, **arrays))
        if len(seen) % 2:
            raise ServerUnavailableError("the reply is lost")
        return reply

    with mock.patch.object(remote_critic, "call", call), mock.patch("megalign.rpc.endpoint.FIRST_BACKOFF_SECONDS", 0):
        return said(run)


def troubled(runs, url):
    return said(runs[0]), lose_replies(runs[1]), *lose_the_critic(runs[2], url)


@pytest.mark.full
def test_an_update_is_never_applied_twice_and_never_lost_unnoticed(small, workers, tmp_path):
    common = [CRITIC, "train.steps=4", "checkpoint.every=2", f"ppo.critic.url={workers.critic.url}"]
    runs = [online_run("ppo", small, tmp_path / name, *common) for name in "abc"]
    _, repeated, stopped, resumed = on_ranks({}, troubled, runs, workers.critic.url)[0]
    assert "the reply is lost" in repeated
    assert "error: after step 3: the critic: " in stopped
    assert "lost this run's updates. Run the same command to resume from the checkpoint of step 2" in stopped
    assert "resuming from" in resumed
    assert results_of(tmp_path / "a") == results_of(tmp_path / "b") == results_of(tmp_path / "c")


def die_in(method, number):
    """As the worker is about to carry out that call for the so-manyth time."""
    from megalign.serving.policy import PolicyWorker

    real, calls = getattr(PolicyWorker, method), []

    @wraps(real)
    def call(*arguments):
        calls.append(None)
        if len(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    setattr(PolicyWorker, method, call)


def in_small_buckets(runs):
    """Three of them, for the tests' model."""
    with mock.patch("megalign.bridge.buckets.BUCKET_BYTES", 2**15 + 2**12):
        return train_all(runs)


@pytest.mark.full
def test_a_run_survives_the_death_of_a_policy_worker_or_saves_and_says_why(small, workers, tmp_path):
    def run(name, *arguments):
        return online_run("grpo", small, tmp_path / name, *arguments)

    def restart():
        second.thread.join()
        return stack.enter_context(Served("policy", small, second.port))

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        deaths = [("_receive_bucket", 2), ("_receive_bucket", 5), ("_begin_refit", 3)]
        first, second, third = (
            stack.enter_context(Served("policy", small, prepare=partial(die_in, *each))) for each in deaths
        )
        runs = [
            run("local"),
            run("others", *on_policies(first, workers.policies[0])),
            run("restart", *on_policies(second)),
            run("stop", *on_policies(third), "rollout.retries=1"),
        ]
        pool.submit(restart)
        try:
            texts = on_ranks({}, in_small_buckets, runs)[0]
            assert [each.thread.is_alive() for each in (first, second, third)] == [False] * 3
        finally:
            second.stop(signal.SIGKILL)
    assert f"warning: {second.url}" in texts[2]
    assert f"error: after step 2: no server could finish the rollout: {third.url} cannot be reached" in texts[3]
    assert steps_saved(tmp_path / "stop") == [2]
    on_ranks({}, train_all, [run("stop", *on_policies(*workers.policies))])
    for name in ("others", "restart", "stop"):
        assert_same_run(tmp_path / name, tmp_path / "local")


def test_a_worker_that_cannot_stand_in_is_refused(small, tiny, workers, tmp_path):
    other = tiny(num_hidden_layers=2, seed=5)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<more>"])
    tokenizer.save_pretrained(other)
    policy, critic = on_policies(workers.policies[0]), f"ppo.critic.url={workers.critic.url}"
    cases = {
        f"the policy at {workers.policies[0].url}, {small}, must have the tokenizer": (other, *policy),
        f"the critic at {workers.critic.url}, {small}, must have the tokenizer": (other, critic),
        "must have the tensors": (tiny(), *policy),
        "is a reward worker, not a critic worker": (small, f"ppo.critic.url={workers.reward.url}"),
        "is a critic worker, which gives no rewards": (small, f"rewards={workers.critic.url}"),
    }
    runs = [online_run("ppo", model, tmp_path / str(n), *more) for n, (model, *more) in enumerate(cases.values())]
    for reason, text in zip(cases, on_ranks({}, train_all, runs)[0], strict=True):
        assert reason in text
