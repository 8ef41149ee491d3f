"""What vLLM and SGLang are sent for prompts with images, and for a vision tower that learns."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoProcessor

from megalign import Image, Lora, Sampling, Vision
from megalign.config.loading import load_run
from megalign.generation.servers.images import with_one_token_per_image, with_placeholders
from megalign.generation.servers.inference_server import ServerRequirements
from megalign.generation.servers.sglang import Sglang
from megalign.hf.checkpoint import HfCheckpoint
from megalign.rpc.endpoint import InputRefusedError
from megalign.training.server_command import server_command
from tests.generation.refit_targets import stored_arrays
from tests.generation.test_images import RED, TALL
from tests.generation.test_transfer import recording_sender, send
from tests.ranks import arrays, engine_for, on_ranks
from tests.vision import IMAGE_TOKEN, prompt_inputs

PARTS = ["see\n", RED, TALL, "\n\nand", RED]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_vllm_gets_the_ids_of_the_chat_before_the_processor_has_expanded_its_images(family, tiny_vision):
    folder = tiny_vision(family)
    hf, processor = AutoProcessor.from_pretrained(folder), HfCheckpoint.open(folder).image_processor
    # As in the published Gemma 3, the line breaks around an image merge with their neighbours.
    hf.tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])
    prompt = prompt_inputs(hf, PARTS)["input_ids"][0].tolist()
    spans = processor.locate(prompt, [Image.open(part) for part in PARTS if isinstance(part, bytes)])
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in PARTS]
    text = hf.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    unexpanded = hf.tokenizer.encode(text, add_special_tokens=False)
    assert with_placeholders(prompt, spans, processor, hf.tokenizer) == unexpanded
    if family == "qwen3_vl":
        assert with_one_token_per_image(prompt, spans) == unexpanded


def test_a_server_that_expands_an_image_differently_is_refused_with_advice(tiny_vision):
    model = HfCheckpoint.open(tiny_vision("qwen3_vl"))
    client = Sglang(mock.Mock(url="URL"), ServerRequirements(model, torch.float32, Sampling(), 99, "a test"), None)
    prompt = [5, *[IMAGE_TOKEN] * 2, 6]
    spans = model.image_processor.locate(prompt, [Image.open(RED, max_tokens=4)])
    client.check_prompt(prompt, spans, prompt)
    for served, advice in [
        ([5, IMAGE_TOKEN, 6], "Start it with --enable-multimodal"),
        ([5, *[IMAGE_TOKEN] * 6, 6], 'start it with --mm-process-config .{"image": {"size"'),
        ([5, 7, *prompt[1:]], "its processor must have the settings"),
    ]:
        with pytest.raises(InputRefusedError, match=advice):
            client.check_prompt(prompt, spans, served)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_server_is_started_with_the_runs_resolution_and_without_lora_if_the_tower_learns(engine, tiny_vision):
    keys = [f"rollout.engine={engine}", "rollout.urls=http://127.0.0.1:1", "lora.rank=8", "vision.train=projector"]
    run = load_run("grpo", ["model=m", "data.max_image_tokens=4", *keys], needs_data=False)
    processor = HfCheckpoint.open(tiny_vision("qwen3_vl")).image_processor
    words = server_command(run, "m", 1, on_gpu=True, image_processor=processor).words
    # Each token covers 2 x 2 patches of 4 x 4 pixels.
    size = {"size": {"shortest_edge": 64, "longest_edge": 4 * 64}}
    flag, options = ("--mm-processor-kwargs", size) if engine == "vllm" else ("--mm-process-config", {"image": size})
    assert json.loads(words[words.index(flag) + 1]) == options
    assert ("--enable-multimodal" in words) == (engine == "sglang")
    assert "--enable-lora" not in words


def test_a_server_for_an_environment_starts_without_the_packages_for_images(tiny_vision):
    run = load_run("grpo", ["model=m", "rollout.engine=vllm", "rollout.urls=http://127.0.0.1:1"], needs_data=False)
    processor = HfCheckpoint.open(tiny_vision("qwen3_vl")).image_processor
    with mock.patch("megalign.data.images.processor.find_spec", return_value=None):
        words = server_command(run, "m", 1, on_gpu=True, image_processor=processor).words
    assert words == server_command(run, "m", 1, on_gpu=True).words


def send_a_changed_projector(model, folder):
    engine = engine_for(model, {"pp": 2}, lora=Lora(rank=4, train_stop_tokens=False), vision=Vision(train="projector"))
    for parameter in engine.vision_tower.parameters.values():
        parameter.data += parameter.requires_grad
    with recording_sender(model, folder) as sender:
        (target,) = sender.targets
        target.max_lora_rank = 8
        assert send(sender, engine.hf_weights(), 1) == {}
    return [[arrays(file.items()) for file in each.values()] for each in target.loaded], target.adapter


def test_the_shared_folder_has_a_trained_projector_once_and_no_adapter_stands_in_for_it(tiny_vision, tmp_path):
    model = tiny_vision("idefics3")
    ((files,), adapter), _ = on_ranks({"pp": 2}, send_a_changed_projector, model, tmp_path / "refit")
    expected = {name: array + ("connector" in name) for name, array in stored_arrays(model).items()}
    assert sorted(name for file in files for name in file) == sorted(expected)
    np.testing.assert_equal({name: array for file in files for name, array in file.items()}, expected)
    assert adapter is None
