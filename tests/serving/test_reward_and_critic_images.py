"""The reward worker and the critic worker, on rows with images."""

import json
from base64 import b64encode
from unittest import mock

import numpy as np
import pytest

from megalign.rpc import protocol
from megalign.rpc.endpoint import InputRefusedError
from megalign.rpc.triton_client import infer
from tests.image_rows import CHOSEN, REJECTED, A, save_reward_model, save_without_tower, scores_of, write_image_rows
from tests.online import online_run
from tests.ranks import on_ranks
from tests.rewards.test_images import image_prompts, scored
from tests.runs import metrics_of, train_all
from tests.serving.test_runs import assert_same_run, save_ascii_judge
from tests.vision import picture
from tests.workers import Served

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def reward_model(tiny_vision, tmp_path_factory):
    return save_reward_model(tmp_path_factory.mktemp("reward") / "model", tiny_vision("qwen3_vl", 1))


@pytest.fixture(scope="module")
def worker(tiny_vision, reward_model, tmp_path_factory):
    """A critic that also serves the reward model."""
    arguments = f"output={tmp_path_factory.mktemp('critic')}", f"critic.reward={reward_model}"
    with Served("critic", tiny_vision("qwen3_vl"), *arguments, "data.max_image_pixels=900", tp=2) as served:
        yield served


def score_on_workers(prompts, *urls):
    with mock.patch.object(protocol, "REQUEST_IMAGE_BYTES", 1):
        return scored(prompts, *({"source": url} for url in urls))


def train_with_small_requests(runs):
    with mock.patch.object(protocol, "REQUEST_IMAGE_BYTES", 1):
        return train_all(runs)


def test_workers_see_the_images_or_the_run_says_that_they_cannot(worker, reward_model, tiny_vision, tmp_path):
    model, rows = tiny_vision("qwen3_vl"), write_image_rows(tmp_path, "ppo")
    common = "data.prompts=null", f"data.train={rows}", "train.batch_size=2", "ppo.minibatches=2", "optim.lr=1e-4"
    common += ("ppo.critic.optim.lr=1e-2",)
    text_only = save_ascii_judge(tmp_path / "text_only")
    with Served("reward", text_only) as blind:
        (((scores, _), (warning,)),) = on_ranks(
            {}, score_on_workers, image_prompts(tiny_vision(), tmp_path), worker.url, blind.url
        )
    assert scores == [pytest.approx(scores_of(reward_model, answers), abs=1e-4) for answers in (CHOSEN, REJECTED)]
    assert "reward 1 scores the text without its images" in warning
    runs = [
        online_run("ppo", model, tmp_path / "local", *common, f"rewards={reward_model}"),
        online_run("ppo", model, tmp_path / "remote", *common, f"rewards={worker.url}", f"ppo.critic.url={worker.url}"),
    ]
    (texts,) = on_ranks({}, train_with_small_requests, runs)
    assert not any("error" in text or "warning" in text for text in texts), texts
    assert len(metrics_of(tmp_path / "remote")) == 3
    assert_same_run(tmp_path / "remote", tmp_path / "local", "value_loss", "mean_value", "critic_grad_norm")


def test_a_critic_without_a_tower_is_refused_before_the_first_step(tiny_vision, tmp_path):
    text_only = save_without_tower(tmp_path / "text_only", tiny_vision())
    rows = "data.prompts=null", f"data.train={write_image_rows(tmp_path, 'ppo')}"
    with Served("critic", text_only, f"output={tmp_path / 'critic'}") as critic:
        run = online_run("ppo", tiny_vision(), tmp_path / "run", *rows, f"ppo.critic.url={critic.url}")
        ((text,),) = on_ranks({}, train_all, [run])
    assert f"error: the rows have images, but the critic at {critic.url}" in text


def test_bad_images_are_refused_and_no_file_is_read_for_a_client(worker, tmp_path):
    (path := tmp_path / "a.png").write_bytes(A)

    def send(part, *images):
        chat = {"messages": [{"role": "user", "content": [part]}], "completion": "a"}
        chat["images"] = [each if isinstance(each, str) else b64encode(each).decode() for each in images]
        inputs = {"chats": np.array([[json.dumps(chat).encode()]], object)}
        return infer(worker.endpoint(), protocol.CHATS, inputs)["rewards"].tolist()

    bare, with_path = {"type": "image"}, {"type": "image", "path": str(path), "blake2b": "0" * 32, "size": [24, 16]}
    for arguments, reason in [
        ([with_path], "0 images, but its messages have 1 image parts"),
        ([bare, A, A], "2 images, but its messages have 1 image parts"),
        ([bare, A[:100]], "cannot decode"),
        ([bare, str(path)], "damaged"),
        ([bare, picture(0, (40, 40))], "data.max_image_pixels"),
    ]:
        with pytest.raises(InputRefusedError, match=reason):
            send(*arguments)
    assert send(with_path, picture(1)) == send(bare, picture(1)) != send(bare, A)
