import math
from types import SimpleNamespace

import pytest
import torch

from megalign import Batch, Outputs, Sample
from megalign.data.sample import flatten_groups
from megalign.engine.batch import Totals
from megalign.recipes.dpo import Dpo, DpoSettings


def test_the_loss_is_the_papers_and_the_reference_scores_each_pair_once():
    passes = []

    def logprobs(groups, weights):
        passes.append((len(groups), weights))
        return torch.full((sum(sample.scored for sample in flatten_groups(groups)),), -2.0)

    recipe = Dpo(DpoSettings(beta=0.5), SimpleNamespace(logprobs=logprobs))
    pairs = [[Sample([n, 2, 3], [0, 1, 1]), Sample([n, 4], [0, 1])] for n in range(2)]
    recipe.prepare(pairs[:1])
    groups = recipe.prepare(pairs)
    assert passes == [(1, "reference"), (1, "reference")]

    # Log-ratios: chosen 2 and rejected -1, then chosen 0 and rejected 1.
    out = Outputs(torch.tensor([[-1.0, -1.0], [-3.0, 0.0], [-2.0, -2.0], [-1.0, 0.0]]))
    loss = recipe.loss(out, Batch(groups, Totals.of(groups), torch.device("cpu")))
    assert loss.value == pytest.approx((math.log(1 + math.exp(-1.5)) + math.log(1 + math.exp(0.5))) / 2)
    assert loss.metrics == {"accuracy": 0.5, "margin": 0.5, "chosen_reward": 0.5, "rejected_reward": 0}
