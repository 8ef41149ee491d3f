"""Agents and environments on the real servers."""

import pytest

from tests import reference
from tests.ranks import on_ranks
from tests.rollout.test_episode_runs import (
    CODE,
    STRIPPING,
    episode_run,
    grpo_loss,
    train_and_keep_gradients,
    worst_distance,
)
from tests.servers.real import assert_trained_on_policy
from tests.training.test_offline import lines_of


@pytest.mark.parametrize("kind", ["agent", "environment"])
def test_episodes_with_a_rewritten_history_give_the_gradients_of_transformers(kind, server, tmp_path):
    keys = [*server.keys, "grpo.denominator=grpo", "rollout.max_context=1024", "train.steps=2", "optim.lr=1e-2"]
    if kind == "agent":
        rows = [{"task": task, "history": "forks", "log": str(tmp_path / "log")} for task in ("Add", "Count up")]
        keys += [f"rollout.agent={CODE}:rewriting_agent"]
    else:
        rows = [{"name": "a"}, {"name": "b"}]
        (tmp_path / "chat.jinja").write_text(STRIPPING)
        keys += [f"rollout.environment={CODE}:Counting", f"data.chat_template={tmp_path / 'chat.jinja'}"]
    run = episode_run("grpo", server.model, tmp_path, rows, *keys)
    ((printed, (gradients, _)),) = on_ranks({}, train_and_keep_gradients, [run])[0]
    assert "error" not in printed
    assert_trained_on_policy(tmp_path / "run", 2)

    lines = lines_of(tmp_path / "run" / "rollouts" / "step_1.jsonl")
    assert all(any(turn["new_branch"] for turn in line["turns"]) for line in lines)
    model = reference.load(server.model)
    assert worst_distance(gradients, model, grpo_loss(model, lines)) < 1e-4
