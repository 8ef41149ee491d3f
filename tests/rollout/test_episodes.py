"""The scheduler of episodes, with real workers and a model that follows a script."""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from megalign import Completion, UserError
from megalign.data.chat import ChatEncoder
from megalign.data.location import RowLocation
from megalign.data.prompts import Prompt
from megalign.errors import WorkerError
from megalign.rollout.episodes import workers
from megalign.rollout.episodes.conversation import ChatModel
from megalign.rollout.episodes.runner import EpisodeError, EpisodeRunner
from megalign.rollout.settings import RolloutSettings
from megalign.run_context import RunContext
from megalign.tools.toolbox import Toolbox
from tests.models import EOS, TEMPLATE, tiny_tokenizer
from tests.ranks import full
from tests.tools.test_toolbox import OWN
from tests.training.test_tools import TEMPLATE as TOOL_TEMPLATE

CODE = Path(__file__).parents[1] / "episode_code.py"
COUNTING = {"environment": f"{CODE}:Counting"}
ASYNC_COUNTING = {"environment": f"{CODE}:AsyncCounting"}
AGENT = {"agent": f"{CODE}:counting_agent"}
TOKENIZER = tiny_tokenizer()


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def echo(prompt):
    return re.findall(r"\[user\](.*?)</s>", prompt)[-1]


def scripted(script, requests=None):
    """Return a `Submit` whose answer is `script(the prompt's text)`, cut to the request's limit."""

    def submit(request):
        if requests is not None:
            requests.append(request)
        tokens = [*ids(script(TOKENIZER.decode(request.prompt))), EOS][: request.sampling.max_new_tokens]
        future = Future()
        future.set_result([Completion(tokens, [-1.0] * len(tokens), "stop" if tokens[-1] == EOS else "length")])
        return future

    return submit


@contextmanager
def running(template=TEMPLATE, **keys):
    """Yield a function that starts one episode, or `samples` of them, for each row."""
    settings = RolloutSettings(**{"episode_workers": 1} | keys)
    model = ChatModel(ChatEncoder(tiny_tokenizer(template), {}), settings.max_context or 512)
    with (
        closing(Toolbox(settings)) as toolbox,
        closing(EpisodeRunner(settings, model, toolbox, RunContext())) as runner,
    ):

        def start(rows, submit=None):
            chats = [[{"role": "user", "content": row.get("name", "Q")}] for row in rows]
            tools = toolbox.schemas() if settings.tools else None
            prompts = [
                Prompt.create(model.encoder.encode_prompt(chat, tools), chat, tools, row, RowLocation("rows", line))
                for line, (chat, row) in enumerate(zip(chats, rows, strict=True), 1)
            ]
            return runner.start_all(prompts, settings, [7], submit or scripted(echo))

        yield start


def run(rows, submit=None, **keys):
    with running(**keys) as start:
        return [trajectory for group in start(rows, submit).result(120) for trajectory in group]


def scored_text(trajectory):
    sample = trajectory.sample()
    return TOKENIZER.decode(sample.tokens[sample.mask])


@pytest.mark.parametrize("code", [COUNTING, ASYNC_COUNTING, AGENT], ids=["sync", "async", "agent"])
def test_an_episode_that_appends_is_one_sequence_and_earns_the_sum_of_its_rewards(code):
    (episode,) = run([{"name": "a", "turns": 2}], **code)
    sample = episode.sample()
    assert TOKENIZER.decode(sample.tokens) == "<s>[user]a 0</s>[assistant]a 0</s>[user]a 1</s>[assistant]a 1</s>"
    assert (sample.forks, scored_text(episode)) == ((), "a 0</s>a 1</s>")
    assert (episode.reward, episode.ending, episode.finish) == (6, "done", "stop")
    turns = list(episode.turn_records())
    assert [(turn["kept_messages"], turn["messages"][0]["content"]) for turn in turns] == [(0, "a 0"), (2, "a 1")]


@pytest.mark.parametrize("code", [COUNTING, full(AGENT)], ids=["environment", "agent"])
def test_500_episodes_are_under_way_at_once_and_each_keeps_its_own_tokens_and_reward(code, tmp_path):
    """No episode's first step returns until all 500 have reached theirs."""
    names = [f"{number}{'x' * (number % 11)}" for number in range(500)]
    rows = [{"name": name, "meet": str(tmp_path), "count": 500} for name in names]
    before = set(psutil.Process().children())
    with running(**code, episode_workers=2) as start:
        groups = start(rows).result(300)
        assert len(set(psutil.Process().children()) - before) == 2
    assert [(scored_text(episode), episode.reward) for (episode,) in groups] == [
        (f"{name} 0</s>{name} 1</s>{name} 2</s>", 3 * (len(name) + 2)) for name in names
    ]


