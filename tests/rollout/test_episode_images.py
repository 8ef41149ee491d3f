"""Images in episodes, in the chat API and in the report. Each prompt must be the one that the processor gives."""

import base64
import io
import json
from concurrent.futures import Future
from contextlib import closing

import openai
import PIL.Image
import pytest

from megalign import Completion
from megalign.data.chat import ChatEncoder
from megalign.data.images.image import Image
from megalign.data.images.parts import image_part
from megalign.data.prompts import group_prompts
from megalign.data.settings import Data
from megalign.monitoring.report import write_report
from megalign.rollout.episodes.conversation import ChatModel
from megalign.rollout.episodes.runner import EpisodeError, EpisodeRunner
from megalign.rollout.settings import RolloutSettings
from megalign.run_context import RunContext
from megalign.serving.chat import serve_chat
from megalign.tools.toolbox import Toolbox
from tests.data.test_images import (
    CAT,
    DOG,
    IMAGE,
    assistant,
    contents,
    data_url,
    expected_ids,
    load,
    open_checkpoint,
    serving,
    user,
    with_template,
    write_rows,
)
from tests.episode_code import as_png, screenshot
from tests.models import EOS
from tests.monitoring.test_report import Parser
from tests.online import REWARDS
from tests.ranks import on_ranks
from tests.rollout.test_episode_runs import episode_run, train_and_keep_gradients
from tests.rollout.test_episodes import CODE
from tests.tools.test_toolbox import OWN
from tests.training.test_offline import lines_of
from tests.vision import IMAGE_TOKEN, picture

SCREEN = {"environment": f"{CODE}:Screen"}


def chat_encoder(model, **settings):
    checkpoint = open_checkpoint(model)
    return ChatEncoder.for_data(checkpoint.tokenizer(), Data(**settings), [EOS], checkpoint.image_processor)


def answering(tokens, requests):
    def submit(request):
        requests.append(request)
        (future := Future()).set_result([Completion([*tokens, EOS], [-1.0] * (len(tokens) + 1), "stop")])
        return future

    return submit


def play(model, path, answer=None, **keys):
    """Run one episode of each row in turn, and return each one's trajectory and requests."""
    settings, encoder = RolloutSettings(episode_workers=1, samples=1, **keys), chat_encoder(model)
    answer, results = answer or encoder.tokenizer.encode("ok"), []
    with (
        closing(Toolbox(settings)) as toolbox,
        closing(EpisodeRunner(settings, ChatModel(encoder, 2000), toolbox, RunContext())) as runner,
    ):
        options = {"needs_prompts": False, "tools": toolbox.schemas() if settings.tools else None}
        for prompt in group_prompts(list(load(model, path, "prompt", options=options))):
            (trajectory,) = runner.start(prompt, settings, [0], answering(answer, requests := [])).result(120)
            results.append((trajectory, requests))
    return results


def pixels(content):
    return PIL.Image.open(io.BytesIO(content)).convert("RGB")


def check_calls(model, trajectory, requests, chat, pictures):
    """Check the requests and the branches of an episode whose last prompt is `chat`, with an image in each question."""
    assert len(requests) == len(pictures)
    for turn, (request, branch) in enumerate(zip(requests, trajectory.branches(), strict=True), 1):
        assert request.prompt == expected_ids(model, chat[: 2 * turn - 1], pictures[:turn], True)
        assert list(map(pixels, contents(request))) == list(map(pixels, pictures[:turn]))
        located = open_checkpoint(model).image_processor.locate(request.prompt, [s.image for s in request.images])
        assert request.images == branch.images == located


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_an_environment_shows_images_in_every_form(tiny_vision, tmp_path, family):
    forms = ["pillow", "path", "path", "encoded", "url", "own", "edited"]
    row = {"prompt": "<image>Which?", "image": "cat.png", "forms": forms, "file": str(tmp_path / "screen.png")}
    model = tiny_vision(family)
    ((trajectory, requests),) = play(model, write_rows(tmp_path, row), **SCREEN)

    (edited := pixels(CAT)).putpixel((0, 0), (1, 2, 3))
    pictures = [CAT, *(as_png(screenshot(turn)) for turn in range(1, 6)), CAT, as_png(edited)]
    check_calls(
        model, trajectory, requests, [user(IMAGE, "Which?"), *[assistant("ok"), user(IMAGE, "Next?")] * 7], pictures
    )
    sample = trajectory.sample()
    assert (sample.forks, sample.images) == ((), requests[-1].images)
    assert sample.images[0].image == sample.images[6].image
    assert "base64" not in json.dumps(list(trajectory.turn_records()))


