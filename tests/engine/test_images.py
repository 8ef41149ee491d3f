"""With images, losses and gradients equal those of plain transformers under every layout, the tower's included."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoProcessor

from megalign import Image, ImageSpan, Kernels, Lora, Loss, Optim, Sample, UserError, Vision
from megalign.hf.checkpoint import HfCheckpoint
from tests.models import EOS
from tests.ranks import arrays, engine_for, full, layout_name, on_ranks
from tests.reference import distance
from tests.vision import (
    VISION_FAMILIES,
    answer_logprobs,
    load_vision,
    picture,
    prompt_inputs,
    with_answer,
)

A, B, C = picture(0), picture(1), picture(2, (20, 40))
# The first two prompts have the same words and different pictures. Picture A also occurs after other text.
PROMPTS = [["See ", A, " What?"], ["See ", B, " What?"], ["See ", A, " and ", C, B, "?"], [C], ["See no picture"]]
ANSWERS = [[40, 41, 42, EOS], [40, 50, 51, 52, 53, EOS]]
BETA, CLIP = 0.5, 0.1
MAIN = ("idefics3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3")


@cache
def prompts_of(folder):
    processor = AutoProcessor.from_pretrained(folder)
    return [prompt_inputs(processor, parts) for parts in PROMPTS]


def groups_of(folder):
    """Return a pair of answers for each prompt."""
    processor, groups = HfCheckpoint.open(folder).image_processor, []
    for parts, inputs in zip(PROMPTS, prompts_of(folder), strict=True):
        ids = inputs["input_ids"][0].tolist()
        spans = processor.locate(ids, [Image.open(part) for part in parts if isinstance(part, bytes)])
        groups.append([Sample(ids + each, [0] * len(ids) + [1] * len(each), images=spans) for each in ANSWERS])
    return groups


def pair_logprobs(model, folder):
    return torch.stack(
        [answer_logprobs(model, inputs, answer).sum() for inputs in prompts_of(folder) for answer in ANSWERS]
    )


def by_engine_name(tensors):
    """Name the language model's tensors as in a text-only checkpoint, which keeps its experts apart."""
    named = {}
    for name, tensor in tensors.items():
        name = name.replace("model.language_model.", "model.").replace("model.text_model.", "model.")
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, _, projections = name.removesuffix("_proj").rpartition(".")
            for index, stacked in enumerate(tensor):
                for part, weight in zip(kinds := projections.split("_"), stacked.chunk(len(kinds)), strict=True):
                    named[f"{experts}.{index}.{part}_proj.weight"] = weight
        else:
            named[name] = tensor
    return {name: tensor.detach().numpy().copy() for name, tensor in named.items()}


@cache
def expected_steps(folder):
    """Take two steps of DPO in plain transformers. The second shows that the reference keeps the first tower."""
    model = load_vision(folder)
    steps = []
    reference = pair_logprobs(model, folder).detach()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3, weight_decay=0)
    for _ in range(2):
        optimizer.zero_grad()
        chosen, rejected = (pair_logprobs(model, folder) - reference).view(-1, 2).T
        (loss := -F.logsigmoid(BETA * (chosen - rejected)).mean()).backward()
        gradients = by_engine_name({name: each.grad for name, each in model.named_parameters()})
        steps.append((loss.item(), gradients, torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()))
        optimizer.step()
    return steps


def dpo(out, batch):
    chosen, rejected = (out.logprobs - batch["reference"]).sum(1).view(-1, 2).T
    return Loss(batch.group_mean(-F.logsigmoid(BETA * (chosen - rejected))))


def dpo_step(engine, groups):
    outputs = iter(engine.forward(groups, weights="reference"))
    groups = [[sample.with_values(reference=next(outputs).logprobs) for sample in group] for group in groups]
    loss = engine.forward_backward(groups, dpo)["loss"]
    return loss, arrays(engine.hf_gradients()), engine.step()


