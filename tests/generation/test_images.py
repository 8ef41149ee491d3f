"""The built-in generator on prompts with images, against plain transformers on one whole sequence at a time."""

from unittest import mock

import pytest
import torch
from transformers import AutoProcessor

from megalign import Completion, Generator, Image, ImageSpan, Sampling, UserError
from megalign.generation.builtin import scheduler as scheduler_module
from megalign.generation.builtin.dispatcher import PrefixRouter
from megalign.generation.builtin.runner import ModelRunner
from megalign.generation.builtin.scheduler import AnswerRequest, Scheduler
from megalign.generation.builtin.vision import GeneratorVision
from megalign.generation.generator import FixedWeightsGenerator, Request
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.vision.pixels import PixelLoader
from megalign.hf.vision.tower import VisionTower
from tests.generation.test_decoding import finish, loaded_model
from tests.online import online_run, prompts_with_images
from tests.ranks import full, layout_name, on_ranks
from tests.runs import metrics_of, said
from tests.vision import IMAGE_TOKEN, VISION_FAMILIES, answer_logprobs, load_vision, picture, prompt_inputs

RED, GREEN, TALL = picture(0), picture(1), picture(2, (20, 40))
MESSAGES = [["see", RED, "what?"], ["see", GREEN, "what?"], ["see", RED, "and", TALL, RED], ["no picture"], [RED]]
SAMPLING = Sampling(samples=2, max_new_tokens=5)


def prompts_of(folder, messages=MESSAGES):
    """Return the processor's tensors, the token ids and the images of each message."""
    processor = AutoProcessor.from_pretrained(folder)
    inputs = [prompt_inputs(processor, parts) for parts in messages]
    images = [[Image.open(part) for part in parts if isinstance(part, bytes)] for parts in messages]
    return inputs, [each["input_ids"][0].tolist() for each in inputs], images


@torch.no_grad()
def assert_logprobs(model, inputs, groups):
    checked = 0
    for prompt, answers in zip(inputs, groups, strict=True):
        for answer in answers:
            # transformers refuses a sampled image token, for which it has no image.
            tokens = answer.tokens[: [*answer.tokens, IMAGE_TOKEN].index(IMAGE_TOKEN)]
            if tokens:
                expected = answer_logprobs(model, prompt, tokens).tolist()
                assert answer.logprobs[: len(tokens)] == pytest.approx(expected, abs=1e-4)
                checked += 1
    assert checked > len(inputs) / 2


def scheduler_for(folder, batch_size=256, cache_bytes=2**30):
    checkpoint = HfCheckpoint.open(folder).with_weights()
    vision = GeneratorVision(checkpoint, torch.float32)
    runner = ModelRunner(loaded_model(folder).module, checkpoint.architecture, vision=vision)
    return Scheduler(runner, batch_size, cache_bytes)