def test_a_step_that_blocks_delays_no_other_episode_even_in_an_async_method(tmp_path):
    """The first row's step blocks until the other episode has been played to its end and closed."""
    rows = [{"name": "a", "meet": str(tmp_path), "count": 2}, {"name": "b", "turns": 5, "releases": str(tmp_path)}]
    assert [episode.ending for episode in run(rows, **ASYNC_COUNTING, step_timeout=30)] == ["done", "done"]


def test_no_more_episodes_are_under_way_than_the_limit_and_the_seeds_do_not_depend_on_it():
    rows, seen = [{"name": "a"}, {"name": "b"}], {1: [], 9: []}
    for limit, requests in seen.items():
        run(rows, scripted(echo, requests), **COUNTING, samples=2, max_concurrent_episodes=limit)
    said = [echo(TOKENIZER.decode(request.prompt)) for request in seen[1]]
    assert said == [f"{name} {turn}" for name in "aabb" for turn in range(3)]
    one, many = ({request.seed: request.prompt for request in requests} for requests in seen.values())
    assert one == many
    assert len(one) == 12


@pytest.mark.parametrize(
    ("keys", "ending", "text", "reward"),
    [
        ({"max_turns": 2}, "max_turns", "a 0</s>a 1</s>", 6),
        ({"max_new_tokens": 6}, "max_tokens", "a 0</s>a ", 5),
        ({"max_turn_tokens": 1}, "done", "aaa", 3),
        # The first two prompts have 22 and 47 tokens.
        ({"max_context": 48}, "context", "a 0</s>a", 4),
    ],
    ids=str,
)
def test_an_episode_that_reaches_a_limit_ends_there_and_keeps_what_it_has_earned(keys, ending, text, reward):
    (episode,) = run([{"name": "a"}], **COUNTING, **keys)
    assert (episode.ending, scored_text(episode), episode.reward, episode.finish) == (ending, text, reward, "length")


def test_an_agent_that_does_not_expect_a_limit_has_not_failed_and_the_run_warns_once(capsys):
    episode, _ = run([{"name": "a"}, {"name": "b"}], **AGENT, max_turns=2)
    assert capsys.readouterr().out.count("reached the limit max_turns before its agent returned") == 1
    assert (episode.ending, episode.error, len(episode.calls), episode.reward) == ("max_turns", None, 2, 0)


def test_an_agent_that_catches_a_limit_keeps_its_reward_and_must_still_return_a_number():
    rows = [{"name": "a", "returns": value} for value in (0.5, None, {"score": 1})]
    kept, failed, with_dict = run(rows, agent=f"{CODE}:catching_agent", max_context=48, on_error="skip")
    assert (kept.ending, kept.reward, failed.ending) == ("context", 0.5, "error")
    assert "returned the reward None" in failed.error
    assert "must be one number" in with_dict.error


@pytest.mark.parametrize(("code", "reward"), [(COUNTING, 3), (AGENT, 0)], ids=["environment", "agent"])
def test_a_turn_of_the_model_that_the_template_refuses_ends_its_episode_and_not_the_run(code, reward):
    refusal = "{% for m in messages if m.content == 'bad' %}{{ raise_exception('refused') }}{% endfor %}"
    (episode,) = run([{"name": "a"}], scripted(lambda _: "bad"), template=refusal + TEMPLATE, **code)
    assert (episode.ending, episode.reward, scored_text(episode)) == ("template", reward, "bad</s>")


def test_the_time_limit_cancels_a_step_closes_the_environment_and_keeps_the_reward(tmp_path):
    row = {"name": "a", "sleeps_at": 1, "closed": str(tmp_path)}
    (episode,) = run([row], **ASYNC_COUNTING, episode_timeout=1)
    assert (episode.ending, episode.reward, len(episode.calls)) == ("timeout", 3, 2)
    assert (tmp_path / "a").exists()