def train_each(layout, cases):
    results = []
    for folder, groups, options in cases:
        engine = engine_for(folder, layout, optim=Optim(lr=1e-3, eps=1e-3, clip=CLIP), **options)
        results.append([dpo_step(engine, groups) for _ in range(2)])
    return results


def assert_gradients(found, wanted, case):
    """A key's bias cannot change a softmax, so its gradient is only rounding."""
    largest = max(np.linalg.norm(each) for each in wanted.values())
    for name, gradient in found.items():
        if np.linalg.norm(wanted[name]) < 1e-6 * largest:
            assert np.linalg.norm(gradient) < 1e-6 * largest, (case, name)
        else:
            assert distance(gradient, wanted[name]) < 1e-4, (case, name)


def assert_steps(steps, folder):
    for (loss, gradients, norm), wanted in zip(steps, expected_steps(folder), strict=True):
        assert gradients.keys() == wanted[1].keys()
        assert_gradients(gradients, wanted[1], folder.name)
        assert (loss, norm) == pytest.approx((wanted[0], wanted[2]), rel=1e-4)


@pytest.mark.parametrize(
    ("layout", "families", "options"),
    [
        ({"tp": 2, "pp": 2}, MAIN, {}),
        ({"cp": 2}, MAIN, {}),
        full({}, VISION_FAMILIES, {"share_prefixes": False}),
        full({"tp": 2, "pp": 2}, ("smolvlm", "qwen3_5_moe"), {"microbatch_tokens": 64}),
        full({"cp": 2}, ("smolvlm", "qwen3_5_moe"), {}),
        full({"cp": 3}, ("gemma3", "qwen3_vl"), {"kernels": Kernels(attention="tiled"), "recompute": True}),
        full({"tp": 2, "sequence": False}, ("gemma3", "qwen3_vl"), {"recompute": True}),
        full({"pp": 2, "vpp": 2, "dp": 2}, ("idefics3", "qwen3_vl"), {"microbatch_tokens": 64}),
        full({"dp": 2, "ep": 2}, ("qwen3_vl_moe", "qwen3_5_moe"), {}),
        full({"dp": 6}, ("idefics3",), {}),
    ],
    ids=lambda value: layout_name(value) if isinstance(value, dict) and value.keys() & {"tp", "cp", "dp"} else "",
)
def test_losses_and_gradients_equal_those_of_transformers(tiny_vision, layout, families, options):
    folders = [tiny_vision(family) for family in families]
    cases = [(folder, groups_of(folder), options | {"vision": Vision(train="all")}) for folder in folders]
    for results in on_ranks(layout, train_each, layout, cases):
        for folder, steps in zip(folders, results, strict=True):
            assert_steps(steps, folder)


def count_images(layout, folder, groups):
    counts = {}
    for train in ("none", "projector", "all"):
        engine = engine_for(
            folder, layout, vision=Vision(train=train), microbatch_tokens=4096 if train == "all" else 64
        )
        if train == "none":
            engine.forward(groups, weights="reference")
            engine.forward(groups[:2])
        engine.forward_backward(groups, lambda out, batch: Loss(batch.token_mean(out.logprobs)))
        counts[train] = engine.vision_tower.images_computed, set(arrays(engine.hf_gradients()))
    span = groups[0][0].images[0]
    assert engine.locate_images(groups[0][0].tokens, [Image.open(A)]) == (span,)
    wrong = Sample(groups[0][0].tokens, groups[0][0].mask, images=[ImageSpan(span.image, span.start, span.stop - 1)])
    with pytest.raises(UserError, match="image tokens, but its span"):
        engine.forward([[wrong]])
    return counts


def test_each_image_goes_through_the_tower_once_on_one_of_the_ranks(tiny_vision):
    folder, layout = tiny_vision("qwen3_vl"), {"pp": 2}
    results = on_ranks(layout, count_images, layout, folder, groups_of(folder))
    names = {name for name in expected_steps(folder)[0][1] if "visual" in name}
    for train, learning in {"none": set(), "projector": {n for n in names if "merger" in n}, "all": names}.items():
        assert sorted(result[train][0] for result in results) == [1, 2]
        assert results[0][train][1] & names == learning


