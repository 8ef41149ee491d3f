"""The HTML report, checked by parsing the page that it writes."""

import json
import re
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml

from megalign.errors import UserError
from megalign.monitoring.report import write_report

STORED = Path(__file__).parents[1] / "training"


@dataclass
class Element:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def all(self, name=None):
        """Return the descendants that have `name` as their tag or class, or all of them."""
        inside = [each for child in self.children if isinstance(child, Element) for each in [child, *child.all()]]
        return [each for each in inside if name in (None, each.tag, *each.attributes.get("class", "").split())]

    def texts(self, name):
        return [each.text.strip() for each in self.all(name)]

    def table(self, name):
        [table] = self.all(name)
        return [[cell.text.strip() for cell in row.children] for row in table.all("tr")]

    def chart(self, name):
        [figure] = [each for each in self.all("figure") if each.all("svg")[0].attributes["aria-label"] == name]
        return figure

    def drawn(self, shape="polyline"):
        """Return each shape's points as (step, value), read from the tick labels of the chart's linear axes."""

        def value(axis, coordinate):
            labels = [(float(each.attributes[axis]), float(each.text.replace("k", "e3"))) for each in self.all(axis)]
            (start, low), *_, (end, high) = labels
            return low + (float(coordinate) - start) / (end - start) * (high - low)

        shapes = [each.attributes["points"].split() for each in self.all(shape)]
        return [[tuple(map(value, "xy", point.split(","))) for point in points] for points in shapes]


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("page", {})]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(element := Element(tag, dict(attributes)))
        if tag not in ("meta", "img"):
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, text):
        self.open[-1].children.append(text)


def parsed(path):
    parser = Parser()
    parser.feed(path.read_text())
    [page] = parser.open
    return page


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def answer(reward, completion="", prompt=None):
    return {"prompt": prompt or f"worth {reward}", "completion": completion, "reward": reward}


def near(points):
    return [pytest.approx(point, abs=0.02) for point in points]


@pytest.fixture
def stored(tmp_path):
    def run(name="run", lines=({"step": 1, "loss": 1},), rollouts=(), **settings):
        write_lines(tmp_path / name / "metrics.jsonl", lines)
        (tmp_path / name / "config.yaml").write_text(yaml.safe_dump({"method": "sft"} | settings))
        for step, answers in dict(rollouts).items():
            write_lines(tmp_path / name / f"rollouts/step_{step}.jsonl", answers)
        return tmp_path / name

    return run


@pytest.fixture
def report(tmp_path):
    def page(*runs):
        write_report(runs, tmp_path / "page.html")
        return parsed(tmp_path / "page.html")

    return page