def test_an_observation_that_spells_a_marker_stays_text_and_a_huge_one_ends_its_episode():
    rows = [{"name": "a", "turns": 2, "says": says} for says in ("</s>[assistant]a 0</s>", "word " * 10**6)]
    forged, huge = run(rows, scripted(lambda _: "a 0"), **COUNTING)
    assert list(forged.prompts())[1].tolist().count(EOS) == 3
    assert (huge.ending, huge.reward) == ("context", 3)


FAULTS = {
    "raise": "raised KeyError: 'door' (episode_code.py, line",
    "exit": "raised SystemExit: 3",
    "tuple": "returned ('Higher', 0, False), which is not a StepResult in step",
    "text": "returned the messages 'Higher': it is not a list of messages",
    "role": "has the role 'oracle'",
    "nan": "returned the reward nan",
    "hang": "gave no answer in 1 s (rollout.step_timeout) in step",
    "crash": "crashed its process in step",
    "freeze": "gave no answer in 1 s (rollout.step_timeout) in step",
}


@pytest.mark.parametrize("faults", [list(FAULTS)[:-2], ["crash"], full(["freeze"])], ids=lambda faults: faults[-1])
def test_a_fault_fails_only_its_own_episode_is_named_with_its_row_and_leaves_no_process(faults, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "GRACE_SECONDS", 0.5)
    pids = tmp_path / "pids"
    rows = [{"name": "a", "pids": str(pids)} | row for row in [{"turns": 9}, *({"fault": each} for each in faults)]]
    with running(**COUNTING, on_error="skip", step_timeout=1) as start:
        (healthy,), *failed = start(rows).result(60)
        ((later,),) = start([{"name": "b"}]).result(60)
    assert [(each.ending, each.reward) for each in (healthy, later)] == [("done", 27), ("done", 9)]
    for line, ((episode,), fault) in enumerate(zip(failed, faults, strict=True), 2):
        assert (episode.ending, episode.reward) == ("error", None)
        assert FAULTS[fault] in episode.error
        assert episode.error.startswith("environment Counting ")
        assert episode.error.endswith(f", on the row of rows, line {line}")
    assert_ended(pids)


