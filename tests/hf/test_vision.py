"""The tokens, features and positions of images equal those of plain transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoProcessor

from megalign import Image, UserError
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.files import config_files
from megalign.hf.unused_tensors import carry_unused, find_unused, with_unused_listed
from megalign.hf.vision import tower as tower_module
from megalign.hf.vision.positions import three_axis_positions
from megalign.hf.vision.tower import VisionTower
from tests.vision import VISION_FAMILIES, load_vision, picture, prompt_inputs

PICTURES = [picture(0), picture(1), picture(2, (20, 40))]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_batched_features_and_positions_equal_those_of_transformers(tiny_vision, family, monkeypatch):
    monkeypatch.setattr(tower_module, "BATCH_BYTES", 2**20)
    folder = tiny_vision(family)
    model = load_vision(folder).model
    inputs = prompt_inputs(AutoProcessor.from_pretrained(folder), ["a", PICTURES[0], PICTURES[1], "b", PICTURES[2]])
    expected = model.get_image_features(
        **{name: inputs[name] for name in inputs if name.startswith(("pixel", "image"))}
    )
    checkpoint = HfCheckpoint.open(folder).with_weights()
    tower, images = VisionTower(checkpoint, torch.float32), [Image.open(each) for each in PICTURES]
    features = torch.cat(tower.features(images))
    levels = [expected.pooler_output, *getattr(expected, "deepstack_features", ())]
    assert features.shape[1] == len(levels) == checkpoint.vision.levels
    for found, level in zip(features.unbind(1), levels, strict=True):
        torch.testing.assert_close(found, torch.cat(list(level)))
    tokens = inputs["input_ids"][0]
    spans = checkpoint.image_processor.locate(tokens, images)
    if family.startswith("qwen"):
        positions, _ = model.get_rope_index(tokens[None], inputs["mm_token_type_ids"], inputs["image_grid_thw"])
        assert np.array_equal(three_axis_positions(len(tokens), spans, tower.processor), positions[:, 0].T)


def test_the_cache_serves_the_largest_call_and_grows_no_further(tiny_vision):
    tower = VisionTower(HfCheckpoint.open(tiny_vision()).with_weights(), torch.float32)
    images = [Image.open(picture(seed)) for seed in range(6)]
    for batch in (images[:3] * 2, images[:1], images[1:3]):
        tower.features(batch)
    assert tower.images_computed == 3
    tower.features(images[3:])
    tower.features(images[:3])
    assert tower.images_computed == 9


@pytest.mark.parametrize(
    ("family", "limit", "tokens"), [("idefics3", 19, 4), ("idefics3", 20, 20), ("qwen3_vl", 10, 9), ("gemma3", 16, 16)]
)
def test_an_image_gets_the_highest_resolution_within_its_limit(tiny_vision, family, limit, tokens):
    processor = HfCheckpoint.open(tiny_vision(family)).image_processor
    assert processor.layout(Image.open(picture(0, (64, 64)), max_tokens=limit)).tokens == tokens


def test_an_export_that_has_to_drop_a_trained_tower_says_so(tiny_vision, capsys):
    model = HfCheckpoint.open(tiny_vision("qwen3_vl")).with_weights()
    files = with_unused_listed(config_files(model, torch.float32), find_unused(model))
    weights, _ = carry_unused(model.vision_tensors(), files, unused=None)
    assert not list(weights)
    assert "without any training of the vision tower" in capsys.readouterr().out


def test_a_limit_that_no_resolution_meets_is_refused(tiny_vision):
    processor = HfCheckpoint.open(tiny_vision("gemma3")).image_processor
    with pytest.raises(UserError, match=r"at least 16 tokens .* limit of 15 \(data.max_image_tokens\)"):
        processor.layout(Image.open(picture(0), max_tokens=15))