def test_a_rows_images_reach_the_model_only_with_a_placeholder_or_the_rows_question(tiny_vision, tmp_path):
    rows = [
        {"prompt": "Which?", "images": [data_url(CAT)]},
        {"prompt": [user(IMAGE, "Which?")], "image": "cat.png"},
        {"prompt": [user({"type": "image_url", "image_url": {"url": data_url(CAT)}}, "Which?")]},
        {"question": "Which?", "image": "cat.png"},
    ]
    *shown, (_, (hidden,)) = play(tiny_vision(), write_rows(tmp_path, *(row | {"forms": []} for row in rows)), **SCREEN)
    for trajectory, requests in shown:
        check_calls(tiny_vision(), trajectory, requests, [user(IMAGE, "Which?")], [CAT])
    assert (hidden.prompt, hidden.images) == (expected_ids(tiny_vision(), [user("Begin")], [], True), ())

    with pytest.raises(EpisodeError, match=r"cannot decode the image.* in step, on the row of .*rows.jsonl, line 1"):
        play(tiny_vision(), write_rows(tmp_path, {"forms": ["damaged"]}), **SCREEN)


def test_a_sampled_image_token_is_trained_on_but_is_text_in_the_next_prompt(tiny_vision, tmp_path):
    path = write_rows(tmp_path, {"prompt": "Which?", "image": "cat.png", "forms": ["pillow"]})
    ((trajectory, (first, second)),) = play(tiny_vision(), path, [IMAGE_TOKEN], **SCREEN)
    sample = trajectory.sample()
    assert sample.tokens[sample.mask].tolist() == [IMAGE_TOKEN, EOS] * 2
    assert [branch.images for branch in sample.branches()] == [first.images, second.images]
    processor = open_checkpoint(tiny_vision()).image_processor
    assert second.images == processor.locate(second.prompt, [span.image for span in second.images])
    assert list(map(pixels, contents(second))) == [pixels(CAT), screenshot(1)]


def test_an_agents_calls_with_equal_ids_and_different_images_are_two_branches(tiny_vision, tmp_path):
    path = write_rows(tmp_path, {"image": "cat.png"})
    ((trajectory, (first, second)),) = play(tiny_vision(), path, agent=f"{CODE}:looking_agent")
    assert first.prompt == second.prompt == expected_ids(tiny_vision(), [user(IMAGE, "Which?")], [CAT], True)
    assert (contents(first), pixels(*contents(second))) == ([CAT], screenshot(1))
    assert [branch.images for branch in trajectory.sample().branches()] == [first.images, second.images]
    assert trajectory.calls[1].kept_tokens == first.images[0].start