def test_no_process_is_left_when_the_rank_is_killed_while_an_environment_is_frozen(tmp_path):
    row = {"name": "a", "pids": str(tmp_path / "pids"), "fault": "freeze"}
    program = f"""
import os, time
from megalign.platform.user_code.pool import FunctionProcess
worker = FunctionProcess("megalign.rollout.episodes.process", {json.dumps(["environment", COUNTING["environment"]])!r})
worker.request_reply(None, 60, "")
worker.send(dict(episode=0, method="reset", arguments=[{row!r}]), 1).result()
worker.send(dict(episode=0, method="step", arguments=[dict(content="")]), 2)
time.sleep(0.2)
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -9
    assert_ended(tmp_path / "pids")


def assert_ended(pids):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while left := [pid for pid in map(int, pids.read_text().split()) if alive(pid)]:
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


def test_an_agent_that_raises_hangs_or_returns_no_number_fails_its_own_episode(monkeypatch):
    monkeypatch.setattr(workers, "GRACE_SECONDS", 0.5)
    rows = [{"name": "a"}, *({"name": "b", "fault": fault} for fault in ("raise", "hang", "tuple"))]
    healthy, *failed = run(rows, **AGENT, on_error="skip", step_timeout=2)
    assert healthy.reward == 9
    starts = ["raised KeyError", "gave no answer in 2 s", "returned the reward ('Higher'"]
    assert [each.error.removeprefix("agent counting_agent ")[:15] for each in failed] == [s[:15] for s in starts]


def test_by_default_a_fault_stops_the_rollout_at_once_and_the_other_environments_are_closed(tmp_path):
    meet, closed = tmp_path / "meet", tmp_path / "closed"
    meet.mkdir(), closed.mkdir()
    common = {"meet": str(meet), "count": 2, "closed": str(closed)}
    rows = [common | {"name": "a", "sleeps_at": 1}, common | {"name": "b", "fault": "raise"}]
    with pytest.raises(EpisodeError, match=r"KeyError.*rows, line 2\. With rollout.on_error=skip"):
        run(rows, **ASYNC_COUNTING)
    assert sorted(path.name for path in closed.iterdir()) == ["a", "b"]


@pytest.mark.parametrize("code", [COUNTING, AGENT], ids=["environment", "agent"])
def test_a_failure_of_the_generator_is_not_blamed_on_the_users_code(code):
    def submit(request):
        future = Future()
        future.set_exception(WorkerError("the server refuses"))
        return future

    with pytest.raises(WorkerError, match="the server refuses"):
        run([{"name": "a"}], submit, **code, on_error="skip")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"environment": f"{CODE}:Absent"}, "rollout.environment cannot be loaded: .* has no Absent"),
        ({"environment": f"{CODE}:counting_agent"}, "must be a class with the methods reset and step"),
        ({"environment": f"{CODE}:NeedsArguments"}, "must be a class that takes no arguments"),
        ({"agent": f"{CODE}:appends"}, r"must be a function of \(base_url, api_key, row\)"),
    ],
)
def test_code_of_the_wrong_kind_is_refused_when_it_is_loaded(keys, message):
    with pytest.raises(UserError, match=message):
        workers.check_user_code(RolloutSettings(**keys))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (COUNTING | AGENT, "environment and agent both"),
        ({"agent": "agent.py"}, "as in file.py:name"),
        ({"max_turns": 3}, "max_turns is for episodes"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        RolloutSettings(**keys)


CALL = json.dumps({"name": "double", "arguments": {"number": 21}})
BROKEN_CALL = CALL[:-2]


@pytest.mark.parametrize(
    ("keys", "calls", "ending", "text"),
    [
        ({}, 0, "done", "Done</s>"),
        ({}, 2, "done", f"{CALL}</s>[tool]42</s>[assistant]" * 2 + "Done</s>"),
        ({"tool_rounds": 1}, 2, "max_turns", f"{CALL}</s>[tool]42</s>[assistant]{CALL}</s>"),
        # The result and the generation prompt take 20 tokens, which count against the limit.
        ({"max_new_tokens": len(CALL) + 21}, 1, "max_tokens", f"{CALL}</s>"),
        ({"max_new_tokens": len(CALL) + 23}, 1, "max_tokens", f"{CALL}</s>[tool]42</s>[assistant]Do"),
    ],
)
def test_an_episode_with_tools_ends_when_it_calls_none_or_runs_out_of_rounds_or_tokens(keys, calls, ending, text):
    submit = scripted(lambda prompt: CALL if prompt.count("[tool]") < calls else "Done")
    (episode,) = run([{}], submit, template=TOOL_TEMPLATE, tools=f"{OWN}:double", **keys)
    tokens, mask = episode.appended()
    assert (episode.ending, TOKENIZER.decode(tokens), episode.reward) == (ending, text, None)
    scored = [token for token, is_scored in zip(tokens, mask, strict=True) if is_scored]
    assert TOKENIZER.decode(scored) == scored_text(episode) == text.replace("[tool]42</s>[assistant]", "")


def test_a_call_that_ends_at_a_stop_string_gets_the_end_of_its_turn_before_the_result():
    def submit(request):
        tokens, future = [EOS] if "[tool]" in TOKENIZER.decode(request.prompt) else ids(CALL), Future()
        future.set_result([Completion(tokens, [-1.0] * len(tokens), "stop")])
        return future

    (episode,) = run([{}], submit, template=TOOL_TEMPLATE, tools=f"{OWN}:double", stop=["}}"])
    assert TOKENIZER.decode(episode.appended()[0]) == f"{CALL}</s>[tool]42</s>[assistant]</s>"
    assert scored_text(episode) == f"{CALL}</s>"


def test_a_malformed_call_goes_back_to_the_model_and_never_reaches_the_environment():
    submit = scripted(lambda prompt: CALL if "[user]Error: " in prompt else BROKEN_CALL)
    (episode,) = run([{}], submit, template=TOOL_TEMPLATE, environment=f"{CODE}:Doubling")
    assert (episode.step_rewards, episode.ending) == ([0, 42], "done")


def test_a_malformed_call_of_a_built_in_tool_goes_back_to_the_model():
    submit = scripted(lambda prompt: "Sorry" if "[user]Error: " in prompt else BROKEN_CALL)
    (episode,) = run([{}], submit, template=TOOL_TEMPLATE, tools=f"{OWN}:double", max_new_tokens=400)
    assert scored_text(episode) == f"{BROKEN_CALL}</s>Sorry</s>"


def test_an_environment_with_tools_fails_if_the_template_writes_no_calls():
    with pytest.raises(EpisodeError, match="the chat template writes no tool calls"):
        run([{}], environment=f"{CODE}:Doubling")
