"""With images, the CUDA branch gives the losses and gradients of plain transformers."""

import numpy as np
import pytest

from megalign import Kernels, Vision
from tests.cuda.gpus import on_gpus
from tests.engine.test_images import assert_steps, expected_steps, groups_of, train_each
from tests.ranks import full, layout_name

FLEX = {"vision": Vision(train="all"), "kernels": Kernels(attention="flex"), "microbatch_tokens": 128}


@pytest.mark.parametrize(
    ("layout", "families"),
    [
        full({}, ("idefics3", "qwen3_vl_moe", "qwen3_5")),
        full({"cp": 2}, ("gemma3",)),
        full({"tp": 2, "pp": 2}, ("qwen3_vl",)),
    ],
    ids=lambda value: layout_name(value) if isinstance(value, dict) else "",
)
def test_steps_with_images_on_the_gpu_match_transformers(tiny_vision, layout, families):
    folders = [tiny_vision(family) for family in families]
    results, *_ = on_gpus(layout, train_each, layout, [(folder, groups_of(folder), FLEX) for folder in folders])
    for folder, steps in zip(folders, results, strict=True):
        assert_steps(steps, folder)


def test_in_bf16_an_image_stays_bidirectional_when_no_prefix_is_shared(tiny_vision):
    """Such a microbatch would otherwise go to flash attention, which is only causal."""
    folder = tiny_vision("gemma3")
    options = {"vision": Vision(train="projector"), "precision": "bf16", "share_prefixes": False}
    options["kernels"] = Kernels(attention="flash")
    ((((_, gradients, _), _),),) = on_gpus({}, train_each, {}, [(folder, groups_of(folder), options)])
    wanted = expected_steps(folder)[0][1]
    found, wanted = (np.concatenate([each[name].ravel() for name in gradients]) for each in (gradients, wanted))
    assert np.linalg.norm(found - wanted) < 0.1 * np.linalg.norm(wanted)