def train_and_save(layout, cases, output):
    results = []
    for number, (folder, groups, options) in enumerate(cases):
        engine = engine_for(folder, layout, optim=Optim(lr=1e-2), **options)
        if options.get("head"):
            engine.forward_backward(groups, lambda out, batch: Loss(batch.sample_mean((out.scores - 1).square())))
            engine.step()
        else:
            dpo_step(engine, groups)
        engine.save(output / f"model{number}")
        if "lora" in options:
            engine.save(output / f"adapter{number}", adapter=True)
        engine.save_state(output / f"state{number}")
        results.append(outputs_of(engine, groups))
    return results


def outputs_of(engine, groups):
    return [next(iter(vars(out).values())).sum().item() for out in engine.forward(groups)]


def load_each(cases, output):
    results = []
    for number, (folder, groups, options) in enumerate(cases):
        resumed = engine_for(folder, {}, **options)
        resumed.forward(groups)
        resumed.load_state(output / f"state{number}")
        exported = engine_for(output / f"model{number}", {}, head=options.get("head", "lm"))
        results.append([outputs_of(engine, groups) for engine in (resumed, exported)])
    return results


def scores_in_transformers(folder, source):
    """Score each answer's last token before the pad token, with the classifier if `transformers` has one."""
    rows = [with_answer(inputs, answer) for inputs in prompts_of(source) for answer in ANSWERS]
    if "gemma3" in source.name:
        classifier = AutoModelForSequenceClassification.from_pretrained(folder)
        return [classifier(**row).logits.item() for row in rows]
    model, score = AutoModel.from_pretrained(folder), load_file(folder / "model.safetensors")["score.weight"]
    return [(score @ model(**row).last_hidden_state[0, -2]).item() for row in rows]


@pytest.mark.full
def test_exports_adapters_and_states_hold_the_trained_tower(tiny_vision, tmp_path):
    projector, everything = Vision(train="projector"), Vision(train="all")
    settings = [
        ("idefics3", {"vision": projector}),
        ("gemma3", {"vision": everything}),
        ("qwen3_vl_moe", {}),
        ("qwen3_vl", {"vision": projector, "lora": Lora(rank=4)}),
        ("idefics3", {"vision": everything, "lora": Lora(rank=4)}),
        ("gemma3", {"vision": everything, "lora": Lora(rank=4), "recompute": True}),
        ("gemma3", {"vision": projector, "head": "reward"}),
        ("idefics3", {"vision": Vision(), "head": "reward"}),
    ]
    cases = [(tiny_vision(family), groups_of(tiny_vision(family)), options) for family, options in settings]
    layout = {"tp": 2, "pp": 2}
    trained = on_ranks(layout, train_and_save, layout, cases, tmp_path)[0]
    (loaded,) = on_ranks({}, load_each, cases, tmp_path)
    for number, (folder, _, options) in enumerate(cases):
        wanted, exported = pytest.approx(trained[number], abs=1e-4), tmp_path / f"model{number}"
        assert loaded[number] == [wanted, wanted], settings[number]
        assert type(AutoProcessor.from_pretrained(exported)) is type(AutoProcessor.from_pretrained(folder))
        if "head" in options:
            assert scores_in_transformers(exported, folder) == wanted, settings[number]
            continue
        assert pair_logprobs(load_vision(folder), folder).tolist() != wanted
        assert pair_logprobs(load_vision(exported), folder).tolist() == wanted, settings[number]
        if "lora" in options:
            adapted = PeftModel.from_pretrained(load_vision(folder), tmp_path / f"adapter{number}")
            assert pair_logprobs(adapted, folder).tolist() == wanted, settings[number]
