"""A program that prints, as JSON, whether a step still works without each patch of `megalign.platform`."""

import importlib
import json
import math
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from megalign import Loss
from megalign.errors import MegalignError
from megalign.platform import cpu, launch
from tests.models import random_steps
from tests.ranks import engine_for

LAYOUT = {"pp": 2, "dp": 2, "ep": 2}


def step_without(skipped, folder):
    for patch in cpu.PATCHES:
        if patch.__name__ != skipped:
            patch()
    engine = engine_for(folder, LAYOUT, recompute=True)
    engine.forward_backward(random_steps("sft")[0], lambda out, batch: Loss(batch.token_mean(-out.logprobs)))
    engine.step()

    from megatron.core.distributed import param_and_grad_buffer as buffers
    from megatron.core.optimizer.clip_grads import get_grad_norm_fp32
    from megatron.core.parallel_state import get_tensor_model_parallel_group

    whole, alone = torch.ones(8), get_tensor_model_parallel_group()
    with torch.profiler.profile() as profile:
        buffers.dist_reduce_scatter_func(whole, whole, group=alone)
        buffers.dist_all_gather_func(whole, whole, group=alone)
    assert "aten::copy_" not in {event.name for event in profile.events()}

    norm = get_grad_norm_fp32([torch.full((2**24,), 0.1)])
    assert math.isclose(norm, 0.1 * 2**13, rel_tol=1e-5), norm


def works(count, work, *args):
    try:
        with mock.patch("multiprocessing.get_context", return_value=multiprocessing.get_context("fork")):
            launch.start_ranks(count, work, *args)
    except MegalignError as error:
        return str(error).strip().splitlines()[-1]
    return True


def import_bridge():
    importlib.import_module("megatron.bridge")


if __name__ == "__main__":
    os.environ["CXX"] = "no-such-compiler"
    for module in ("megatron.core", "modelopt.torch"):
        importlib.import_module(module)
    results = {"placeholders": works(1, import_bridge)}
    with mock.patch.object(cpu, "patch_megatron"):
        importlib.import_module("megalign.platform.adapt")
    for skipped in ["nothing", *(patch.__name__ for patch in cpu.PATCHES)]:
        results[skipped] = works(4, step_without, skipped, sys.argv[1])
    Path(sys.argv[2]).write_text(json.dumps(results))
