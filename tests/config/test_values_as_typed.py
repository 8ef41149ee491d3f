"""A setting gets the value that was typed, and a count past its limit is refused."""

import re

import pytest
import yaml

from megalign import UserError
from megalign.config.loading import dump_run, load_run, load_stored, read_user_settings

REQUIRED = ["model=m", "data.train=rows.jsonl"]


@pytest.fixture
def load(tmp_path):
    def from_file(text, *arguments, method="sft"):
        (tmp_path / "run.yaml").write_text(f"method: {method}\nmodel: m\ndata.train: rows.jsonl\n{text}")
        return load_run(str(tmp_path / "run.yaml"), arguments)

    return from_file


@pytest.mark.parametrize("text", ["0071", "2.50", "2025-02-30", "no", "On", "0x1F", "1_000", "1.0e+3", "12:30", "+7"])
def test_a_setting_whose_type_is_text_keeps_its_source_text(text, load, tmp_path):
    settings = f"""
output: {text}
slurm:
  account: {text}
  setup: {text}
  mounts: ['/a', {text}]
data.train: [{text}, {{path: {text}}}]
data.eval: {{{text}: {text}}}
rewards: [{{source: m, label: {text}, weight: 2.50}}, {text}]
rollout.eval.sets: {{{text}: {{samples: 2}}}}
"""
    (tmp_path / "run.yaml").write_text(f"method: grpo\nmodel: m{settings}")
    run = load_run(str(tmp_path / "run.yaml"), [f"log={{wandb: {{project: p, name: {text}}}}}"])
    values = [run.output, run.slurm.account, *run.slurm.setup, run.slurm.mounts[1], run.log.wandb.name]
    values += [part.path for part in run.data.train] + [run.rewards[0].label, run.rewards[1].source]
    values += [*run.data.eval, *run.data.eval.values(), *run.rollout.eval.sets]
    assert (values, run.rewards[0].weight) == ([text] * 12, 2.5)
    # A run folder stores the checked settings, and a batch script holds the given ones.
    given = read_user_settings(str(tmp_path / "run.yaml"), [f"log={{wandb: {{project: p, name: {text}}}}}"])
    for document in (dump_run(run), given):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(document))
        assert load_stored(tmp_path / "config.yaml") == run


def test_no_number_is_read_in_base_8_or_base_60(load):
    text = "seed: 0100\nslurm.time: 0120\ntrain: {steps: 010, time_limit: 070}\nwatch: {profile: [011], stall: 10:00}"
    run = load(text, "train.batch_size=016", "parallel={tp: 012}", "data.template_kwargs.code=010")
    assert (run.seed, run.slurm.minutes, run.train.steps, run.train.time_limit) == (100, 120, 10, 70)
    assert (run.watch.profile, run.watch.stall, run.train.batch_size, run.parallel.tp) == ((11,), 600, 16, 12)
    assert run.data.template_kwargs == {"code": "010"}


def test_numbers_and_booleans_are_still_read_where_they_are_allowed(load):
    text = (
        "data: {eval: 0.10, template_kwargs: {a: 1.5, b: off, c: [2], day: 2025-03-01}}\nkernels.apex: no\n"
        "train: {steps: 1.0e+3, microbatch_tokens: 512, recompute: yes}\nwatch.profile: 3\noptim.betas: [0, 0.5]"
    )
    run = load(text, "data.template_kwargs.n=-2", "data.template_kwargs.note=Rule: be #1")
    expected = {"a": 1.5, "b": False, "c": [2], "day": "2025-03-01", "n": -2, "note": "Rule: be #1"}
    assert (run.data.eval, run.data.template_kwargs, run.kernels.apex) == (0.1, expected, False)
    assert (run.train.steps, run.train.microbatch_tokens, run.train.recompute) == (1000, 512, True)
    assert (run.watch.profile, run.optim.betas) == ((3,), (0, 0.5))


def test_prompts_in_the_settings_are_text_and_a_name_may_begin_with_a_bracket():
    arguments = ["model=m", "rewards=math", "data.prompts=[3.10, yes, {question: Why, answer: 4}]", "output=[v2]"]
    run = load_run("grpo", arguments)
    assert (run.data.prompts, run.output) == (["3.10", "yes", {"question": "Why", "answer": 4}], "[v2]")
    assert load_run("sft", ["model=m", "data.train=[old] data/*.csv"]).data.train == "[old] data/*.csv"


def test_dotted_and_nested_keys_mix_at_any_depth_and_an_empty_section_changes_nothing(load):
    text = """
optim.clip: 3
optim:
log: {wandb.name: mine, wandb: {project: p}}
ppo.critic.optim.eps: 0.5
ppo: {critic.optim.lr: 0.25, critic: }
workers: {reward: }
data.columns.prompt: q
data: {columns: {answer: a}, eval: {v1.5: held.jsonl}, template_kwargs.x: 1}
rewards.weight: 2
rewards: [{source: math}]
"""
    run = load(text, "log={wandb.project: other}", method="ppo")
    assert (run.optim.clip, run.log.wandb.name, run.log.wandb.project) == (3, "mine", "other")
    assert (run.recipe.critic.optim.eps, run.recipe.critic.optim.lr, run.rewards[0].weight) == (0.5, 0.25, 2)
    assert (run.data.columns, run.data.eval) == ({"prompt": "q", "answer": "a"}, {"v1.5": "held.jsonl"})
    assert load(text, "optim=null", method="ppo").optim.clip == 1
    with pytest.raises(UserError, match=r"rewards\.weight: give it after the rewards"):
        load("rewards.weight: 2\nrewards: [math, m]", method="grpo")


@pytest.mark.parametrize(
    ("key", "limit"),
    [
        ("train.epochs", 1_000_000),
        ("grpo.epochs", 10_000),
        ("rollout.samples", 4096),
        ("rollout.eval.sets.hard.samples", 4096),
        ("parallel.dp", 65_536),
        ("data.max_image_tokens", 2**24),
        ("train.steps", 2**63 - 1),
    ],
)
def test_a_count_past_its_limit_is_refused_but_a_stored_run_still_opens(key, limit, tmp_path):
    arguments = [*REQUIRED, "rewards=math", "data.eval.hard=hard.jsonl"]
    stored = dump_run(load_run("grpo", [*arguments, f"{key}={limit}"]))
    with pytest.raises(UserError, match=rf"{re.escape(key)}=.*at most {limit:,}"):
        load_run("grpo", [*arguments, f"{key}={limit + 1}"])
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored) + f"{key}: {limit + 1}")
    assert str(limit + 1) in str(dump_run(load_stored(tmp_path / "config.yaml")))


def test_exponent_notation_is_a_number_only_where_text_is_not_asked_for(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("method: grpo\nmodel: m\noutput: 1e3\nrewards: {source: 'f.py:f', kwargs: {tolerance: 1e-3}}\n")
    run = load_run(str(path), ["data.prompts=[a]"])
    assert (str(run.output), run.rewards[0].kwargs) == ("1e3", {"tolerance": 0.001})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed:\xa01\noutput: run", "line 4: a no-break space follows the colon"),
        ("data.template_date: 04/03/2025", "data.template_date=04/03/2025: write a date as YYYY-MM-DD"),
    ],
)
def test_a_pasted_space_or_a_date_in_another_form_is_named_as_the_cause(text, message, load):
    with pytest.raises(UserError, match=message):
        load(text)
