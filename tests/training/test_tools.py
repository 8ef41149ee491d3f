"""Tiny models learn one tool call by heart, and then make it with the real tool."""

import json
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from megalign.config.loading import load_run
from megalign.data.prompts import group_prompts
from megalign.data.template import call_turn
from megalign.rewards.scoring import Rewards
from megalign.rewards.settings import RewardSource
from megalign.run_context import RunContext
from megalign.training.score import score
from tests.datasets import load
from tests.models import write_rows
from tests.online import online_run
from tests.ranks import on_ranks
from tests.runs import metrics_of, train_all
from tests.tools.test_toolbox import OWN
from tests.training.test_offline import lines_of, scoring

BY_HEART = ["train.steps=60", "optim.lr=2e-2", "optim.schedule=linear", "precision=fp32", "checkpoint.keep=0"]
TEMPLATE = (
    "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}{% for m in messages %}[{{ m.role }}]"
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOOL = f"{OWN}:double"


def trace_row(observation):
    actions = {"Thought": "t", "Action": "double", "Action Input": "21", "Observation": observation}
    answers = {"pos_answer": ("42", "Yes"), "neg_answer": ("17", "No")}
    return {"question": "Q"} | {
        key: {"answer": answer, "actions": actions, "score_agent": {"explanation": verdict}}
        for key, (answer, verdict) in answers.items()
    }


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """In the data the tool says 40, and the real one says 42."""
    folder, model = tmp_path_factory.mktemp("tools"), f"model={tiny(num_hidden_layers=2)}"
    chat = [{"role": "user", "content": "Q"}, call_turn([("double", {"number": 21})])]
    chat += [{"role": "tool", "content": "40"}, {"role": "assistant", "content": "Done"}]
    write_rows(folder / "chat.jsonl", [{"messages": chat, "tools": [{"function": {"name": "double"}}]}])
    (folder / "chat.jinja").write_text(TEMPLATE)
    traces = [f"data.train={write_rows(folder / 'train.jsonl', [trace_row('40')])}", "tool_reward.trace_tokens=80"]
    traces += [f"data.eval={write_rows(folder / 'test.jsonl', [trace_row('secret')])}", f"tool_reward.tools={TOOL}"]
    chats = [f"data.train={folder / 'chat.jsonl'}", f"data.chat_template={folder / 'chat.jinja'}"]
    runs = [
        load_run(method, [model, f"output={folder / method}", *BY_HEART, *own])
        for method, own in [("tool_reward", traces), ("sft", chats)]
    ]
    assert "error" not in "".join(on_ranks({}, train_all, runs)[0])
    return folder


def score_both_ways(run, reward, prompts):
    score(run)
    with closing(Rewards([reward], "fp32", RunContext())) as rewards:
        rewards.start()
        return [each.total for each in rewards.score(prompts, [["42", "17"]])[0]]


@pytest.mark.full
def test_evaluation_score_and_an_online_reward_all_read_a_generated_trace_with_the_real_result(folder):
    path = folder / "tool_reward" / "model"
    run = scoring(
        path,
        folder / "test.jsonl",
        folder / "scores",
        f"tool_reward.tools={TOOL}",
        "tool_reward.trace_tokens=80",
        "parallel.tp=2",
    )
    reward, prompts = (
        RewardSource(source=str(path), tools=TOOL, trace_tokens=80),
        group_prompts(load(need="prompt", prompts=["Q"])),
    )
    online = on_ranks({"tp": 2}, score_both_ways, run, reward, prompts)[0]

    model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    head, traces, scores = load_file(path / "model.safetensors")["score.weight"][0], [], []
    for answer in ("42", "17"):
        opening = f"### USER:\nQuestion: Q\nAnswer: {answer}\n### ASSISTANT:\n"
        call = "<start_tool> Thought: t\nAction: double\nAction Input: 21\n<start_observation> Observation: 42\n"
        ids = model.generate(**tokenizer(opening + call, return_tensors="pt"), max_new_tokens=20)
        traces.append(tokenizer.decode(ids[0]).removeprefix(f"<s>{opening}"))
        with torch.no_grad():
            scores.append(float(model.model(ids).last_hidden_state[0, -2] @ head))
    (line,) = lines_of(folder / "scores")
    assert line["traces"] == traces
    assert line["scores"] == pytest.approx(scores, abs=1e-4)
    assert online == pytest.approx(scores, abs=1e-4)
    assert metrics_of(folder / "tool_reward")[-1]["eval/margin"] == pytest.approx(scores[0] - scores[1], abs=1e-4)


def test_a_rollout_calls_the_tool_and_trains_on_all_but_its_result(folder):
    settings = ["data.prompts=Q", f"rollout.tools={TOOL}", "rollout.max_new_tokens=90", "rollout.temperature=0.3"]
    run = online_run(
        "reinforce",
        folder / "sft" / "model",
        folder / "rl",
        *settings,
        "train.steps=1",
        "rollout.samples=3",
        "reinforce.baseline=none",
        dp=2,
    )
    assert "error" not in on_ranks({"dp": 2}, train_all, [run])[0][0]
    tokenizer, call = (
        AutoTokenizer.from_pretrained(folder / "sft" / "model"),
        json.dumps({"name": "double", "arguments": {"number": 21}}),
    )
    for line in lines_of(folder / "rl" / "rollouts" / "step_1.jsonl"):
        unscored = [token for token, scored in zip(line["tokens"], line["mask"], strict=True) if not scored]
        assert tokenizer.decode(line["tokens"]) == f"{call}</s>[tool]42</s>[assistant]Done</s>"
        assert (tokenizer.decode(unscored), line["completion"]) == ("[tool]42</s>[assistant]", f"{call}\nDone")
    (metrics,) = metrics_of(folder / "rl")
    assert (metrics["length"], metrics["tool_rounds"]) == (len(call) + 6, 1)
    assert metrics["logprob_gap"] < 1e-4
    assert metrics["grad_norm"] > 0
