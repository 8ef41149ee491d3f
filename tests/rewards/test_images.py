"""Each kind of reward, on prompts with images."""

import base64
import io
import json
from contextlib import closing
from unittest import mock

import PIL.Image
import pytest

from benchmarks.judge import chat_completion, stand_in
from megalign.config.loading import load_run
from megalign.data.prompts import group_prompts
from megalign.errors import RewardError
from megalign.rewards.scoring import Rewards
from megalign.rewards.settings import RewardSource
from megalign.run_context import RunContext
from megalign.training.job import Job
from tests.image_rows import CHOSEN, PROMPTS, REJECTED, A, C, save_reward_model, scores_of, write_image_rows
from tests.ranks import full
from tests.rewards.test_rewards import totals
from tests.serving.test_runs import save_ascii_judge
from tests.vision import VISION_FAMILIES

ANSWERS = list(zip(CHOSEN, REJECTED, strict=True))
FUNCTIONS = """
def by_column(completions, images, **kwargs):
    return [sum(image.height for image in row) for row in images]

def by_message(prompts, completions, **kwargs):
    contents = [chat[0]["content"] for chat in prompts]
    return [sum(part["image"].height for part in content if "image" in part) for content in contents]

def by_row(prompts, completions, rows):
    return [sum(image.height for image in row["images"]) for row in rows]
"""


def image_prompts(policy, folder):
    """Return the prompts as a policy reads them, at a resolution of its own."""
    rows = write_image_rows(folder, "grpo")
    run = load_run("grpo", [f"model={policy}", f"data.train={rows}", "rewards=format", "data.max_image_tokens=4"])
    return group_prompts(list(Job.prepare(run, weights=False).data.train))


@pytest.fixture(scope="module")
def prompts(tiny_vision, tmp_path_factory):
    return image_prompts(tiny_vision(), tmp_path_factory.mktemp("rows"))


def scored(prompts, *sources):
    """Score the answers twice. Return each reward's scores as [chosen, rejected], and the lines that were printed."""
    settings = [RewardSource(**source, name=str(number)) for number, source in enumerate(sources)]
    with closing(Rewards(settings, "fp32", RunContext())) as rewards, mock.patch.object(RunContext, "print") as printed:
        rewards.start()
        scores, _ = (rewards.score(prompts, ANSWERS) for _ in range(2))
    parts = [[[group[side].parts[each.name] for group in scores] for side in (0, 1)] for each in settings]
    return parts, [call.args[0] for call in printed.call_args_list]


def expected_scores(folder, **options):
    return [pytest.approx(scores_of(folder, answers, **options), abs=1e-4) for answers in (CHOSEN, REJECTED)]


@pytest.mark.parametrize("family", [each if each in ("qwen3_vl", "gemma3") else full(each) for each in VISION_FAMILIES])
def test_a_reward_model_sees_the_images_at_its_own_resolution(one_rank, prompts, tiny_vision, tmp_path, family):
    folder = save_reward_model(tmp_path / "model", tiny_vision(family))
    assert scored(prompts, {"source": str(folder)}) == ([expected_scores(folder)], [])


def test_a_reward_model_keeps_the_limit_on_image_tokens_that_it_was_trained_with(
    one_rank, prompts, tiny_vision, tmp_path
):
    folder = save_reward_model(tmp_path / "model", tiny_vision(), max_image_tokens=4)
    (scores,), _ = scored(prompts, {"source": str(folder)})
    assert scores == expected_scores(folder, size={"longest_edge": 16}) != expected_scores(folder)


def test_an_image_is_never_cut_off_to_fit_a_reward_model(one_rank, prompts, tiny_vision, tmp_path):
    folder = save_reward_model(tmp_path / "model", tiny_vision())
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 30
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(RewardError, match=r"reward model's 30 would lose an image, on the prompt of .*line 1"):
        scored(prompts, {"source": str(folder)})


def test_a_reward_model_without_a_tower_scores_the_text_and_says_so_once(one_rank, prompts, tiny, tmp_path):
    folder = save_ascii_judge(tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}é{{ messages[1].content }}")
    source = {"source": str(folder)}
    ((chosen, _), _), (warning,) = scored(prompts, source, source | {"reads": "completion"})
    texts = ["".join(part for part in parts if isinstance(part, str)) for parts in PROMPTS]
    assert chosen == [totals([source], [text], pair)[0][0] for text, pair in zip(texts, ANSWERS, strict=True)]
    assert "reward 0 scores the text without its images, because it has no vision tower" in warning


def test_a_judge_is_sent_the_images_only_if_a_key_says_so(one_rank, prompts):
    seen = {"blind": [], "seeing": []}
    with stand_in(lambda body, _: seen[body["model"]].append(body["messages"][1]) or chat_completion("1")) as url:
        judge = {"source": "judge", "url": url}
        _, (warning,) = scored(prompts, judge | {"model": "blind"}, judge | {"model": "seeing", "send_images": True})
    assert "reward 0 scores the text without its images, because rewards.send_images is false" in warning
    case = {"conversation": [{"role": "user", "content": "Both [image 1] and [image 2]"}], "answer": "two"}
    assert case in [json.loads(message["content"]) for message in seen["blind"]]
    contents = [message["content"] for message in seen["seeing"]]
    _, *images = next(each for each in contents if each[0] == {"type": "text", "text": json.dumps(case)})
    sent = [base64.b64decode(part["image_url"]["url"].removeprefix("data:image/png;base64,")) for part in images]
    assert [PIL.Image.open(io.BytesIO(each)) for each in sent] == [PIL.Image.open(io.BytesIO(each)) for each in (C, A)]


def test_a_function_gets_pillow_images(one_rank, prompts, tmp_path):
    (path := tmp_path / "functions.py").write_text(FUNCTIONS)
    sources = [{"source": f"{path}:{name}"} for name in ("by_column", "by_message", "by_row")]
    assert scored(prompts, *sources) == ([[[16, 16, 56, 0]] * 2] * 3, [])