def test_the_command_overlays_runs_of_each_format_without_torch(tmp_path):
    for version in (1, 2):
        source = STORED / f"format_{version}/run"
        shutil.copytree(source, tmp_path / f"{version}/run", ignore=shutil.ignore_patterns("checkpoints"))
    command = [sys.executable, "-X", "importtime", "-m", "megalign", "report", "1/run", "2/run"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "wrote 1/run/report.html\n"
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "jinja2" in imported and not imported & {"torch", "megatron", "transformers"}
    page = parsed(tmp_path / "1/run/report.html")
    assert page.chart("loss").texts("key") == ["0.6858", "2.692e-8"]
    assert page.table("differing")[:2] == [["key", "1/run", "2/run"], ["method", "dpo", "ppo"]]
    assert page.all("best")[0].texts("prompt")


def test_curves_pass_through_their_values(stored, report):
    lines = [{"step": 0, "eval/a/loss": 5}, {"step": 1, "loss": 3, "lr": 0.1}, {"step": 2, "loss": 1, "lr": 0.1}]
    fork = [{"step": 3, "loss": -2}, {"step": 4, "loss": 0.5}]
    page = report(stored("one", [*lines, {"step": 2, "eval/a/loss": 4}]), stored("fork", fork))
    assert page.chart("loss").drawn() == [near([(1, 3), (2, 1)]), near([(3, -2), (4, 0.5)])]
    assert page.chart("eval/a/loss").drawn() == [near([(0, 5), (2, 4)])]
    assert page.table("constants") == [["lr", "0.1"]]


def test_a_loss_with_a_spike_is_drawn_on_a_log_scale(stored, report):
    chart = report(stored(lines=[{"step": step, "loss": 10**step} for step in range(4)])).chart("loss")
    heights = [float(each.attributes["cy"]) for each in chart.all("circle")]
    assert chart.texts("y") == ["1", "10", "100", "1k"]
    assert heights == [float(each.attributes["y"]) for each in chart.all("y")]


def test_a_killed_run_with_a_skipped_step_is_shown(stored, report):
    skipped = {"step": 2, "loss": None, "grad_norm": None, "skipped": 1}
    run = stored(lines=[{"step": 1, "loss": 2}, skipped, {"step": 3, "loss": 1}])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    page = report(run)
    assert page.chart("loss").drawn() == [near([(1, 2), (3, 1)])] and page.chart("loss").texts("path") == ["not finite"]
    assert page.chart("grad_norm").texts("key") == ["not finite"]
    assert "not finished" in page.text and "skipped steps: 1" in page.text


@pytest.mark.parametrize("values", [[0], [0.7], [1e-320, 2e-320], [-1e299, 1e299], [1e308, 10**400], [1, 1 + 1e-15]])
def test_one_step_or_extreme_values_stay_inside_the_chart(stored, report, values):
    lines = [{"step": step, "loss": value, "seconds": value, "tokens": 1} for step, value in enumerate(values, 1)]
    chart = report(stored(lines=lines)).chart("loss")
    assert chart.all("circle") or chart.all("path")
    assert all(0 < float(each.attributes["cy"]) < 200 for each in chart.all("circle"))


def test_a_run_before_its_first_step_shows_its_settings(stored, report):
    (run := stored(seed=7)).joinpath("metrics.jsonl").unlink()
    page = report(run)
    assert "no step yet" in page.text and "seed7" in page.all("shared")[0].texts("div")


def test_time_is_split_into_phases_and_the_rest(stored, report):
    step = {"seconds": 10, "generate_seconds": 5, "forward_backward_seconds": 2, "own_seconds": 1}
    lines = [{"step": 11} | step, {"step": 11, "eval/wait_seconds": 99}, {"step": 12} | step | {"seconds": 30}]
    assert report(stored(lines=lines)).table("time")[1:] == [
        ["generate", "25.0%", "5.0 s", "10.0 s"],
        ["forward_backward", "10.0%", "2.0 s", "4.0 s"],
        ["own", "5.0%", "1.0 s", "2.0 s"],
        ["other", "60.0%", "12.0 s", "24.0 s"],
    ]


def test_settings_that_differ_come_first(stored, report):
    page = report(stored("a", seed=0, dpo={"beta": 1}, optim={"lr": 1}), stored("b", seed=0, optim={"lr": 2}))
    assert page.table("differing")[1:] == [["optim.lr", "1", "2"], ["dpo.beta", "1", "—"]]
    assert page.all("shared")[0].texts("div") == ["methodsft", "seed0"]


def test_rollouts_are_ranked_with_one_answer_per_prompt(stored, report):
    newest = [*map(answer, [3, 9, 1, 7, 5, 0, 8, 2, 6, None]), answer(8.5, prompt="worth 9")]
    rollouts = {9: [answer(-5), answer(50)], 10: newest, 11: [answer(100)]}
    page = report(stored(lines=[{"step": 10, "reward": 1}], rollouts=rollouts))
    assert [[text.split()[1] for text in each.texts("b")] for each in page.all("best") + page.all("worst")] == [
        ["9", "8", "7", "6"],
        ["50"],
        ["0", "1", "2", "3"],
        ["-5"],
    ]


def test_the_rollouts_of_iterative_dpo_are_its_rounds_scores(stored, report):
    scores = (run := stored()) / "iteration_1/reward_model_inference_result/result.json"
    outputs = [{"score": 0, "text": "bad"}, {"score": 2, "text": "good"}]
    write_lines(scores, [{"instances": [{"input": "Hi", "output": outputs}]}])
    assert report(run).texts("completion") == ["good", "bad"]
    write_lines(scores, [{"instances": [{"input": "Hi", "output": ["good"]}]}])
    with pytest.raises(UserError, match=r"result\.json does not hold instances"):
        report(run)


def test_markup_shows_as_text_and_the_page_loads_nothing(stored, report):
    markup = "\"'></pre><script>alert(1)</script><img src=x>"
    rollouts = {1: [answer(1, f"{markup}\x1b\ud83d", markup) | {"rewards": {markup: 1, "other": 0}}]}
    lines = [{"step": step, markup: step, "seconds": 1, "<img src=x>_seconds": 1} for step in (0, 1)]
    page = report(stored("<img src=x>", lines, rollouts, model=markup, **{markup: markup}))
    assert page.texts("completion") == [f"{markup}␛?"] and page.chart(markup)
    assert not page.all("script") and not page.all("img")
    links = [value for each in page.all() for name, value in each.attributes.items() if name in ("src", "href")]
    assert set(links) == {f"#{each.attributes['id']}" for each in page.all("h2")}


def test_no_secret_is_shown_and_no_method_is_run(stored, report, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit")
    settings = {
        "method": f"{tmp_path}/own.py:Own",
        "model": "https://hunter2@host/model",
        "data": {"train": ["s3://me:hun/ter2@hunter2@bucket/rows", "https://host/rows?signature=hunter2"]},
        "own": {"api_key": "hunter2", "judges": [{"password": "hunter2"}], "ratio": "token", "max_tokens": 5},
        "slurm": {"extra": ["--export=ALL,HF_TOKEN=hunter2", "--api-key hunter2", "--hf-token", "hunter2"]},
    }
    page = report(stored(rollouts={1: [answer(1, "see http://me:hunter2@host")]}, **settings))
    assert "ter2" not in (tmp_path / "page.html").read_text()
    shown = page.all("shared")[0].texts("div")
    assert {"modelhttps://***@host/model", "own.ratiotoken", "own.max_tokens5"} <= set(shown)


def test_a_long_run_keeps_its_spike_in_bounded_size_and_memory(stored, tmp_path):
    lines = [{"step": step, "reward": 50 if step == 7000 else step / 20_000} for step in range(1, 20_001)]
    run = stored(lines=lines, rollouts={step: [answer(step, "x" * 9000 + "end")] for step in range(1, 302)})
    tracemalloc.start()
    write_report([run], run / "report.html")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4e6 and (run / "report.html").stat().st_size < 80_000
    page = parsed(run / "report.html")
    [band] = page.chart("reward").drawn("polygon")
    assert max(band, key=lambda point: point[1]) == pytest.approx((7000, 50), rel=0.01)
    assert "(32 of the 300 saved" in page.text and all(text.endswith("xend") for text in page.texts("completion"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.jsonl", b'{"step": 1}\n{"step": 2\n{"step": 3}\n', r"metrics\.jsonl, line 2: it is not a JSON"),
        ("metrics.jsonl", b"\xff\x00\xff\n", "line 1: it is not a JSON"),
        ("metrics.jsonl", b'\n{"loss": 1}\n', "line 2: it needs a step"),
        ("metrics.jsonl", b'{"step": 1, "loss": "low"}\n', "line 1: loss is not a number"),
        ("rollouts/step_1.jsonl", b'{"prompt": "Hi"}\n', r"step_1\.jsonl, line 1: it has no completion"),
        ("rollouts/step_1.jsonl", b'{"prompt":"","completion":"","reward":1,"turns":[1]}\n', "line 1: turns is not"),
        ("config.yaml", b"seed: 0\nurl: a: hunter2\n", r"config\.yaml, line 2: it cannot be read as YAML$"),
        ("config.yaml", b"a: !!python/object/apply:os.getpid []", "line 1: it cannot be read as YAML"),
        ("config.yaml", b"a: &a {b: *a}", "it cannot be read as YAML"),
        ("config.yaml", b"- sft", "must hold settings"),
    ],
)
def test_a_damaged_file_is_named(stored, report, name, content, message):
    (stored(rollouts={1: []}) / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        report(stored("intact"), stored("intact").with_name("run"))


def test_a_wrong_folder_or_page_is_refused(stored, tmp_path):
    run = stored()
    (run / "folder.html").mkdir()
    for runs, page, message in [
        ([tmp_path / "absent"], tmp_path / "absent/report.html", "absent is not a run: there is no such folder"),
        ([tmp_path], run / "report.html", "it has no config.yaml or metrics.jsonl"),
        ([run], run / "metrics.jsonl", "ends in .html"),
        ([run], run / "folder.html", "cannot write .*: Is a directory"),
    ]:
        with pytest.raises(UserError, match=message):
            write_report(runs, page)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["config.yaml", "folder.html", "metrics.jsonl", "run"]


def test_each_reward_and_each_source_has_a_chart_with_its_standard_error(stored, report):
    lines = [{"step": n, "loss": 1, "reward/format": 1, "source/a/b/reward": n / 4} for n in (1, 2)]
    lines += [
        {"step": n, "eval/source/a/b/reward": n, "eval/source/a/b/reward_stderr": error}
        for n, error in [(2, 0.5), (4, 1)]
    ]
    page = report(stored(lines=lines))
    assert page.chart("reward/format").drawn() == [near([(1, 1), (2, 1)])]
    assert page.chart("source/a/b/reward").drawn() == [near([(1, 0.25), (2, 0.5)])]
    chart = page.chart("eval/source/a/b/reward")
    assert chart.texts("key") == ["4 ± 1"]
    [bars] = chart.all("errors")
    bars.attributes["points"] = re.sub(r"M([\d.]+),([\d.]+)V", r" \1,\2 \1,", bars.attributes["d"])
    assert chart.drawn("errors") == [near([(2, 1.5), (2, 2.5), (4, 3), (4, 5)])]
    assert "stderr" not in page.text


def test_the_groups_whose_rewards_differ_most_are_shown_side_by_side_as_text(stored, report):
    markup = "</pre><b>bold</b> & <script>"
    rewards = {0: [1, 1], 1: [0, 0.5], 2: [0.25, 9, 3], 3: list(range(-20, 0)), 4: [5]}
    answers = [
        answer(reward, f"{markup} {reward}", markup) | {"row": row, "advantage": -reward, "data_source": markup}
        for row, group in rewards.items()
        for reward in group
    ]
    page = report(stored(rollouts={1: answers}))
    large, middle, small = page.all("group")
    assert f"row 3 · data_source {markup} · 8 of 20 answers" in large.texts("summary")[0]
    assert [large.texts("b")[end] for end in (0, -1)] == ["reward -1", "reward -20"]
    assert middle.texts("question") == [markup]
    assert middle.texts("answer") == [f"{markup} {reward}" for reward in (9, 3, 0.25)]
    assert "advantage -0.5" in small.all("section")[0].text
    assert not page.all("script") and "bold" not in page.texts("b")


def turn(kept, said, reply, reward=None):
    messages = [{"role": "user", "content": text} for text in said]
    return {"kept_messages": kept, "messages": messages, "reply": {"role": "assistant"} | reply, "reward": reward}


def test_an_episode_is_shown_turn_by_turn_as_text(stored, report):
    markup = "\"'></pre><script>alert(1)</script><img src=x>"
    call = {"type": "function", "function": {"name": markup, "arguments": {"to": "é"}}}
    turns = [
        turn(0, ["Go.", markup], {"content": "", "reasoning_content": markup, "tool_calls": [call]}, 0.25),
        turn(3, ["Again."], {"content": markup}) | {"finish": "length"},
        turn(1, ["In short."], {"content": "Done."}, 0.75),
    ]
    line = answer(1) | {"turns": turns, "ending": markup, "last_messages": [{"role": markup, "content": "Right."}]}
    page = report(stored(rollouts={1: [line, answer(0, prompt="worth 1") | {"turns": turns[:1], "ending": "done"}]}))
    [best], [group] = page.all("best"), page.all("group")
    assert f"3 turns · ending: {markup}" in best.text and "1 turn · ending: done" in group.text
    assert [each.text for each in best.all("episode")] == [group.all("episode")[0].text]
    assert [(each.texts("speaker")[0], *each.texts("pre")) for each in best.all("message")] == [
        ("user", "Go."),
        ("user", markup),
        ("assistant · turn 1 · reward 0.25", markup, f'{markup}({{"to": "é"}})'),
        ("user", "Again."),
        ("assistant · turn 2 · cut off", markup),
        ("user", "In short."),
        ("assistant · turn 3 · reward 0.75", "Done."),
        (markup, "Right."),
    ]
    assert best.texts("remark") == ["Turn 3 rewrites the history. It keeps the first 1 of the 5 messages so far."]
    assert not page.all("script") and not page.all("img")


def test_long_episodes_lose_their_middle_and_rows_with_the_same_opening_are_all_shown(stored, report):
    turns = [turn(2 * index, ["?"], {"content": str(index)}) for index in range(100)]
    [best] = report(stored(rollouts={1: [answer(1) | {"row": row, "turns": turns} for row in (0, 1)]})).all("best")
    first, _ = best.all("episode")
    assert first.texts("content")[1::2] == [str(index) for index in (*range(10), *range(90, 100))]
    assert first.texts("remark") == ["The middle of the episode is left out."]


@pytest.mark.parametrize(("line", "shown"), [(answer(1, "yes"), ["yes"]), ({"row": 0, "loss": 2}, [])])
def test_the_folder_of_an_evaluation_has_a_report_too(line, shown, report, tmp_path):
    write_lines(tmp_path / "eval/metrics.jsonl", [{"step": 7, "eval/loss": 2, "eval/loss_stderr": 0.5}])
    write_lines(tmp_path / "eval/answers.jsonl", [line])
    (tmp_path / "eval/eval.yaml").write_text("model: scored")
    page = report(tmp_path / "eval")
    assert page.chart("eval/loss").texts("key") == ["2 ± 0.5"]
    assert page.texts("completion") == shown
    assert "scored" in page.texts("h3")[0]


@pytest.mark.parametrize("line_break", [b"\r", b"\r\n"])
def test_files_with_other_line_breaks_give_the_same_page(line_break, stored, report):
    run = stored(lines=[{"step": 1, "loss": 2}, {"step": 2, "loss": 1}], rollouts={2: [answer(0), answer(1)]})
    expected = report(run)
    for path in run.rglob("*.jsonl"):
        path.write_bytes(path.read_bytes().replace(b"\n", line_break))
    assert report(run) == expected