def answer_all(scheduler, prompts, images, sampling=SAMPLING):
    locate, count = scheduler.runner.vision.checkpoint.image_processor.locate, sampling.samples
    for index, (prompt, own) in enumerate(zip(prompts, images, strict=True)):
        # Every prompt has the same seed, so that only its picture sets it apart.
        request = Request(prompt, sampling, (7,), images=locate(prompt, own))
        for sample in range(count):
            scheduler.add((index, sample), AnswerRequest(request, sample, []))
    answers = finish(scheduler)
    return [answers[start : start + count] for start in range(0, len(answers), count)]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_log_probs_are_those_of_transformers_however_the_prompts_are_cut_and_shared(family, tiny_vision, monkeypatch):
    folder = tiny_vision(family)
    model, (inputs, prompts, images) = load_vision(folder), prompts_of(folder)
    assert prompts[0] == prompts[1]
    scheduler = scheduler_for(folder)
    groups = answer_all(scheduler, prompts, images)
    assert_logprobs(model, inputs, groups)
    assert groups[0][0].logprobs != pytest.approx(groups[1][0].logprobs, abs=1e-3)
    assert scheduler.runner.vision.tower.images_computed == 3

    # Chunks of 5 tokens end inside every image, and the small cache evicts the ends of images.
    monkeypatch.setattr(scheduler_module, "PREFILL_TOKENS", 5)
    monkeypatch.setattr(scheduler_module, "MIN_TOKEN_GROWTH", 3)
    scheduler = scheduler_for(folder, batch_size=3, cache_bytes=20_000)
    for _ in range(2):
        assert_logprobs(model, inputs, answer_all(scheduler, prompts, images))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_a_prompt_may_end_with_an_image_token(family, tiny_vision):
    folder = tiny_vision(family)
    (whole,), (prompt,), images = prompts_of(folder, MESSAGES[:1])
    length = len(prompt) - prompt[::-1].index(IMAGE_TOKEN)
    cut = {name: each[:, :length] if name.endswith("_ids") else each for name, each in whole.items()}
    model, scheduler = load_vision(folder), scheduler_for(folder)
    # The second time, only the last image token is computed.
    for _ in range(2):
        assert_logprobs(model, [cut], answer_all(scheduler, [prompt[:length]], images))


def test_requests_go_to_the_rank_that_has_their_picture():
    router, tokens = PrefixRouter(), [5] + [IMAGE_TOKEN] * 40
    red, green = (
        Request(tokens, SAMPLING, (0,), images=(ImageSpan(Image.open(each), 1, 41),)).cache_keys()
        for each in (RED, GREEN)
    )
    router.record(red, 1)
    router.record(green, 2)
    assert [router.choose(keys, [0, 1, 1]) for keys in (red, green, tokens)] == [1, 2, 0]


def generate_with_two_towers(folder, other_folder, prompts, images):
    from megalign import HfGenerator

    checkpoint, other = (HfCheckpoint.open(each).with_weights() for each in (folder, other_folder))
    weights = [(name, checkpoint.tensor(name)) for name in checkpoint.files]
    generator, results = HfGenerator.from_pretrained(folder, precision="fp32"), []
    for tower in ([], list(other.vision_tensors()), []):
        generator.refit(weights + tower)
        results.append(generator.generate(prompts, SAMPLING, images=images))
    short = ImageSpan(images[0][0], 1, 5)
    for wrong, message in [
        (images[:1], "one list for each of the 2 prompts, not 1"),
        ([images[0], images[0] * 2], "prompt 1: the text has 6 image tokens, but its 2 images take 12"),
        ([[short], []], "image 0 of prompt 0 takes 6 image tokens, but its span of 4 tokens has 0"),
        ([[short.moved(900)], []], "the images of prompt 0 must lie in order"),
        ([["cat.png"], []], "must be a list of results of Image.open"),
    ]:
        with pytest.raises(UserError, match=message):
            generator.generate(prompts, SAMPLING, images=wrong)
    with pytest.raises(UserError, match=r"no further tensor model.visual.pos_embed.weight of shape \[1\]"):
        generator.refit([("model.visual.pos_embed.weight", torch.zeros(1)), *weights])
    return results


def test_a_refit_replaces_the_towers_tensors_that_it_has_and_restores_the_others(tiny_vision):
    folder, other = tiny_vision("qwen3_vl"), tiny_vision("qwen3_vl", 1)
    inputs, prompts, images = prompts_of(folder, MESSAGES[:2])
    (first, replaced, restored), same = on_ranks({"dp": 2}, generate_with_two_towers, folder, other, prompts, images)
    assert [first, replaced, restored] == same
    model = load_vision(folder)
    assert_logprobs(model, inputs, first)
    assert_logprobs(model, inputs, restored)
    model.model.visual = load_vision(other).model.visual
    assert_logprobs(model, inputs, replaced)


