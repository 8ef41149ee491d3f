"""A policy worker of a vision-language model: images in requests and in chats, and refits of its tower."""

import json
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from unittest import mock

import openai
import pytest

from megalign import Image, ImageSpan, Sampling
from megalign.generation.generator import Request
from megalign.generation.servers.protocol import NumberedRequest
from megalign.hf.checkpoint import HfCheckpoint
from megalign.rpc.endpoint import InputRefusedError
from tests.generation.refit_targets import policy_client, sender_to, small_buckets
from tests.generation.test_images import GREEN, MESSAGES, RED, SAMPLING, assert_logprobs, prompts_of
from tests.online import REWARDS, online_run, prompts_with_images
from tests.ranks import on_ranks
from tests.runs import metrics_of, train_all
from tests.training.test_evaluation import evaluate_all
from tests.vision import load_vision, picture
from tests.workers import Served


@pytest.fixture(scope="module")
def folder(tiny_vision):
    return tiny_vision("qwen3_vl")


@pytest.fixture(scope="module")
def worker(folder):
    limits = "serve.max_image_bytes=20000", "data.max_image_pixels=3000"
    with Served("policy", folder, "serve.require_token=false", *limits, dp=2) as served:
        yield served


def refit(worker, folder, tower, method="http"):
    checkpoint = HfCheckpoint.open(folder).with_weights()
    weights = [(name, checkpoint.tensor(name)) for name in checkpoint.files] + tower
    with small_buckets(), closing(sender_to("triton", [worker.endpoint()], folder, method)) as sender:
        assert sender.send(weights, 1, [0], lambda: None) == {}


def requests_of(folder):
    inputs, prompts, images = prompts_of(folder)
    locate = HfCheckpoint.open(folder).image_processor.locate
    return inputs, [
        Request(ids, SAMPLING, (0,), images=locate(ids, own)) for ids, own in zip(prompts, images, strict=True)
    ]


@pytest.mark.parametrize("method", ["broadcast", "http"])
def test_answers_follow_the_tower_that_the_last_refit_has_brought(method, worker, folder, tiny_vision):
    (inputs, requests), other = requests_of(folder), tiny_vision("qwen3_vl", 1)
    for source in (other, folder):
        tower = list(HfCheckpoint.open(other).with_weights().vision_tensors()) if source == other else []
        refit(worker, folder, tower, method)
        model = load_vision(folder)
        model.model.visual = load_vision(source).model.visual
        # With this limit, the requests need several calls.
        with (
            mock.patch("megalign.rpc.protocol.REQUEST_IMAGE_BYTES", 4000),
            policy_client(worker.url, folder) as client,
            ThreadPoolExecutor(len(requests)) as threads,
        ):
            assert_logprobs(model, inputs, list(threads.map(client.generate, requests)))


def test_a_request_with_a_bad_image_is_refused_alone(worker, folder):
    refit(worker, folder, [])
    inputs, (good, *_) = requests_of(folder)
    (span,) = good.images
    wrong = {
        "damaged": replace(span, image=replace(span.image, source=b"no picture")),
        "over serve.max_image_bytes=20000": replace(span, image=Image.open(picture(0, (100, 100)))),
        "60 x 60 pixels, which is more than the limit": replace(span, image=Image.open(picture(0, (60, 60)))),
        "takes 6 image tokens, but its span of 2 tokens has 2": ImageSpan(span.image, span.start, span.start + 2),
        "must lie in order": span.moved(400),
    }
    with policy_client(worker.url, folder) as client:
        for message, bad in wrong.items():
            with pytest.raises(InputRefusedError, match=message):
                client.generate(replace(good, images=(bad,)))
        assert_logprobs(load_vision(folder), inputs[:1], [client.generate(good)])


def test_a_request_for_text_has_no_key_that_an_earlier_release_lacks():
    message = NumberedRequest(number=0, prompt=[5], sampling=Sampling(), seed=[0], stops=[1])
    assert message.model_dump().keys() == {"number", "prompt", "sampling", "seed", "stops"}


def test_the_chat_api_takes_data_urls_and_reads_no_file(worker, folder, tmp_path):
    refit(worker, folder, [])

    def chat(url):
        image = {"type": "image_url", "image_url": {"url": url}}
        content = [{"type": "text", "text": "see"}, image, {"type": "text", "text": "what?"}]
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=f"{worker.url}/v1", api_key="any", http_client=http, max_retries=0) as client:
            messages = [{"role": "user", "content": content}]
            reply = client.chat.completions.create(
                model="any", messages=messages, temperature=0, max_tokens=1, logprobs=True
            )
        return reply.usage.prompt_tokens, reply.choices[0].logprobs.content[0].logprob

    model, (inputs, prompts, _) = load_vision(folder), prompts_of(folder, MESSAGES[:2])
    for content, tensors, prompt in zip((RED, GREEN), inputs, prompts, strict=True):
        best = model(**tensors).logits[0, -1].log_softmax(-1).max().item()
        assert chat(f"data:image/png;base64,{b64encode(content).decode()}") == pytest.approx(
            (len(prompt), best), abs=1e-4
        )
    (path := tmp_path / "red.png").write_bytes(RED)
    for url in (str(path), path.as_uri(), f"{worker.url}/red.png"):
        with pytest.raises(openai.BadRequestError, match="an image must be sent as a data URL"):
            chat(url)


def test_grpo_with_images_trains_through_the_worker(worker, folder, tmp_path):
    keys = [*prompts_with_images(tmp_path), "rollout.engine=triton", f"rollout.urls={worker.url}", "checkpoint.keep=0"]
    cases = {
        "all": ["vision.train=all", "rollout.transfer=broadcast"],
        "lora": ["lora.rank=4", "vision.train=projector", "rollout.transfer=http"],
        "frozen": ["data.max_image_tokens=4"],
    }
    runs = [online_run("grpo", folder, tmp_path / name, *keys, *more, pp=2) for name, more in cases.items()]
    texts = on_ranks({"pp": 2}, train_all, runs)[0]
    for name, text in zip(cases, texts, strict=True):
        assert "error" not in text
        lines = metrics_of(tmp_path / name)
        assert len(lines) == 3
        assert min(line["grad_norm"] for line in lines) > 0
        assert max(line["logprob_gap"] for line in lines) < 1e-3


def test_an_evaluation_with_refit_sends_the_models_own_tower(worker, tiny_vision, tmp_path):
    prompts_with_images(tmp_path)
    keys = ["grpo", f"model={tiny_vision('qwen3_vl', 1)}", f"data.eval={tmp_path / 'rows.jsonl'}", "precision=fp32"]
    keys += [f"rewards={REWARDS}:checksum", "rollout.max_new_tokens=12"]
    remote = [*keys, f"output={tmp_path / 'remote'}", "rollout.engine=triton", f"rollout.urls={worker.url}"]
    on_ranks({}, evaluate_all, [remote], True)
    on_ranks({}, evaluate_all, [[*keys, f"output={tmp_path / 'local'}"]])
    found, expected = (
        [json.loads(line)["tokens"] for line in (tmp_path / name / "answers.jsonl").read_text().splitlines()]
        for name in ("remote", "local")
    )
    assert found == expected
