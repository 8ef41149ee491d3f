"""The planner's bytes against the tensors that each rank really holds."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megalign import Image, Lora, Loss, Parallel, Sample, Vision
from megalign.bridge.adapters import Adapters
from megalign.engine.cost import CostEstimate
from megalign.engine.workload import TowerWorkload, Workload
from megalign.hf.checkpoint import HfCheckpoint
from megalign.platform.device import CUDA
from tests import vision
from tests.ranks import engine_for, full, layout_name, on_ranks

SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8, "vocab_size": 2000}
TOKENS, MICROBATCHES = 256, 4
CASES = [
    ("llama", {"tp": 2, "dp": 2}, {}),
    ("llama3", {"pp": 2, "cp": 2}, {"precision": "bf16"}),
    ("qwen3_moe", {"pp": 2, "vpp": 2, "dp": 2, "ep": 2}, {}),
    ("qwen3", {"pp": 2}, {"recompute": True}),
    ("llama3", {"tp": 2}, {"lora": Lora(rank=32)}),
]


class PeakBytes(TorchDispatchMode):
    """Of all the storage that operators allocate while it is on."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given, made = ({id(s): s for s in storages(tree_leaves(part))} for part in ((args, kwargs), result))
        for key in made.keys() - given.keys() - self.live.keys():
            self.live[key] = made[key].nbytes()
            weakref.finalize(made[key], self.live.pop, key)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def storages(values):
    return [value.untyped_storage() for value in values if isinstance(value, torch.Tensor)]


def distinct_bytes(tensors, but=()):
    found, excluded = ({s.data_ptr(): s.nbytes() for s in storages(each)} for each in (tensors, but))
    return sum(size for place, size in found.items() if place not in excluded)


def measure(folder, layout, options):
    engine = engine_for(folder, layout, microbatch_tokens=TOKENS, **options)
    rows = np.random.default_rng(0).integers(2, 2000, (MICROBATCHES * layout.get("dp", 1), TOKENS))
    groups = [[Sample(row, np.arange(TOKENS) > 0)] for row in rows]
    optimizer = engine._optimizer
    with PeakBytes() as step:
        engine.forward_backward(groups, lambda out, batch: Loss(batch.token_mean(-out.logprobs)))
    engine.step()
    weights, adams = optimizer.parameters, [part.optimizer for part in optimizer.parts]
    state = [t for adam in adams for main, moments in adam.state.items() for t in (main, *moments.values())]
    gradients = [weight.main_grad for weight in weights if weight.requires_grad]
    return distinct_bytes(weights), distinct_bytes(gradients), distinct_bytes(state, but=weights), step.peak


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [CASES[0], *(full(*case) for case in CASES[1:])],
    ids=[f"{c[0]}-{layout_name(c[1])}" for c in CASES],
)
def test_the_estimate_is_within_2_percent_for_state_and_25_for_activations(
    family, layout, options, tiny, record_property
):
    folder = tiny(family, **SIZES, **({"moe_intermediate_size": 192} if "moe" in family else {}))
    measured = np.array(on_ranks(layout, measure, folder, layout, options))
    model, parallel = HfCheckpoint.open(folder).architecture, Parallel(**layout).for_world_size(len(measured))
    adapters = Adapters.of(options.get("lora", Lora()), model, 0)
    work = Workload(model, adapters, 2 if "precision" in options else 4, reference=False, on_gpu=CUDA)
    stages = CostEstimate(work, parallel, TOKENS, MICROBATCHES, options.get("recompute", False)).memory
    estimate = np.repeat([list(vars(memory).values()) for memory in stages], len(measured) // len(stages), axis=0)
    errors = estimate / measured - 1
    record_property("worst", np.abs(errors).max(0).round(4).tolist())
    assert (np.abs(errors) <= [0.02, 0.02, 0.02, 0.25]).all(), errors


def measure_with_images(layout, cases):
    results = []
    for folder, groups, options in cases:
        engine = engine_for(folder, layout, microbatch_tokens=TOKENS, **options)
        optimizer, tower = engine._optimizer, engine.vision_tower
        with PeakBytes() as step:
            engine.forward_backward(groups, lambda out, batch: Loss(batch.token_mean(-out.logprobs)))
        engine.step()
        weights, adams = [*optimizer.parameters, *tower.parameters.values()], [p.optimizer for p in optimizer.parts]
        state = [t for adam in adams for main, moments in adam.state.items() for t in (main, *moments.values())]
        gradients = [weight.main_grad for weight in weights if weight.requires_grad]
        results.append((distinct_bytes(weights), distinct_bytes(gradients), distinct_bytes(state, weights), step.peak))
    return results


@pytest.mark.full
def test_the_estimate_of_a_vision_tower_is_as_close(tmp_path, monkeypatch, record_property):
    """The towers are larger than the language model, so that their share of the memory decides the result."""
    wider = {"hidden_size": 128, "intermediate_size": 512}
    monkeypatch.setattr(vision, "SIGLIP", vision.SIGLIP | wider | {"num_hidden_layers": 8})
    monkeypatch.setattr(vision, "QWEN_TOWER", vision.QWEN_TOWER | wider | {"depth": 8})
    layout, cases, estimates = {"dp": 2}, [], []
    for family in ("idefics3", "qwen3_vl", "gemma3"):
        model = HfCheckpoint.open(vision.save_tiny_vision(tmp_path / family, family))
        processor, groups = model.image_processor, []
        for seed in range(2 * MICROBATCHES):
            picture = vision.picture(seed, (32, 32))
            ids = vision.prompt_inputs(processor.hf, [picture])["input_ids"][0].tolist()
            ids += [50] * (TOKENS - len(ids))
            groups.append([Sample(ids, np.arange(TOKENS) > 128, images=processor.locate(ids, [Image.open(picture)]))])
        tokens = ids.count(processor.image_token)
        for train, recompute in [("none", False), ("projector", False), ("all", False), ("all", True)]:
            options = {"vision": Vision(train=train), "recompute": recompute, "share_prefixes": False}
            cases.append((model.folder, groups, options))
            tower = TowerWorkload(model.vision, train, tokens, tokens * len(groups))
            work = Workload(model.architecture, None, 4, reference=False, on_gpu=CUDA, tower=tower)
            cost = CostEstimate(work, Parallel(**layout), TOKENS, MICROBATCHES, recompute)
            estimates.append(list(vars(cost.peak_memory).values()))
    errors = np.array(estimates) / np.array(on_ranks(layout, measure_with_images, layout, cases)[0]) - 1
    record_property("worst", np.abs(errors).max(0).round(4).tolist())
    assert (np.abs(errors) <= [0.02, 0.02, 0.02, 0.25]).all(), errors