def count_cached_images(folder, prompt, pictures):
    """Return how many of the `pictures` still have their features in the cache after one call has had them all."""
    from megalign import HfGenerator

    checkpoint, images = HfCheckpoint.open(folder).with_weights(), [Image.open(each) for each in pictures]
    tower = VisionTower(checkpoint, torch.float32)
    generator = HfGenerator(checkpoint, "fp32", batch_size=2, shared_tower=lambda: tower)
    generator.refit((name, checkpoint.tensor(name)) for name in checkpoint.files)
    generator.generate([prompt] * len(images), Sampling(max_new_tokens=1), images=[[each] for each in images])
    tower.images_computed = 0
    tower.features(images)
    return len(images) - tower.images_computed


def test_the_cache_of_features_does_not_grow_with_the_number_of_prompts_in_a_call(tiny_vision):
    folder = tiny_vision("qwen3_vl")
    _, (prompt,), _ = prompts_of(folder, [[RED]])
    assert on_ranks({}, count_cached_images, folder, prompt, [picture(seed) for seed in range(6)]) == [2]


def test_a_generator_that_knows_nothing_of_images_still_answers_text():
    class TextOnly(Generator):
        def refit(self, weights):
            pass

        def generate(self, prompts, sampling, seed=0, pause=None):
            return [[Completion(list(prompt), [0.0], "stop")] for prompt in prompts]

    generator = FixedWeightsGenerator(TextOnly(), ())
    assert generator.generate([[5]], SAMPLING, images=[()]) == [[Completion([5], [0.0], "stop")]]


def train_and_count(runs):
    """Return each run's output, how many images each of its towers has computed, and whether it has prefetched."""
    results = []
    for run in runs:
        with (
            mock.patch.object(VisionTower, "__init__", autospec=True, side_effect=VisionTower.__init__) as build,
            mock.patch.object(PixelLoader, "prefetch", autospec=True, side_effect=PixelLoader.prefetch) as prefetch,
        ):
            text = said(run)
        towers = [call.args[0] for call in build.call_args_list]
        results.append((text, [tower.images_computed for tower in towers], prefetch.called))
    return results


LEARNING_TOWER, LORA = ["vision.train=all"], ["lora.rank=4", "vision.train=projector"]


@pytest.mark.parametrize(
    ("layout", "cases"),
    [
        ({}, [("qwen3_vl", []), ("gemma3", LEARNING_TOWER), ("idefics3", LORA)]),
        full({"pp": 2}, [("qwen3_vl_moe", LEARNING_TOWER), ("smolvlm", ["lora.rank=4"]), ("qwen3_5", LORA)]),
        full({"dp": 2}, [("qwen3_5_moe", LEARNING_TOWER), ("gemma3", ["grpo.minibatches=2"])]),
    ],
    ids=lambda value: layout_name(value) if isinstance(value, dict) else "",
)
def test_grpo_with_images_keeps_a_small_logprob_gap(layout, cases, tiny_vision, tmp_path):
    keys = [*prompts_with_images(tmp_path), "grpo.kl=0.01", "checkpoint.keep=0"]
    runs = [online_run("grpo", tiny_vision(name), tmp_path / name, *keys, *more, **layout) for name, more in cases]
    results = on_ranks(layout, train_and_count, runs)[0]
    for (family, more), (text, images_computed, has_prefetched) in zip(cases, results, strict=True):
        lines = metrics_of(tmp_path / family)
        assert len(lines) == 3, text
        assert max(line["logprob_gap"] for line in lines) < 1e-3
        assert lines[-1]["kl"] > 1e-3
        assert has_prefetched
        # The generator has no tower of its own. If the policy's learns, the reference model needs a frozen one.
        assert len(images_computed) == (2 if more in (LEARNING_TOWER, LORA) else 1)
        if not more:
            # The rollouts, the reference passes and the updates of all the steps have shared the 3 pictures' features.
            assert images_computed == [3]
