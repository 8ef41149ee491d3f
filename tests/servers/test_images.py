"""GRPO with images on the real servers."""

from unittest import mock

import pytest

from megalign.config.loading import load_run
from megalign.generation.servers.images import resolution_flags
from megalign.hf.checkpoint import HfCheckpoint
from tests import vision
from tests.online import prompts_with_images
from tests.ranks import on_ranks
from tests.runs import said
from tests.servers.real import assert_trained_on_policy, customized, grpo, serving
from tests.servers.test_training import train

MAX_IMAGE_TOKENS = 4


def save_wide_model(folder, family):
    """Save a tiny vision-language model whose heads are wide enough for vLLM's attention on a CPU."""
    with (
        mock.patch.dict(vision.TEXT, hidden_size=128, head_dim=32, max_position_embeddings=2048),
        mock.patch.dict(vision.QWEN_TOWER, hidden_size=64),
        mock.patch.dict(vision.SIGLIP, hidden_size=64),
    ):
        config, processor = vision.config_and_processor(family)
    if family == "qwen3_vl":
        config.vision_config.out_hidden_size = 128
        config.text_config.rope_parameters["mrope_section"] = [8, 4, 4]
    with mock.patch.object(vision, "config_and_processor", return_value=(config, processor)):
        return vision.save_tiny_vision(folder, family)


@pytest.mark.parametrize(("engine", "family"), [("vllm", "qwen3_vl"), ("vllm", "idefics3"), ("sglang", "qwen3_vl")])
def test_grpo_with_images_is_on_policy_whether_or_not_the_tower_learns(engine, family, installed, tmp_path):
    model = save_wide_model(tmp_path / "model", family)
    ((flag, options),) = resolution_flags(engine, HfCheckpoint.open(model).image_processor, MAX_IMAGE_TOKENS).items()
    installed = customized(installed, "vision_kernels", tmp_path)
    with serving(installed, engine, model, tmp_path, flag, options) as server:
        keys = [*server.keys, *prompts_with_images(tmp_path), "rollout.retries=0", "checkpoint.keep=0"]
        resolution = f"data.max_image_tokens={MAX_IMAGE_TOKENS}"
        # Each step shows the same pictures, so a server that kept their features over a refit would have a large gap.
        cases = {"frozen": [], "projector": ["lora.rank=4", "vision.train=projector"], "all": ["vision.train=all"]}
        train({"pp": 2}, *(grpo(model, tmp_path / name, *keys, resolution, *more) for name, more in cases.items()))
        method, *arguments = grpo(model, tmp_path / "larger", *keys, "data.max_image_tokens=20")
        (refusal,) = on_ranks({}, said, load_run(method, arguments))
    for name in cases:
        assert_trained_on_policy(tmp_path / name, 3)
    assert f"for data.max_image_tokens, start it with {flag} " in refusal
