"""Asynchronous training on the real servers, whose weights change in the middle of their answers."""

import os
import signal
import time
from unittest import mock

import torch

from tests import reference
from tests.online import REWARDS, online_run
from tests.ranks import arrays, on_ranks
from tests.runs import metrics_of, said

STEPS = 6
HEAD_START_SECONDS = 0.2


def train_and_record(run, server_group):
    """Return the weights of each version, and each answer that a step has taken."""
    from megalign import Engine
    from megalign.rollout.sampler import Sampler

    weights, samples, step, save = [], [], Engine.step, Sampler.save

    def with_the_server_stopped(*arguments, forward_backward=Engine.forward_backward, **options):
        # During a slow update, the server would finish every answer before the next refit.
        time.sleep(HEAD_START_SECONDS)
        os.killpg(server_group, signal.SIGSTOP)
        try:
            return forward_backward(*arguments, **options)
        finally:
            os.killpg(server_group, signal.SIGCONT)

    def record_then_step(engine, lr):
        weights.append(arrays(engine.hf_weights()))
        return step(engine, lr)

    def record_then_save(sampler, rollout, *arguments):
        samples.extend(rollout.samples())
        save(sampler, rollout, *arguments)

    with (
        mock.patch.multiple(Engine, forward_backward=with_the_server_stopped, step=record_then_step),
        mock.patch.object(Sampler, "save", record_then_save),
    ):
        assert "saved" in (text := said(run)), text
    assert "warning" not in text, text
    return weights, samples


@torch.no_grad()
def test_each_token_comes_from_the_weights_that_its_version_names(server, tmp_path):
    sampling = ["train.batch_size=2", "rollout={samples: 2, max_new_tokens: 120, max_staleness: 2}"]
    keys = [*server.keys, *sampling, f"rewards={REWARDS}:checksum", f"train.steps={STEPS}", "optim.lr=1e-3"]
    run = online_run("grpo", server.model, tmp_path, *keys)
    weights, samples = on_ranks({}, train_and_record, run, server.process_group)[0]
    assert len(weights) == STEPS
    models = [reference.load(server.model) for _ in weights]
    for model, tensors in zip(models, weights, strict=True):
        model.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()}, strict=False)

    mixed = 0
    for sample in samples:
        versions, sampled = (torch.tensor(sample.values[name]) for name in ("versions", "sampler_logprobs"))
        every = torch.stack([reference.logprobs(model, sample) for model in models])
        assert (sampled - every[versions.long(), range(sample.scored)]).abs().max() < 1e-4
        if versions[0] != versions[-1]:
            mixed += 1
            assert (sampled - every[int(versions[0])]).abs().max() > 1e-3
    print(f"{server.engine}: {mixed} of {len(samples)} answers have tokens of several versions")
    assert mixed
    assert max(line["staleness"] for line in metrics_of(tmp_path)) == 2