def test_the_chat_api_takes_data_urls_but_reads_no_file_and_fetches_no_url(tiny_vision, tmp_path):
    model, requests = tiny_vision(), []
    encoder = chat_encoder(model, image_urls=True, max_image_pixels=1000)
    cat = write_rows(tmp_path).with_name("cat.png")
    with (
        serving(tmp_path) as (files_url, asked),
        serve_chat("tiny", encoder, 500, answering([70], requests), "127.0.0.1", 0, None) as url,
        openai.OpenAI(base_url=url, api_key="any", http_client=openai.DefaultHttpxClient(trust_env=False)) as client,
    ):

        def ask(*parts):
            return client.chat.completions.create(model="tiny", messages=[user(*parts, "Which?")])

        def by_url(url):
            return {"type": "image_url", "image_url": {"url": url}}

        ask(by_url(data_url(CAT)), by_url(data_url(DOG)))
        assert requests[0].prompt == expected_ids(model, [user(IMAGE, IMAGE, "Which?")], [CAT, DOG], True)
        assert contents(requests[0]) == [CAT, DOG]

        elsewhere = [*map(by_url, [str(cat), cat.as_uri(), f"{files_url}/cat.png"]), image_part(Image.open(cat))]
        refusals = [([part], "must be sent as a data URL") for part in elsewhere]
        refusals += [([by_url(data_url(CAT[:99]))], "cannot decode"), ([IMAGE], "no path, URL or data")]
        refusals += [([by_url(data_url(picture(0, (40, 40))))], "more than the limit of 1,000")]
        refusals += [([by_url(data_url(CAT))] * 100, "maximum context length"), ([IMAGE] * 501, "at most 500 images")]
        for parts, message in refusals:
            with pytest.raises(openai.BadRequestError, match=message):
                ask(*parts)
    assert (len(requests), asked) == (1, [])


def shown_pictures(run, page):
    write_report([run], page)
    (parser := Parser()).feed(page.read_text())
    urls = [each.attributes["src"] for each in parser.open[0].all("img")]
    return [pixels(base64.b64decode(url.removeprefix("data:image/jpeg;base64,"))) for url in urls]


def test_runs_train_on_an_episodes_images_and_the_report_shows_them(tiny_vision, tmp_path):
    model = tiny_vision("qwen3_vl")
    PIL.Image.new("RGB", (1024, 512), "red").save(tmp_path / "large.png")
    rows = [
        {"prompt": "Which?", "image": image, "forms": ["pillow"]}
        for image in (str(tmp_path / "large.png"), data_url(DOG))
    ]
    keys = [f"rollout.environment={CODE}:Screen", "grpo.denominator=grpo"]
    single = ["rollout.max_new_tokens=4", "rollout.max_turn_tokens=null"]
    runs = [
        episode_run("grpo", model, tmp_path / "episodes", rows, *keys),
        episode_run("grpo", model, tmp_path / "answers", rows, f"rewards={REWARDS}:ascii_share", *single),
    ]
    for printed, _ in on_ranks({}, train_and_keep_gradients, runs)[0]:
        assert "error" not in printed

    for name, sizes in {"episodes": {(256, 128), (16, 32), (24, 16)}, "answers": {(256, 128), (16, 32)}}.items():
        run = tmp_path / name / "run"
        assert lines_of(run / "metrics.jsonl")[-1]["logprob_gap"] < 1e-4
        assert "base64" not in (run / "rollouts" / "step_1.jsonl").read_text()
        assert len(list((run / "thumbnails").iterdir())) == len(sizes)
        shown = shown_pictures(run, tmp_path / "page.html")
        assert {each.size for each in shown} == sizes
        assert next(each for each in shown if each.width == 256).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)

    # A file that is not a thumbnail is never embedded.
    for path in (run / "thumbnails").iterdir():
        path.write_text("secret")
    assert not shown_pictures(run, tmp_path / "page.html")


def test_a_prompt_keeps_its_image_through_rounds_of_tools(tiny_vision, tmp_path):
    model = with_template(tiny_vision("qwen3_vl"), tmp_path / "model", "qwen3_vl")
    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|im_end|>", "</s>"))
    call = '<tool_call>\n{"name": "double", "arguments": {"number": 2}}\n</tool_call>'
    answer = [IMAGE_TOKEN, *chat_encoder(model).tokenizer.encode(call)]
    path, tools = write_rows(tmp_path, {"prompt": "Which?", "image": "cat.png"}), [f"{OWN}:double"]
    ((trajectory, (first, second)),) = play(model, path, answer, tools=tools, tool_rounds=1, max_new_tokens=999)
    assert second.prompt[: len(first.prompt) + len(answer)] == first.prompt + answer
    assert first.images == second.images == trajectory.sample().images
    assert contents(second) == [CAT]
